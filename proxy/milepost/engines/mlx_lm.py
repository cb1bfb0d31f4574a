"""mlx-lm's `mlx_lm.server`. A request leaves up to three entries, and the kind of which there are most makes room."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from milepost.config import BackendSettings
from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.entry import ATTENTION, Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.engines.base import BackendInfo, Card, Engine, Fields
from milepost.engines.client import BackendClient
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.mirror import BaseMirror
from milepost.engines.mlx_lm_launch import MlxLmLauncher

PATHS = frozenset({"/v1/chat/completions", "/chat/completions", "/v1/completions"})
ASSISTANT, USER, SYSTEM = range(3)
# It holds one model, lists all that are downloaded, and swaps on demand. No route says which it holds.
SWAP_SECONDS = 30.0  # to load a model, and for the displaced one's next request to load that again
UNKNOWN_SECONDS = 1.0  # keeps a model on the server that is known to hold it, and leaves the others for other models

TypedEntries = tuple[tuple[int, Entry], ...]  # oldest first; a hit does not make an entry younger


@dataclass(frozen=True, slots=True)
class MlxLmOptions:
    """The server does not report this flag, so repeat it if you set it there."""

    prompt_cache_size: int = setting(10, integer(1, 1024), "Entries kept.")


class MlxLm(Engine):
    name = "mlx-lm"
    launcher = MlxLmLauncher
    options_type = MlxLmOptions
    options: MlxLmOptions

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._loaded: str | None = None  # the model of the latest request
        self._load_seconds: dict[str, float] = {}  # changed in place, since a swap cannot wait for the next probe

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """It never names itself, but its cards have no owner. With no Hugging Face cache folder it lists none."""
        return all(card.keys() == {"id", "object", "created"} for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        if self.settings.engine == "auto":
            health = await self.client.call("/health")
            if not health.server.startswith("BaseHTTP/") or "status" not in health.fields:
                return None
        if self.settings.models:
            cards = [card for card in cards if card["id"] in self.settings.models]
        own = next((card["id"] for card in cards if card["id"].startswith("/")), None)  # it was started on that folder
        self._price_loads(cards, self._loaded or own)
        aliases = {"default_model": own} if own else {}
        return BackendInfo(cards, self.settings.slots, paths=PATHS, aliases=aliases, load_seconds=self._load_seconds)

    async def may_take(self, name: str, path: str) -> bool:
        return name == "default_model"  # for any other it would unload its model, and look for one to download

    def mirror(self, max_entries: int) -> Mirror:
        capacity = min(self.options.prompt_cache_size, max_entries)
        return MlxLmMirror(MemoryTypeEstimator.of(self.settings), capacity, self._note_model)

    def _note_model(self, model: str) -> None:
        if model != self._loaded:
            self._loaded = model
            self._price_loads(self.info.cards, model)

    def _price_loads(self, cards: Sequence[Card], loaded: str | None) -> None:
        others = [card["id"] for card in cards if card["id"] != loaded] if len(cards) > 1 else []
        self._load_seconds.clear()
        self._load_seconds.update(dict.fromkeys(others, SWAP_SECONDS if loaded else UNKNOWN_SECONDS))

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        messages = fields.get("messages")
        last = messages[-1] if isinstance(messages, list) and messages else None
        return {"user_last": isinstance(last, dict) and last.get("role") == "user"}


class MlxLmMirror(BaseMirror):
    def __init__(self, memory_type: MemoryTypeEstimator, capacity: int, note_model: Callable[[str], None]) -> None:
        super().__init__(memory_type)
        self._note_model = note_model
        self._capacity = capacity
        self._held: TypedEntries = ()

    def entries(self) -> list[Entry]:
        return [entry for _, entry in self._held]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        self._note_model(request.model)
        super().begin(ticket, request, hint, now)

    def snapshot(self) -> MirrorSnapshot:
        return self.memory_type.snapshot(SnapshotEntry(entry, kind) for kind, entry in self._held)

    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        return Entry(request.prompt, now, request.last_message_hash)

    def _losses(self, request: RoutingRequest, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        kept = [entry for _, entry in self._after(request, result, source)]
        return tuple(self._loss(entry, kept) for entry in self.entries() if entry not in kept)

    def _store(self, request: RoutingRequest, result: Entry, hit: Entry | None, output: int) -> None:
        self._held = self._after(request, replace(result, output=output), hit)

    def _after(self, request: RoutingRequest, result: Entry, source: Entry | None) -> TypedEntries:
        prompt, held = request.prompt, self._held
        segments = [(ASSISTANT, prompt.last_message_end)]  # it always stops before the last token, and saves there
        if request.engine.get("user_last"):
            segments = [(SYSTEM, prompt.system_end), (USER, prompt.last_message_end)]
        for kind, end in () if request.media else segments:
            if end > self._reuse(source, prompt):
                held = self._inserted(held, kind, Entry(prompt.cut(end), result.used, request.last_message_hash))
        return self._inserted(held, ASSISTANT, result)

    def _inserted(self, held: TypedEntries, kind: int, new: Entry) -> TypedEntries:
        trimmable = self.memory_type.current == ATTENTION or new.length <= self.memory_type.current.whole

        def redundant(old: Entry) -> bool:
            return self.memory_type.common(old, new.prompt) >= old.length and (trimmable or old.length == new.length)

        held = (*(item for item in held if not redundant(item[1])), (kind, new))
        if len(held) <= self._capacity:
            return held
        leaving = _victim([kind for kind, _ in held])
        return held[:leaving] + held[leaving + 1 :]

    def _restore(self, stored: SnapshotEntry) -> None:
        self._held = (*self._held, (stored.place, stored.entry))[-self._capacity :]

    def _empty(self) -> None:
        self._held = ()


def _victim(kinds: list[int]) -> int:
    for kind in (ASSISTANT, USER):
        if kind in kinds and kinds.count(kind) >= kinds.count(kind + 1):
            return kinds.index(kind)
    return kinds.index(SYSTEM)
