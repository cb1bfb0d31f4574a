"""Fuzz one of Milepost's own parsers with atheris (`pip install atheris`).

    python -m benchmarks.fuzz stream|editing|scanning|stored|kv_events [-max_total_time=60]

An input that breaks one is written to tests/fuzz/found/, where the tests replay it.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["milepost"]):
    from rig.fuzz_targets import TARGETS, seeds
    from rig.tools import ROOT


def main(name: str = "", *flags: str) -> None:
    if name not in TARGETS:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory(prefix="milepost-") as corpus:
        for number, seed in enumerate(seeds()[name]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([name, corpus, f"-artifact_prefix={ROOT}/tests/fuzz/found/{name}-", *flags], TARGETS[name])
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
