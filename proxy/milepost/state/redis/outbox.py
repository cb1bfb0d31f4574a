"""This replica's changes that Redis has yet to confirm."""

import asyncio
from collections import deque
from dataclasses import dataclass
from itertools import islice

from milepost.state.changes import BackendSeen, CacheLost, ChainForgotten, Change, LeaseBegun, LeaseResumed
from milepost.state.codec import encode
from milepost.state.redis.log import PendingEntry
from milepost.state.wire import LogEntry
from milepost.store.changes import CatalogueContents, FilesFrozen, FilesProbed, PressureReported

MOST_ENTRIES = 4096  # a long outage loses the oldest
BATCH_ENTRIES = 256
BATCH_BYTES = 1024**2
FILES = "files"


def scopes_of(change: Change) -> tuple[str, ...]:
    """Name what a lease that was decided without this change may have got wrong."""
    match change:
        case LeaseBegun(lease) | LeaseResumed(lease):
            plan, request = lease.candidate.plan, lease.request
            backend = (f"@{lease.candidate.backend}",) if request or plan else ()
            # Probes take turns too, so that the second finds the first's marker.
            return (*backend, FILES) if plan and (plan.touches_files or request is None) else backend
        case BackendSeen(backend=name) | CacheLost(backend=name):
            return (f"@{name}",)
        case FilesProbed(backend=name):
            return (f"@{name}", FILES)
        case PressureReported() | ChainForgotten() | CatalogueContents() | FilesFrozen():
            return (FILES,)
    return ()


@dataclass(frozen=True, slots=True, eq=False)
class Post:
    entry: LogEntry
    seen: int | None = None  # for a lease that must be granted before it counts
    granted: "asyncio.Future[bool] | None" = None


class Outbox:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._posts: deque[Post] = deque()
        self._asking: dict[str, asyncio.Future[bool]] = {}  # by scope
        self.number = 0  # of the last entry

    def __bool__(self) -> bool:
        return bool(self._posts)

    @property
    def asking(self) -> bool:
        return bool(self._asking)

    def post(self, change: Change, now: float) -> None:
        self._posts.append(Post(self._entry(change, now)))
        if len(self._posts) > MOST_ENTRIES:
            self.answer(self._posts.popleft(), granted=False)

    def ask(self, change: LeaseBegun, seen: int) -> "asyncio.Future[bool]":
        granted = asyncio.get_running_loop().create_future()
        self._posts.append(Post(self._entry(change, change.lease.started), seen, granted))
        self._asking |= dict.fromkeys(scopes_of(change), granted)
        return granted

    def rival(self, change: LeaseBegun) -> "asyncio.Future[bool] | None":
        """Find an unanswered lease of this replica's that the new one was decided without."""
        return next((self._asking[scope] for scope in scopes_of(change) if scope in self._asking), None)

    def batch(self) -> tuple[list[Post], list[PendingEntry]]:
        posts: list[Post] = []
        pending_entries: list[PendingEntry] = []
        size = 0
        for post in islice(self._posts, BATCH_ENTRIES):
            posts.append(post)
            pending_entries.append(PendingEntry(encode(post.entry), scopes_of(post.entry.change), post.seen))
            if (size := size + len(pending_entries[-1].data)) > BATCH_BYTES:
                break
        return posts, pending_entries

    def confirm(self, number: int) -> None:
        """Forget the entries up to this one, which Redis has."""
        while self._posts and self._posts[0].entry.number <= number:
            self._posts.popleft()

    def answer(self, post: Post, granted: bool) -> None:
        if post.granted is not None and not post.granted.done():
            post.granted.set_result(granted)
            self._asking = {scope: future for scope, future in self._asking.items() if not future.done()}

    def refuse_all(self) -> None:
        for post in self._posts:
            self.answer(post, granted=False)
        self._posts = deque(post for post in self._posts if post.granted is None)

    def entries(self) -> list[LogEntry]:
        return [post.entry for post in self._posts]

    def _entry(self, change: Change, now: float) -> LogEntry:
        self.number += 1
        return LogEntry(self._replica, self.number, now, change)
