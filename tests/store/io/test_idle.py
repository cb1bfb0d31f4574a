"""Measuring folders from outside."""

import subprocess
import sys


def test_milepost_run_can_start_its_engine_without_waiting_for_numpy():
    script = "import sys, milepost.cli.run; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
