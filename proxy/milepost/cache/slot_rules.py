"""How llama.cpp picks a slot, uses its host cache and takes checkpoints, as functions over values."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from milepost.cache.entry import Entry
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Checkpoint
from milepost.value import value

Common = Callable[[Entry], int]

SAVE_BELOW = 0.5  # a slot that would keep less than this goes to the host cache first
LOAD_FROM = 0.25  # a parked entry is loaded only if this much of it matches
LAST_TOKENS = 4
SPACING = 64
MOST_PARKED = 256
UNLIMITED = sys.maxsize


@value()
class SlotRules:
    """The flags and the behaviour that differ between servers."""

    host_cache: bool = True
    parks_idle: bool = False  # starting a task copies the idle slots to the host cache
    empties_idle: bool = False  # and empties them
    by_message: bool = False  # later builds: checkpoints at user messages, and a named slot may use the host cache
    similarity: float = 0.1
    checkpoints: int = 32
    every: int = 8192
    batch: int = 2048
    ubatch: int = 512
    cache_bytes: int = 8 * 1024**3  # the host cache's limit

    @property
    def guess(self) -> str:
        """Names the behaviour that no route tells."""
        return ",".join(
            name for name in ("host_cache", "parks_idle", "empties_idle", "by_message") if getattr(self, name)
        )


@value()
class Slot:
    entry: Entry | None = None
    released: float = -1.0
    ticket: int | None = None  # the request that is running in it


@value()
class Parked:
    """The cache drops its oldest first, so an entry is gone once it and all newer ones have outgrown the cache.

    The size of the cache in tokens is a guess, so entries stay listed past it, in case the guess rises.
    """

    entry: Entry
    peak: int = 0  # the most tokens that it and newer entries came to

    def survives(self, capacity: int) -> bool:
        return self.peak <= capacity


Host = tuple[Parked, ...]


@value()
class Arrangement:
    """The engine at the moment when it starts to read: the slot holds whatever the prompt will resume from."""

    slot: int
    slots: tuple[Slot, ...]
    host: Host
    loaded: Parked | None = None
    consulted: bool = False  # the host cache was searched


def arrange(
    slots: tuple[Slot, ...], host: Host, capacity: int, rules: SlotRules, tokens: int, common: Common, named: int | None
) -> Arrangement:
    """Needs an idle slot."""
    chosen, consult = pick_slot(slots, rules, tokens, common, named)
    held, loaded = slots[chosen].entry, None
    consult = consult and rules.host_cache
    if consult:
        host = _park(host, held, capacity)
        if loaded := _better_parked(host, capacity, held, common):
            held, host = loaded.entry, tuple(parked for parked in host if parked is not loaded)
        host = _settle(host)
    arranged = list(slots)
    arranged[chosen] = replace(slots[chosen], entry=held)
    for index, slot in enumerate(slots):
        if rules.parks_idle and index != chosen and slot.entry and slot.ticket is None:
            host = _settle(_park(host, slot.entry, capacity))
            arranged[index] = replace(slot, entry=None) if rules.empties_idle else slot
    return Arrangement(chosen, tuple(arranged), host, loaded, consult)


def pick_slot(
    slots: Sequence[Slot], rules: SlotRules, tokens: int, common: Common, named: int | None
) -> tuple[int, bool]:
    """The slot, and whether the engine then turns to its host cache."""
    if named is not None:
        entry = slots[named].entry
        return named, rules.by_message and entry is not None and common(entry) < SAVE_BELOW * entry.length
    idle = {index: slot for index, slot in enumerate(slots) if slot.ticket is None}
    held = {index: slot.entry for index, slot in idle.items() if slot.entry}
    if held and rules.similarity:
        best = max(held, key=lambda index: common(held[index]))
        if common(held[best]) > rules.similarity * tokens:
            return best, common(held[best]) < SAVE_BELOW * held[best].length
    empty = [index for index in idle if index not in held] if rules.by_message else []
    return min(empty or idle, key=lambda index: (idle[index].released, -index)), True


def _park(host: Host, entry: Entry | None, capacity: int) -> Host:
    if entry is None or any(parked.survives(capacity) and _contains(parked.entry, entry) for parked in host):
        return host
    return (*(parked for parked in host[1 - MOST_PARKED :] if not _contains(entry, parked.entry)), Parked(entry))


def _contains(longer: Entry, shorter: Entry) -> bool:
    return longer is shorter or (longer.length >= shorter.length and longer.prompt.keys.startswith(shorter.prompt.keys))


def _better_parked(host: Host, capacity: int, held: Entry | None, common: Common) -> Parked | None:
    best = None
    most, share = (common(held), common(held) / max(held.length, 1)) if held else (0, -1.0)
    for parked in host:
        if parked.survives(capacity):
            match = common(parked.entry)
            kept = match / max(parked.entry.length, 1)
            if kept >= LOAD_FROM and kept > share and match > most:
                best, most, share = parked, match, kept
    return best


def _settle(host: Host) -> Host:
    """The newest entry stays whatever its size."""
    settled: list[Parked] = []
    total = 0
    for parked in reversed(host):
        total += parked.entry.length
        settled.append(Parked(parked.entry, total) if settled and total > parked.peak else parked)
    return tuple(reversed(settled))


def take_checkpoints(
    kept: tuple[Checkpoint, ...], prompt: Prompt, start: int, rules: SlotRules, now: float
) -> tuple[Checkpoint, ...]:
    """The engine reads in batches, cut short twice near the end, and may take a checkpoint before each."""
    positions = [checkpoint.position for checkpoint in kept]
    total = prompt.tokens
    cuts = {total - min(rules.batch, LAST_TOKENS + rules.ubatch), total - LAST_TOKENS, total}
    messages = set(prompt.boundaries[-2:] if rules.by_message else ())
    while start < total:
        end = min(start + rules.batch, *(cut for cut in cuts | messages if cut > start))
        last = positions[-1] if positions else 0
        due = total < end + rules.ubatch or start in messages or 0 < rules.every <= start - last
        if due and start and end >= SPACING and (not positions or start > last + SPACING):
            positions.append(start)
        start = end
    chain = (*kept, *(Checkpoint(position, now) for position in positions[len(kept) :]))
    return chain[-rules.checkpoints :] if rules.checkpoints else ()
