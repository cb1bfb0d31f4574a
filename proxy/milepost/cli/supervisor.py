"""Start the engine of `milepost run`, and start it again if it fails.

The proxy may reach the engine only once a start has passed its check.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from milepost.cli.engine_check import EngineCheck, StartAgain
from milepost.cli.engine_process import EngineProcess
from milepost.cli.listeners import refuses_connections
from milepost.cli.sidecar import Sidecar
from milepost.clock import wait_until
from milepost.config.errors import ConfigError
from milepost.engines.launch import Keying

if TYPE_CHECKING:
    from milepost.app import Proxy
    from milepost.fleet.pools import Backend

log = structlog.get_logger()

# Seconds before a restart, doubled for each crash in a row.
MIN_RESTART_PAUSE = 0.25
MAX_RESTART_PAUSE = 30.0
STEADY_SECONDS = 60.0  # of serving, after which a crash counts as the first
MAX_FAILED_STARTS = 5  # in a row
# Seconds between checks of an engine that is starting, which grow while it takes long.
MIN_CHECK_PAUSE = 0.02
MAX_CHECK_PAUSE = 0.5
CHECK_PAUSE_GROWTH = 1.1
POLL_INTERVAL = 0.1
LINGER_TIMEOUT = 3.0  # for a command to end once it serves no more
SIGNAL_STATUS = 128  # a shell adds a signal's number to this


class Supervisor:
    """Keeps the engine running. It starts the engine as soon as it is made."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._link = sidecar.link
        self._up_since: float | None = None  # None until the latest start can serve
        self.has_served = False
        self.engine = EngineProcess(sidecar.command.words, sidecar.command.environ)

    async def supervise(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> int:
        """Start the engine again whenever it ends, and return an exit status on giving up.

        That happens if it never serves, as when its command is wrong, or if it no longer starts.
        Raises ConfigError if the engine must not be served.
        """
        pause = MIN_RESTART_PAUSE
        failed_starts = 0
        while True:
            try:
                await self._watch_one_start(proxy, on_first_ready)
            except StartAgain as again:
                log.info(f"starting the engine again, {again}")
                await self._start_again(proxy, again.keying, pause=0)
                continue

            # It can get a request, and crash, before the rest of the proxy is ready.
            has_answered = any(backend.answered for backend in self._backends(proxy))
            if not self.has_served and not has_answered:
                return self._give_up("the engine ended before it was ready")
            if self._up_since is None:
                failed_starts += 1
            else:
                failed_starts = 0
                if time.monotonic() - self._up_since >= STEADY_SECONDS:
                    pause = MIN_RESTART_PAUSE
            if failed_starts == MAX_FAILED_STARTS:
                return self._give_up("the engine no longer starts") or 1

            status = self.engine.exited.result()
            log.warning("the engine ended; starting it again", status=status, seconds=pause)
            await self._start_again(proxy, Keying.CAUTIOUS, pause)
            pause = min(2 * pause, MAX_RESTART_PAUSE)

    async def _watch_one_start(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> None:
        """Watch over the engine until its process has ended, or a check has raised."""
        self._up_since = None
        watchers = [
            asyncio.create_task(self._guard(proxy)),
            asyncio.create_task(self._note_when_up(proxy, on_first_ready)),
        ]
        try:
            waiting = {self.engine.exited, *watchers}
            while not self.engine.exited.done():
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()  # raises what the task raised
        except (ConfigError, StartAgain):
            self.engine.kill()
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def _guard(self, proxy: "Proxy") -> None:
        """Open the link once the engine has passed its check, and kill it when it is of no use."""
        check = EngineCheck(self._sidecar, self.engine.pid)
        pause = MIN_CHECK_PAUSE
        while (passed := await check.attempt(proxy.context.settings.guarded)) is None:
            await asyncio.sleep(pause)
            pause = min(CHECK_PAUSE_GROWTH * pause, MAX_CHECK_PAUSE)
        self._link.socket = passed.socket
        self._link.open(passed.still_runs)

        failure = await self._wait_for_failure(proxy)
        log.warning(f"{failure}; killing it")
        self.engine.kill()

    async def _wait_for_failure(self, proxy: "Proxy") -> str:
        """Wait until the engine fails without its command ending, and return what went wrong.

        Raises StartAgain if it only needs other flags.
        """
        last_listening = time.monotonic()
        while self._link.is_open:
            backends = self._backends(proxy)
            if any(backend.frozen.is_set() for backend in backends):
                return "the engine is frozen"
            is_idle = not proxy.context.state.ledger.leases
            if is_idle and self._sidecar.lacks_tenants_flags(proxy.context.settings):
                raise StartAgain("so that tenants can share it", Keying.CAUTIOUS)
            if not await self._has_closed_port(backends):
                last_listening = time.monotonic()
            elif time.monotonic() - last_listening >= LINGER_TIMEOUT:
                # llama.cpp does this after a SIGTERM in mid-request.
                return "the engine has closed its port, but has not ended"
            await asyncio.sleep(POLL_INTERVAL)

        # A script may tidy up. It may not go on, since an engine that it starts is not checked.
        await asyncio.sleep(LINGER_TIMEOUT)
        return "the engine has ended, but its start script has not"

    async def _has_closed_port(self, backends: list["Backend"]) -> bool:
        """Tell whether an engine that was up is now down, and refuses connections."""
        if self._up_since is None or any(backend.usable for backend in backends):
            return False
        return await refuses_connections(self._sidecar.port, self._link.socket)

    async def _note_when_up(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> None:
        """Wait until the engine can serve, and note the time."""
        # The link comes first, since a backend that was added may be up before the engine.
        await wait_until(lambda: self._link.is_open)
        await proxy.backend_up()
        self._up_since = time.monotonic()
        if not self.has_served:
            self.has_served = True
            on_first_ready()

    async def _start_again(self, proxy: "Proxy", keying: Keying, pause: float) -> None:
        """Stop what is left of the engine, wait `pause` seconds, and start a new one."""
        self._link.close()
        proxy.note_engine_exit(self._exit_status())
        await self.engine.stop()
        await asyncio.sleep(pause)
        sidecar = self._sidecar
        try:
            await asyncio.to_thread(sidecar.prepare_again, proxy.context.settings, keying)
            self.engine = EngineProcess(sidecar.command.words, sidecar.command.environ)
        except ConfigError as error:  # as while it is being upgraded; this counts as a failed start
            log.warning(str(error))
        proxy.update(backends=(sidecar.backend,))  # its config files may have changed

    def _backends(self, proxy: "Proxy") -> list["Backend"]:
        """List the engine's backend, and those of its models or ranks."""
        backends = proxy.context.fleet.backends.values()
        return [backend for backend in backends if backend.settings.link is self._link]

    def _exit_status(self) -> int | None:
        """Return the engine's exit status, negative for a signal, or None while it runs."""
        if not self.engine.exited.done():
            return None
        status = self.engine.exited.result()
        if status > SIGNAL_STATUS:  # a start script has passed on a signal
            return SIGNAL_STATUS - status
        return status

    def _give_up(self, why: str) -> int:
        """Log why the engine is given up, and return its exit status as a shell would show it."""
        status = self.engine.exited.result()
        if status:  # it ends well after --help or --version
            log.error(why, status=status)
        if status < 0:
            return SIGNAL_STATUS - status
        return status
