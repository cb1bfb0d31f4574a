"""How llama.cpp picks a slot and uses its prompt cache, as functions over values.

A *slot* holds one conversation's state, and runs one *task* (a request) at a time. The *prompt
cache* holds copies of slots in the host's RAM. To *consult* it is to copy the chosen slot there,
and then to load an entry that suits the prompt better, if there is one. A *scrub* is a task of one
token, which Milepost sends to make the engine do that.

The rules are those of `get_available_slot` and `--cache-idle-slots` in today's `llama-server`.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.entry import Entry
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.core.request import RoutingRequest
from milepost.core.value import value
from milepost.engines.llamacpp.cache.prompt_cache import Cached, Common, Limit, PromptCache
from milepost.engines.llamacpp.flags import DEFAULT_UBATCH

SIMILARITY = 0.1  # the engine's default --slot-prompt-similarity
MIN_KEPT_SHARE = 0.5  # a request that would keep less of its slot consults the prompt cache
LAST_TOKENS = 4  # the last checkpoint lies this far before a prompt's end
MAX_REPLY_CELLS = 4096
REPLIES_IN_POOL = 16  # room for a reply is at most this part of the pool

# Keys of `RoutingRequest.engine`.
ID_SLOT = "id_slot"  # the client's own slot, or None if no slot may be named
CACHE_PROMPT = "cache_prompt"  # False if the client wants no reuse

SCRUBBED = Entry(Prompt(b"\xff" * KEY_BYTES, array("I", [1])), 0.0)  # what a scrub leaves


@value()
class SlotRules:
    """The flags that decide what a server keeps."""

    prompt_cache: bool = True
    saves_idle: bool = False  # starting a task copies the idle slots to the prompt cache
    clears_idle: bool = False  # and empties them, as under a unified KV pool
    pool: int = 0  # the cells of a unified KV pool in which idle slots stay; otherwise 0
    similarity: float = SIMILARITY
    checkpoints: int = 32
    min_step: int = 8192
    batch: int = 2048
    ubatch: int = DEFAULT_UBATCH
    cache_bytes: int = 8 * 1024**3

    @property
    def guess(self) -> str:
        """Name the behaviour that no route shows. These names are stored, and must not change."""
        named = {
            "host_cache": self.prompt_cache,
            "empties_idle": self.clears_idle,
            "no_similarity": not self.similarity,
        }
        return ",".join(name for name, holds in named.items() if holds)


@value()
class Slot:
    """One slot, as far as Milepost knows it."""

    entry: Entry | None = None
    released: float = -1.0  # when it was last used
    ticket: int | None = None  # the request that is running in it
    unknown: bool = False  # it may hold something that Milepost did not send


@value()
class Memory:
    """Everything that a server holds."""

    slots: tuple[Slot, ...]
    cache: PromptCache
    limit: Limit

    def with_slot(self, index: int, slot: Slot) -> "Memory":
        """Return the memory with one slot replaced."""
        slots = (*self.slots[:index], slot, *self.slots[index + 1 :])
        return Memory(slots, self.cache, self.limit)

    def holding(self, index: int, entry: Entry | None) -> "Memory":
        """Return the memory with other contents in one slot, which is then no longer unknown."""
        slot = self.slots[index]
        return self.with_slot(index, Slot(entry, slot.released, slot.ticket))

    def idle(self) -> list[int]:
        """List the indices of the slots that run nothing."""
        return [index for index, slot in enumerate(self.slots) if slot.ticket is None]


@value()
class TaskStart:
    """The server as it starts to prefill. The slot holds whatever the prompt will resume from."""

    slot: int
    memory: Memory
    loaded: Cached | None = None  # from the prompt cache
    consulted: bool = False  # the prompt cache was searched

    @property
    def source(self) -> Entry | None:
        """Return the entry from which the prompt will resume, if there is one."""
        return self.memory.slots[self.slot].entry


class Pick(NamedTuple):
    """The slot that the engine takes for a task."""

    slot: int
    consults_cache: bool


def may_name_slot(request: RoutingRequest) -> bool:
    """Tell whether steering is on, and the client's own fields leave the slot to Milepost."""
    return request.steer and ID_SLOT not in request.engine


def wants_reuse(request: RoutingRequest) -> bool:
    """Tell whether the client has left `cache_prompt` on."""
    return bool(request.engine.get(CACHE_PROMPT, True))


def start_task(
    memory: Memory,
    rules: SlotRules,
    prompt: Prompt,
    *,
    common: Common,
    named: int | None,
    output_reused: bool,
) -> TaskStart:
    """Work out what starting a task does to the slots and the prompt cache. A slot must be idle."""
    if named is None:
        pick = _pick_any_slot(memory.slots, rules, prompt.tokens, common)
    else:
        pick = _pick_named_slot(memory.slots, rules, prompt.tokens, common, named)
    held = memory.slots[pick.slot].entry
    cache = memory.cache
    loaded = None
    consults = pick.consults_cache and rules.prompt_cache
    if consults:
        if held:  # the copy comes first, so it may push out the very entry that is wanted
            cache = cache.save(held, memory.limit, output_reused)
        loaded = cache.better(held, prompt, common, memory.limit)
        if loaded:
            held = loaded.entry
            cache = cache.without([held])
    memory = Memory(memory.slots, cache, memory.limit)
    memory = save_idle(memory, rules, output_reused, sparing=pick.slot)
    return TaskStart(pick.slot, memory.holding(pick.slot, held), loaded, consults)


def scrub(memory: Memory, rules: SlotRules, slot: int, output_reused: bool) -> Memory:
    """Return the memory after a task of one token, which matches nothing, has run in a slot."""
    started = start_task(
        memory,
        rules,
        SCRUBBED.prompt,
        common=lambda _: 0,
        named=slot,
        output_reused=output_reused,
    )
    return started.memory.holding(slot, SCRUBBED)


def save_idle(
    memory: Memory,
    rules: SlotRules,
    output_reused: bool,
    sparing: int | None = None,
) -> Memory:
    """Return the memory once a task's start has copied the other idle slots to the prompt cache."""
    if not rules.saves_idle:
        return memory
    for index, slot in enumerate(memory.slots):
        if index == sparing or slot.ticket is not None:
            continue
        if slot.entry:
            cache = memory.cache.save(slot.entry, memory.limit, output_reused)
            memory = Memory(memory.slots, cache, memory.limit)
        may_hold_something = slot.entry is not None or slot.unknown
        if rules.clears_idle and may_hold_something:
            memory = memory.holding(index, None)
    return memory


def slots_to_erase(memory: Memory, sparing: int, free_cells: int) -> list[int]:
    """List the idle slots that must go for the others to fit in `free_cells`, the oldest first.

    The engine would drop the one with the lowest id, unsaved, and only once a batch had failed.
    """
    others = [index for index in memory.idle() if index != sparing]
    latest_first = sorted(others, key=lambda index: -memory.slots[index].released)
    kept_cells = 0
    erased = []
    for index in latest_first:
        entry = memory.slots[index].entry
        if entry is None:
            continue
        if kept_cells + entry.length <= free_cells:
            kept_cells += entry.length
        else:
            erased.append(index)
    return erased[::-1]


def cells_for(request: RoutingRequest, pool: int) -> int:
    """Return the cells of a KV pool that a request needs: for its prompt, and a usual reply."""
    max_output = request.max_output or MAX_REPLY_CELLS
    reply = min(max_output, MAX_REPLY_CELLS, pool // REPLIES_IN_POOL)
    return request.prompt.tokens + request.tolerance + reply


def _pick_named_slot(
    slots: Sequence[Slot],
    rules: SlotRules,
    tokens: int,
    common: Common,
    named: int,
) -> Pick:
    """Take a named slot. It consults the prompt cache only if it has contents that suit badly."""
    entry = slots[named].entry
    if entry is None or not rules.similarity:
        return Pick(named, consults_cache=False)
    is_similar = common(entry) > rules.similarity * tokens
    loses_most = common(entry) < MIN_KEPT_SHARE * entry.length
    return Pick(named, consults_cache=loses_most or not is_similar)


def _pick_any_slot(slots: Sequence[Slot], rules: SlotRules, tokens: int, common: Common) -> Pick:
    """Take the most similar idle slot, or else an empty one, or else the oldest."""
    idle = {index: slot for index, slot in enumerate(slots) if slot.ticket is None}
    held = {index: slot.entry for index, slot in idle.items() if slot.entry}
    if held and rules.similarity:
        best = max(held, key=lambda index: common(held[index]))
        shared = common(held[best])
        if shared > rules.similarity * tokens:
            return Pick(best, consults_cache=shared < MIN_KEPT_SHARE * held[best].length)

    def empty_then_oldest(index: int) -> tuple[bool, float]:
        has_contents = index in held or idle[index].unknown
        return has_contents, idle[index].released

    return Pick(min(idle, key=empty_then_oldest), consults_cache=True)
