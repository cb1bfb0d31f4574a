"""This replica's changes that Redis has yet to confirm."""

import asyncio
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from milepost.core.request import Lease
from milepost.state.changes import (
    BackendSeen,
    CacheLost,
    ChainForgotten,
    Change,
    LeaseBegun,
    LeaseResumed,
)
from milepost.state.codec import encode
from milepost.state.redis.log import PendingEntry
from milepost.state.wire import LogEntry
from milepost.store.changes import CatalogueContents, FilesFrozen, FilesProbed, PressureReported

MAX_ENTRIES = 4096  # a long outage loses the oldest
MAX_BATCH_ENTRIES = 256
FULL_BATCH_BYTES = 1024**2  # a batch ends with the entry that takes it past this
FILES_SCOPE = "files"

Grant = asyncio.Future[bool]  # whether Redis has granted a lease


def scopes_of(change: Change) -> tuple[str, ...]:
    """Name what a lease that was decided without this change may have got wrong."""
    match change:
        case LeaseBegun(lease) | LeaseResumed(lease):
            return _lease_scopes(lease)
        case BackendSeen(backend=name) | CacheLost(backend=name):
            return (_backend_scope(name),)
        case FilesProbed(backend=name):
            return (_backend_scope(name), FILES_SCOPE)
        case PressureReported() | ChainForgotten() | CatalogueContents() | FilesFrozen():
            return (FILES_SCOPE,)
    return ()


def _lease_scopes(lease: Lease) -> tuple[str, ...]:
    plan = lease.candidate.plan
    if not lease.request and not plan:
        return ()
    backend_scope = _backend_scope(lease.candidate.backend)
    # Probes of the folder have no request. They take turns too, so that the second finds the
    # first's marker.
    if plan and (plan.touches_files or lease.request is None):
        return (backend_scope, FILES_SCOPE)
    return (backend_scope,)


def _backend_scope(name: str) -> str:
    return f"@{name}"


@dataclass(frozen=True, slots=True, eq=False)
class Post:
    """An entry in the outbox. Only a lease that counts once it is granted has the other fields."""

    entry: LogEntry
    decided_at: int | None = None  # the position up to which the log had been read
    grant: Grant | None = None


class Batch(NamedTuple):
    """The posts for one exchange, and the same posts encoded."""

    posts: list[Post]
    pending_entries: list[PendingEntry]


class Outbox:
    """Numbers this replica's changes, and keeps them in order until Redis has them."""

    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._posts: deque[Post] = deque()
        self._open_grants: dict[str, Grant] = {}  # those that Redis has yet to answer, by scope
        self.last_number = 0

    def __bool__(self) -> bool:
        """Tell whether there is anything to send."""
        return bool(self._posts)

    @property
    def awaits_grant(self) -> bool:
        """Tell whether some lease is waiting for Redis to grant it."""
        return bool(self._open_grants)

    def has_unconfirmed(self, up_to: int) -> bool:
        """Tell whether any entry up to this number is still to be sent."""
        return bool(self._posts) and self._posts[0].entry.number <= up_to

    def post(self, change: Change, now: float) -> None:
        """Add a change that has taken effect here already."""
        self._posts.append(Post(self._next_entry(change, now)))
        if len(self._posts) > MAX_ENTRIES:
            self.answer(self._posts.popleft(), granted=False)

    def ask(self, change: LeaseBegun, decided_at: int) -> Grant:
        """Add a lease that counts only if Redis grants it, and return the answer to come."""
        grant: Grant = asyncio.get_running_loop().create_future()
        entry = self._next_entry(change, change.lease.started)
        self._posts.append(Post(entry, decided_at, grant))
        for scope in scopes_of(change):
            self._open_grants[scope] = grant
        return grant

    def rival(self, change: LeaseBegun) -> Grant | None:
        """Return the open grant of a lease that shares a scope with this one, if there is any.

        That lease is not in the ledger yet, so this one was decided without it.
        """
        for scope in scopes_of(change):
            if scope in self._open_grants:
                return self._open_grants[scope]
        return None

    def batch(self) -> Batch:
        """Return as many of the oldest posts as one exchange carries. They stay until confirmed."""
        batch = Batch([], [])
        size = 0
        for post in islice(self._posts, MAX_BATCH_ENTRIES):
            data = encode(post.entry)
            scopes = scopes_of(post.entry.change)
            batch.posts.append(post)
            batch.pending_entries.append(PendingEntry(data, scopes, post.decided_at))
            size += len(data)
            if size > FULL_BATCH_BYTES:
                break
        return batch

    def confirm(self, number: int) -> None:
        """Forget the entries up to this number, which Redis has."""
        while self._posts and self._posts[0].entry.number <= number:
            self._posts.popleft()

    def answer(self, post: Post, granted: bool) -> None:
        """Tell whoever waits for a post's grant, if anyone does, whether it was `granted`."""
        if post.grant is None or post.grant.done():
            return
        post.grant.set_result(granted)
        grants = self._open_grants.items()
        self._open_grants = {scope: grant for scope, grant in grants if not grant.done()}

    def refuse_all(self) -> None:
        """Refuse and drop every lease that asked for a grant. The other changes stay."""
        for post in self._posts:
            self.answer(post, granted=False)
        self._posts = deque(post for post in self._posts if post.grant is None)

    def entries(self) -> list[LogEntry]:
        """List the entries that Redis has not confirmed, the oldest first."""
        return [post.entry for post in self._posts]

    def _next_entry(self, change: Change, now: float) -> LogEntry:
        self.last_number += 1
        return LogEntry(self._replica, self.last_number, now, change)
