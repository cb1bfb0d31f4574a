"""Ollama. It loads models on demand, and a model's cache goes when it is unloaded."""

import math
from collections.abc import Callable, Sequence

from milepost.clock import now
from milepost.config import BackendSettings
from milepost.core.entry import Entry
from milepost.core.protocols import UNBOUNDED, Mirror, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.base import BackendInfo, Card, Engine, whole_number
from milepost.engines.client import BackendClient
from milepost.engines.entry_mirror import EntryMirror
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.routes import OLLAMA_API, STANDARD, Routes, models_in

PATHS = OLLAMA_API | {"/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"}
DEFAULT_TAG = ":latest"  # it lists this, and its clients leave it out
START_SECONDS = 1.0  # of the process that runs a model
BYTES_PER_SECOND = 1e9
MOST_MODELS = 32


class Ollama(Engine):
    name = "ollama"
    routes = Routes(STANDARD | OLLAMA_API, listings=("/api/version", "/api/tags", "/api/ps"))
    always_answers = True

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._unloaded: dict[str, float] = {}  # when each model was last seen out of memory

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return bool(cards) and all(":" in card["id"] for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        asked = now()
        listings = {path: (await self.client.call(path)).fields for path in self.routes.listings}
        if self.settings.engine == "auto" and not all(listings.values()):
            return None
        loaded = {model["name"] for model in models_in(listings["/api/ps"])}
        load_seconds = {
            model["name"]: START_SECONDS + (whole_number(model, "size") or 0) / BYTES_PER_SECOND
            for model in models_in(listings["/api/tags"])
            if model["name"] not in loaded and not model.get("remote_host")
        }
        earlier = {model: when for model, when in self._unloaded.items() if model in loaded}
        self._unloaded = earlier | dict.fromkeys(load_seconds, asked)
        return BackendInfo(
            cards,
            self.settings.slots if len(cards) == 1 else None,  # its limit is for each model, so with several it queues
            asleep=not loaded,
            unused=False,  # it shows an empty cache by being asleep
            paths=PATHS,
            aliases={card["id"].removesuffix(DEFAULT_TAG): card["id"] for card in cards},
            reports_reuse=False,
            load_seconds=load_seconds,
            listings=listings,
        )

    def mirror(self, max_entries: int) -> Mirror:
        return OllamaMirror(self.settings, lambda model: self._unloaded.get(model, -math.inf))


class OllamaMirror:
    """One cache for each model. `unloaded` gives when a model was last seen out of memory."""

    capacity = UNBOUNDED

    def __init__(self, settings: BackendSettings, unloaded: Callable[[str], float]) -> None:
        self._settings = settings
        self._unloaded = unloaded
        self._mirrors: dict[str, EntryMirror] = {}  # least recently used first

    def entries(self) -> list[Entry]:
        return [entry for mirror in self._mirrors.values() for entry in mirror.entries()]

    def match(self, request: RoutingRequest) -> list[Candidate]:
        mirror = self._mirrors.get(request.model)
        return [Candidate()] if mirror is None or self._is_stale(request.model) else mirror.match(request)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        mirror = self._use(request.model)
        if self._is_stale(request.model):
            mirror.relieve("critical")
        mirror.begin(ticket, request, hint, now)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        for mirror in self._mirrors.values():
            mirror.finish(ticket, usage, now)

    def clear(self) -> None:
        for mirror in self._mirrors.values():
            mirror.clear()

    def snapshot(self) -> MirrorSnapshot:
        held = (SnapshotEntry(entry, model=model) for model, each in self._mirrors.items() for entry in each.entries())
        return MirrorSnapshot(tuple(held))

    def restore(self, snapshot: MirrorSnapshot) -> None:
        for stored in snapshot.entries:
            self._use(stored.model).restore(MirrorSnapshot((stored,)))

    def _use(self, model: str) -> EntryMirror:
        mirror = self._mirrors.pop(model, None)
        self._mirrors[model] = mirror or EntryMirror(MemoryTypeEstimator.of(self._settings), self._settings.slots or 1)
        if len(self._mirrors) > MOST_MODELS:
            del self._mirrors[next(iter(self._mirrors))]
        return self._mirrors[model]

    def _is_stale(self, model: str) -> bool:
        return any(entry.used < self._unloaded(model) for entry in self._mirrors[model].entries()[-1:])
