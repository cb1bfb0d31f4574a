"""Break Redis, a replica and a backend under steady load, and check every answer.

    python -m benchmarks.faults [--model hybrid] [--seconds 6] [--faults kill-redis freeze-redis ...]

Three replicas with `--steer store` share one Redis and two llama-servers. The load is that of `same_answers`.
A failed request is excused only if it was in progress on the replica or backend that was killed.
Reuse is that of the agent workload, by the engines' counters, before the faults and after them.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.report import print_json, print_table
from rig.faults import FAULTS, fault_run
from rig.make_models import ARCHITECTURES

COLUMNS = {
    "Answers": "{replies}",
    "Failed": "{errors}",
    "Of those, not on a killed process": "{unexcused}",
    "Same answers": "{same}",
    "Leases left": "{leases}",
    "Reuse before": "{before:.1%}",
    "After": "{after:.1%}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=ARCHITECTURES, default="hybrid")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=[*FAULTS])
    parser.add_argument("--seconds", type=float, default=6, help="that each outage lasts (default: 6)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        row = asyncio.run(fault_run(options.model, options.faults, options.seconds, 16, Path(folder)))
    print_json(row)
    print_table([row], COLUMNS)


if __name__ == "__main__":
    main()
