"""Check the simulator against the real reference fleet: the tokens read, summed over seeds of the agent workload.

    python -m benchmarks.validation [--seeds 1 2 3] [--round-robin]

The simulator replays what `milepost serve --record` wrote during the real run. For round robin, which records
nothing, it replays Milepost's recording of the same seed.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.fleet import contest, parse_options
from benchmarks.report import print_json, print_table
from benchmarks.traces import simulated
from rig.servers import Argument

# The hybrid test model on one core, as Milepost's trial and the engine's timings show it.
MACHINE: list[Argument] = ["--backends", 2, "--context", 16_384, "--prefill", 8000, "--token-bytes", 272]
MACHINE += ["--checkpoint-bytes", 600, "--decode", 175, "--cache-ram", "4MiB", "--in-flight", 2]
SEEDS = range(1, 19)  # a sum over six moves by more than a tenth from run to run
COLUMNS = {"Router": "{router}", "Real": "{real:,}", "Simulated": "{simulated:,}", "Difference": "{difference:+.1%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, metavar="N", help="default: 1 to 18")
    parser.add_argument("--round-robin", action="store_true", help="check that baseline too")
    options, fleet, rows = parser.parse_args(), parse_options(["--save-path"]), []
    routers = ["store", "hints", "round-robin"] if options.round_robin else ["store", "hints"]
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        for router in routers:
            real = replayed = 0
            for seed in options.seeds:
                trace = Path(folder, f"{'store' if router == 'store' else 'hints'}-{seed}.jsonl")
                command = router if router == "round-robin" else f"milepost --steer {router} --record {trace}"
                real += asyncio.run(contest(command, "hybrid", seed, fleet))["read"]
                replayed += simulated([trace], [*MACHINE, "--routers", router])[0]["read"]
            rows.append({"router": router, "real": real, "simulated": replayed, "difference": replayed / real - 1})
            print_json(rows[-1])
    print_table(rows, COLUMNS)


if __name__ == "__main__":
    main()
