"""The mirror of a server behind Milepost's launcher, whose entries can be saved and restored.

A *slot* there is a name for the entry that one request leaves at its end. Each request gets a free
one, and the slot of its conversation's turn before becomes free. A slot also becomes free when the
server evicts its entry, so that is when the store must have saved it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.request import Candidate, Doubt, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.engines.mirrors.base import MAX_PENDING
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mlx_lm.mirror import (
    ASSISTANT,
    SYSTEM,
    Held,
    MlxLmMirror,
    RoleEntry,
    saved_starts,
)
from milepost.engines.mlx_lm.python_path.milepost_launcher.protocol import MAX_CHECKPOINTS, N_SLOTS
from milepost.insight.gain import DirectMirror

# The chance that an entry which the running requests will evict is gone before a new one gets it.
EVICTION_RISK = 0.5


class SlottedMirror(MlxLmMirror):
    """A `SlotMirror`. Without `names_slots`, as for a server that runs plain, all stay empty."""

    has_slots = True

    def __init__(
        self,
        memory_type: MemoryTypeEstimator,
        capacity: int,
        note_model: Callable[[str], None],
        *,
        names_slots: bool,
    ) -> None:
        super().__init__(memory_type, capacity, note_model)
        self._names_slots = names_slots
        self._slots: dict[int, Entry] = {}  # the oldest first; each is one of `entries`
        self._named: dict[int, int] = {}  # the slot of each running request, by its ticket
        self._restored: dict[int, Entry] = {}  # by slot, until the request that it is for begins
        self.direct = self._new_direct()

    # The `Mirror` protocol

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request, with its slot and the slots that it would empty."""
        (candidate,) = super().match(request)
        slot = self._free_slot()
        if slot is None or not (self._names_slots and request.steer):
            return [candidate]
        candidate.slot = slot
        candidate.hint = slot
        candidate.doubt = Doubt(read_back=True)
        source = candidate.source
        held = self._held_after_running()
        if source in self.entries() and source not in _entries_of(held):
            candidate.doubt = Doubt(EVICTION_RISK, read_back=True)
        result = self._result(request, source, candidate.reuse, 0.0)
        staying = _entries_of(self._held_after(held, request, result, source))
        candidate.leaving = tuple(
            (other, entry)
            for other, entry in self._slots.items()
            if other == slot or entry not in staying
        )
        return [candidate]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent to a slot, perhaps after a restore."""
        super().begin(ticket, request, hint, now)
        if hint is not None:
            self._named[ticket] = hint
            self._slots.pop(hint, None)
            self._restored.pop(hint, None)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end, and let its slot stand for the entry that it has left."""
        slot = self._named.pop(ticket, None)
        running = self._running.get(ticket)
        if running is None:
            return
        self._drop_evicted(usage.slot_lengths, ended_before=running.result.used)
        measured = _with_known_length(running.request, usage, slot)
        before = self.entries()
        super().finish(ticket, measured or usage, now)

        if slot is not None and measured and self._held:
            role, newest = self._held[-1]
            if role == ASSISTANT and newest not in before:
                self._free_slots_if(lambda entry: entry.is_continued_by(newest.prompt))
                self._slots[slot] = newest
        held = self.entries()
        self._free_slots_if(lambda entry: entry not in held)

    # The `SlotMirror` protocol

    @property
    def output_reused(self) -> bool:
        """Tell whether output comes back in the next prompt as it was generated."""
        return self.memory_type.output_reused

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the slots that hold a conversation, the latest first."""
        return list(reversed(self._slots.items()))

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        """Return True, since the server lets any request resume from any entry."""
        return True

    def load(self, slot: int, entry: Entry | None) -> None:
        """Follow a restore. Only its request gets the file, but for the system prompt's entry."""
        self._restored.pop(slot, None)
        if entry is None:
            return
        self._restored[slot] = entry
        system_end = entry.prompt.system_end
        if any(checkpoint.position == system_end for checkpoint in entry.checkpoints):
            system = Entry(entry.prompt.cut(system_end), entry.used, entry.last_message_hash)
            self._held = self._inserted(self._held, RoleEntry(SYSTEM, system))

    def scrub(self, slot: int) -> None:
        """Do nothing, since no slot is ever scrubbed."""

    def task_started(self) -> None:
        """Do nothing, since a request's start disturbs no slot."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Take the launcher's word on whether the model can rewind."""
        self.memory_type.settle(rewinds)

    # What a request leaves

    def _near(self, prompt: Prompt) -> Iterable[Entry]:
        return [*self.entries(), *self._restored.values()]

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        """Return a request's entry, with the checkpoints that its file is sure to have."""
        prompt = request.prompt
        starts = saved_starts(request)
        positions = {prompt.last_message_end}  # or its end, from which the next turn goes on
        makes_system_entry = starts.get(SYSTEM, 0) > reuse
        if makes_system_entry or self._has_system_entry(prompt):
            positions.add(prompt.system_end)
        if starts and source and source in self.entries() and source.is_continued_by(prompt):
            positions.add(min(source.history_end, prompt.last_message_end))
        checkpoints = tuple(Checkpoint(at, now) for at in sorted(positions) if at)
        entry = super()._result(request, source, reuse, now)
        return replace(entry, checkpoints=checkpoints, checkpoints_made=MAX_CHECKPOINTS)

    def _has_system_entry(self, prompt: Prompt) -> bool:
        systems = [entry for role, entry in self._held if role == SYSTEM]
        return any(entry.common(prompt) >= entry.length for entry in systems)

    def _held_after_running(self) -> Held:
        """Return what the cache holds once the running requests have ended."""
        held = self._held
        for running in islice(self._running.values(), MAX_PENDING):
            held = self._held_after(held, running.request, running.result, running.source)
        return held

    # The slots

    def _free_slot(self) -> int | None:
        """Choose an empty slot, or else the oldest. Return None if a request runs in each."""
        taken = {*self._named.values(), *self._slots}
        empty = [slot for slot in range(N_SLOTS) if slot not in taken]
        return next(iter([*empty, *self._slots]), None)

    def _free_slots_if(self, is_gone: Callable[[Entry], bool]) -> None:
        self._slots = {slot: entry for slot, entry in self._slots.items() if not is_gone(entry)}

    def _drop_evicted(self, lengths: Sequence[int | None], ended_before: float) -> None:
        """Forget the entries that the server evicted unforeseen, as for --prompt-cache-bytes.

        The slot of a request that ended later may have been read before it was filled.
        """
        empty = {slot for slot, length in enumerate(lengths) if length == 0}
        gone = [entry for slot, entry in self._slots.items() if slot in empty]
        gone = [entry for entry in gone if entry.used <= ended_before]
        self._held = tuple(item for item in self._held if item.entry not in gone)

    def _empty(self) -> None:
        super()._empty()
        self._slots.clear()
        self._named.clear()
        self._restored.clear()
        self.direct = self._new_direct()

    def _new_direct(self) -> DirectMirror:
        """Return a mirror of the same server with no store, to show what the store gains."""
        return DirectMirror(MlxLmMirror(self.memory_type, self._capacity, lambda model: None))


def _entries_of(held: Held) -> set[Entry]:
    return {entry for _, entry in held}


def _with_known_length(request: RoutingRequest, usage: Usage, slot: int | None) -> Usage | None:
    """Return a usage that gives the length of a request's entry, or None if that is unknown.

    A stream that is cancelled, or that asked for no usage, has no count. Its slot then shows it.
    """
    if usage.finished and usage.counted:
        return usage
    has_answered = usage.first_token is not None  # otherwise the server may still be at it
    if slot is None or slot >= len(usage.slot_lengths) or not has_answered:
        return None
    length = usage.slot_lengths[slot]
    if not length:
        return None
    if length < request.prompt.tokens:
        return replace(usage, counted=length, output=0)
    return replace(usage, output=length - request.prompt.tokens)
