"""`milepost simulate` replays a trace on simulated fleets, to compare routers and store limits."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from milepost.cli.flags import flag_source, read_flags
from milepost.config import Settings, kinds
from milepost.config.errors import ConfigError
from milepost.config.kinds import SIZE, choice, integer, show_size
from milepost.config.option import Option
from milepost.sim.clock import in_virtual_time
from milepost.sim.engines import Machine
from milepost.sim.plot import Bar, bar_charts
from milepost.sim.replay import ROUTERS, STEERING, Contender, Result, least_prefill, replay
from milepost.sim.trace import Request, half, read_trace, staggered
from milepost.store.limits import StoreLimits

Choices = dict[str, Any]  # the value of each option, by its field's name
Row = dict[str, Any]  # one contender's results, as --json prints them


def _read_size_or_zero(raw: object) -> int:
    if raw == "0":
        return 0
    return kinds.read_size(raw)


SIZE_OR_ZERO = kinds.Kind("SIZE", _read_size_or_zero, show_size)
OPTIONS = (
    Option("backends", integer(1, 1024), "fleet sizes to compare (default: 4)", many=True),
    Option(
        "routers",
        choice(ROUTERS),
        "baselines, and levels of --steer (default: all but off)",
        many=True,
    ),
    Option("prompt-cache-policy", kinds.POLICY, "policies to compare", many=True),
    Option("prompt-cache-budget", SIZE, "budgets to compare, for the whole fleet", many=True),
    Option("prompt-cache", integer(0), "saved checkpoints in a chain"),
    Option(
        "prompt-cache-every",
        integer(0),
        "tokens between them (default: 1/16 of the context, up to 8192)",
    ),
    Option("prompt-cache-entries", integer(1), "conversations with saved checkpoints"),
    Option(
        "prompt-cache-writes",
        SIZE,
        "the most that one backend may save in an hour (default: 400 GB a day in all)",
    ),
    Option(
        "engine",
        choice(("hybrid", "attention", "paged")),
        "llama.cpp with either kind of model, or a paged server",
    ),
    Option(
        "admission-wait",
        kinds.SECONDS_OR_ZERO,
        "the longest wait for room in a full cache; 0 is no admission",
    ),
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
    Option(
        "in-flight",
        integer(0),
        "ignore the trace's times, and keep this many requests running",
    ),
    Option("half", choice(("first", "second")), "use one half of the trace"),
    Option("json", kinds.BOOLEAN, "print JSON instead of a table"),
    Option("plot", kinds.FILE, "also draw the results in this SVG file"),
)
DEFAULT_LIMITS = StoreLimits()
DEFAULTS: dict[str, Any] = asdict(Machine()) | {
    "admission_wait": Settings().admission_wait,
    "copies": 1,
    "spread": 1800,
    "seed": 1,
    "prompt_cache": DEFAULT_LIMITS.capacity,
    "prompt_cache_entries": DEFAULT_LIMITS.entries,
    "prompt_cache_writes": DEFAULT_LIMITS.writes,
}
LIST_DEFAULTS = {
    "backends": (4,),
    "routers": tuple(name for name in ROUTERS if name != "off"),
    "prompt_cache_policy": (DEFAULT_LIMITS.policy,),
    "prompt_cache_budget": (DEFAULT_LIMITS.budget,),
}
# The table's headings, each with the format of its cells.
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
    """Run the command, and return its exit status. The traces come before the first flag."""
    paths = [Path(word) for word in takewhile(lambda word: not word.startswith("-"), arguments)]
    chosen = _read_choices(arguments[len(paths) :])
    if not paths:
        example = "milepost simulate trace.jsonl --backends 2,4"
        raise ConfigError(f"name a trace first, as in: {example}")
    machine = Machine(**{field.name: chosen[field.name] for field in fields(Machine)})

    requests = read_trace(paths)
    if "half" in chosen:
        requests = half(requests, chosen["half"])
    fitting = [request for request in requests if request.prompt.tokens < machine.context]
    if not fitting:
        raise ConfigError("no request of the trace fits in --context")
    played = staggered(fitting, chosen["copies"], chosen["spread"], chosen["seed"])

    tokens = sum(request.prompt.tokens for request in played)
    min_prefill = least_prefill(played)
    rows = [
        _row(contender, result, tokens=tokens, min_prefill=min_prefill)
        for contender, result in _replay_all(played, machine, chosen)
    ]
    report = {
        "simulated": True,
        "requests": len(played),
        "too_long": len(requests) - len(fitting),
        "prompt_tokens": tokens,
        "ceiling": 1 - min_prefill / tokens,
        "machine": asdict(machine),
        "results": rows,
    }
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


def plot(rows: Sequence[Row]) -> str:
    """Return an SVG with two bar charts of the results: tokens read, and time to first token."""
    labels = [f"{row['backends']}: {row['label']}" for row in rows]
    beyond = [Bar(row["beyond_ceiling"], f"{row['beyond_ceiling'] / 1e6:.2f} M") for row in rows]
    waits = [Bar(row["p95_first_token"], f"{row['p95_first_token']:.2f} s") for row in rows]
    panels = {
        "Tokens read beyond the ceiling (simulated)": beyond,
        "p95 time to first token (simulated)": waits,
    }
    return bar_charts(labels, panels)


def cells(row: Row) -> Row:
    """Return a row, with the figures added that `COLUMNS` shows in other units."""
    return row | {
        "output_ms": 1000 * row["per_output_token"],
        "written_gb": row["written_per_hour"] / 1e9,
    }


def _read_choices(arguments: Sequence[str]) -> Choices:
    """Return the options' values. One with neither a flag nor a default is left out."""
    purpose = "Replay a trace on simulated fleets."
    given = read_flags(
        arguments,
        [replace(option, default=DEFAULTS.get(option.field)) for option in OPTIONS],
        prog="milepost simulate",
        usage="%(prog)s TRACE [TRACE ...] [FLAG ...]",
        description=f"{purpose} Flags that compare take lists, such as --backends 2,4,8.",
    )
    for key, value in given.items():
        if isinstance(value, list):  # a flag may be repeated, and each may have commas
            given[key] = ",".join(value).split(",")
    flags = flag_source(given)
    from_flags = {option.field: flags.read(option) for option in OPTIONS if option.key in given}
    return DEFAULTS | LIST_DEFAULTS | from_flags


def _replay_all(
    requests: Sequence[Request],
    machine: Machine,
    chosen: Choices,
) -> list[tuple[Contender, Result]]:
    """Replay the requests for each contender, with a progress bar if stderr is a terminal."""
    contenders = _contenders(chosen, machine)
    in_flight = chosen.get("in_flight", 0)
    console = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    results = []
    with progress:
        bar = progress.add_task("Simulating", total=len(contenders) * len(requests))
        advance = partial(progress.advance, bar)
        for contender in contenders:
            work = replay(requests, machine, contender, in_flight=in_flight, on_reply=advance)
            results.append((contender, in_virtual_time(work)))
    return results


def _contenders(chosen: Choices, machine: Machine) -> list[Contender]:
    """List each router on each size of fleet, and the store once for each policy and budget."""
    routers = chosen["routers"]
    if machine.engine == "paged":
        routers = _without_steering(routers)
    admission_wait = chosen["admission_wait"]
    contenders = []
    for backends, router in product(chosen["backends"], routers):
        variants = [DEFAULT_LIMITS]
        if router == "store":
            variants = _store_variants(chosen)
        contenders += [Contender(router, backends, limits, admission_wait) for limits in variants]
    return contenders


def _without_steering(routers: Sequence[str]) -> list[str]:
    """Put one `hints` in place of the levels of --steer, for a server with nothing to steer."""
    kept = []
    for router in routers:
        if router in STEERING:
            router = "hints"
        if router not in kept:
            kept.append(router)
    return kept


def _store_variants(chosen: Choices) -> list[StoreLimits]:
    """List the store's limits for each pair of a policy and a budget."""
    common = replace(
        DEFAULT_LIMITS,
        capacity=chosen["prompt_cache"],
        every=chosen.get("prompt_cache_every"),
        entries=chosen["prompt_cache_entries"],
        writes=chosen["prompt_cache_writes"],
    )
    pairs = product(chosen["prompt_cache_policy"], chosen["prompt_cache_budget"])
    return [replace(common, policy=policy, budget=budget) for policy, budget in pairs]


def _row(contender: Contender, result: Result, *, tokens: int, min_prefill: int) -> Row:
    """Return a contender's results, for a trace with this many prompt `tokens`."""
    row: Row = {
        "backends": contender.backends,
        "router": contender.router,
        "label": contender.router,
    }
    if contender.router in STEERING:
        row["label"] = f"Milepost {contender.router}"
    if contender.router == "store":
        limits = contender.limits
        row["label"] += f", {limits.policy}, {show_size(limits.budget)}"
        row["policy"] = limits.policy
        row["budget"] = limits.budget
    row |= asdict(result)
    row["reuse"] = 1 - result.read / tokens
    row["beyond_ceiling"] = result.read - min_prefill
    return row


def _show(report: dict[str, Any]) -> None:
    """Print a report as a summary and a table, in which Milepost's own rows are bold."""
    console = Console(highlight=False)
    size = f"Simulated: {report['requests']:,} requests, {report['prompt_tokens']:,} prompt tokens."
    if report["too_long"]:
        size += f" {report['too_long']:,} that exceed --context are left out."
    ceiling = f"The ceiling, with one cache that never evicts, is {report['ceiling']:.1%} reuse."
    console.print(f"{size}\n{ceiling}")

    table = Table(box=box.SIMPLE_HEAD, padding=0)
    for heading in COLUMNS:
        # Narrow headings leave room in 80 columns for the routers' names, which alone may wrap.
        narrow_heading = textwrap.fill(heading, 8)
        if heading == "Router":
            table.add_column(narrow_heading, overflow="fold")
        else:
            table.add_column(narrow_heading, justify="right", no_wrap=True, overflow="fold")
    for row in report["results"]:
        style = ""
        if row["router"] in STEERING:
            style = "bold"
        values = cells(row)
        table.add_row(*(template.format(**values) for template in COLUMNS.values()), style=style)
    console.print(table)
