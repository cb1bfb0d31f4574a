"""The mirror of an Ollama whose runners Milepost cannot reach, as under `milepost serve`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from milepost.config import BackendSettings
from milepost.core.entry import Entry
from milepost.core.protocols import UNBOUNDED, CacheKind, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.core.retention import Pressure
from milepost.engines.llamacpp.cache.mirror import LlamaMirror
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

MAX_MIRRORED_MODELS = 32
BATCH = 512  # Ollama's usual `num_batch`


class RunnerMirror:
    """The mirror of a llama-server behind Ollama, with its default prompt cache.

    Requests queue inside Ollama, where their starts cannot be seen. So each is followed at its
    end, and no slot is ever busy here.
    """

    def __init__(self, memory_type: MemoryTypeEstimator, n_slots: int) -> None:
        self._memory_type = memory_type
        self._n_slots = n_slots
        self._running: dict[int, RoutingRequest] = {}  # by ticket
        self._runner = self._new_runner()

    def entries(self) -> Iterable[Entry]:
        """Return the entries in the slots and the prompt cache."""
        return self._runner.entries()

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request, which is the runner's own choice."""
        chosen = self._runner.match(_unsteered(request))[0]
        return [Candidate(chosen.reuse, chosen.source, chosen.losses)]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Note a request that is being sent."""
        self._running[ticket] = _unsteered(request)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a whole request, unless it never reached the runner."""
        request = self._running.pop(ticket, None)
        if request and usage.reached:
            self._runner.begin(ticket, request, None, now)
            self._runner.finish(ticket, usage, now)

    def relieve(self, pressure: Pressure) -> None:
        """Forget the entries, as after an unload."""
        self._runner = self._new_runner()

    def clear(self) -> None:
        """Forget the entries and the running requests."""
        self._running.clear()
        self._runner = self._new_runner()

    def snapshot(self) -> MirrorSnapshot:
        """Return the entries, each with its place, for another replica."""
        return self._runner.snapshot()

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add a snapshot to what the mirror holds."""
        self._runner.restore(snapshot)

    def _new_runner(self) -> LlamaMirror:
        rules = SlotRules(saves_idle=self._n_slots > 1, batch=BATCH, ubatch=BATCH)
        return LlamaMirror(self._n_slots, rules, self._memory_type)


ModelMirror = EntryMirror | RunnerMirror


class OllamaMirror:
    """A `Mirror` that is one mirror for each model.

    `unloaded_at` returns when a model was last seen out of memory. With `has_prompt_cache` the
    runners are llama-servers. Older ones keep one conversation in each slot, and no more.
    """

    capacity = UNBOUNDED
    cache_kind = CacheKind()
    has_slots = False

    def __init__(
        self,
        settings: BackendSettings,
        unloaded_at: Callable[[str], float],
        *,
        has_prompt_cache: bool,
    ) -> None:
        self._settings = settings
        self._unloaded_at = unloaded_at
        self._kind: type[ModelMirror] = EntryMirror
        if has_prompt_cache:
            self._kind = RunnerMirror
        self._mirrors: dict[str, ModelMirror] = {}  # by model, least recently used first

    def entries(self) -> list[Entry]:
        """List the entries of all the models."""
        return [entry for mirror in self._mirrors.values() for entry in mirror.entries()]

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request, from its own model's cache if that still exists."""
        mirror = self._mirrors.get(request.model)
        if mirror is None or self._is_stale(request.model):
            return [Candidate()]
        return mirror.match(request)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, first dropping what an unload has destroyed."""
        mirror = self._use(request.model)
        if self._is_stale(request.model):
            mirror.relieve("critical")
        mirror.begin(ticket, request, hint, now)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end. The mirrors of the other models ignore its ticket."""
        for mirror in self._mirrors.values():
            mirror.finish(ticket, usage, now)

    def clear(self) -> None:
        """Forget the entries and the running requests of all the models."""
        for mirror in self._mirrors.values():
            mirror.clear()

    def snapshot(self) -> MirrorSnapshot:
        """Return the entries for another replica, each with its model's name."""
        stored: list[SnapshotEntry] = []
        for model, mirror in self._mirrors.items():
            stored += [replace(held, model=model) for held in mirror.snapshot().entries]
        return MirrorSnapshot(tuple(stored))

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add each of a snapshot's entries to its own model's mirror."""
        for stored in snapshot.entries:
            self._use(stored.model).restore(MirrorSnapshot((stored,)))

    def _use(self, model: str) -> ModelMirror:
        """Return a model's mirror, which is made if need be, and mark it most recently used."""
        mirror = self._mirrors.pop(model, None)
        if mirror is None:
            mirror = self._kind(MemoryTypeEstimator.of(self._settings), self._settings.slots or 1)
        self._mirrors[model] = mirror
        if len(self._mirrors) > MAX_MIRRORED_MODELS:
            least_recent = next(iter(self._mirrors))
            del self._mirrors[least_recent]
        return mirror

    def _is_stale(self, model: str) -> bool:
        """Tell whether a model has been seen out of memory since its newest entry was used."""
        last_use = max((entry.used for entry in self._mirrors[model].entries()), default=math.inf)
        return last_use < self._unloaded_at(model)


def _unsteered(request: RoutingRequest) -> RoutingRequest:
    """Return a request as a runner gets it from Ollama, which passes on no slot's name."""
    return replace(request, steer=False, engine={})
