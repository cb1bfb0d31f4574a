"""What running a prompt in one of llama.cpp's slots would reuse and destroy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from milepost.cache.beliefs import Credit, Habits
from milepost.cache.entry import Entry
from milepost.cache.host_cache import HostCache
from milepost.cache.mirror import Ask, Loss, Offer, Outcome
from milepost.cache.retention import Checkpoint
from milepost.cache.slot_rules import Arrangement, Slot, SlotRules, arrange, pick_slot, take_checkpoints

WATCHED_PARKED = 8  # the newest; older ones seldom come back
# Shares of the prompt. A named slot skips the host cache, and what that costs shows only some turns later.
NAMING_TOLL = 0.5
LESSER_TOLL = 0.15  # where the engine's own pick would skip it too


@dataclass(slots=True)
class Forecast:
    """For one request, against one state of the host cache."""

    ask: Ask
    rules: SlotRules
    habits: Habits
    credit: Credit
    host: HostCache
    capacity: int
    _commons: dict[Entry, int] = field(default_factory=dict)

    def arrange(self, slots: tuple[Slot, ...], named: int | None) -> Arrangement:
        return arrange(slots, self.host, self.capacity, self.rules, self.ask.prompt, self._common, named)

    def toll(self, slots: Sequence[Slot]) -> int:
        """Of naming a slot."""
        if not self.rules.host_cache or self.rules.by_message:
            return 0
        _, consults = pick_slot(slots, self.rules, self.ask.prompt.tokens, self._common, None)
        return int((NAMING_TOLL if consults else LESSER_TOLL) * self.ask.prompt.tokens)

    def offer(self, slots: tuple[Slot, ...], named: int | None) -> Offer:
        ask, arranged = self.ask, self.arrange(slots, named)
        source = arranged.slots[arranged.slot].entry
        losses = self._losses(slots, arranged, source)
        root = ask.prompt.root
        shared = root > 0 and any(slot.entry and self._common(slot.entry) >= root for slot in slots)
        gain = -self._root(slots[arranged.slot].entry)
        if shared or 2 * root >= ask.prompt.tokens:
            result = entry_after(ask, source, Outcome(ask.prompt.tokens), self.rules, self.habits, 0.0)
            losses += self._stranded(slots, arranged, result)
            gain += self._root(result) * shared
        leaving = tuple(
            (index, slot.entry)
            for index, slot in enumerate(slots)
            if slot.entry and slot.ticket is None and (index == arranged.slot or not arranged.slots[index].entry)
        )
        reuse = self.credit.scale(source, expected_reuse(ask, source, self.habits)) if source else 0
        return Offer(
            reuse, source, losses, slot=arranged.slot, leaving=leaving, root_gain=0 if self.rules.empties_idle else gain
        )

    def _common(self, entry: Entry) -> int:
        if (common := self._commons.get(entry)) is None:
            common = self._commons[entry] = self.habits.common(entry, self.ask.prompt)
        return common

    def _losses(self, slots: Sequence[Slot], arranged: Arrangement, source: Entry | None) -> tuple[Loss, ...]:
        before = {slot.entry: None for slot in slots if slot.entry and slot.ticket is None}
        after = {slot.entry for index, slot in enumerate(arranged.slots) if index != arranged.slot}
        if arranged.host is not self.host:
            before |= dict.fromkeys(self.host.surviving(self.capacity))
        after.update(arranged.host.surviving(self.capacity))
        return tuple(
            Loss(entry, self.credit.scale(entry, entry.length - self._kept(entry, source)))
            for entry in filterfalse(after.__contains__, before)
        )

    def _kept(self, entry: Entry, source: Entry | None) -> int:
        """How much of a lost entry its conversation could still resume from in the slot."""
        return source.resume(min(self._common(entry), self._common(source)), self.habits.rewind) if source else 0

    def _root(self, entry: Entry | None) -> int:
        return entry.resume(entry.prompt.root, self.habits.rewind) if entry else 0

    def _stranded(self, before: Sequence[Slot], arranged: Arrangement, result: Entry) -> tuple[Loss, ...]:
        """A short conversation in a slot draws every prompt with its root, and keeps the engine from its host cache."""
        if self.rules.empties_idle or 2 * result.prompt.root < result.length:
            return ()
        after = [Slot(result) if at == arranged.slot else Slot(slot.entry) for at, slot in enumerate(arranged.slots)]
        before = [Slot(slot.entry) for slot in before]
        return tuple(
            Loss(parked, parked.length - self._root(result))
            for parked in arranged.host.surviving(self.capacity)[-WATCHED_PARKED:]
            if not self._reaches(after, parked) and self._reaches(before, parked)
        )

    def _reaches(self, slots: Sequence[Slot], parked: Entry) -> bool:
        return pick_slot(slots, self.rules, parked.length, lambda held: held.common(parked.prompt), None)[1]


def expected_reuse(ask: Ask, source: Entry | None, habits: Habits) -> int:
    return habits.reuse(source, ask.prompt) if source and ask.use_cache else 0


def entry_after(
    ask: Ask, source: Entry | None, outcome: Outcome, rules: SlotRules, habits: Habits, now: float
) -> Entry:
    """What the slot holds once a request that resumed from `source` has ended."""
    expected = expected_reuse(ask, source, habits)
    start = outcome.cached if ask.exact and outcome.cached is not None else expected
    kept = source.checkpoints_to(start) if source else ()
    if source and start > expected + ask.tolerance and start <= ask.prompt.root:
        kept += (Checkpoint(start, now),)  # the count shows one that was missed, and other chats will use it
    chain = take_checkpoints(kept, ask.prompt, start, rules, now)
    reached = max(outcome.reached, start)
    # The last sampled token is never fed back, so the slot holds one fewer than was generated.
    reply = max(outcome.reply - 1, 0)
    return Entry(ask.prompt.cut(reached), now, ask.tip, reply, tuple(c for c in chain if c.position < reached))
