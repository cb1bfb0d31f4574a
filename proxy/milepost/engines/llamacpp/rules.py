"""How llama.cpp picks a slot, uses its prompt cache and takes checkpoints, as functions over values."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from milepost.core.entry import Entry
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.core.request import RoutingRequest
from milepost.core.value import value
from milepost.engines.llamacpp.prompt_cache import Cached, Common, Limit, PromptCache

SIMILARITY = 0.1  # the engine's default --slot-prompt-similarity
SAVE_BELOW = 0.5  # a request that would keep less of its slot makes the engine consult the prompt cache
LENGTH_SLACK = 32  # tokens by which a slot's length may differ from the usage, as with drafts and stop words
LAST_TOKENS = 4  # the last checkpoint lies this far before a prompt's end
MAX_REPLY_CELLS = 4096
OLD_SPACING = 64  # the least distance between an old build's checkpoints
# In `RoutingRequest.engine`: the client's own slot, or None if none may be named; and False if it wants no reuse.
ID_SLOT, CACHE_PROMPT = "id_slot", "cache_prompt"
SCRUBBED = Entry(Prompt(b"\xff" * KEY_BYTES, array("I", [1])), 0.0)


@value()
class SlotRules:
    """The flags that decide what a server keeps."""

    prompt_cache: bool = True
    saves_idle: bool = False  # starting a task copies the idle slots to the prompt cache
    clears_idle: bool = False  # and empties them, as under a unified KV pool
    pool: int = 0  # the cells of a unified KV pool in which idle slots stay; 0 if there is no such pool
    similarity: float = SIMILARITY
    checkpoints: int = 32
    min_step: int = 8192
    every: int = 8192  # an old build takes periodic checkpoints, and none at messages
    batch: int = 2048
    ubatch: int = 512
    cache_bytes: int = 8 * 1024**3
    old_build: bool = False  # a named slot skips the prompt cache, and Messages cannot name one

    @property
    def guess(self) -> str:
        """Name the behaviour that no route shows. The names are stored, so they do not follow the attributes'."""
        named = {
            "host_cache": self.prompt_cache,
            "empties_idle": self.clears_idle,
            "no_similarity": not self.similarity,
        }
        return ",".join(name for name, holds in named.items() if holds)


@value()
class Slot:
    entry: Entry | None = None
    released: float = -1.0
    ticket: int | None = None  # the request that is running in it
    unknown: bool = False  # it may hold something that Milepost did not send


@value()
class Memory:
    """Everything that a server holds."""

    slots: tuple[Slot, ...]
    cache: PromptCache
    limit: Limit

    def with_slot(self, index: int, slot: Slot) -> "Memory":
        return Memory((*self.slots[:index], slot, *self.slots[index + 1 :]), self.cache, self.limit)

    def holding(self, index: int, entry: Entry | None) -> "Memory":
        slot = self.slots[index]
        return self.with_slot(index, Slot(entry, slot.released, slot.ticket))

    def idle(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.ticket is None]


@value()
class TaskStart:
    """The server at the moment when it starts to prefill: the slot holds whatever the prompt will resume from."""

    slot: int
    memory: Memory
    loaded: Cached | None = None
    consulted: bool = False  # the prompt cache was searched

    @property
    def source(self) -> Entry | None:
        return self.memory.slots[self.slot].entry


def may_name_slot(request: RoutingRequest) -> bool:
    return request.steer and ID_SLOT not in request.engine


def wants_reuse(request: RoutingRequest) -> bool:
    return bool(request.engine.get(CACHE_PROMPT, True))


def start_task(
    memory: Memory, rules: SlotRules, prompt: Prompt, *, common: Common, named: int | None, output_reused: bool
) -> TaskStart:
    """Work out what starting a task does. Needs an idle slot."""
    chosen, consults = pick_slot(memory.slots, rules, prompt.tokens, common, named)
    held, cache, loaded = memory.slots[chosen].entry, memory.cache, None
    consults = consults and rules.prompt_cache
    if consults:
        if held:  # first, so it may push out the very entry that is wanted
            cache = cache.save(held, memory.limit, output_reused)
        if loaded := cache.better(held, prompt, common, memory.limit):
            held, cache = loaded.entry, cache.without([loaded.entry])
    memory = save_idle(Memory(memory.slots, cache, memory.limit), rules, output_reused, sparing=chosen)
    return TaskStart(chosen, memory.holding(chosen, held), loaded, consults)


def scrub(memory: Memory, rules: SlotRules, slot: int, output_reused: bool) -> Memory:
    started = start_task(memory, rules, SCRUBBED.prompt, common=lambda _: 0, named=slot, output_reused=output_reused)
    return started.memory.holding(slot, SCRUBBED)


def slots_to_erase(memory: Memory, sparing: int, free_cells: int) -> list[int]:
    """List the idle slots that must go for the others to fit in `free_cells`, the least recently used first.

    The engine would drop the one with the lowest id, unsaved, and only once a batch had failed.
    """
    others = [index for index in memory.idle() if index != sparing]
    staying, erased = 0, []
    for index in sorted(others, key=lambda index: -memory.slots[index].released):
        if (entry := memory.slots[index].entry) is None:
            continue
        if staying + entry.length <= free_cells:
            staying += entry.length
        else:
            erased.append(index)
    return erased[::-1]


def cells_for(request: RoutingRequest, pool: int) -> int:
    """Return the cells that are kept free of idle slots for a request: its prompt, and a usual reply."""
    reply = min(request.max_output or MAX_REPLY_CELLS, MAX_REPLY_CELLS, pool // 16)
    return request.prompt.tokens + request.tolerance + reply


def save_idle(memory: Memory, rules: SlotRules, output_reused: bool, sparing: int | None = None) -> Memory:
    """Apply what the start of any task does to the other slots."""
    for index, slot in enumerate(memory.slots if rules.saves_idle else ()):
        if index == sparing or slot.ticket is not None:
            continue
        if slot.entry:
            memory = replace(memory, cache=memory.cache.save(slot.entry, memory.limit, output_reused))
        if rules.clears_idle and (slot.entry or slot.unknown):
            memory = memory.holding(index, None)
    return memory


def pick_slot(
    slots: Sequence[Slot], rules: SlotRules, tokens: int, common: Common, named: int | None
) -> tuple[int, bool]:
    """Give the slot that the engine takes, and whether it then consults its prompt cache."""
    if named is not None:
        entry = slots[named].entry
        if entry is None or rules.old_build or not rules.similarity:
            return named, False
        return named, common(entry) <= rules.similarity * tokens or common(entry) < SAVE_BELOW * entry.length
    idle = {index: slot for index, slot in enumerate(slots) if slot.ticket is None}
    held = {index: slot.entry for index, slot in idle.items() if slot.entry}
    if held and rules.similarity:
        best = max(held, key=lambda index: common(held[index]))
        if common(held[best]) > rules.similarity * tokens:
            return best, common(held[best]) < SAVE_BELOW * held[best].length
    if rules.old_build:
        return min(idle, key=lambda index: (idle[index].released, -index)), True
    return min(idle, key=lambda index: (index in held or idle[index].unknown, idle[index].released)), True


def take_checkpoints(
    kept: Sequence[int], request: RoutingRequest, start: int, rules: SlotRules
) -> tuple[list[int], int]:
    """Give a slot's checkpoints after a prefill from `start`, and how many of them that prefill made.

    The engine prefills in batches, which it cuts short at some user messages and twice near the end. It may take a
    checkpoint before each batch.
    """
    positions, made, total = [*kept], set[int](), request.prompt.tokens
    users = [] if rules.old_build else [position for position in request.user_starts if position >= start]
    last_user = users[-1] if users else None
    tail = min(rules.batch, LAST_TOKENS + rules.ubatch)
    primed = request.primer - tail  # the one checkpoint of the primer that the request itself keeps
    cuts = (primed, total - tail, total - LAST_TOKENS, total)

    def is_due(user: int) -> bool:
        return user == last_user or not positions or user > positions[-1] + rules.min_step

    while start < total and rules.checkpoints:
        end = min(start + rules.batch, *(cut for cut in cuts if cut > start))
        end = next((user for user in users if start < user < end and is_due(user)), end)
        due = total < end + rules.ubatch or start == primed or (start in users and is_due(start))
        if rules.old_build:
            gap = start - max(positions, default=0)
            due = gap > OLD_SPACING and (due or 0 < rules.every <= gap)
        if start and due:
            positions = sorted({*_make_room(positions, made, rules), start})
            made.add(start)
        start = end
    return positions, len(made)


def _make_room(positions: Sequence[int], own: set[int], rules: SlotRules) -> list[int]:
    """Drop the oldest checkpoints that lie close to the one before, and failing that the first."""
    kept: list[int] = []
    excess = len(positions) + 2 - rules.checkpoints
    for position in positions:
        if excess > 0 and kept and position not in own and position <= kept[-1] + rules.min_step:
            excess -= 1
        else:
            kept.append(position)
    return kept[max(len(kept) + 1 - rules.checkpoints, 0) :]
