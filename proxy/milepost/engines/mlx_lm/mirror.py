"""The mirror of mlx-lm's cache.

A request leaves up to three entries, each of a *role*: its system prompt, its messages up to the
user's last, and the whole with the assistant's output. In a full cache, the role that has the most
entries gives up its oldest.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from milepost.core.entry import Entry
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.engines.mirrors.base import BaseMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

# The keys of `RoutingRequest.engine`.
USER_LAST = "user_last"  # whether the last message is the user's
UNBATCHED = "unbatched"  # it is served alone, and leaves no entry but the one at its end

# The roles. Snapshots store these numbers.
ASSISTANT = 0
USER = 1
SYSTEM = 2


class RoleEntry(NamedTuple):
    """An entry, with the role under which mlx-lm counts it."""

    role: int
    entry: Entry


Held = tuple[RoleEntry, ...]  # oldest first; a hit does not make an entry younger


class MlxLmMirror(BaseMirror):
    """A mirror of at most `capacity` entries, each with its role."""

    def __init__(
        self,
        memory_type: MemoryTypeEstimator,
        capacity: int,
        note_model: Callable[[str], None],
    ) -> None:
        super().__init__(memory_type)
        self._note_model = note_model
        self._capacity = capacity
        self._held: Held = ()

    def entries(self) -> list[Entry]:
        """List the entries, oldest first."""
        return [item.entry for item in self._held]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, and which makes the server load its model."""
        self._note_model(request.model)
        super().begin(ticket, request, hint, now)

    def snapshot(self) -> MirrorSnapshot:
        """Return the entries for another replica, each with its role as its place."""
        stored = (SnapshotEntry(item.entry, item.role) for item in self._held)
        return self.memory_type.snapshot(stored)

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        return Entry(request.prompt, now, request.last_message_hash)

    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        kept = [item.entry for item in self._held_after(self._held, request, result, source)]
        return tuple(self._loss(entry, kept) for entry in self.entries() if entry not in kept)

    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        self._held = self._held_after(self._held, request, replace(result, output=output), hit)

    def _held_after(
        self, held: Held, request: RoutingRequest, result: Entry, source: Entry | None
    ) -> Held:
        """Return what is `held` once a request has saved its starts, and then its result."""
        prompt = request.prompt
        reuse = self._reuse(source, prompt)
        for role, end in saved_starts(request).items():
            if end > reuse:
                start = Entry(prompt.cut(end), result.used, request.last_message_hash)
                held = self._inserted(held, RoleEntry(role, start))
        return self._inserted(held, RoleEntry(ASSISTANT, result))

    def _inserted(self, held: Held, new: RoleEntry) -> Held:
        """Return the entries with a new one, less those that it makes redundant or pushes out.

        An entry is redundant if the new one has all of it, and equals it or can rewind to it.
        """
        length = new.entry.length
        rewinds = self.memory_type.current.rewinds_fully(length)

        def is_redundant(old: Entry) -> bool:
            is_prefix = self.memory_type.common(old, new.entry.prompt) >= old.length
            return is_prefix and (rewinds or old.length == length)

        kept = [item for item in held if not is_redundant(item.entry)]
        kept.append(new)
        if len(kept) > self._capacity:
            del kept[_victim([item.role for item in kept])]
        return tuple(kept)

    def _restore(self, stored: SnapshotEntry) -> None:
        held = (*self._held, RoleEntry(stored.place, stored.entry))
        self._held = held[-self._capacity :]

    def _empty(self) -> None:
        self._held = ()


def saved_starts(request: RoutingRequest) -> dict[int, int]:
    """Return the positions at which a prefill saves the start of its prompt, by role, in order."""
    prompt = request.prompt
    if request.media or request.engine.get(UNBATCHED):
        return {}
    if request.engine.get(USER_LAST):
        return {SYSTEM: prompt.system_end, USER: prompt.last_message_end}
    return {ASSISTANT: prompt.last_message_end}  # it always stops before the last token, and saves


def _victim(roles: list[int]) -> int:
    """Return the index of the entry that a full cache evicts, given all their roles in order."""
    for role, next_role in ((ASSISTANT, USER), (USER, SYSTEM)):
        if role in roles and roles.count(role) >= roles.count(next_role):
            return roles.index(role)
    return roles.index(SYSTEM)
