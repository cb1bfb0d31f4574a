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
from typing import NamedTuple

import uvloop
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Column, Table

from milepost import logs
from milepost.app import serving
from milepost.cli.flags import ADMIN_KEY, admin_key, flag_source, read_flags
from milepost.cli.startup import binding, stop_signal
from milepost.config import BackendSettings, Settings
from milepost.config.backend_url import default_name
from milepost.config.kinds import BOOLEAN, integer, text
from milepost.config.option import Option
from milepost.sim.block_pool import BlockPool, block_hashes
from milepost.sim.model import REPLY, apply_template, as_prompt, tokenize
from milepost.sim.server import LlamaServer
from milepost.sim.slot_cache import SlotCache
from milepost.sim.workload import Workload

DESCRIPTION = """\
Play a short agent workload on simulated engines, through Milepost and by round robin."""
KEEP = Option("keep", BOOLEAN, "leave the proxy serving afterwards, until Ctrl-C")
PORT = Option("port", integer(0, 65535), "the proxy's port (default: a free one)")
HOST = Option("host", text("ADDRESS"), "the address to listen on (default: 127.0.0.1)")

WORKLOAD = Workload()
MODEL = "sim"
ENGINES = 2  # in each of the two fleets
SLOTS = 4
DEFAULTS = {"keep": False, "host": "127.0.0.1", "port": 0}

Servers = dict[str, LlamaServer]  # by URL


class Contender(NamedTuple):
    """One way to send the workload to a fleet."""

    label: str
    urls: list[str]  # that the clients call in turn
    servers: Servers  # that do the work
    style: str = ""  # of its row in the table


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = read_flags(
        arguments,
        (KEEP, HOST, PORT, ADMIN_KEY),
        prog="milepost demo",
        description=DESCRIPTION,
    )
    flags = flag_source(DEFAULTS | given)
    logs.configure("warning", "console")
    settings = Settings((), flags.read(HOST), flags.read(PORT), admin_key=admin_key(flags))
    uvloop.run(_demo(flags.read(KEEP), settings))
    return 0


async def _demo(keep: bool, settings: Settings) -> None:
    """Start two like fleets, put the proxy in front of one, and compare them."""
    console = Console(highlight=False)
    async with AsyncExitStack() as stack:
        proxied = await _start_servers(stack)
        direct = await _start_servers(stack)
        settings = replace(settings, backends=tuple(map(_backend_settings, proxied)))
        with binding(settings):
            proxy = await stack.enter_async_context(serving(settings))
        await proxy.ready()

        console.print(
            f"{WORKLOAD.agents} coding agents, {WORKLOAD.turns} turns each, "
            "with side requests, retries and edits,\n"
            f"on {ENGINES} simulated llama.cpp servers "
            f"(hybrid model, {SLOTS} slots each, no prompt cache).\n"
        )
        contenders = [
            Contender("Round robin", list(direct), direct),
            Contender("Milepost", [proxy.url], proxied, style="bold green"),
        ]
        console.print(await _compare(contenders, console))
        console.print("The proxy is real; the counts are the simulated engines' own.")
        console.print("The floor is the prefill of one engine with unbounded memory.")

        if keep:
            stop = stop_signal()
            logs.configure("info", "auto")
            console.print(_invitation(proxy.url), soft_wrap=True, markup=False)
            await stop.wait()


async def _start_servers(stack: AsyncExitStack) -> Servers:
    """Start one fleet of simulated servers, which run until the stack closes."""
    servers = {}
    for _ in range(ENGINES):
        server = LlamaServer(SlotCache(SLOTS, hybrid=True), name=MODEL)
        url = await stack.enter_async_context(server.listening())
        servers[url] = server
    return servers


def _backend_settings(url: str) -> BackendSettings:
    return BackendSettings(url, default_name(url), options={"cache_ram": 0})


async def _compare(contenders: Sequence[Contender], console: Console) -> Table:
    """Play the workload on each contender, and return a table of the tokens that each prefilled."""
    headings = ("Prefill tokens", "Over floor", "Seconds")
    figures = [Column(heading, justify="right") for heading in headings]
    table = Table("Simulated", *figures, box=box.SIMPLE_HEAD)
    floor = _prefill_floor()
    n_requests = sum(len(script) for script in WORKLOAD.scripts())

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "requests")
    with Progress(*columns, console=console) as progress:
        for contender in contenders:
            bar = progress.add_task(contender.label, total=n_requests)
            started = time.monotonic()
            await WORKLOAD.play(contender.urls, MODEL, on_reply=partial(progress.advance, bar))
            seconds = time.monotonic() - started
            prefill = sum(server.prefilled for server in contender.servers.values())
            cells = (f"{prefill:,}", f"{prefill / floor:.1f}x", f"{seconds:.1f}")
            table.add_row(contender.label, *cells, style=contender.style)
    table.add_row("Floor", f"{floor:,}", "1.0x", "", style="dim")
    return table


def _prefill_floor() -> int:
    """Return the tokens that one engine with unbounded memory would prefill for the workload."""
    pool = BlockPool(math.inf)
    prefill = 0
    for messages in chain(*WORKLOAD.scripts()):
        tokens = tokenize(apply_template({"messages": messages}))
        # The reply's last token is never fed back, so it is not cached.
        with_output = as_prompt(tokens + tokenize(REPLY)[:-1])
        hashes = block_hashes(with_output)
        prefill += max(len(tokens) - pool.match(hashes), 1)
        pool.store(hashes, with_output.ends)
    return prefill


def _invitation(url: str) -> str:
    """Return the text that invites the user to try the proxy which `--keep` leaves running."""
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        f"\nServing on {url} until Ctrl-C. The dashboard is at {url}/admin/\n"
        "Send this twice and watch the x-milepost-* headers:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' "
        f"-d {shlex.quote(body)}\n"
    )
