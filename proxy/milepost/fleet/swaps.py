"""Load a model on a server that swaps models in and out, such as llama.cpp's router, and save what that will evict.

A model must be running before its request is tokenised or its file restored, so Milepost asks for it ahead of the
request. It never unloads one. The router does that, and only to a model with no request, the least recently used first.

Clients that overlap would keep a model from ever being idle. So once another model has waited for the replies that were
running when it was asked for, new requests for the loaded one wait in their turn.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from weakref import WeakKeyDictionary

import structlog

from milepost.config import Settings
from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.core.protocols import StepFailed
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue

log = structlog.get_logger()

# A model in use keeps its turn for this many times as long as it took to load, or loading would take most of the time.
LOADS_IN_A_TURN = 2
MAX_TURN_SECONDS = 30.0
POLL_SECONDS = 0.25  # nothing announces the end of a turn


class Swaps:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        state: State,
        monitor: Monitor,
        save_slots: Callable[[Backend], Awaitable[bool]] | None,
        queue: AdmissionQueue,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._ledger = state.ledger
        self._monitor = monitor
        self._save_slots = save_slots  # it tells whether there was anything to save; None without the store
        self._queue = queue
        self._wanted = Counter[Backend]()  # by requests that have no lease yet
        self._deferred = Counter[Backend]()  # of those, the ones that wait until another model has had its turn
        self._loading: dict[Backend, asyncio.Task[None]] = {}
        self._leaving: dict[Backend, asyncio.Task[None]] = {}  # with the load that will evict it
        self._turn_ends = WeakKeyDictionary[Backend, float]()  # on the backends' clock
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
        while leaving := self._last_copy_leaving(backends):
            await self._give_way(leaving, backends)
        for backend in backends:
            backend.last_wanted = backend.client.clock.now
            if self._save_slots and backend.usable and backend.swappable:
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
        loading = self._loading[backend]
        await self._wait_for(loading, backend)
        loading.result()

    async def save_beside(self, backend: Backend) -> None:
        """Save the idle slots of the models that a backend's server has loaded, since it may be about to unload one.

        The router takes a save for a use. So the later models are each sent a call too, which keeps their order.
        """
        if self._save_slots is None:
            return
        saved = False
        for each in self._loaded_beside(backend):
            if await self._save_slots(each):
                saved = True
            elif saved and not each.engine.info.asleep and (driver := each.engine.driver()):
                with suppress(StepFailed):
                    await driver.can_save()

    def is_leaving(self, backend: Backend) -> bool:
        """Tell whether a model is about to be evicted, so that new requests had better go to another copy of it."""
        return backend in self._leaving

    def close(self) -> None:
        for task in self._loading.values():
            task.cancel()

    def _last_copy_leaving(self, backends: Sequence[Backend]) -> Backend | None:
        """Return a backend that is about to be evicted, unless another stays."""
        if any(backend.usable and not self.is_leaving(backend) for backend in backends):
            return None
        return next(filter(self.is_leaving, backends), None)

    async def _give_way(self, leaving: Backend, backends: Sequence[Backend]) -> None:
        """Wait for the load that will evict a request's model. Meanwhile the request keeps none of its `backends`."""
        self._deferred.update(backends)
        self._changed.set()
        try:
            await self._wait_for(self._leaving[leaving], leaving)
        finally:
            self._deferred -= Counter(backends)

    async def _wait_for(self, load: asyncio.Task[None], backend: Backend) -> None:
        """Wait for a load to end, as a request for `backend` that shows in the queue."""
        timeout = self._settings.queue_timeout
        try:
            with self._queue.waiting_for_model(backend.name):
                async with backend.client.clock.timeout(timeout) if timeout else nullcontext():
                    await asyncio.wait([load])
        except TimeoutError:
            message = f"The model was not loaded in {timeout:g} s. Raise --models-max, or Milepost's --queue-timeout."
            raise unavailable("queue_timeout", message) from None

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
                clock = backend.client.clock
                began = clock.now
                try:
                    with suppress(*NETWORK_ERRORS):  # the probes find out what is wrong
                        await server.engine.load_model(backend.settings.part, insist=insist)
                    self._turn_ends[backend] = clock.now + min(LOADS_IN_A_TURN * (clock.now - began), MAX_TURN_SECONDS)
                finally:
                    if not task.cancelling():
                        await asyncio.gather(*map(self._monitor.check, {server, backend, *self._loaded_beside(server)}))
        finally:
            del self._loading[backend]
            self._leaving = {each: load for each, load in self._leaving.items() if load is not task}

    async def _wait_for_room(self, backend: Backend, max_loaded: int) -> list[Backend]:
        """Wait until the router has room or an idle model. Return the model that it will evict, if any."""
        earlier, load = set(self._ledger.leases), self._loading[backend]
        while self._wanted[backend]:
            loaded = [other for other in self._loaded_beside(backend) if other is not backend]
            if not max_loaded or len(loaded) < max_loaded:
                break
            if idle := [other for other in loaded if self._is_idle(other)]:
                return idle[:1]
            is_draining = any(self._leaving.get(other) is load for other in loaded)
            finished = [other for other in loaded if self._has_had_its_turn(other, earlier)]
            if finished and not is_draining:
                self._leaving[finished[0]] = load
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)
        return []

    def _has_had_its_turn(self, backend: Backend, earlier: set[int]) -> bool:
        """Tell whether a model should take no more requests. While an `earlier` one runs, it could not go anyway."""
        if backend.client.clock.now < self._turn_ends.get(backend, 0.0):
            return False
        return earlier.isdisjoint(self._running(backend))

    def _is_idle(self, backend: Backend) -> bool:
        return self._wanted[backend] <= self._deferred[backend] and not self._running(backend)

    def _running(self, backend: Backend) -> Collection[int]:
        """Return the tickets of a backend's running requests."""
        state = self._ledger.backends.get(backend.name)
        return state.running.keys() if state else ()

    def _loaded_beside(self, backend: Backend) -> list[Backend]:
        """List the loaded models of a server, or of one of its models' server, the least recently used first."""
        server = backend.server or backend
        loaded = [each for each in self._fleet.backends.values() if each.server is server and each.usable]
        return sorted(loaded, key=lambda each: each.last_wanted)
