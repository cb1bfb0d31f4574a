"""Load a model on a server that swaps models in and out, such as llama.cpp's router, and save what that will evict.

A model must be running before its request is tokenised or its file restored, so Milepost asks for it ahead of the
request. It never unloads one. The router does that, and only to a model with no request, the least recently used first.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import structlog

from milepost.config import Settings
from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.core.protocols import StepFailed
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.fleet.store_maintenance import StoreMaintenance
from milepost.state.local import State
from milepost.store.planner import Job

log = structlog.get_logger()


class Swaps:
    def __init__(
        self, settings: Settings, fleet: Fleet, state: State, monitor: Monitor, maintenance: StoreMaintenance | None
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._ledger = state.ledger
        self._monitor = monitor
        self._maintenance = maintenance
        self._wanted = Counter[Backend]()  # by requests that have no lease yet
        self._loading: dict[Backend, asyncio.Task[None]] = {}
        self._leaving: dict[Backend, asyncio.Task[None]] = {}  # with the load that will evict it
        self._changed = asyncio.Event()
        state.watch(self._changed.set)

    @contextmanager
    def wanting(self, backends: Sequence[Backend]) -> Iterator[None]:
        """Keep a request's model from being swapped out before the request has its lease."""
        self._wanted.update(backends)
        try:
            yield
        finally:
            self._wanted -= Counter(backends)
            self._changed.set()

    async def load(self, backends: Sequence[Backend], autoload: str | None) -> None:
        """Have one of a model's backends load it, unless one has. `autoload` is the client's own query parameter."""
        for backend in backends:
            backend.last_wanted = backend.client.clock.now
            if backend in self._leaving:
                await asyncio.wait([self._leaving[backend]])
            elif self._maintenance and backend.usable and backend.swappable:
                await self._confirm(backend)
        unloaded = [backend for backend in backends if backend.health is Health.UNLOADED]
        if not unloaded or any(backend.usable for backend in backends):
            return
        backend = min(unloaded, key=lambda each: (each not in self._loading, len(self._loaded_beside(each))))
        if autoload not in (None, "", "true", "1"):
            raise ProxyError(400, "model_not_loaded", f"The model {quoted(backend.settings.part)} is not loaded.")
        if backend not in self._loading:  # it goes on if this client leaves, since others may wait for it too
            task = self._loading[backend] = asyncio.create_task(self._swap_in(backend, insist=bool(autoload)))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        patience = self._settings.queue_timeout
        try:
            await asyncio.wait_for(asyncio.shield(self._loading[backend]), patience)
        except TimeoutError:
            message = f"The model was not loaded in {patience:g} s. Raise --models-max, or Milepost's --queue-timeout."
            raise unavailable("queue_timeout", message) from None

    async def save_beside(self, backend: Backend) -> None:
        """Save the idle slots of the models that a backend's server has loaded, since it may be about to unload one.

        The router takes a save for a use. So the later models are each sent a call too, which keeps their order.
        """
        if self._maintenance is None:
            return
        saved = False
        for each in self._loaded_beside(backend):
            if await self._maintenance.run_job(each, Job.LEAVING):
                saved = True
            elif saved and not each.engine.info.asleep and (driver := each.engine.driver()):
                with suppress(StepFailed):
                    await driver.can_save()

    def close(self) -> None:
        for task in self._loading.values():
            task.cancel()

    async def _confirm(self, backend: Backend) -> None:
        """Check that a model's process is still the one last probed, or a request would load it with no restore."""
        with suppress(StepFailed, TimeoutError):
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                driver = backend.engine.driver()
                same = driver is None or await driver.instance() == backend.engine.info.instance
            if not same:
                await self._monitor.check(backend)

    async def _swap_in(self, backend: Backend, *, insist: bool) -> None:
        server, task, victims = backend.server, self._loading[backend], list[Backend]()
        assert server is not None
        try:
            async with server.swapping:
                victims = await self._wait_for_room(backend, server.engine.info.max_loaded)
                if not self._wanted[backend]:
                    return
                self._leaving |= dict.fromkeys(victims, task)
                await self.save_beside(backend)
                log.info("loading a model", backend=backend.name)
                try:
                    with suppress(*NETWORK_ERRORS):  # the probes find out what is wrong
                        await server.engine.load_model(backend.settings.part, insist=insist)
                finally:
                    if not task.cancelling():
                        await asyncio.gather(*map(self._monitor.check, {server, backend, *self._loaded_beside(server)}))
        finally:
            del self._loading[backend]
            self._leaving = {each: load for each, load in self._leaving.items() if load is not task}

    async def _wait_for_room(self, backend: Backend, max_loaded: int) -> list[Backend]:
        """Wait, as the router would, until it has room or an idle model. Give the model that it will evict, if any."""
        while self._wanted[backend]:
            loaded = [each for each in self._loaded_beside(backend) if each is not backend]
            if not max_loaded or len(loaded) < max_loaded:
                break
            if idle := [each for each in loaded if not (self._wanted[each] or self._is_running(each))]:
                return idle[:1]
            self._changed.clear()
            await self._changed.wait()
        return []

    def _is_running(self, backend: Backend) -> bool:
        state = self._ledger.backends.get(backend.name)
        return bool(state and state.running)

    def _loaded_beside(self, backend: Backend) -> list[Backend]:
        """List the loaded models of a server, or of one of its models' server, the least recently used first."""
        server = backend.server or backend
        loaded = [each for each in self._fleet.backends.values() if each.server is server and each.usable]
        return sorted(loaded, key=lambda each: each.last_wanted)
