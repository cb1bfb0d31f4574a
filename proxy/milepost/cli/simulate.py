"""`milepost simulate` replays a trace on simulated fleets, and compares routers, policies and budgets."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from milepost.cli.flags import read_flags
from milepost.config import Settings, kinds
from milepost.config.errors import ConfigError
from milepost.config.kinds import SIZE, choice, integer, show_size
from milepost.config.option import Option, Source
from milepost.sim.clock import in_virtual_time
from milepost.sim.engines import Machine
from milepost.sim.plot import Bar, bar_charts
from milepost.sim.replay import ROUTERS, STEERING, Contender, Result, least_prefill, replay
from milepost.sim.trace import half, read_trace, staggered
from milepost.store.limits import StoreLimits

SIZE_OR_ZERO = kinds.Kind("SIZE", lambda raw: 0 if raw == "0" else kinds.read_size(raw), show_size)
OPTIONS = (
    Option("backends", integer(1, 1024), "fleet sizes to compare (default: 4)", many=True),
    Option("routers", choice(ROUTERS), "baselines, and levels of --steer (default: all but off)", many=True),
    Option("prompt-cache-policy", kinds.POLICY, "policies to compare", many=True),
    Option("prompt-cache-budget", SIZE, "budgets to compare, for the whole fleet", many=True),
    Option("prompt-cache", integer(0), "saved checkpoints in a chain"),
    Option("prompt-cache-every", integer(0), "tokens between them (default: 1/16 of the context, up to 8192)"),
    Option("prompt-cache-entries", integer(1), "conversations with saved checkpoints"),
    Option("prompt-cache-writes", SIZE, "the most that one backend may save in an hour (default: 400 GB a day in all)"),
    Option(
        "engine", choice(("hybrid", "attention", "paged")), "llama.cpp with either kind of model, or a paged server"
    ),
    Option("admission-wait", kinds.SECONDS_OR_ZERO, "the longest wait for room in a full cache; 0 is no admission"),
    Option("slots", integer(1, 256), "of each llama.cpp server"),
    Option("context", integer(16), "tokens in a slot; longer requests are left out"),
    Option("prefill", kinds.RATE, "tokens prefilled a second"),
    Option("decode", kinds.RATE, "tokens generated a second, for each request"),
    Option("token-bytes", SIZE, "of cache for each token"),
    Option("checkpoint-bytes", SIZE, "of each checkpoint of a hybrid model"),
    Option("cache-ram", SIZE_OR_ZERO, "llama.cpp's prompt cache, or a paged server's whole cache"),
    Option("disk", SIZE, "saved or restored in a second"),
    Option("copies", integer(1, 1000), "play the trace this many times at once"),
    Option("spread", kinds.SECONDS_OR_ZERO, "the time over which recordings and copies start"),
    Option("seed", integer(0), "of those starts"),
    Option("in-flight", integer(0), "ignore the trace's times, and keep this many requests running"),
    Option("half", choice(("first", "second")), "use one half of the trace"),
    Option("json", kinds.BOOLEAN, "print JSON instead of a table"),
    Option("plot", kinds.FILE, "also draw the results in this SVG file"),
)
RULES = StoreLimits()
DEFAULTS: dict[str, Any] = asdict(Machine()) | {
    "admission_wait": Settings().admission_wait,
    "copies": 1,
    "spread": 1800,
    "seed": 1,
    "prompt_cache": RULES.capacity,
    "prompt_cache_entries": RULES.entries,
    "prompt_cache_writes": RULES.writes,
}
LISTS = {
    "backends": (4,),
    "routers": tuple(name for name in ROUTERS if name != "off"),
    "prompt_cache_policy": (RULES.policy,),
    "prompt_cache_budget": (RULES.budget,),
}
COLUMNS = {
    "Backends": "{backends}",
    "Router": "{label}",
    "Reuse": "{reuse:.1%}",
    "Read beyond the ceiling": "{beyond_ceiling:,}",
    "First token, mean": "{mean_first_token:.2f} s",
    "p95": "{p95_first_token:.2f} s",
    "Output token": "{output_ms:.1f} ms",
    "Written, busiest hour": "{written_gb:,.0f} GB",
}


def run(arguments: Sequence[str]) -> int:
    paths = [Path(word) for word in takewhile(lambda word: not word.startswith("-"), arguments)]
    chosen = _read(arguments[len(paths) :])
    if not paths:
        raise ConfigError("name a trace first, as in: milepost simulate trace.jsonl --backends 2,4")
    machine = Machine(**{each.name: chosen[each.name] for each in fields(Machine)})
    requests = read_trace(paths)
    requests = half(requests, chosen["half"]) if "half" in chosen else requests
    fitting = [request for request in requests if request.prompt.tokens < machine.context]
    if not fitting:
        raise ConfigError("no request of the trace fits in --context")
    played = staggered(fitting, chosen["copies"], chosen["spread"], chosen["seed"])
    tokens, least = sum(request.prompt.tokens for request in played), least_prefill(played)
    contenders, rows = _contenders(chosen, machine), []
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        advance = partial(progress.advance, progress.add_task("Simulating", total=len(contenders) * len(played)))
        for contender in contenders:
            work = replay(played, machine, contender, in_flight=chosen.get("in_flight", 0), on_reply=advance)
            rows.append(_row(contender, in_virtual_time(work), tokens=tokens, least=least))
    report: dict[str, Any] = {"simulated": True, "requests": len(played), "too_long": len(requests) - len(fitting)}
    report |= {"prompt_tokens": tokens, "ceiling": 1 - least / tokens, "machine": asdict(machine), "results": rows}
    if chosen.get("json"):
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if path := chosen.get("plot"):
        try:
            path.write_text(plot(rows))
        except OSError as error:
            raise ConfigError(f"--plot: cannot write {path}: {error.strerror}") from None
    return 0


def plot(rows: Sequence[dict[str, Any]]) -> str:
    beyond = [Bar(row["beyond_ceiling"], f"{row['beyond_ceiling'] / 1e6:.2f} M") for row in rows]
    waits = [Bar(row["p95_first_token"], f"{row['p95_first_token']:.2f} s") for row in rows]
    panels = {"Tokens read beyond the ceiling (simulated)": beyond, "p95 time to first token (simulated)": waits}
    return bar_charts([f"{row['backends']}: {row['label']}" for row in rows], panels)


def _read(arguments: Sequence[str]) -> dict[str, Any]:
    given = read_flags(
        arguments,
        [replace(option, default=DEFAULTS.get(option.field)) for option in OPTIONS],
        prog="milepost simulate",
        usage="%(prog)s TRACE [TRACE ...] [FLAG ...]",
        description="Replay a trace on simulated fleets. Flags that compare take lists, such as --backends 2,4,8.",
    )
    lists = {key: ",".join(value).split(",") for key, value in given.items() if isinstance(value, list)}
    flags = Source(given | lists, lambda option: option.flag, [])
    return DEFAULTS | LISTS | {option.field: flags.read(option) for option in OPTIONS if option.key in given}


def _contenders(chosen: dict[str, Any], machine: Machine) -> list[Contender]:
    limits: dict[str, Any] = {name: chosen.get(f"prompt_cache_{name}") for name in ("every", "entries", "writes")}
    rules = replace(RULES, capacity=chosen["prompt_cache"], **limits)
    variants = product(chosen["prompt_cache_policy"], chosen["prompt_cache_budget"])
    stores = [replace(rules, policy=policy, budget=budget) for policy, budget in variants]
    routers = chosen["routers"]
    if machine.engine == "paged":  # it has nothing to steer
        routers = dict.fromkeys("hints" if name in STEERING else name for name in routers)
    return [
        Contender(router, backends, rules, chosen["admission_wait"])
        for backends, router in product(chosen["backends"], routers)
        for rules in (stores if router == "store" else [RULES])
    ]


def _row(contender: Contender, result: Result, *, tokens: int, least: int) -> dict[str, Any]:
    limits, label = (
        contender.limits,
        f"Milepost {contender.router}" if contender.router in STEERING else contender.router,
    )
    store = {"policy": limits.policy, "budget": limits.budget} if contender.router == "store" else {}
    return {
        "backends": contender.backends,
        "router": contender.router,
        "label": label + (f", {limits.policy}, {show_size(limits.budget)}" if store else ""),
        **store,
        **asdict(result),
        "reuse": 1 - result.read / tokens,
        "beyond_ceiling": result.read - least,
    }


def cells(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row, with the figures that COLUMNS shows in other units."""
    return row | {"output_ms": 1000 * row["per_output_token"], "written_gb": row["written_per_hour"] / 1e9}


def _show(report: dict[str, Any]) -> None:
    console = Console(highlight=False)
    left_out = f" {report['too_long']:,} that exceed --context are left out." if report["too_long"] else ""
    console.print(
        f"Simulated: {report['requests']:,} requests, {report['prompt_tokens']:,} prompt tokens.{left_out}\n"
        f"The ceiling, with one cache that never evicts, is {report['ceiling']:.1%} reuse."
    )
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    for heading in COLUMNS:  # narrow headings leave 80 columns room for the routers' names, which alone may wrap
        is_figure = heading != "Router"
        justify: JustifyMethod = "right" if is_figure else "left"
        table.add_column(textwrap.fill(heading, 8), justify=justify, no_wrap=is_figure, overflow="fold")
    for row in report["results"]:
        style = "bold" if row["router"] in STEERING else ""
        table.add_row(*(shape.format(**cells(row)) for shape in COLUMNS.values()), style=style)
    console.print(table)
