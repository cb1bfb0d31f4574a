"""mlx-lm's `mlx_lm.server`. A request leaves up to three entries, and the kind of which there are most makes room."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.entry import ATTENTION, Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.engines.base import BackendInfo, Card, Engine, Fields
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.mirror import BaseMirror
from milepost.engines.mlx_lm_launch import MlxLmLauncher

PATHS = frozenset({"/v1/chat/completions", "/chat/completions", "/v1/completions"})
ASSISTANT, USER, SYSTEM = range(3)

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

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """It never names itself, but its cards have no owner."""
        return bool(cards) and all(card.keys() == {"id", "object", "created"} for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        if self.settings.engine == "auto" and not (await self.client.call("/health")).server.startswith("BaseHTTP/"):
            return None
        return BackendInfo(cards, self.settings.slots, paths=PATHS)

    async def may_take(self, name: str, path: str) -> bool:
        return name == "default_model"  # for any other it would unload its model, and look for one to download

    def mirror(self, max_entries: int) -> Mirror:
        return MlxLmMirror(MemoryTypeEstimator.of(self.settings), min(self.options.prompt_cache_size, max_entries))

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        messages = fields.get("messages")
        last = messages[-1] if isinstance(messages, list) and messages else None
        return {"user_last": isinstance(last, dict) and last.get("role") == "user"}


class MlxLmMirror(BaseMirror):
    def __init__(self, memory_type: MemoryTypeEstimator, capacity: int) -> None:
        super().__init__(memory_type)
        self._capacity = capacity
        self._held: TypedEntries = ()

    def entries(self) -> list[Entry]:
        return [entry for _, entry in self._held]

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
        if request.engine.get("user_last") and not request.media:
            for kind, end in ((SYSTEM, prompt.system_end), (USER, prompt.last_message_end)):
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
