"""This module simulates what llama.cpp keeps between requests: slots, checkpoints and the prompt cache.

An attention model can drop any tail of its KV cache. A hybrid model's recurrent state cannot be
rewound, so it resumes only at a checkpoint. The prompt cache keeps copies of slots in the host's RAM.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from milepost.core.prompt import Prompt

N_UBATCH = 512
CTX_CHECKPOINTS = 32
SLOT_PROMPT_SIMILARITY = 0.1
MIN_F_KEEP = 0.25  # the part of a cached entry that a prompt must share in order to take it
NO_PROMPT = Prompt(b"", array("I", [0]))


@dataclass(frozen=True, slots=True, eq=False)
class History:
    """A history is the contents of a slot, of an entry in the prompt cache, or of a slot file."""

    prompt: Prompt = NO_PROMPT
    n_output: int = 0  # tokens after the prompt that a trace does not show, and that therefore match nothing
    checkpoints: tuple[int, ...] = ()  # ascending

    @property
    def length(self) -> int:
        return self.prompt.tokens + self.n_output

    def starts_with(self, other: "History") -> bool:
        return other is self or self.prompt.common(other.prompt) >= other.length

    def size(self, token_size: float, state_size: float) -> float:
        """Return the size of the KV cache, the recurrent state, and the copy of that state in each checkpoint."""
        n_states = 1 + len(self.checkpoints) if self.length else 0
        return self.length * token_size + n_states * state_size


@dataclass(slots=True)
class Slot:
    id: int
    history: History = History()
    busy: bool = False
    last_used: int = -1
    last_task: int | None = None

    def similar_prefix(self, prompt: Prompt) -> int:
        """Return how many tokens the slot shares with the prompt, or 0 if they are too small a part of it."""
        shared = self.history.prompt.common(prompt)
        return shared if shared / prompt.tokens > SLOT_PROMPT_SIMILARITY else 0


@dataclass
class SlotCache:
    """This is the cache of one llama-server. The arguments stand for its flags."""

    n_slots: int = 1
    hybrid: bool = False
    host_tokens: float = 0  # --cache-ram, in tokens
    state_tokens: float = 0  # how much of that a recurrent state takes
    unified: bool = False  # --kv-unified; the size of its pool is not simulated
    ctx_checkpoints: int = CTX_CHECKPOINTS
    checkpoint_min_step: int = 8192

    def __post_init__(self) -> None:
        self.slots = [Slot(number) for number in range(self.n_slots)]
        self.prompt_cache: list[History] = []  # oldest first
        self.ticks = count()

    def idle_slots(self, id_slot: int | None = None) -> list[Slot]:
        """Return the slots in which a request could begin now."""
        allowed = self.slots if id_slot is None else [self.slots[id_slot % self.n_slots]]
        return [slot for slot in allowed if not slot.busy]

    def reusable(self, history: History, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens need no prefill after that history. The last one always does."""
        shared = min(history.prompt.common(prompt), prompt.tokens - 1)
        if not self.hybrid or shared == history.length:
            return shared
        return max((position for position in history.checkpoints if position <= shared), default=0)

    def begin(
        self, prompt: Prompt, *, id_slot: int | None, user_starts: Sequence[int], n_output: int = 0, reuse: bool = True
    ) -> tuple[Slot, int]:
        """Give the prompt an idle slot, as if its prefill were done. Return the slot and the cached tokens."""
        slot = self._choose(prompt, id_slot)
        loses_most = slot.similar_prefix(prompt) < slot.history.length / 2
        if loses_most or (id_slot is None and not slot.history.length):
            self._save(slot.history)  # which can evict the very entry that the prompt would have taken
            slot.history = self._load(slot.history, prompt)
        cached = self.reusable(slot.history, prompt) if reuse else 0
        checkpoints = self._prefill(slot.history, start=cached, length=prompt.tokens, user_starts=user_starts)
        slot.history = History(prompt, n_output, checkpoints)
        slot.busy, slot.last_task = True, next(self.ticks)
        for idle in self.idle_slots() if self.host_tokens else ():
            self._save(idle.history)
            if self.unified:
                idle.history = History()
        return slot, cached

    def end(self, slot: Slot, with_output: Prompt | None = None) -> None:
        """Release a slot. Where the output's tokens are known, `with_output` is the prompt followed by them."""
        if with_output is not None:
            slot.history = replace(slot.history, prompt=with_output)
        slot.busy, slot.last_used = False, next(self.ticks)

    def _choose(self, prompt: Prompt, id_slot: int | None) -> Slot:
        """Return the most similar slot, or else an empty one, or else the least recently used."""
        idle = self.idle_slots(id_slot)
        closest = max(idle, key=lambda slot: slot.similar_prefix(prompt))
        if closest.similar_prefix(prompt):
            return closest
        return min(idle, key=lambda slot: (slot.history.length > 0, slot.last_used))

    def _save(self, history: History) -> None:
        """Copy a slot to the prompt cache, in place of the entries that it extends, and then of the oldest."""
        if not 0 < history.size(1, self.state_tokens) <= self.host_tokens:
            return
        if any(entry.starts_with(history) for entry in self.prompt_cache):
            return  # and that entry does not even become the newest
        self.prompt_cache = [*(entry for entry in self.prompt_cache if not history.starts_with(entry)), history]
        while sum(entry.size(1, self.state_tokens) for entry in self.prompt_cache) > self.host_tokens:
            del self.prompt_cache[0]

    def _load(self, current: History, prompt: Prompt) -> History:
        """Take out the entry that both shares more with the prompt and loses less of itself, or keep `current`."""
        best, best_shared = current, current.prompt.common(prompt)
        best_f_keep = best_shared / max(current.length, 1)
        for entry in self.prompt_cache:
            shared = entry.prompt.common(prompt)
            f_keep = shared / entry.length
            if f_keep >= MIN_F_KEEP and f_keep > best_f_keep and shared > best_shared:
                best, best_shared, best_f_keep = entry, shared, f_keep
        if best is not current:
            self.prompt_cache.remove(best)
        return best

    def _prefill(self, history: History, *, start: int, length: int, user_starts: Sequence[int]) -> tuple[int, ...]:
        """Return the checkpoints after a prefill. Each is taken as a batch starts, so batches are cut short for them.

        Batches that end merely because they are full are left out here, since no checkpoint follows them.
        """
        if not (self.hybrid and self.ctx_checkpoints):
            return ()
        held = [position for position in history.checkpoints if position <= start]
        own: set[int] = set()
        while start < length:
            # The last user message gets a checkpoint, and so does any other with none close before it.
            spaced = [at for at in user_starts if not held or at - held[-1] > self.checkpoint_min_step]
            due = {*spaced, *user_starts[-1:]}
            end = min(stop for stop in (*due, length - N_UBATCH - 4, length - 4, length) if stop > start)
            if start > 0 and (start in due or length - end < N_UBATCH):
                held = [*(position for position in self._make_room(held, own) if position != start), start]
                own.add(start)
            start = end
        return tuple(held)

    def _make_room(self, held: list[int], own: set[int]) -> list[int]:
        """Return what stays of the checkpoints when one more is about to be taken.

        The oldest that lie close to their predecessor go, unless this task took them, until the
        new one would leave the list one short of its limit. If it would still overflow, the first go.
        """
        surplus = len(held) + 2 - self.ctx_checkpoints
        kept = held[:1]
        for position in held[1:]:
            if surplus > 0 and position not in own and position - kept[-1] <= self.checkpoint_min_step:
                surplus -= 1
            else:
                kept.append(position)
        overflow = max(len(kept) + 1 - self.ctx_checkpoints, 0)
        return kept[overflow:]
