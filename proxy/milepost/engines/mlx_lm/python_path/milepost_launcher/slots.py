"""Keep track of the server's entries, and of the one that each slot stands for.

No entry is held here. When the server evicts one, its slot is empty.
"""

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .protocol import MAX_CHECKPOINTS

SYSTEM = "system"  # mlx-lm's names for the entries that end with the system prompt,
USER = "user"  # and with the user's message
ID_TYPE = "q"  # an image's tokens have large negative ids
ID_BYTES = array(ID_TYPE).itemsize


class Layers(list[Any]):
    """One entry's state, layer by layer. Unlike a plain list, it can be referred to weakly."""


class State(NamedTuple):
    """An entry with its layers, which stay in memory for as long as this does."""

    role: str
    length: int  # tokens
    layers: list[Any]


class Chain(NamedTuple):
    """A slot's entry, and the earlier entries along its tokens that are worth a file's room."""

    identity: str
    tokens: list[int]
    end: State
    checkpoints: list[State]


@dataclass(frozen=True, eq=False)
class _Entry:
    identity: str
    ids: bytes
    role: str
    layers: "weakref.ref[Layers]"

    def state(self) -> State | None:
        layers = self.layers()
        if layers is None:
            return None
        return State(self.role, len(self.ids) // ID_BYTES, layers)


@dataclass
class _Slot:
    identity: str
    prompt: bytes | None  # None once its request has left an entry for all of it
    entry: _Entry | None = None

    def take_if_own(self, entry: _Entry) -> None:
        """Take a new entry, if it is the furthest that this slot's request has come."""
        if self.prompt is None or entry.identity != self.identity:
            return
        is_further = self.entry is None or len(entry.ids) >= len(self.entry.ids)
        if entry.ids.startswith(self.prompt):
            self.entry = entry
            self.prompt = None
        elif is_further and self.prompt.startswith(entry.ids):  # all that a cancelled one leaves
            self.entry = entry


class Slots:
    """The slots of one server. Only `length` may be called from beside the generating thread."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._entries: list[_Entry] = []

    def begin(self, slot: int, identity: str, prompt: Sequence[int]) -> None:
        """Give a slot to a request that is about to be prefilled."""
        self._slots[slot] = _Slot(identity, _packed(prompt))

    def note(self, identity: str, tokens: Sequence[int], role: str, layers: Layers) -> None:
        """Note an entry that the server is about to keep."""
        new = _Entry(identity, _packed(tokens), role, weakref.ref(layers))
        for slot in self._slots.values():
            slot.take_if_own(new)
        self._entries = [entry for entry in self._entries if entry.layers() is not None]
        self._entries.append(new)

    def length(self, slot: int) -> int:
        """Return the tokens in a slot."""
        entry = self._entry_in(slot)
        if entry is None or entry.layers() is None:
            return 0
        return len(entry.ids) // ID_BYTES

    def chain(self, slot: int) -> Chain | None:
        """Return what a slot holds, or None if it is empty."""
        last = self._entry_in(slot)
        if last is None or (end := last.state()) is None:
            return None
        own = [entry for entry in self._entries if entry.identity == last.identity]
        states = [entry.state() for entry in own if last.ids.startswith(entry.ids)]
        earlier = [state for state in states if state and state.length < end.length]
        return Chain(last.identity, array(ID_TYPE, last.ids).tolist(), end, _worth_keeping(earlier))

    def _entry_in(self, slot: int) -> _Entry | None:
        found = self._slots.get(slot)
        if found is None:
            return None
        return found.entry


def _worth_keeping(states: Sequence[State]) -> list[State]:
    """Choose the checkpoints of a file, the shortest first.

    New conversations resume after the system prompt. A template that drops a tool loop's reasoning
    resumes after the user's last message. Retries and side requests resume near the end.
    """
    deepest_first = sorted(states, key=lambda state: -state.length)
    kept: dict[int, State] = {}
    for role in (SYSTEM, USER):
        of_role = [state for state in deepest_first if state.role == role]
        kept |= {state.length: state for state in of_role[:1]}
    for state in deepest_first:
        if len(kept) < MAX_CHECKPOINTS:
            kept.setdefault(state.length, state)
    return [kept[length] for length in sorted(kept)]


def _packed(tokens: Sequence[int]) -> bytes:
    return array(ID_TYPE, tokens).tobytes()
