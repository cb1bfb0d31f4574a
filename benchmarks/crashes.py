"""Kill `milepost run` with SIGKILL at every step of its store's work, damage what it saved, and check the next start.

    python -m benchmarks.crashes [--models hybrid ...] [--only kills] [--matching TEXT] [--every-time]

The steps are all the changes that the store makes to files while it starts, builds, saves, evicts, splits and stops. A
step that comes several times is killed at its first, middle or last time, which differs from model to model.
`--every-time` kills at each, and takes far longer. `rig.crashes` has the scene, and says what counts as a fault.
"""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.crashes import DAMAGES, TARGETS, Bench, Outcome
from rig.kill_points import KillPoint

KINDS = ("hybrid", "window", "attention")
COLUMNS = {
    "Model": "{model}",
    "Fault": "{fault}",
    "Trials": "{trials}",
    "Answers": "{answers}",
    "Largest difference": "{worst:.4f}",
    "Conversations resumed": "{resumed} of {conversations}",
    "Most of the budget": "{fullest:.0%}",
    "Trials that went wrong": "{failed}",
}


def kill_points(steps: Mapping[str, int], kind: str, *, every_time: bool) -> list[KillPoint]:
    points = []
    for index, (step, times) in enumerate(sorted(steps.items()), KINDS.index(kind)):
        if every_time:
            points += [KillPoint(step, time) for time in range(1, times + 1)]
        else:
            points.append(KillPoint(step, (1, (times + 1) // 2, times)[index % 3]))
    return points


def summary(kind: str, fault: str, outcomes: Sequence[Outcome]) -> Row:
    for outcome in outcomes:
        for message in outcome.faults if outcome.struck else ["it never came about", *outcome.faults]:
            print(f"{kind}, {outcome.name}: {message}", file=sys.stderr)
    struck = [outcome for outcome in outcomes if outcome.struck]
    row = {
        "model": kind,
        "fault": fault,
        "trials": len(struck),
        "answers": sum(outcome.answers for outcome in struck),
        "worst": max((outcome.worst for outcome in struck), default=0.0),
        "resumed": sum(outcome.resumed for outcome in struck),
        "conversations": 2 * len(struck),
        "fullest": max((outcome.fullest for outcome in struck), default=0.0),
        "failed": sum(bool(outcome.faults) for outcome in outcomes),
    }
    print_json(row)
    return row


async def sweep(kind: str, options: argparse.Namespace) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        async with Bench.prepared(kind, Path(folder)) as bench:
            if options.only != "damage":
                points = kill_points(bench.steps, kind, every_time=options.every_time)
                outcomes = [await bench.kill(point) for point in points if options.matching in point.step]
                rows.append(summary(kind, "kill -9", outcomes))
            if options.only != "kills":
                targets = [target for target in TARGETS if options.matching in target]
                outcomes = [await bench.damage(target, how) for target, how in product(targets, DAMAGES)]
                rows.append(summary(kind, "damage", outcomes))
    return rows


async def sweep_all(options: argparse.Namespace) -> list[Row]:
    return [row for rows in await asyncio.gather(*(sweep(kind, options) for kind in options.models)) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--only", choices=("kills", "damage"))
    parser.add_argument("--matching", default="", metavar="TEXT", help="only the steps and files whose names have it")
    parser.add_argument("--every-time", action="store_true")
    rows = asyncio.run(sweep_all(parser.parse_args()))
    print_table(rows, COLUMNS)
    sys.exit(any(row["failed"] for row in rows))


if __name__ == "__main__":
    main()
