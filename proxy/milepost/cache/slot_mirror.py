"""llama.cpp's slots, host cache and checkpoints, under one set of `SlotRules`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from milepost.cache.beliefs import Credit, Habits
from milepost.cache.contents import PARKED, Contents, Held
from milepost.cache.entry import Entry
from milepost.cache.host_cache import HostCache, Parked
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.cache.prompt import Prompt
from milepost.cache.slot_offers import Forecast, entry_after, expected_reuse
from milepost.cache.slot_rules import UNLIMITED, Arrangement, Slot, SlotRules, park_idle, pick_slot, with_slot
from milepost.value import value

LARGEST_CUT = 0.8  # of the host cache's size by one miss, which may have had another cause
FAR_OFF = 8  # unless that size was this many times too large
FEW_ENTRIES = 3


@value()
class Visit:
    ask: Ask
    arrangement: Arrangement
    slots_before: tuple[Slot, ...]
    host_before: HostCache
    hint: int | None = None
    arrives: float = 0.0

    @property
    def overwritten(self) -> Entry | None:
        """What the slot held before any load from the host cache."""
        return self.slots_before[self.arrangement.slot].entry

    @property
    def source(self) -> Entry | None:
        return self.arrangement.slots[self.arrangement.slot].entry


class SlotMirror:
    def __init__(self, slots: int, rules: SlotRules, habits: Habits) -> None:
        self.rules = rules
        self.habits = habits
        self.slots = (Slot(),) * slots
        self.capacity = UNLIMITED  # of the host cache, in tokens; no route tells it
        self._host = HostCache()
        self._warned = False  # by a miss that was not believed
        self._credit = Credit()
        self._visits: dict[int, Visit] = {}
        self._undoable: dict[int, None] = {}  # the tickets that have begun since any other change

    def entries(self) -> Iterator[Entry]:
        yield from (slot.entry for slot in self.slots if slot.entry)
        yield from self._host.surviving(self.capacity)

    def offers(self, ask: Ask) -> Sequence[Offer]:
        """The engine's own pick comes first, so that a slot is named only where that is better."""
        forecast = self._forecast(ask)
        own = None if ask.slot is None else ask.slot % len(self.slots)
        idle = [index for index, slot in enumerate(self.slots) if slot.ticket is None]
        offers = []
        if own in idle or (own is None and idle):
            offers.append(forecast.offer(self.slots, own))
        if own is None and ask.may_hint:
            toll = forecast.toll(self.slots) if idle else 0
            offers += [replace(forecast.offer(self.slots, index), hint=index, toll=toll) for index in idle]
        for index, slot in enumerate(self.slots):
            if slot.ticket is not None and own in (None, index):
                visit = self._visits[slot.ticket]
                whole = Outcome(visit.ask.prompt.tokens)
                result = entry_after(visit.ask, visit.source, whole, self.rules, self.habits, slot.released)
                freed = with_slot(self.slots, index, Slot(result, slot.released))
                offers.append(replace(forecast.offer(freed, own), after=slot.ticket))
        return offers

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        """`now` may lie a little ahead: it is when the engine will have the request."""
        named = hint if ask.slot is None else ask.slot % len(self.slots)
        if all(slot.ticket is not None for slot in (self.slots if named is None else [self.slots[named]])):
            return  # the engine will queue it, and where it lands cannot be known
        arranged = self._forecast(ask).arrange(self.slots, named)
        self._visits[ticket] = Visit(ask, arranged, self.slots, self._host, hint, now)
        self._undoable[ticket] = None
        self.slots, self._host = arranged.slots, arranged.host
        self.slots = with_slot(self.slots, arranged.slot, Slot(self.slots[arranged.slot].entry, now, ticket))

    def error(self, ticket: int, cached: int) -> bool | None:
        """Whether these rules mispredicted a running request; None if they lost track of it."""
        visit = self._visits.get(ticket)
        return None if visit is None else not self._explains(visit.source, visit.ask, cached)

    def finish(self, ticket: int, outcome: Outcome, now: float, *, teach: bool = True) -> None:
        if ticket not in self._visits:
            return
        on_the_way = self._recall(ticket, now)
        visit = self._visits.pop(ticket)
        source = visit.source
        if outcome.cached is not None and visit.ask.use_cache:
            source = self._correct(visit, outcome.cached, now, teach)
        result = entry_after(visit.ask, source, outcome, self.rules, self.habits, now) if outcome.reached else source
        slot, actual = visit.arrangement.slot, outcome.slot
        if actual is not None and actual < len(self.slots) and self.slots[actual].ticket is None:
            self.slots = with_slot(self.slots, slot, Slot(visit.overwritten, self.slots[actual].released))
            slot = actual
        self.slots = with_slot(self.slots, slot, Slot(result, now))
        for other, later in on_the_way.items():
            self.begin(other, later.ask, later.hint, later.arrives)

    def load(self, slot: int, entry: Entry | None) -> None:
        self.slots, self._undoable = with_slot(self.slots, slot, replace(self.slots[slot], entry=entry)), {}

    def task_started(self) -> None:
        self.slots, self._host = park_idle(self.slots, self._host, self.capacity, self.rules)
        self._undoable = {}

    def possessions(self) -> Iterator[Entry]:
        """All that it may hold, however small the host cache is thought to be."""
        yield from (slot.entry for slot in self.slots if slot.entry)
        yield from self._host.entries
        yield from (Entry(ask.prompt, 0.0) for ask in self.running())

    def running(self) -> Iterator[Ask]:
        return (visit.ask for visit in self._visits.values())

    def consults(self, prompt: Prompt, named: int | None) -> bool:
        """Whether the engine would search its host cache, if it has one."""
        if all(slot.ticket is not None for slot in self.slots):
            return True
        return pick_slot(self.slots, self.rules, prompt.tokens, lambda held: held.common(prompt), named)[1]

    def clear(self) -> None:
        self.slots = (Slot(),) * len(self.slots)
        self._host = HostCache()
        self._credit = Credit()
        self._visits, self._undoable = {}, {}

    def contents(self) -> Contents:
        held = [Held(parked.entry, PARKED, peak=parked.peak) for parked in self._host.parked()]
        held += [Held(slot.entry, index) for index, slot in enumerate(self.slots) if slot.entry]
        return replace(self.habits.describe(held), guess=self.rules.guess, capacity=self.capacity)

    def adopt(self, contents: Contents) -> None:
        self.habits.adopt(contents)
        self._undoable = {}
        self.capacity = UNLIMITED if contents.capacity is None else contents.capacity
        if self.rules.host_cache:
            parked = (Parked(held.entry, held.peak) for held in contents.held if held.place == PARKED)
            self._host = HostCache.of([*self._host.parked(), *parked])
        for held in contents.held:
            if 0 <= held.place < len(self.slots):
                self.slots = with_slot(self.slots, held.place, Slot(held.entry, held.entry.used))

    def _recall(self, ticket: int, now: float) -> dict[int, Visit]:
        """Take back the requests that have not reached the engine, since they will find this one's slot idle."""
        later: dict[int, Visit] = {}
        for other in reversed(self._undoable):
            if other == ticket or self._visits[other].arrives <= now:
                break
            later = {other: self._visits.pop(other), **later}
            self.slots, self._host = later[other].slots_before, later[other].host_before
        self._undoable = {}
        return later

    def _forecast(self, ask: Ask) -> Forecast:
        return Forecast(ask, self.rules, self.habits, self._credit, self._host, self.capacity)

    def _reuse(self, source: Entry | None, ask: Ask) -> int:
        return expected_reuse(ask, source, self.habits)

    def _explains(self, source: Entry | None, ask: Ask, cached: int) -> bool:
        return self.habits.explains(source, ask, cached) if source else cached <= ask.tolerance

    def _correct(self, visit: Visit, cached: int, now: float, teach: bool) -> Entry | None:
        """Learn from the engine's count, and return the entry that it really resumed from."""
        ask, source, arranged = visit.ask, visit.source, visit.arrangement
        expected = self._reuse(source, ask)
        if abs(expected - cached) > ask.tolerance and (other := self._unswap(visit, cached)):
            return other
        if self._explains(source, ask, cached):
            if arranged.loaded and arranged.loaded.peak and cached > ask.prompt.root + ask.tolerance:
                self._warned = False
            if source and teach:
                self.habits.learn(source, ask, cached)
            if source:
                self._credit.learn(source, ask, self._reuse(source, ask), cached, now)
            return source
        if cached < expected and arranged.loaded and arranged.loaded.peak:
            self._shrink(arranged.loaded)
            return visit.overwritten
        if cached > expected:
            return self._find(ask, cached, arranged.consulted) or source
        if source and cached <= ask.tolerance:  # any more shows that the engine has not been emptied
            self._credit.learn(source, ask, expected, cached, now)
        return source

    def _unswap(self, visit: Visit, cached: int) -> Entry | None:
        """A count that fits only another slot's contents shows that two requests once took each other's slots."""
        if not cached or cached == self._reuse(visit.overwritten, visit.ask):
            return None
        ask, held = visit.ask, visit.overwritten
        picked, match = visit.hint is None and ask.slot is None, held.common(ask.prompt) if held else 0
        for index, slot in enumerate(visit.slots_before):
            if slot.entry and cached == self._reuse(slot.entry, ask):
                if picked and slot.ticket is None and slot.entry.common(ask.prompt) < match:
                    continue  # the engine would have found the better one in either slot
                if self.slots[index] == Slot(slot.entry, slot.released):
                    self.load(index, held)
                return slot.entry
        return None

    def _shrink(self, lost: Parked) -> None:
        """A miss may have had another cause, so one that leaves hardly any cache is believed only the second time."""
        if lost.peak < FEW_ENTRIES * lost.entry.length and not self._warned:
            self._warned = True
            return
        least = 0 if self.capacity > FAR_OFF * lost.peak else int(self.capacity * LARGEST_CUT)
        self.capacity = max(min(self.capacity, lost.peak - 1), least)

    def _find(self, ask: Ask, cached: int, consulted: bool) -> Entry | None:
        """The engine had more than expected: the host cache is larger than was thought, or it used another entry."""
        for parked in reversed(self._host.parked()):
            if abs(self._reuse(parked.entry, ask) - cached) <= ask.tolerance:
                if consulted and parked.peak > self.capacity:  # past it, since only a miss can show too large a size
                    self.capacity = 2 * parked.peak - self.capacity
                self._host = self._host.without([parked.entry])
                return parked.entry
        return None
