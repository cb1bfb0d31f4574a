"""Run the proxy as a service: reload the settings on SIGHUP, and tell systemd how it stands."""

import asyncio
import gc
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import structlog

from milepost import logs
from milepost.cli.durations import spared_sentence
from milepost.cli.running import local_url
from milepost.cli.startup import binding, stop_signal
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.reloading import check_reload

if TYPE_CHECKING:
    from milepost.app import Proxy

log = structlog.get_logger()

GC_THRESHOLD = 5000  # new objects between garbage collections

# Returns the settings and any warnings. It blocks, and raises ConfigError.
ReadSettings = Callable[[], tuple[Settings, list[str]]]


def start_log(settings: Settings, warnings: Sequence[str]) -> None:
    """Set up the log, and write the warnings that reading the settings gave."""
    logs.configure(settings.log_level, settings.log_format)
    for warning in warnings:
        log.warning(warning)


def notify_systemd(message: str) -> None:
    """Send a message as sd_notify does, if systemd has asked for them."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # a name in Linux's abstract namespace
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(message.encode(), address)


def dashboard_link(url: str, key: str) -> str:
    """Return a link that opens the dashboard on this machine.

    The key is in the fragment, which a browser sends to no server.
    """
    return f"{local_url(url)}/admin/#{urlencode({'key': key})}"


def say(text: str) -> None:
    """Print on stdout, apart from the log, which goes to stderr and never has a key."""
    with suppress(OSError):
        print(text, flush=True)


class Service:
    """The proxy as a long-running process, which signals stop and reload.

    It takes over the signals as soon as it is made, so that none ends the process while it starts.
    """

    def __init__(self, read: ReadSettings) -> None:
        self._signals: list[signal.Signals] = []  # the one that has set `stop`, if any
        self.stop = stop_signal(self._signals.append)
        self._read = read
        self._reload_due = asyncio.Event()
        self._ready = False
        self._had_terminal = os.isatty(logs.STDERR)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_hangup)

    @asynccontextmanager
    async def serving(
        self,
        settings: Settings,
        own_folder: Path | None = None,
        ram_folder: Path | None = None,
        bound: socket.socket | None = None,
    ) -> AsyncIterator["Proxy"]:
        """Start the proxy and yield it, reloading its settings on request until the block ends."""
        # --help and mistakes should not wait for the whole proxy to load.
        from milepost.app import serving

        async with AsyncExitStack() as stack:
            with binding(settings):
                proxy = await stack.enter_async_context(
                    serving(settings, own_folder, ram_folder, bound)
                )
            admin_key = proxy.context.settings.admin_key
            if admin_key and settings.admin_key is None:  # Milepost has made it
                say(f"The dashboard is at {dashboard_link(proxy.url, admin_key)}")
            # What start-up made lives for good, and a request's objects are freed by their counts.
            gc.freeze()
            gc.set_threshold(GC_THRESHOLD)
            reloading = asyncio.create_task(self._reload_when_asked(proxy, settings))
            stack.callback(reloading.cancel)
            yield proxy
            proxy.context.traffic.terminated = signal.SIGTERM in self._signals
            log.info("stopping")
            notify_systemd("STOPPING=1")
        history = proxy.context.state.ledger.history
        if history.tally.total.requests:
            total = history.total
            say(spared_sentence(total.seconds, total.since, history.tally.total.seconds_gained))

    def ready(self) -> None:
        """Tell systemd that the proxy is ready."""
        self._ready = True
        notify_systemd("READY=1")

    def _on_hangup(self) -> None:
        """Reload, or stop if SIGHUP means that the terminal has closed, and Ctrl-C with it."""
        lost_terminal = self._had_terminal and not os.isatty(logs.STDERR)
        if lost_terminal:
            self.stop.set()
        else:
            self._reload_due.set()

    async def _reload_when_asked(self, proxy: "Proxy", settings: Settings) -> None:
        """Reload after each SIGHUP, until cancelled. If that fails, the old settings stay."""
        while True:
            await self._reload_due.wait()
            self._reload_due.clear()
            if self._ready:
                notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                settings = await self._reload(proxy, settings)
            except ConfigError as mistake:
                log.error("the new settings are bad, so the old ones stay", cause=str(mistake))
            except Exception:
                log.exception("the settings could not be reloaded")
            if self._ready:
                self.ready()

    async def _reload(self, proxy: "Proxy", old: Settings) -> Settings:
        """Read the settings again, apply them and return them.

        `old` are the last ones as they were read, without an admin key that Milepost has made.
        """
        settings, warnings = await asyncio.to_thread(self._read)
        check_reload(old, settings)
        applied, postponed = await proxy.reconfigure(settings)
        if "log-level" in applied or "log-format" in applied:
            await asyncio.to_thread(logs.configure, settings.log_level, settings.log_format)
        for warning in warnings:
            log.warning(warning)
        if postponed:
            log.warning("some new settings need a restart", settings=postponed)
        log.info("settings reloaded", changed=applied)
        return settings
