"""SwiftLM. It reports no reuse and takes no hints, so Milepost times it and steers by placement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.retention import Checkpoint
from milepost.engines.base import Activity, BackendInfo, Card, Engine, Fields, owned_by, whole_number
from milepost.engines.entry_mirror import EntryMirror
from milepost.engines.memory_type import MemoryTypeEstimator

PATHS = frozenset({"/v1/chat/completions", "/v1/completions"})
MOST_STATES = 4
LEAST_GAP = 2048


@dataclass(frozen=True, slots=True)
class SwiftLmOptions:
    """Repeat this flag if you set it on the server, and its `--parallel` as `slots`."""

    prompt_cache_entries: int = setting(
        1, integer(), "Conversations kept. A value below 1 logs a warning and becomes 1.", raised_to=1
    )


class SwiftLm(Engine):
    name = "swiftlm"
    options_type = SwiftLmOptions
    options: SwiftLmOptions

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "mlx-community")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        health = (await self.client.call("/health")).fields
        served = whole_number(health, "stats", "requests_total")
        if self.settings.engine == "auto" and served is None:
            return None
        n_slots, model = self.settings.slots or 1, str(health.get("model", ""))
        return BackendInfo(cards, n_slots, model=model, served=served or 0, paths=PATHS, reports_reuse=False)

    async def activity(self) -> Activity:
        health = (await self.client.call("/health")).fields
        return Activity(working=True if whole_number(health, "stats", "requests_active") else None)

    def mirror(self, max_entries: int) -> Mirror:
        return SwiftLmMirror(MemoryTypeEstimator.of(self.settings), min(self.options.prompt_cache_entries, max_entries))

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        return {"kv_bits": fields.get("kv_bits") is not None}


class SwiftLmMirror(EntryMirror):
    """Entries that, on a hybrid model, also keep a few states from the starts of earlier turns."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        return [Candidate()] if _bypasses(request) else super().match(request)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        if not _bypasses(request):
            super().begin(ticket, request, hint, now)

    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        entry, prompt = super()._result(request, source, reuse, now), request.prompt
        if self.memory_type.current.kind == "window" or not prompt.last_message_end:
            return entry
        # These are kept while the model is still taken for an attention one, so that a branch can show otherwise.
        inherited = [state.position for state in source.checkpoints_to(reuse)] if source else []
        positions = (*turn_states(prompt, reuse, inherited), prompt.last_message_end)
        return replace(entry, checkpoints=tuple(Checkpoint(position, now) for position in positions))

    def _vanished(self, entry: Entry) -> None:
        """Take it for memory pressure, since nothing else loses an entry early. Only critical loses the newest."""
        if entry in self._entries:
            self.relieve("critical" if entry is self._entries[-1] else "warning")


def turn_states(prompt: Prompt, start: int, inherited: Sequence[int]) -> list[int]:
    """List where an entry has states besides its end, after a prefill from `start`."""
    positions, last = set(inherited), start
    for turn in prompt.boundaries:
        if last < turn < prompt.last_message_end and (not last or turn - last >= LEAST_GAP):
            positions.add(turn)
            last = turn
    kept = sorted(position for position in positions if 0 < position < prompt.last_message_end)
    while len(kept) > MOST_STATES:
        gaps = [min(kept[i] - kept[i - 1], kept[i + 1] - kept[i]) for i in range(1, len(kept) - 1)]
        del kept[1 + gaps.index(min(gaps))]
    return kept


def _bypasses(request: RoutingRequest) -> bool:
    """Tell whether the engine neither looks a request up nor saves it."""
    return bool(request.media or request.engine.get("kv_bits") or request.dialect == "completions")
