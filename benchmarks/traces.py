"""Public traces through `milepost simulate`, on the halves that were not used for tuning. All of it is simulated.

    python -m benchmarks.traces FOLDER agents|disks|chat

FOLDER holds claude-code/*.jsonl (Callan Fox's kv-cache-tester recordings) and mooncake/*.jsonl (Mooncake's
conversation trace, by Moonshot AI and Tsinghua University). Figures are means over seeded starting times.
"""

import argparse
import json
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.report import Row, print_json, print_table
from milepost.cli.simulate import COLUMNS, cells
from rig.servers import MILEPOST, Argument

MEASURES = ("reuse", "beyond_ceiling", "mean_first_token", "p95_first_token", "per_output_token", "written_per_hour")


def agents(backends: int) -> list[Argument]:
    """The simulator's default machine, with 64 GiB of disk and a quarter of the recordings for each backend."""
    store: list[Argument] = ["--prompt-cache-budget", f"{64 * backends}GiB", "--prompt-cache-entries", 32 * backends]
    return ["--backends", backends, "--copies", backends // 4, *store]


def disk(size: str, speed: str, routers: str) -> list[Argument]:
    return [*agents(4), "--token-bytes", size, "--disk", speed, "--routers", routers]


PAGED: list[Argument] = [
    "--engine",
    "paged",
    "--backends",
    8,
    "--prefill",
    12_000,
    "--decode",
    50,
    "--cache-ram",
    "20GB",
]
# Routing alone uses no disk, and `agents` has the figures for 20 kB at 3 GB/s.
DISKS = [("20kB", "0.5GB", "store"), ("260kB", "3GB", "hints,store"), ("260kB", "0.5GB", "store")]
# The trace, and for each case its name, flags and number of seeds.
EXPERIMENTS: dict[str, tuple[str, list[tuple[str, list[Argument], int]]]] = {
    "agents": ("claude-code", [("", agents(4), 3), ("", [*agents(16), "--routers", "smg,lmetric,hints,store"], 1)]),
    "disks": ("claude-code", [(f"{size}, {speed}/s", disk(size, speed, routers), 3) for size, speed, routers in DISKS]),
    "chat": ("mooncake", [("", PAGED, 1)]),
}


def simulated(traces: Sequence[Path], flags: Sequence[Argument]) -> list[Row]:
    command = [*map(str, (MILEPOST, "simulate", *traces, *flags, "--json"))]
    rows: list[Row] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    options = parser.parse_args()
    name, cases = EXPERIMENTS[options.experiment]
    traces, rows = sorted((options.folder / name).glob("*.jsonl")), []
    with ThreadPoolExecutor(2) as pool:
        runs = [
            [pool.submit(simulated, traces, [*flags, "--half", "second", "--seed", seed + 1]) for seed in range(seeds)]
            for _, flags, seeds in cases
        ]
        for (case, _, _), seeded in zip(cases, runs, strict=True):
            for same in zip(*(run.result() for run in seeded), strict=True):
                row = same[0] | {key: fmean(each[key] for each in same) for key in MEASURES}
                label = row["label"].partition(",")[0]
                rows.append(cells(row | {"case": case, "label": label, "beyond_ceiling": round(row["beyond_ceiling"])}))
                print_json(rows[-1])
    print_table(rows, ({"A token, disk": "{case}"} if options.experiment == "disks" else {}) | COLUMNS)


if __name__ == "__main__":
    main()
