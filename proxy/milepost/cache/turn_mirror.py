"""SwiftLM's cache: entries that, on a hybrid model, also keep a few states from the starts of earlier turns."""

from collections.abc import Sequence
from dataclasses import replace

from milepost.cache.entry import Entry
from milepost.cache.entry_mirror import EntryMirror
from milepost.cache.mirror import Ask, Offer
from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint

MOST_STATES = 4
LEAST_GAP = 2048


def turn_states(prompt: Prompt, start: int, inherited: Sequence[int]) -> list[int]:
    """Where an entry has states besides its end, after a read from `start`."""
    positions, last = set(inherited), start
    for turn in prompt.boundaries:
        if last < turn < prompt.last_message_end and (not last or turn - last >= LEAST_GAP):
            positions.add(last := turn)
    kept = sorted(position for position in positions if 0 < position < prompt.last_message_end)
    while len(kept) > MOST_STATES:
        gaps = [min(kept[i] - kept[i - 1], kept[i + 1] - kept[i]) for i in range(1, len(kept) - 1)]
        del kept[1 + gaps.index(min(gaps))]
    return kept


def bypasses(ask: Ask) -> bool:
    """The engine neither looks such a request up nor saves it."""
    return ask.media or ask.requantised or ask.route == "completions"


class TurnMirror(EntryMirror):
    def offers(self, ask: Ask) -> Sequence[Offer]:
        return [Offer()] if bypasses(ask) else super().offers(ask)

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        if not bypasses(ask):
            super().begin(ticket, ask, hint, now)

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        entry = super()._result(ask, source, reuse, now)
        if self.habits.rewind.kind == "window" or not ask.prompt.last_message_end:
            return entry
        # These are kept while the model is still taken for an attention one, so that a branch can show otherwise.
        inherited = [state.position for state in source.checkpoints_to(reuse)] if source else []
        positions = (*turn_states(ask.prompt, reuse, inherited), ask.prompt.last_message_end)
        return replace(entry, checkpoints=tuple(Checkpoint(position, now) for position in positions))

    def _vanished(self, entry: Entry) -> None:
        """Only memory pressure loses an entry early, and only critical pressure loses the newest."""
        if entry in self._entries:
            self.relieve("critical" if entry is self._entries[-1] else "warning")
