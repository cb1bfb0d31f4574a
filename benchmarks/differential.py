"""Play seeded random days directly and through Milepost, and list each way in which Milepost did worse.

    python -m benchmarks.differential --seeds 200
    python -m benchmarks.differential --replay 17 --logs /tmp/days

A day has long and short requests on every route, streams, cancels, timeouts and retries, odd shapes and fields,
reloads, jumps of Milepost's wall clock, and restarts and crashes of the engine, which is a paced llama-server.
rig/differential/judge.py says what is demanded. The status is 1 if anything is found.
"""

import argparse
import asyncio
import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from benchmarks.report import Row, grouped, print_json, print_table
from rig.differential.day import Day
from rig.differential.drawing import draw_day
from rig.differential.judge import Kind, judge, own_prompt
from rig.differential.player import play_both
from rig.differential.record import Record
from rig.differential.waits import Timeline, prompt_sizes

COUNTS = ("days", "asks", "incidents", "served", "compared", *get_args(Kind))
COLUMNS = {
    "Milepost": "`{mode}`",
    "Days": "{days}",
    "Requests": "{asks:,}",
    "Incidents": "{incidents}",
    "Served directly": "{served:,}",
    "Prompts compared": "{compared:,}",
    "Failed": "{failed}",
    "Other prompt": "{other prompt}",
    "Other answer": "{other answer}",
    "Waited": "{waited}",
    "Tracebacks": "{traceback}",
}
STAGGER_SECONDS = 1.5  # between the first days' starts, which are what costs CPU


def summarise(day: Day, direct: Record, proxied: Record) -> Row:
    findings = judge(day, direct, proxied)
    served = [attempt for attempt in direct.attempts if attempt.outcome == "served"]
    return {
        "seed": day.seed,
        "mode": day.setup.mode,
        "asks": len(day.asks),
        "incidents": len(day.incidents),
        "seconds": {"direct": _seconds(direct), "milepost": _seconds(proxied)},
        "served": len(served),
        "compared": sum(bool(own_prompt(direct, attempt) and proxied.served(attempt.ask)) for attempt in served),
        "findings": [asdict(finding) for finding in findings],
    }


def _seconds(record: Record) -> float:
    spans = [attempt.span for attempt in record.attempts]
    return round(max(span.ended for span in spans) - min(span.began for span in spans), 1)


def totals(rows: Sequence[Row]) -> list[Row]:
    """Add up the days of each way of running Milepost."""
    table = []
    for mode, days in sorted(grouped(rows, "mode").items()):
        counts = Counter(finding["kind"] for day in days for finding in day["findings"])
        counts["days"] = len(days)
        for name in ("asks", "incidents", "served", "compared"):
            counts[name] = sum(day[name] for day in days)
        table.append({"mode": mode, **{name: counts[name] for name in COUNTS}})
    return table


def print_transcript(title: str, day: Day, record: Record) -> None:
    start = min(attempt.span.began for attempt in record.attempts)
    timeline = Timeline(day.setup, record, prompt_sizes(record))
    lines = [(outage, "the engine is down") for outage in record.outages]
    lines += [(task.span, f"  a slot has {task.prompt_tokens} tokens") for task in record.activity.tasks]
    for attempt in record.attempts:
        ask = day.asks[attempt.ask]
        text = f"ask {ask.number} {ask.path}: {attempt.outcome} {attempt.status or ''} {attempt.error[:150]}"
        if prompt := own_prompt(record, attempt):
            waited = max(0, timeline.wait(ask).with_room)
            text += f"; {prompt.tokens} tokens arrived at {prompt.arrived - start:.2f}; waited {waited:.1f} s"
        lines.append((attempt.span, text))
    print(f"\n{title}:")
    for span, text in sorted(lines):
        print(f"{span.began - start:6.2f} to {span.ended - start:6.2f}  {text}")


async def run_day(seed: int, options: argparse.Namespace, environment: Mapping[str, str]) -> Row:
    day = draw_day(seed)
    place: tempfile.TemporaryDirectory[str] | nullcontext[str]
    if options.logs:
        place = nullcontext(tempfile.mkdtemp(prefix=f"day-{seed}-", dir=options.logs.resolve()))
    else:
        place = tempfile.TemporaryDirectory(prefix="milepost-", ignore_cleanup_errors=True)
    with place as folder:
        direct, proxied = await play_both(day, Path(folder), environment)
        if options.logs:
            (Path(folder) / "day.json").write_text(json.dumps(asdict(day), indent=1))
    row = summarise(day, direct, proxied)
    if options.replay or (options.logs and row["findings"]):
        print(f"\nSeed {seed}: {day.setup}", *day.incidents, sep="\n")
        print_transcript("Directly", day, direct)
        print_transcript("Through Milepost", day, proxied)
    print_json(row)
    return row


async def run_days(seeds: Sequence[int], options: argparse.Namespace) -> list[Row]:
    environment = {}
    if options.source:
        source = options.source.resolve()
        environment["PYTHONPATH"] = f"{source / 'proxy'}:{source / 'tokenizers'}"
    waiting = iter(seeds)
    rows = []

    async def work(delay: float) -> None:
        await asyncio.sleep(delay)
        for seed in waiting:
            rows.append(await run_day(seed, options, environment))  # noqa: PERF401 - other workers append meanwhile

    async with asyncio.TaskGroup() as group:
        for worker in range(min(options.jobs, len(seeds))):
            group.create_task(work(worker * STAGGER_SECONDS))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=200, metavar="N", help="how many days (default: 200)")
    parser.add_argument("--first", type=int, default=1, metavar="SEED", help="the first of them (default: 1)")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="only these, each with its transcript")
    parser.add_argument("--jobs", type=int, default=10, help="days at once (default: 10)")
    parser.add_argument("--source", type=Path, metavar="DIR", help="test the Milepost of another checkout")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs here, and print faulty days in full")
    options = parser.parse_args()
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    seeds = options.replay or range(options.first, options.first + options.seeds)
    rows = asyncio.run(run_days(seeds, options))
    print_table(totals(rows), COLUMNS)
    # A day's timing differs from run to run, so a replay may not show a finding again.
    faulty = [f"--replay {row['seed']}: {json.dumps(row['findings'])}" for row in rows if row["findings"]]
    if faulty:
        raise SystemExit("\n".join(["Milepost did worse on these days:", *faulty]))


if __name__ == "__main__":
    main()
