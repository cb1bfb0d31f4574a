"""`milepost serve`."""

import gc
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlencode

import structlog
import uvloop

from milepost import logs
from milepost.cli.flags import read_flags
from milepost.cli.running import binding, stop_signal
from milepost.cli.settings import read_settings
from milepost.config import Settings
from milepost.config.settings import CONFIG, OPTIONS

YOUNG_OBJECTS = 5000  # between collections

EPILOG = """\
Each flag is also a variable (--max-body is MILEPOST_MAX_BODY; lists are
comma-separated) and a key in the config file (max-body = "64MiB"). A flag
beats a variable, which beats the file.

examples:
  milepost serve --backend 127.0.0.1:8080 --backend 127.0.0.1:8081
  milepost serve --config milepost.toml"""


def parse(arguments: Sequence[str]) -> tuple[Settings, list[str]]:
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
    settings, warnings = parse(arguments)
    logs.configure(settings.log_level, settings.log_format)
    for warning in warnings:
        structlog.get_logger().warning(warning)
    uvloop.run(_serve(settings))
    return 0


def dashboard_link(url: str, key: str) -> str:
    """Return a link that opens the dashboard on this machine. A browser sends its fragment to no server."""
    local = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    return f"{local}/admin/#{urlencode({'key': key})}"


async def _serve(settings: Settings) -> None:
    from milepost.app import serving  # --help and mistakes should not wait for the whole proxy to load

    stop = stop_signal()
    async with AsyncExitStack() as stack:
        with binding(settings):
            proxy = await stack.enter_async_context(serving(settings))
        if proxy.context.settings.admin_key and settings.admin_key is None:
            with suppress(OSError):  # the log goes to stderr, and never has the key
                print(f"The dashboard is at {dashboard_link(proxy.url, proxy.context.settings.admin_key)}", flush=True)
        # What start-up made lives for good, and a request's objects are freed by their counts.
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        await stop.wait()
        structlog.get_logger().info("stopping")
