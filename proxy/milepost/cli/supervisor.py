"""Start the engine of `milepost run`, let the proxy reach it once it is checked, and start it again if it fails."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from milepost.cli.engine_check import EngineCheck, StartAgain
from milepost.cli.engine_process import EngineProcess
from milepost.cli.listeners import refuses_connections
from milepost.cli.sidecar import Sidecar
from milepost.config.errors import ConfigError
from milepost.engines.launch import Keying

if TYPE_CHECKING:
    from milepost.app import Proxy
    from milepost.fleet.pools import Backend

log = structlog.get_logger()

MIN_PAUSE = 0.25  # seconds before a restart, doubled for each crash in a row
MAX_PAUSE = 30.0
STEADY_SECONDS = 60.0  # of serving, after which a crash counts as the first
MAX_FAILED_STARTS = 5  # in a row
POLL_SECONDS = 0.1
LINGER_TIMEOUT = 3.0  # for a command to end once it serves no more
SIGNAL_STATUS = 128  # a shell adds a signal's number to this
MIN_CHECK_PAUSE = 0.02  # seconds between checks of an engine that is starting, which grow while it takes long
MAX_CHECK_PAUSE = 0.5


class Supervisor:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._link = sidecar.link
        self._up_since: float | None = None  # of the latest start
        self.has_served = False
        self.engine = EngineProcess(sidecar.command.words, sidecar.command.environ)

    async def supervise(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> int:
        """Return the engine's status if it never serves, as when its command is wrong, or if it no longer starts.

        Raises ConfigError if the engine must not be served.
        """
        pause, failed_starts = MIN_PAUSE, 0
        while True:
            try:
                await self._attend(proxy, on_first_ready)
            except StartAgain as again:
                log.info(f"starting the engine again, {again}")
                await self._start_again(proxy, again.keying, pause=0)
                continue
            # It can get a request, and crash, before the rest of the proxy is ready.
            has_loaded = self.has_served or any(backend.answered for backend in self._backends(proxy))
            if not has_loaded:
                return self._give_up("the engine ended before it was ready")
            failed_starts = failed_starts + 1 if self._up_since is None else 0
            if failed_starts == MAX_FAILED_STARTS:
                return self._give_up("the engine no longer starts") or 1
            if self._up_since is not None and time.monotonic() - self._up_since >= STEADY_SECONDS:
                pause = MIN_PAUSE
            log.warning("the engine ended; starting it again", status=self.engine.exited.result(), seconds=pause)
            await self._start_again(proxy, Keying.CAUTIOUS, pause)
            pause = min(2 * pause, MAX_PAUSE)

    async def _attend(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> None:
        """Watch over one start, until its process has ended."""
        self._up_since = None
        work = [asyncio.create_task(self._guard(proxy)), asyncio.create_task(self._note_up(proxy, on_first_ready))]
        try:
            waiting = {self.engine.exited, *work}
            while not self.engine.exited.done():
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        except (ConfigError, StartAgain):
            self.engine.kill()
            raise
        finally:
            for running in work:
                running.cancel()

    async def _guard(self, proxy: "Proxy") -> None:
        """Open the link once the engine has passed its check, and kill the engine when it is of no more use."""
        check, pause = EngineCheck(self._sidecar, self.engine.pid), MIN_CHECK_PAUSE
        while (passed := await check.attempt(proxy.context.settings.guarded)) is None:
            await asyncio.sleep(pause)
            pause = min(1.1 * pause, MAX_CHECK_PAUSE)
        self._link.socket = passed.socket
        self._link.open(passed.still_runs)
        trouble = await self._wait_for_trouble(proxy)
        log.warning(f"{trouble}; killing it")
        self.engine.kill()

    async def _wait_for_trouble(self, proxy: "Proxy") -> str:
        """Return what has gone wrong with the engine. Raises StartAgain if it only needs other flags."""
        last_reached = time.monotonic()
        while self._link.is_open:
            own = self._backends(proxy)
            if any(backend.frozen.is_set() for backend in own):
                return "the engine is frozen"
            is_idle = not proxy.context.state.ledger.leases
            if is_idle and self._sidecar.lacks_tenants_flags(proxy.context.settings):
                raise StartAgain("so that tenants can share it", Keying.CAUTIOUS)
            is_down = self._up_since is not None and not any(backend.usable for backend in own)
            if not is_down or not await refuses_connections(self._sidecar.port, self._link.socket):
                last_reached = time.monotonic()
            elif time.monotonic() - last_reached >= LINGER_TIMEOUT:  # as llama.cpp does after a SIGTERM in mid-request
                return "the engine has closed its port, but has not ended"
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(LINGER_TIMEOUT)  # a script may tidy up; an engine that it starts again is not checked
        return "the engine has ended, but its start script has not"

    async def _note_up(self, proxy: "Proxy", on_first_ready: Callable[[], None]) -> None:
        while not self._link.is_open:  # noqa: ASYNC110 - a backend that was added may be up before it
            await asyncio.sleep(POLL_SECONDS)
        await proxy.backend_up()
        self._up_since = time.monotonic()
        if not self.has_served:
            self.has_served = True
            on_first_ready()

    async def _start_again(self, proxy: "Proxy", keying: Keying, pause: float) -> None:
        self._link.close()
        proxy.note_engine_exit(self._status())
        await self.engine.stop()
        await asyncio.sleep(pause)
        sidecar, settings = self._sidecar, proxy.context.settings
        try:
            await asyncio.to_thread(sidecar.prepare_again, settings, keying)
            self.engine = EngineProcess(sidecar.command.words, sidecar.command.environ)
        except ConfigError as error:  # as while it is being upgraded; this counts as a failed start
            log.warning(str(error))
        proxy.update(backends=(sidecar.backend,))  # its config files may have changed

    def _backends(self, proxy: "Proxy") -> list["Backend"]:
        """List the engine's backend, and those of its models or ranks."""
        return [backend for backend in proxy.context.fleet.backends.values() if backend.settings.link is self._link]

    def _status(self) -> int | None:
        """Return the engine's own status, negative for a signal, even if a script has passed it on."""
        if not self.engine.exited.done():
            return None
        status = self.engine.exited.result()
        return SIGNAL_STATUS - status if status > SIGNAL_STATUS else status

    def _give_up(self, why: str) -> int:
        status = self.engine.exited.result()
        if status:  # it ends well after --help or --version
            log.error(why, status=status)
        return status if status >= 0 else SIGNAL_STATUS - status
