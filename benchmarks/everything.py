"""Run the benchmarks, and write their tables and plots into docs/performance.md.

    python -m benchmarks.everything [SECTION ...] [--data FOLDER]

FOLDER holds the public workloads: tau-bench/, claude-code/ and mooncake/. Without it their sections are skipped.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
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
    return bar_charts([row["router"] for row in rows], {"Tokens read, over the floor": read, "p95 latency": slow})


def overhead_plot(rows: Sequence[Row]) -> str:
    panels: dict[str, list[Bar]] = {}
    for row in rows:
        panels.setdefault(f"CPU a request: {row['workload']}", []).append(Bar(row["cpu_ms"], f"{row['cpu_ms']:.2f} ms"))
    return bar_charts([*dict.fromkeys(row["router"] for row in rows)], panels)


class Section(NamedTuple):
    command: str  # a module of this package and its arguments; {data} is the folder of workloads
    plot: Callable[[Sequence[Row]], str] | None = None


SECTIONS = {
    "overhead": Section("overhead", overhead_plot),
    "scale": Section("overhead --routers milepost --workloads huge crowd distinct"),
    "decisions": Section("decisions"),
    "load": Section("load"),
    "clients": Section("clients"),
    "one-server": Section("one_server"),
    "store": Section("store"),
    "templates": Section("templates"),
    "peers": Section(
        f"fleet {STORE} milepost smg smg-tuned vllm-router vllm-router-tuned round-robin --save-path", fleet_plot
    ),
    "models": Section(f"fleet {STORE} --save-path --models hybrid window attention --seeds 1 2 3"),
    "reworded": Section(f"fleet {STORE} --save-path --models hybrid window --reword-replies"),
    "budget": Section(f"fleet {STORE[:-1]} --prompt-cache-budget 16MiB' --save-path"),
    "default-flags": Section(f"fleet {STORE} milepost --save-path --default-flags"),
    "replicas": Section(f"fleet {STORE} --save-path --replicas 3"),
    "tenants": Section(f"fleet {STORE} milepost --save-path --tenants 0 2 4"),
    "routing": Section("fleet milepost --models hybrid window attention --seeds 1 2 3"),
    "other-models": Section("fleet smg-tuned --models window attention"),
    "large-cache": Section("fleet milepost smg-tuned --cache-ram 8192 --models hybrid window attention"),
    "same-answers": Section("same_answers --steps 60 --seeds 1 2"),
    "same-answers-old": Section("same_answers --steps 60 --seeds 1 --old"),
    "same-answers-replicas": Section("same_answers --steps 60 --seeds 1 --replicas 3"),
    "upgrade": Section("upgrade"),
    "faults": Section("faults"),
    "tau": Section("tau {data}/tau-bench"),
    "published": Section("published"),
    "branches": Section("branches"),
    "validation": Section("validation"),
    "agents": Section("traces {data} agents", trace_plot),
    "disks": Section("traces {data} disks"),
    "chat": Section("traces {data} chat"),
}


def measure(name: str, data: Path | None, progress: Progress) -> None:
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
            elif line.startswith("|") or (table and line.isspace()):
                table.append(line)
    if run.returncode or not table:
        raise SystemExit(f"{name} failed; the page keeps its earlier figures")
    shown = f"`python -m benchmarks.{section.command.replace('{data}', 'DATA')}`\n\n{''.join(table)}"
    if section.plot:
        (PAGE.parent / "images" / f"{name}.svg").write_text(section.plot(rows))
        shown += f"\n![The table above as bars](images/{name}.svg)\n"
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: shown, PAGE.read_text(), count=1))
    progress.update(task, total=1, completed=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {' '.join(SECTIONS)}")
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), metavar="FOLDER")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    with Progress("{task.description}", "{task.fields[rows]} results", TimeElapsedColumn()) as progress:
        for name in options.sections or SECTIONS:
            if options.data or "{data}" not in SECTIONS[name].command:
                measure(name, options.data, progress)
            else:
                progress.console.print(f"{name} needs --data, and is left as it is")


if __name__ == "__main__":
    main()
