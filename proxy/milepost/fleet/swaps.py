"""Load a model on a server that swaps models in and out, and save what that will evict.

llama.cpp's router and Ollama are such servers. A model must be running before its request is
tokenised or its file restored, so Milepost asks for it ahead of the request. It never unloads one.
The router does that, and only to a model with no request, the least recently used first.

Clients that overlap would keep a model from ever being idle. So once another model has waited for
the replies that were running when it was asked for, the loaded one is *leaving*: new requests for
it wait in their turn.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from weakref import WeakKeyDictionary

import structlog

from milepost.config import Settings
from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.core.protocols import StepFailed
from milepost.engines.base import LoadWish
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.backend import Backend, Health
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Fleet
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue

log = structlog.get_logger()

# A model in use keeps its turn for this many times as long as it took to load. Otherwise loading
# would take most of the time.
LOADS_IN_A_TURN = 2
MAX_TURN_SECONDS = 30.0
POLL_SECONDS = 0.25  # nothing announces the end of a turn
AUTOLOAD_ALLOWED = (None, "", "true", "1")  # values of the router's `autoload` query parameter


class Swaps:
    """Has routers load the models that requests want, and gives each model its turn.

    `save_slots` saves a backend's idle slots, and tells whether there was anything to save. It is
    None without the store.
    """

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
        self._save_slots = save_slots
        self._queue = queue
        self._wanted = Counter[Backend]()  # by how many requests that have no lease yet
        self._deferred = Counter[Backend]()  # how many of those wait for another model's turn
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

    async def load(self, backends: Sequence[Backend], wish: LoadWish) -> None:
        """Have one of a model's backends load it, unless one has it loaded as the request wants.

        Raises ProxyError if the request forbids the load, or the wait times out.
        """
        while leaving := self._last_copy_leaving(backends):
            await self._give_way(leaving, backends)
        for backend in backends:
            backend.last_wanted = backend.client.clock.now
            is_loaded_by_router = backend.usable and backend.swappable
            if self._save_slots and is_loaded_by_router:
                await self._confirm_still_loaded(backend)
        usable = [backend for backend in backends if backend.usable]
        unloaded = [backend for backend in backends if backend.health is Health.UNLOADED]
        loadable = unloaded or usable
        if not loadable or any(backend.engine.is_loaded_for(wish) for backend in usable):
            return

        backend = min(loadable, key=self._cheapest_load_first)
        if wish.autoload not in AUTOLOAD_ALLOWED:
            message = f"The model {quoted(backend.settings.part)} is not loaded."
            raise ProxyError(400, "model_not_loaded", message)
        if backend not in self._loading:
            # The load goes on if this client leaves, since others may wait for it too.
            task = asyncio.create_task(self._swap_in(backend, wish))
            task.add_done_callback(_mark_error_as_seen)
            self._loading[backend] = task
        load = self._loading[backend]
        await self._wait_for(load, backend)
        load.result()

    async def save_beside(self, backend: Backend) -> None:
        """Save the idle slots of the models that a backend's server has loaded, and may unload.

        The router takes a save for a use. So each model after a saved one is sent a call too,
        which keeps the order in which the router will evict them.
        """
        if self._save_slots is None:
            return
        saved_any = False
        for model in self._loaded_beside(backend):
            if await self._save_slots(model):
                saved_any = True
            elif saved_any and not model.engine.info.asleep:
                await _touch(model)

    def is_leaving(self, backend: Backend) -> bool:
        """Tell whether a model is about to be evicted, so new requests had better go elsewhere."""
        return backend in self._leaving

    def close(self) -> None:
        """Cancel the loads in progress."""
        for task in self._loading.values():
            task.cancel()

    def _cheapest_load_first(self, backend: Backend) -> tuple[bool, int]:
        """Rank first a backend that is loading already, then the server with the fewest models."""
        return backend not in self._loading, len(self._loaded_beside(backend))

    def _last_copy_leaving(self, backends: Sequence[Backend]) -> Backend | None:
        """Return one of a model's backends that is about to be evicted, unless another stays."""
        if any(backend.usable and not self.is_leaving(backend) for backend in backends):
            return None
        return next(filter(self.is_leaving, backends), None)

    async def _give_way(self, leaving: Backend, backends: Sequence[Backend]) -> None:
        """Wait for the load that will evict a request's model.

        Meanwhile the request keeps none of its `backends` from being swapped out.
        """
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
            async with AsyncExitStack() as stack:
                stack.enter_context(self._queue.waiting_for_model(backend.name))
                if timeout:
                    await stack.enter_async_context(backend.client.clock.timeout(timeout))
                await asyncio.wait([load])
        except TimeoutError:
            problem = f"The model was not loaded in {timeout:g} s."
            remedy = "Raise --models-max, or Milepost's --queue-timeout."
            raise unavailable("queue_timeout", f"{problem} {remedy}") from None

    async def _confirm_still_loaded(self, backend: Backend) -> None:
        """Probe a model again if its process is not the one that was last probed.

        Otherwise a request could make the router load it, and nothing would be restored.
        """
        driver = backend.engine.driver()
        if driver is None:
            return
        with suppress(StepFailed, TimeoutError):
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                instance = await driver.instance()
            if instance != backend.engine.info.instance:
                await self._monitor.check(backend)

    async def _swap_in(self, backend: Backend, wish: LoadWish) -> None:
        """Wait for room on a model's server, save what may be evicted, and load the model."""
        server = backend.server
        assert server is not None
        load = self._loading[backend]
        try:
            async with server.swapping:
                victim = await self._wait_for_room(backend, server.engine.info.max_loaded)
                if not self._wanted[backend]:
                    return
                if victim:
                    self._leaving[victim] = load
                await self.save_beside(backend)
                try:
                    await self._load_and_start_turn(server, backend, wish)
                finally:
                    if not load.cancelling():
                        affected = {server, backend, *self._loaded_beside(server)}
                        await asyncio.gather(*map(self._monitor.check, affected))
        finally:
            del self._loading[backend]
            for model, evicting_load in list(self._leaving.items()):
                if evicting_load is load:
                    del self._leaving[model]

    async def _load_and_start_turn(self, server: Backend, model: Backend, wish: LoadWish) -> None:
        """Have a server load a model, and give that a turn in proportion to the time it took."""
        log.info("loading a model", backend=model.name)
        clock = model.client.clock
        began = clock.now
        with suppress(*NETWORK_ERRORS):  # the probes find out what is wrong
            await server.engine.load_model(model.settings.part, wish)
        turn_seconds = min(LOADS_IN_A_TURN * (clock.now - began), MAX_TURN_SECONDS)
        self._turn_ends[model] = clock.now + turn_seconds

    async def _wait_for_room(self, backend: Backend, max_loaded: int) -> Backend | None:
        """Wait until the router has room or an idle model. Return the model that it will evict.

        While all are busy, mark one that has had its turn as leaving, so that it becomes idle.
        """
        earlier_tickets = set(self._ledger.leases)
        load = self._loading[backend]
        while self._wanted[backend]:
            loaded = [model for model in self._loaded_beside(backend) if model is not backend]
            if not max_loaded or len(loaded) < max_loaded:
                return None
            if idle := [model for model in loaded if self._is_idle(model)]:
                return idle[0]
            one_is_leaving = any(self._leaving.get(model) is load for model in loaded)
            finished = [model for model in loaded if self._has_had_its_turn(model, earlier_tickets)]
            if finished and not one_is_leaving:
                self._leaving[finished[0]] = load
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)
        return None

    def _has_had_its_turn(self, backend: Backend, earlier_tickets: set[int]) -> bool:
        """Tell whether a loaded model should take no more requests.

        While one of the earlier requests runs there, the model could not be evicted anyway.
        """
        if backend.client.clock.now < self._turn_ends.get(backend, 0.0):
            return False
        return earlier_tickets.isdisjoint(self._running_tickets(backend))

    def _is_idle(self, backend: Backend) -> bool:
        """Tell whether a model has no request running, and none about to."""
        has_request_coming = self._wanted[backend] > self._deferred[backend]
        return not has_request_coming and not self._running_tickets(backend)

    def _running_tickets(self, backend: Backend) -> Collection[int]:
        """Return the tickets of a backend's running requests."""
        state = self._ledger.backends.get(backend.name)
        if state is None:
            return ()
        return state.running.keys()

    def _loaded_beside(self, backend: Backend) -> list[Backend]:
        """List a server's loaded models, the least recently used first.

        `backend` is the server, or any one of its models.
        """
        server = backend.server or backend
        models = [model for model in self._fleet.backends.values() if model.server is server]
        loaded = [model for model in models if model.usable]
        return sorted(loaded, key=lambda model: model.last_wanted)


async def _touch(model: Backend) -> None:
    """Send a model a harmless call, which its router counts as a use."""
    if driver := model.engine.driver():
        with suppress(StepFailed):
            await driver.can_save()


def _mark_error_as_seen(load: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the error of a load whose clients have all left."""
    if not load.cancelled():
        load.exception()
