"""SwiftLM, which reports no reuse and takes no hints. Milepost times it, and steers by routing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.config.kinds import integer
from milepost.config.option import setting
from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.retention import Checkpoint
from milepost.engines.base import (
    Activity,
    BackendInfo,
    Card,
    Engine,
    Fields,
    owned_by,
    whole_number,
)
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

PATHS = frozenset({"/v1/chat/completions", "/v1/completions"})
KV_BITS = "kv_bits"  # in `RoutingRequest.engine`: whether the request quantises its KV cache
MAX_TURN_CHECKPOINTS = 4  # in an entry, besides the one at its end
MIN_CHECKPOINT_GAP = 2048  # tokens


@dataclass(frozen=True, slots=True)
class SwiftLmOptions:
    """Repeat this flag if you set it on the server, and its `--parallel` as `slots`."""

    prompt_cache_entries: int = setting(
        1,
        integer(),
        "Conversations kept. A value below 1 logs a warning and becomes 1.",
        raised_to=1,
    )


class SwiftLm(Engine):
    """A SwiftLM server."""

    name = "swiftlm"
    options_type = SwiftLmOptions
    options: SwiftLmOptions

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether a card has the owner that SwiftLM gives its model."""
        return owned_by(cards, "mlx-community")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Return what `/health` says, or None if that shows another engine."""
        health = (await self.client.call("/health")).fields
        served = whole_number(health, "stats", "requests_total")
        if self.settings.engine == "auto" and served is None:
            return None
        return BackendInfo(
            cards,
            self.settings.slots or 1,
            model=str(health.get("model", "")),
            served=served or 0,
            paths=PATHS,
            reports_reuse=False,
        )

    async def activity(self) -> Activity:
        """Report it as working if it has an active request, and otherwise as unknown."""
        health = (await self.client.call("/health")).fields
        if whole_number(health, "stats", "requests_active"):
            return Activity(working=True)
        return Activity()

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror of as many entries as the options say."""
        capacity = min(self.options.prompt_cache_entries, max_entries)
        return SwiftLmMirror(MemoryTypeEstimator.of(self.settings), capacity)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return whether a request sets `kv_bits`, with which it bypasses the cache."""
        return {KV_BITS: fields.get("kv_bits") is not None}


class SwiftLmMirror(EntryMirror):
    """A mirror whose entries, on a hybrid model, also have checkpoints at a few earlier turns."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request, which reuses nothing if it bypasses the cache."""
        if _bypasses_cache(request):
            return [Candidate()]
        return super().match(request)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, unless it bypasses the cache."""
        if not _bypasses_cache(request):
            super().begin(ticket, request, hint, now)

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        entry = super()._result(request, source, reuse, now)
        prompt = request.prompt
        if self.memory_type.current.kind == "window" or not prompt.last_message_end:
            return entry
        # Checkpoints are kept while the model is still taken for an attention one too, so that a
        # branch can show otherwise.
        inherited = []
        if source:
            inherited = [checkpoint.position for checkpoint in source.checkpoints_to(reuse)]
        positions = (*_turn_checkpoints(prompt, reuse, inherited), prompt.last_message_end)
        checkpoints = tuple(Checkpoint(position, now) for position in positions)
        return replace(entry, checkpoints=checkpoints)

    def _vanished(self, entry: Entry) -> None:
        """Take a missing entry for memory pressure, since nothing else loses one early."""
        if entry not in self._entries:
            return
        if entry is self._entries[-1]:
            self.relieve("critical")  # a mere warning would have spared the newest
        else:
            self.relieve("warning")


def _turn_checkpoints(prompt: Prompt, start: int, inherited: Sequence[int]) -> list[int]:
    """List where an entry has checkpoints besides its end, after a prefill from `start`.

    A cold prefill takes one at its first boundary. The rest are at least MIN_CHECKPOINT_GAP apart.
    """
    end = prompt.last_message_end
    positions = set(inherited)
    previous = start
    for boundary in prompt.boundaries:
        is_far_enough = previous == 0 or boundary - previous >= MIN_CHECKPOINT_GAP
        if is_far_enough and previous < boundary < end:
            positions.add(boundary)
            previous = boundary
    kept = sorted(position for position in positions if 0 < position < end)
    while len(kept) > MAX_TURN_CHECKPOINTS:
        del kept[_most_crowded(kept)]
    return kept


def _most_crowded(positions: Sequence[int]) -> int:
    """Return the index of the position nearest to a neighbour, never the first or the last."""

    def gap(index: int) -> int:
        before = positions[index] - positions[index - 1]
        after = positions[index + 1] - positions[index]
        return min(before, after)

    return min(range(1, len(positions) - 1), key=gap)


def _bypasses_cache(request: RoutingRequest) -> bool:
    """Tell whether the engine neither looks a request up nor saves it."""
    if request.dialect == "completions":
        return True
    return request.media or bool(request.engine.get(KV_BITS))
