"""`milepost serve` runs the proxy in front of servers that something else starts."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial

import uvloop

from milepost.cli.flags import read_flags
from milepost.cli.service import Service, start_log
from milepost.cli.settings import read_settings
from milepost.config import Settings
from milepost.config.settings import CONFIG, OPTIONS

EPILOG = """\
Each flag is also a variable (--max-body is MILEPOST_MAX_BODY; lists are
comma-separated) and a key in the config file (max-body = "64MiB"). A flag
beats a variable, which beats the file. SIGHUP reads the file again.

examples:
  milepost serve --backend 127.0.0.1:8080 --backend 127.0.0.1:8081
  milepost serve --config milepost.toml"""


def parse(arguments: Sequence[str]) -> tuple[Settings, list[str]]:
    """Return the settings that the flags, variables and config file give, and any warnings."""
    flags = read_flags(
        arguments,
        (CONFIG, *OPTIONS),
        prog="milepost serve",
        usage="%(prog)s --backend URL [--backend URL ...] [FLAG ...]",
        description="Run the proxy in front of your inference servers.",
        epilog=EPILOG,
    )
    return read_settings(flags, os.environ)


def run(arguments: Sequence[str]) -> int:
    """Run `milepost serve`, and return its exit status."""
    settings, warnings = parse(arguments)
    start_log(settings, warnings)
    uvloop.run(_serve(settings, arguments))
    return 0


async def _serve(settings: Settings, arguments: Sequence[str]) -> None:
    """Serve until a signal comes. A reload reads `arguments` again."""
    service = Service(partial(parse, arguments))
    async with service.serving(settings) as proxy:
        stopped = asyncio.create_task(service.stop.wait())
        ready = asyncio.create_task(proxy.ready())
        await asyncio.wait([stopped, ready], return_when=asyncio.FIRST_COMPLETED)
        if not service.stop.is_set():
            service.ready()
            await service.stop.wait()
