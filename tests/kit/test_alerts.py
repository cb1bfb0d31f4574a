"""The alert rules, under Prometheus's own test runner."""

import subprocess
from pathlib import Path

import yaml

from rig.tools import kit_program
from tests.acceptance.test_operators_files import ALERTS

CASES = Path(__file__).with_name("alerts_test.yaml")


def test_promtool_passes_the_cases():
    done = subprocess.run([kit_program("promtool"), "test", "rules", CASES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_fires_in_some_case():
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == {rule["alert"] for rule in ALERTS}
