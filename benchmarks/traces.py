"""Public traces through `milepost simulate`, on the halves that were not used for tuning. All of it is simulated.

    python -m benchmarks.traces FOLDER agents|agents-paged|sweep|disks|chat
    python -m benchmarks.traces appending

FOLDER holds claude-code/*.jsonl (Callan Fox's kv-cache-tester recordings) and mooncake/*.jsonl (Mooncake's
conversation trace, by Moonshot AI and Tsinghua University). Figures are means over seeded starting times.
`appending` makes its own trace.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from benchmarks.report import Row, print_json, print_table
from milepost.cli.simulate import COLUMNS, cells
from milepost.sim.engines import Machine
from milepost.sim.trace import Request, half, read_trace, staggered
from rig.appending_agents import SPREAD_SECONDS, write_trace
from rig.servers import MILEPOST, Argument

Case = tuple[str, list[Argument], int]  # its name, its flags and its number of seeds

SEEDS = 9
SWEEP_COPIES, SWEEP_SPREAD = 2, 600
MEASURES = ("reuse", "beyond_ceiling", "mean_first_token", "p95_first_token", "per_output_token", "written_per_hour")


def agents(backends: int) -> list[Argument]:
    """The simulator's default machine, with 64 GiB of disk and a quarter of the recordings for each backend."""
    store: list[Argument] = ["--prompt-cache-budget", f"{64 * backends}GiB", "--prompt-cache-entries", 32 * backends]
    return ["--backends", backends, "--copies", backends // 4, *store]


def disk(size: str, speed: str, routers: str) -> list[Argument]:
    return [*agents(4), "--token-bytes", size, "--disk", speed, "--routers", routers]


def paged(backends: int, cache: Argument, *more: Argument) -> list[Argument]:
    return [
        "--engine",
        "paged",
        "--backends",
        backends,
        "--prefill",
        12_000,
        "--decode",
        50,
        "--cache-ram",
        cache,
        *more,
    ]


def sweep(traces: Sequence[Path]) -> list[Case]:
    """Size two paged backends so that the live conversations' peak is from half to four times what they hold."""
    requests = staggered(half(read_trace(traces), "second"), SWEEP_COPIES, SWEEP_SPREAD)
    peak_bytes = peak_live_tokens(requests) * Machine().token_bytes
    flags: list[Argument] = ["--copies", SWEEP_COPIES, "--spread", SWEEP_SPREAD, "--routers", "hints"]
    return [
        (
            f"{load:g}, {f'{wait} s' if wait else 'off'}",
            paged(2, round(peak_bytes / load / 2), *flags, "--admission-wait", wait),
            3 if load <= 1 else 1,  # an overloaded fleet takes long to simulate
        )
        for load in (0.5, 1, 2, 4)
        for wait in ((0, 15) if load <= 1 else (0, 15, 60))
    ]


def peak_live_tokens(requests: Sequence[Request]) -> int:
    """Find the most tokens, at the recorded times, of conversations whose next turn is at most a minute away."""
    changes = []
    for request in requests:
        if (before := request.after) and request.at - before.at <= 60:
            changes += [(before.at, before.prompt.tokens), (request.at, -before.prompt.tokens)]
    return max(accumulate(tokens for _, tokens in sorted(changes)))


# Routing alone uses no disk, and `agents` has the figures for 20 kB at 3 GB/s.
DISKS = [("20kB", "0.5GB", "store"), ("260kB", "3GB", "hints,store"), ("260kB", "0.5GB", "store")]
PEERS: list[Argument] = ["--routers", "sticky,smg,lmetric,hints"]
APPENDING: list[Argument] = ["--backends", 2, "--spread", SPREAD_SECONDS, "--routers", "sticky,smg,hints,store"]
CASES: dict[str, list[Case]] = {
    "agents": [("", agents(4), SEEDS), ("", [*agents(16), "--routers", "smg,lmetric,hints,store"], 1)],
    "agents-paged": [("", paged(4, "10GB", *PEERS), SEEDS)],
    "disks": [(f"{size}, {speed}/s", disk(size, speed, routers), SEEDS) for size, speed, routers in DISKS],
    "appending": [("", APPENDING, SEEDS)],
    "chat": [("", paged(8, "20GB"), 1)],
}
CASE_TITLES = {"disks": "A token, disk", "sweep": "Load / capacity, admission"}


def simulated(traces: Sequence[Path], flags: Sequence[Argument]) -> list[Row]:
    command = [*map(str, (MILEPOST, "simulate", *traces, *flags, "--json"))]
    rows: list[Row] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"]
    return rows


def measure(traces: Sequence[Path], cases: Sequence[Case], *more: Argument) -> list[Row]:
    """Return a row for each case and router, with its means over the seeds."""
    rows = []
    with ThreadPoolExecutor(2) as pool:
        runs = [
            [pool.submit(simulated, traces, [*flags, *more, "--seed", seed + 1]) for seed in range(seeds)]
            for _, flags, seeds in cases
        ]
        for (case, _, _), seeded in zip(cases, runs, strict=True):
            for same in zip(*(run.result() for run in seeded), strict=True):
                row = same[0] | {key: fmean(result[key] for result in same) for key in MEASURES}
                label = row["label"].partition(",")[0]
                rows.append(cells(row | {"case": case, "label": label, "beyond_ceiling": round(row["beyond_ceiling"])}))
                print_json(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("experiment", choices=[*CASES, "sweep"])
    options = parser.parse_args()
    if options.experiment == "appending":
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            rows = measure([write_trace(Path(folder))], CASES["appending"])
    elif options.folder:
        name = "mooncake" if options.experiment == "chat" else "claude-code"
        traces = sorted((options.folder / name).glob("*.jsonl"))
        rows = measure(traces, CASES.get(options.experiment) or sweep(traces), "--half", "second")
    else:
        parser.error(f"{options.experiment} needs the folder of the public traces")
    print_table(rows, ({title: "{case}"} if (title := CASE_TITLES.get(options.experiment)) else {}) | COLUMNS)


if __name__ == "__main__":
    main()
