"""`milepost demo` runs the real proxy in front of simulated engines, beside round robin."""

import json
import math
import shlex
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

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
from milepost.sim.block_pool import BlockPool, block_hashes
from milepost.sim.model import REPLY, apply_template, as_prompt, tokenize
from milepost.sim.server import LlamaServer
from milepost.sim.slot_cache import SlotCache
from milepost.sim.workload import Workload

KEEP = Option("keep", BOOLEAN, "leave the proxy serving afterwards, until Ctrl-C")
PORT = Option("port", integer(0, 65535), "the proxy's port (default: a free one)")
HOST = Option("host", text("ADDRESS"), "the address to listen on (default: 127.0.0.1)")

WORKLOAD = Workload()
MODEL = "sim"
ENGINES, SLOTS = 2, 4


def run(arguments: Sequence[str]) -> int:
    description = "Play a short agent workload on simulated engines, through Milepost and by round robin."
    given = read_flags(arguments, (KEEP, HOST, PORT, ADMIN_KEY), prog="milepost demo", description=description)
    flags = Source({"keep": False, "host": "127.0.0.1", "port": 0} | given, lambda option: option.flag, [])
    logs.configure("warning", "console")
    settings = Settings((), flags.read(HOST), flags.read(PORT), admin_key=admin_key(flags))
    uvloop.run(_demo(flags.read(KEEP), settings))
    return 0


async def _demo(keep: bool, settings: Settings) -> None:
    console = Console(highlight=False)
    async with AsyncExitStack() as stack:
        ours, theirs = await _fleet(stack), await _fleet(stack)
        backends = tuple(BackendSettings(url, default_name(url), options={"cache_ram": 0}) for url in ours)
        settings = replace(settings, backends=backends)
        with binding(settings):
            proxy = await stack.enter_async_context(serving(settings))
        await proxy.ready()

        console.print(
            f"{WORKLOAD.agents} coding agents, {WORKLOAD.turns} turns each, with side requests, retries and edits,\n"
            f"on {ENGINES} simulated llama.cpp servers (hybrid model, {SLOTS} slots each, no prompt cache).\n"
        )
        figures = (Column(heading, justify="right") for heading in ("Prefill tokens", "Over floor", "Seconds"))
        table, floor = Table("Simulated", *figures, box=box.SIMPLE_HEAD), _floor()
        with Progress("{task.description}", BarColumn(), MofNCompleteColumn(), "requests", console=console) as progress:
            for label, urls, fleet in (("Round robin", list(theirs), theirs), ("Milepost", [proxy.url], ours)):
                bar = progress.add_task(label, total=sum(map(len, WORKLOAD.scripts())))
                started = time.monotonic()
                await WORKLOAD.play(urls, MODEL, on_reply=partial(progress.advance, bar))
                seconds, prefill = time.monotonic() - started, sum(server.prefilled for server in fleet.values())
                style = "bold green" if fleet is ours else ""
                table.add_row(label, f"{prefill:,}", f"{prefill / floor:.1f}x", f"{seconds:.1f}", style=style)
        table.add_row("Floor", f"{floor:,}", "1.0x", "", style="dim")
        console.print(table)
        console.print("The proxy is real; the counts are the simulated engines' own.")
        console.print("The floor is the prefill of one engine with unbounded memory.")

        if keep:
            stop = stop_signal()
            logs.configure("info", "auto")
            console.print(_invitation(proxy.url), soft_wrap=True, markup=False)
            await stop.wait()


async def _fleet(stack: AsyncExitStack) -> dict[str, LlamaServer]:
    """Start the simulated servers, and return them by URL."""
    servers = [LlamaServer(SlotCache(SLOTS, hybrid=True), name=MODEL) for _ in range(ENGINES)]
    return {await stack.enter_async_context(server.listening()): server for server in servers}


def _floor() -> int:
    pool, prefill = BlockPool(math.inf), 0
    for messages in chain(*WORKLOAD.scripts()):
        tokens = tokenize(apply_template({"messages": messages}))
        with_output = as_prompt(tokens + tokenize(REPLY)[:-1])
        hashes = block_hashes(with_output)
        prefill += max(len(tokens) - pool.match(hashes), 1)
        pool.store(hashes, with_output.ends)
    return prefill


def _invitation(url: str) -> str:
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        f"\nServing on {url} until Ctrl-C. The dashboard is at {url}/admin/\n"
        "Send this twice and watch the x-milepost-* headers:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )
