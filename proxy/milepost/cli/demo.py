"""`milepost demo`: the real proxy in front of simulated engines, beside round robin."""

import json
import shlex
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

import uvloop
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Column, Table

from milepost import logs
from milepost.app import serving
from milepost.cli.flags import ADMIN_KEY, admin_key, read_flags
from milepost.cli.running import binding, stop_signal
from milepost.config import BackendSettings, Settings
from milepost.config.backend_url import default_name
from milepost.config.kinds import BOOLEAN, integer, text
from milepost.config.option import Option, Source
from milepost.sim import LlamaEngine, PagedCache, PlainEngine, SlotCache
from milepost.sim.model import Speed
from milepost.sim.workload import Workload

KEEP = Option("keep", BOOLEAN, "leave the proxy serving afterwards, until Ctrl-C")
PORT = Option("port", integer(0, 65535), "the proxy's port (default: a free one)")
HOST = Option("host", text("ADDRESS"), "the address to listen on (default: 127.0.0.1)")

WORKLOAD = Workload()
MODEL = "sim"
ENGINES, SLOTS = 2, 4
SPEED = Speed(prefill=25_000, decode=2_000)


class Result(NamedTuple):
    tokens_read: int
    seconds: float


def run(arguments: Sequence[str]) -> int:
    description = "Play a short agent workload on simulated engines, through Milepost and by round robin."
    given = read_flags(arguments, (KEEP, HOST, PORT, ADMIN_KEY), {}, prog="milepost demo", description=description)
    flags = Source({"keep": False, "host": "127.0.0.1", "port": 0} | given, lambda option: option.flag, [])
    logs.configure("warning", "console")
    settings = Settings((), flags.read(HOST), flags.read(PORT), admin_key=admin_key(flags))
    uvloop.run(_demo(flags.read(KEEP), settings))
    return 0


async def _demo(keep: bool, settings: Settings) -> None:
    console = Console(highlight=False)
    async with AsyncExitStack() as stack:
        ours, theirs = await _fleet(stack), await _fleet(stack)
        ideal = await stack.enter_async_context(PlainEngine(PagedCache(block_size=1), name=MODEL))
        backends = tuple(BackendSettings(engine.url, default_name(engine.url), cache_ram=0) for engine in ours)
        settings = replace(settings, backends=backends)
        with binding(settings):
            proxy = await stack.enter_async_context(serving(settings))
        await proxy.ready()

        console.print(
            f"{WORKLOAD.agents} coding agents, {WORKLOAD.turns} turns each, with side requests, retries and edits,\n"
            f"on {ENGINES} simulated llama.cpp servers (hybrid model, {SLOTS} slots each, no prompt cache).\n"
        )
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "requests")
        with Progress(*columns, console=console) as progress:
            rotated = await _play("Round robin", [engine.url for engine in theirs], theirs, progress)
            routed = await _play("Milepost", [proxy.url], ours, progress)
            floor = await _play("Floor", [ideal.url], [ideal], progress)
        _report(console, rotated, routed, floor.tokens_read)

        if keep:
            stop = stop_signal()
            logs.configure("info", "auto")
            console.print(_invitation(proxy.url), soft_wrap=True, markup=False)
            await stop.wait()


async def _fleet(stack: AsyncExitStack) -> list[LlamaEngine]:
    engines = [LlamaEngine(SlotCache(SLOTS, hybrid=True), speed=SPEED, name=MODEL) for _ in range(ENGINES)]
    return [await stack.enter_async_context(engine) for engine in engines]


async def _play(label: str, urls: list[str], engines: Sequence[PlainEngine], progress: Progress) -> Result:
    bar = progress.add_task(label, total=sum(map(len, WORKLOAD.scripts())))
    started = time.monotonic()
    await WORKLOAD.play(urls, MODEL, on_reply=lambda: progress.advance(bar))
    return Result(sum(engine.tokens_read for engine in engines), time.monotonic() - started)


def _report(console: Console, rotated: Result, routed: Result, floor: int) -> None:
    figures = (Column(heading, justify="right") for heading in ("Tokens read", "Over floor", "Seconds"))
    table = Table("Simulated", *figures, box=box.SIMPLE_HEAD)
    for label, (read, seconds), style in (("Round robin", rotated, ""), ("Milepost", routed, "bold green")):
        table.add_row(label, f"{read:,}", f"{read / floor:.1f}x", f"{seconds:.1f}", style=style)
    table.add_row("Floor", f"{floor:,}", "1.0x", "", style="dim")
    console.print(table)
    console.print("The proxy is real; the counts are the simulated engines' own.")
    console.print("The floor is what one engine with unbounded memory reads.")


def _invitation(url: str) -> str:
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        f"\nServing on {url} until Ctrl-C. The dashboard is at {url}/admin/\n"
        "Send this twice and watch the x-milepost-* headers:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )
