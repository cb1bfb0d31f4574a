"""Run the benchmarks, and write their tables and plots into docs/performance.md.

    python -m benchmarks.everything [SECTION ...] [--data FOLDER]

FOLDER holds the public workloads: tau-bench/, claude-code/ and mooncake/. Without it their sections are skipped.
Sections that measure time run alone, and the others two at a time. Those that need vLLM or SGLang, and `desk`, which
needs 16 GB of memory, run only when named.

On the page, `<!-- SECTION -->` marks a section's place. The rest of that line, and a table below it, are rewritten.
"""

import argparse
import fcntl
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress, TimeElapsedColumn

from benchmarks.report import Row
from milepost.cli.simulate import plot as trace_plot
from milepost.sim.plot import Bar, bar_charts
from rig.tools import ROOT

PAGE = ROOT / "docs" / "performance.md"
STORE = "'milepost --steer store --checkpoint-dir {slots}'"


def fleet_plot(rows: Sequence[Row]) -> str:
    read = [Bar(row["read_over_floor"], f"{row['read_over_floor']:.2f}x") for row in rows]
    slow = [Bar(row["p95_s"], f"{row['p95_s']:.2f} s") for row in rows]
    return bar_charts([row["router"] for row in rows], {"Tokens prefilled, over the floor": read, "p95 latency": slow})


def overhead_plot(rows: Sequence[Row]) -> str:
    panels: dict[str, list[Bar]] = {}
    for row in rows:
        panels.setdefault(f"CPU a request: {row['workload']}", []).append(Bar(row["cpu_ms"], f"{row['cpu_ms']:.2f} ms"))
    return bar_charts([*dict.fromkeys(row["router"] for row in rows)], panels)


class Section(NamedTuple):
    command: str  # a module of this package and its arguments; {data} is the folder of workloads
    timed: bool = False  # its figures depend on the machine's speed, so nothing may run beside it
    plot: Callable[[Sequence[Row]], str] | None = None


ONLY_WHEN_NAMED = ("desk", "vllm-fitting", "vllm-overloaded", "sglang-fitting", "sglang-overloaded")
FITTING = "milepost smg smg-tuned vllm-router --at-once 7 --seeds 1 2 3"
OVERLOADED = "milepost smg-tuned --at-once 0 --seeds 1 2"
PEERS = "smg smg-tuned vllm-router vllm-router-tuned round-robin"
# Of those that are not timed the longest come first, so that both cores stay busy to the end.
SECTIONS = {
    "overhead": Section("overhead", timed=True, plot=overhead_plot),
    "scale": Section("overhead --routers milepost --workloads huge crowd", timed=True),
    "decisions": Section("decisions", timed=True),
    "load": Section("load", timed=True),
    "one-server": Section("one_server", timed=True),
    "store": Section("store", timed=True),
    "peers": Section(f"fleet {STORE} milepost {PEERS} --save-path", timed=True, plot=fleet_plot),
    "validation": Section("validation", timed=True),
    "failing-backend": Section("failing_backend", timed=True),
    "differential": Section("differential --seeds 200", timed=True),
    "vllm-fitting": Section(f"crowd {FITTING}", timed=True),
    "vllm-overloaded": Section(f"crowd {OVERLOADED}", timed=True),
    "sglang-fitting": Section(f"crowd {FITTING} --engine sglang", timed=True),
    "sglang-overloaded": Section(f"crowd {OVERLOADED} --engine sglang", timed=True),
    "desk": Section("desk --seeds 1 2 3", timed=True),
    "agents": Section("traces {data} agents", plot=trace_plot),
    "memory": Section("overhead --routers milepost --workloads distinct"),
    "conditions": Section("conditions"),
    "disks": Section("traces {data} disks"),
    "faults": Section("faults"),
    "branches": Section("branches"),
    "same-answers": Section("same_answers --steps 60 --seeds 1"),
    "tau": Section("tau {data}/tau-bench --models hybrid"),
    "clients": Section("clients"),
    "templates": Section("templates"),
    "agents-paged": Section("traces {data} agents-paged"),
    "sweep": Section("traces {data} sweep"),
    "appending": Section("traces appending"),
    "chat": Section("traces {data} chat"),
    "crashes": Section("crashes"),
    "pauses": Section("pauses"),
    "aider": Section("aider"),
    "upgrade": Section("upgrade"),
    "published": Section("published"),
    "files": Section("files_executed"),
}


def shown(command: str, table: Sequence[str]) -> str:
    """Write a command and its table for the page. A table of one row becomes a sentence."""
    quoted = f"`python -m benchmarks.{command.replace('{data}', 'DATA')}`"
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    if len(rows) > 1:
        return f"{quoted}\n\n{''.join(table)}"
    pairs = [f"{heading}: **{cell}**" for heading, cell in zip(headings, rows[0], strict=True)]
    return f"{quoted} gives: {'; '.join(pairs)}.\n"


def rewrite(name: str, text: str) -> None:
    marked = re.compile(rf"(?<=<!-- {name} -->).*\n(\n(\|.*\n)+)?")
    with PAGE.open("r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)  # another section may end at the same moment
        rewritten = marked.sub(lambda _: text, page.read(), count=1)
        page.seek(0)
        page.write(rewritten)
        page.truncate()


def measure(name: str, data: Path | None, progress: Progress) -> bool:
    """Run one section and put its results on the page. Return whether it succeeded."""
    section, table, rows = SECTIONS[name], list[str](), list[Row]()
    module, *arguments = (word.replace("{data}", str(data)) for word in shlex.split(section.command))
    task = progress.add_task(name, total=None, rows=0)
    with subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as run:
        for line in run.stdout or ():
            if line.startswith("{"):
                rows.append(json.loads(line))
                progress.update(task, rows=len(rows))
            elif line.startswith("|"):
                table.append(line)
    progress.update(task, total=1, completed=1)
    if run.returncode or not table:
        return False
    rewrite(name, shown(section.command, table))
    if section.plot:
        (PAGE.parent / "images" / f"{name}.svg").write_text(section.plot(rows))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all but desk, vllm-* and sglang-*")
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), metavar="FOLDER")
    parser.add_argument("--list", action="store_true", help="only list the sections")
    options = parser.parse_args()
    if options.list:
        for name, section in SECTIONS.items():
            print(f"{name:13} {'alone' if section.timed else 'paired':7} {section.command}")
        return
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    names = []
    for name in options.sections or [name for name in SECTIONS if name not in ONLY_WHEN_NAMED]:
        if options.data or "{data}" not in SECTIONS[name].command:
            names.append(name)
        else:
            print(f"{name} needs --data, and is left as it is")
    with Progress("{task.description}", "{task.fields[rows]} results", TimeElapsedColumn()) as progress:
        succeeded = {name: measure(name, options.data, progress) for name in names if SECTIONS[name].timed}
        paired = [name for name in names if not SECTIONS[name].timed]
        with ThreadPoolExecutor(2) as pool:
            results = pool.map(lambda name: measure(name, options.data, progress), paired)
            succeeded.update(zip(paired, results, strict=True))
    if failed := [name for name in names if not succeeded[name]]:
        raise SystemExit(f"these failed, and the page keeps their earlier figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()
