"""What a simulated llama.cpp keeps between requests: slots, checkpoints and the prompt cache.

An attention model can drop any tail of its KV cache. A hybrid model's recurrent state cannot be
rewound, so it resumes only at a checkpoint. The prompt cache keeps copies of slots in the host's
RAM. Names such as `f_keep` and `id_slot` are llama.cpp's.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from milepost.core.prompt import Prompt

N_UBATCH = 512
LAST_BATCH_TOKENS = 4  # a prompt's last tokens get a batch of their own, for a checkpoint before it
CTX_CHECKPOINTS = 32
SLOT_PROMPT_SIMILARITY = 0.1
MIN_F_KEEP = 0.25  # the part of a cached entry that a prompt must share in order to take it
NO_PROMPT = Prompt(b"", array("I", [0]))


@dataclass(frozen=True, slots=True, eq=False)
class History:
    """The contents of a slot, of an entry in the prompt cache, or of a slot file."""

    prompt: Prompt = NO_PROMPT
    n_output: int = 0  # tokens after the prompt; a trace does not show them, so they match nothing
    checkpoints: tuple[int, ...] = ()  # ascending

    @property
    def length(self) -> int:
        """Return the number of tokens, with the output."""
        return self.prompt.tokens + self.n_output

    def starts_with(self, other: "History") -> bool:
        """Tell whether the whole of another history is a prefix of this one."""
        return other is self or self.prompt.common(other.prompt) >= other.length

    def size(self, token_size: float, state_size: float) -> float:
        """Return the size of the KV cache, the recurrent state, and its copy in each checkpoint."""
        n_states = 0
        if self.length:
            n_states = 1 + len(self.checkpoints)
        return self.length * token_size + n_states * state_size


@dataclass(slots=True)
class Slot:
    """One of the server's slots, which runs one request at a time and keeps what it computed."""

    id: int
    history: History = History()
    busy: bool = False
    last_used: int = -1  # the tick at which its last task ended
    last_task: int | None = None  # the tick at which that began

    def similar_prefix(self, prompt: Prompt) -> int:
        """Return how many tokens the slot shares with a prompt, or 0 if too small a part of it."""
        shared = self.history.prompt.common(prompt)
        if shared / prompt.tokens > SLOT_PROMPT_SIMILARITY:
            return shared
        return 0


@dataclass
class SlotCache:
    """The cache of one llama-server. The arguments stand for its flags."""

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
        """Return the slots in which a request could begin now, given the slot that it names."""
        allowed = self.slots
        if id_slot is not None:
            allowed = [self.slots[id_slot % self.n_slots]]
        return [slot for slot in allowed if not slot.busy]

    def reusable(self, history: History, prompt: Prompt) -> int:
        """Return how many of a prompt's tokens need no prefill after a history.

        The prompt's last token always needs it.
        """
        shared = min(history.prompt.common(prompt), prompt.tokens - 1)
        must_rewind = shared != history.length
        if self.hybrid and must_rewind:
            return max((at for at in history.checkpoints if at <= shared), default=0)
        return shared

    def begin(
        self,
        prompt: Prompt,
        *,
        id_slot: int | None,
        user_starts: Sequence[int],
        n_output: int = 0,
        reuse: bool = True,
    ) -> tuple[Slot, int]:
        """Put a prompt in an idle slot, as if prefilled. Return the slot and the cached tokens."""
        slot = self._choose(prompt, id_slot)
        loses_most = slot.similar_prefix(prompt) < slot.history.length / 2
        was_given_empty_slot = id_slot is None and not slot.history.length
        if loses_most or was_given_empty_slot:
            self._save(slot.history)  # which can evict the very entry that the prompt would take
            slot.history = self._load(slot.history, prompt)

        cached = 0
        if reuse:
            cached = self.reusable(slot.history, prompt)
        checkpoints = self._checkpoints_after_prefill(
            slot.history, start=cached, length=prompt.tokens, user_starts=user_starts
        )
        slot.history = History(prompt, n_output, checkpoints)
        slot.busy = True
        slot.last_task = next(self.ticks)
        if self.host_tokens:
            self._save_idle_slots()
        return slot, cached

    def end(self, slot: Slot, with_output: Prompt | None = None) -> None:
        """Release a slot. `with_output` is the prompt followed by the output, if that is known."""
        if with_output is not None:
            slot.history = replace(slot.history, prompt=with_output)
        slot.busy = False
        slot.last_used = next(self.ticks)

    def _choose(self, prompt: Prompt, id_slot: int | None) -> Slot:
        """Return the most similar slot, or else an empty one, or else the least recently used."""
        idle = self.idle_slots(id_slot)
        closest = max(idle, key=lambda slot: slot.similar_prefix(prompt))
        if closest.similar_prefix(prompt):
            return closest
        return min(idle, key=lambda slot: (slot.history.length > 0, slot.last_used))

    def _save_idle_slots(self) -> None:
        """Copy the idle slots to the prompt cache. With a unified KV cache, empty them too."""
        for slot in self.idle_slots():
            self._save(slot.history)
            if self.unified:
                slot.history = History()

    def _save(self, history: History) -> None:
        """Copy a slot to the prompt cache, dropping the entries it extends, then the oldest."""
        if not 0 < self._host_size(history) <= self.host_tokens:
            return
        if any(entry.starts_with(history) for entry in self.prompt_cache):
            return  # and that entry does not even become the newest
        self.prompt_cache = [entry for entry in self.prompt_cache if not history.starts_with(entry)]
        self.prompt_cache.append(history)
        while sum(map(self._host_size, self.prompt_cache)) > self.host_tokens:
            del self.prompt_cache[0]

    def _host_size(self, history: History) -> float:
        """Return the room that a history takes in the prompt cache, in tokens."""
        return history.size(1, self.state_tokens)

    def _load(self, current: History, prompt: Prompt) -> History:
        """Take the best entry for a prompt out of the prompt cache, or return `current`.

        To be better, an entry must both share more with the prompt and lose less of itself.
        """
        best = current
        best_shared = current.prompt.common(prompt)
        best_f_keep = best_shared / max(current.length, 1)
        for entry in self.prompt_cache:
            shared = entry.prompt.common(prompt)
            f_keep = shared / entry.length
            is_better = f_keep > best_f_keep and shared > best_shared
            if f_keep >= MIN_F_KEEP and is_better:
                best = entry
                best_shared = shared
                best_f_keep = f_keep
        if best is not current:
            self.prompt_cache.remove(best)
        return best

    def _checkpoints_after_prefill(
        self, history: History, *, start: int, length: int, user_starts: Sequence[int]
    ) -> tuple[int, ...]:
        """Return a slot's checkpoints once it has prefilled from `start` up to `length`.

        A checkpoint is taken as a batch starts, so batches are cut short for them. Batches that end
        merely because they are full are left out here, since no checkpoint follows them.
        """
        if not (self.hybrid and self.ctx_checkpoints):
            return ()
        held = [position for position in history.checkpoints if position <= start]
        taken_by_task: set[int] = set()
        last_batch = length - LAST_BATCH_TOKENS
        final_cuts = (last_batch - N_UBATCH, last_batch, length)
        while start < length:
            due = self._due_user_starts(held, user_starts)
            end = min(cut for cut in (*due, *final_cuts) if cut > start)
            is_near_end = length - end < N_UBATCH
            wants_checkpoint = start in due or is_near_end
            if start > 0 and wants_checkpoint:
                kept = self._make_room(held, taken_by_task)
                held = [position for position in kept if position != start]
                held.append(start)
                taken_by_task.add(start)
            start = end
        return tuple(held)

    def _due_user_starts(self, held: Sequence[int], user_starts: Sequence[int]) -> set[int]:
        """Return the starts of the user messages that should get a checkpoint.

        Those are the last one, and any other that has no checkpoint close before it.
        """
        if not held:
            return set(user_starts)
        due = {at for at in user_starts if at - held[-1] > self.checkpoint_min_step}
        due.update(user_starts[-1:])
        return due

    def _make_room(self, held: list[int], taken_by_task: set[int]) -> list[int]:
        """Return what stays of the checkpoints when one more is about to be taken.

        The oldest that lie close to their predecessor go, unless this task took them, until the
        new one would leave the list one short of its limit. If it would still overflow, the first
        ones go.
        """
        surplus = len(held) + 2 - self.ctx_checkpoints
        kept = held[:1]
        for position in held[1:]:
            is_close = position - kept[-1] <= self.checkpoint_min_step
            if surplus > 0 and is_close and position not in taken_by_task:
                surplus -= 1
            else:
                kept.append(position)
        overflow = max(len(kept) + 1 - self.ctx_checkpoints, 0)
        return kept[overflow:]
