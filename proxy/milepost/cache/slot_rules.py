"""How llama.cpp picks a slot, uses its host cache and takes checkpoints, as functions over values."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from milepost.cache.entry import Entry
from milepost.cache.host_cache import Common, HostCache, Parked
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Checkpoint
from milepost.value import value

SAVE_BELOW = 0.5  # a slot that would keep less than this goes to the host cache first
LAST_TOKENS = 4
SPACING = 64
PARSE_SECONDS, PARSE_RATE = 0.008, 100_000  # tokens a second; measured with a 49,000-word vocabulary on one core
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
class Arrangement:
    """The engine at the moment when it starts to read: the slot holds whatever the prompt will resume from."""

    slot: int
    slots: tuple[Slot, ...]
    host: HostCache
    loaded: Parked | None = None
    consulted: bool = False  # the host cache was searched


def parse_seconds(tokens: int) -> float:
    """How long a chat takes to be rendered and tokenised, before it joins the engine's queue."""
    return PARSE_SECONDS + tokens / PARSE_RATE


def arrange(
    slots: tuple[Slot, ...],
    host: HostCache,
    capacity: int,
    rules: SlotRules,
    prompt: Prompt,
    common: Common,
    named: int | None,
) -> Arrangement:
    """Needs an idle slot."""
    chosen, consult = pick_slot(slots, rules, prompt.tokens, common, named)
    held, loaded = slots[chosen].entry, None
    consult = consult and rules.host_cache
    if consult:
        loaded = host.better(held, prompt, common, capacity)
        host = host.swap(held, loaded.entry if loaded else None, capacity)
        held = loaded.entry if loaded else held
    slots, host = park_idle(slots, host, capacity, rules, sparing=chosen)
    return Arrangement(chosen, with_slot(slots, chosen, replace(slots[chosen], entry=held)), host, loaded, consult)


def park_idle(
    slots: tuple[Slot, ...], host: HostCache, capacity: int, rules: SlotRules, sparing: int | None = None
) -> tuple[tuple[Slot, ...], HostCache]:
    """What the start of any task does to the other slots."""
    for index, slot in enumerate(slots if rules.parks_idle else ()):
        if index != sparing and slot.entry and slot.ticket is None:
            host = host.swap(slot.entry, None, capacity)
            slots = with_slot(slots, index, replace(slot, entry=None)) if rules.empties_idle else slots
    return slots, host


def with_slot(slots: tuple[Slot, ...], index: int, slot: Slot) -> tuple[Slot, ...]:
    return (*slots[:index], slot, *slots[index + 1 :])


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
