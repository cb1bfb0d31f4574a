"""Ollama, which loads models on demand. A model's cache goes when the model is unloaded."""

import math
from collections.abc import Callable, Sequence

from milepost.clock import now
from milepost.config import BackendSettings
from milepost.core.entry import Entry
from milepost.core.protocols import UNBOUNDED, Mirror, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.base import BackendInfo, Card, Engine, whole_number
from milepost.engines.client import BackendClient
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.routes import OLLAMA_API, STANDARD, Document, Routes, models_in

PATHS = OLLAMA_API | {"/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"}
DEFAULT_TAG = ":latest"  # it lists this, and its clients leave it out
START_SECONDS = 1.0  # to start the process that runs a model
LOAD_BYTES_PER_SECOND = 1e9
MAX_MIRRORED_MODELS = 32


class Ollama(Engine):
    """An Ollama server."""

    name = "ollama"
    routes = Routes(STANDARD | OLLAMA_API, listings=("/api/version", "/api/tags", "/api/ps"))
    always_answers = True

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._unloaded_at: dict[str, float] = {}  # when each model was last seen out of memory

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether there are models, and all have a tag, as in `llama3:8b`."""
        return bool(cards) and all(":" in card["id"] for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Return which models are loaded and what the others cost, or None for another engine."""
        asked_at = now()
        listings = {path: (await self.client.call(path)).fields for path in self.routes.listings}
        if self.settings.engine == "auto" and not all(listings.values()):
            return None
        loaded = {model["name"] for model in models_in(listings["/api/ps"])}
        load_seconds = _load_seconds(listings["/api/tags"], loaded)
        earlier = {model: when for model, when in self._unloaded_at.items() if model in loaded}
        self._unloaded_at = earlier | dict.fromkeys(load_seconds, asked_at)

        n_slots = None  # its limit is for each model, so with several it is left to queue
        if len(cards) == 1:
            n_slots = self.settings.slots
        return BackendInfo(
            cards,
            n_slots,
            asleep=not loaded,
            unused=False,  # it shows an empty cache by being asleep
            paths=PATHS,
            aliases={card["id"].removesuffix(DEFAULT_TAG): card["id"] for card in cards},
            reports_reuse=False,
            load_seconds=load_seconds,
            listings=listings,
        )

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror, which asks this engine when a model was last unloaded."""
        return OllamaMirror(self.settings, lambda model: self._unloaded_at.get(model, -math.inf))


class OllamaMirror:
    """A `Mirror` that is one `EntryMirror` for each model.

    `unloaded_at` returns when a model was last seen out of memory.
    """

    capacity = UNBOUNDED

    def __init__(self, settings: BackendSettings, unloaded_at: Callable[[str], float]) -> None:
        self._settings = settings
        self._unloaded_at = unloaded_at
        self._mirrors: dict[str, EntryMirror] = {}  # by model, least recently used first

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
            stored += [SnapshotEntry(entry, model=model) for entry in mirror.entries()]
        return MirrorSnapshot(tuple(stored))

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add each of a snapshot's entries to its own model's mirror."""
        for stored in snapshot.entries:
            self._use(stored.model).restore(MirrorSnapshot((stored,)))

    def _use(self, model: str) -> EntryMirror:
        """Return a model's mirror, which is made if need be, and mark it most recently used."""
        mirror = self._mirrors.pop(model, None)
        if mirror is None:
            mirror = EntryMirror(MemoryTypeEstimator.of(self._settings), self._settings.slots or 1)
        self._mirrors[model] = mirror
        if len(self._mirrors) > MAX_MIRRORED_MODELS:
            least_recent = next(iter(self._mirrors))
            del self._mirrors[least_recent]
        return mirror

    def _is_stale(self, model: str) -> bool:
        """Tell whether a model has been seen out of memory since its newest entry was used."""
        entries = self._mirrors[model].entries()
        if not entries:
            return False
        return entries[-1].used < self._unloaded_at(model)


def _load_seconds(tags: Document, loaded: set[str]) -> dict[str, float]:
    """Estimate the time to load each model of `/api/tags` that is local and not in memory."""
    seconds = {}
    for model in models_in(tags):
        if model["name"] in loaded or model.get("remote_host"):
            continue
        size = whole_number(model, "size") or 0
        seconds[model["name"]] = START_SECONDS + size / LOAD_BYTES_PER_SECOND
    return seconds
