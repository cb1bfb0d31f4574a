"""This replica's changes that Redis has yet to confirm."""

import asyncio
from collections import deque
from dataclasses import dataclass
from itertools import islice

from milepost.state.changes import (
    Begun,
    Change,
    Cleared,
    Doubted,
    Forgotten,
    Probed,
    Relieved,
    Resumed,
    Salvaged,
    Sighted,
)
from milepost.state.codec import encode
from milepost.state.redis_log import Parcel
from milepost.state.wire import Letter

MOST_LETTERS = 4096  # a long outage loses the oldest
BATCH_LETTERS = 256
BATCH_BYTES = 1024**2
FILES = "files"


def scopes_of(change: Change) -> tuple[str, ...]:
    """What a claim that was decided without this change may have got wrong."""
    match change:
        case Begun(claim) | Resumed(claim):
            plan, ask = claim.bid.plan, claim.demand.ask
            backend = (f"@{claim.bid.backend}",) if ask or plan else ()
            # Probes take turns too, so that the second finds the first's marker.
            return (*backend, FILES) if plan and (plan.touches_files or ask is None) else backend
        case Sighted(backend=name) | Cleared(backend=name):
            return (f"@{name}",)
        case Probed(backend=name):
            return (f"@{name}", FILES)
        case Relieved() | Forgotten() | Salvaged() | Doubted():
            return (FILES,)
    return ()


@dataclass(frozen=True, slots=True, eq=False)
class Post:
    letter: Letter
    seen: int | None = None  # for a claim that must be granted before it counts
    granted: "asyncio.Future[bool] | None" = None


class Outbox:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._posts: deque[Post] = deque()
        self._asking: dict[str, asyncio.Future[bool]] = {}  # by scope
        self.number = 0  # of the last letter

    def __bool__(self) -> bool:
        return bool(self._posts)

    @property
    def asking(self) -> bool:
        return bool(self._asking)

    def post(self, change: Change, now: float) -> None:
        self._posts.append(Post(self._letter(change, now)))
        if len(self._posts) > MOST_LETTERS:
            self.answer(self._posts.popleft(), granted=False)

    def ask(self, change: Begun, seen: int) -> "asyncio.Future[bool]":
        granted = asyncio.get_running_loop().create_future()
        self._posts.append(Post(self._letter(change, change.claim.started), seen, granted))
        self._asking |= dict.fromkeys(scopes_of(change), granted)
        return granted

    def rival(self, change: Begun) -> "asyncio.Future[bool] | None":
        """An unanswered claim of this replica's that the new one was decided without."""
        return next((self._asking[scope] for scope in scopes_of(change) if scope in self._asking), None)

    def batch(self) -> tuple[list[Post], list[Parcel]]:
        posts: list[Post] = []
        parcels: list[Parcel] = []
        size = 0
        for post in islice(self._posts, BATCH_LETTERS):
            posts.append(post)
            parcels.append(Parcel(encode(post.letter), scopes_of(post.letter.change), post.seen))
            if (size := size + len(parcels[-1].data)) > BATCH_BYTES:
                break
        return posts, parcels

    def confirm(self, number: int) -> None:
        """Redis has every letter up to this one."""
        while self._posts and self._posts[0].letter.number <= number:
            self._posts.popleft()

    def answer(self, post: Post, granted: bool) -> None:
        if post.granted is not None and not post.granted.done():
            post.granted.set_result(granted)
            self._asking = {scope: future for scope, future in self._asking.items() if not future.done()}

    def refuse_all(self) -> None:
        for post in self._posts:
            self.answer(post, granted=False)
        self._posts = deque(post for post in self._posts if post.granted is None)

    def letters(self) -> list[Letter]:
        return [post.letter for post in self._posts]

    def _letter(self, change: Change, now: float) -> Letter:
        self.number += 1
        return Letter(self._replica, self.number, now, change)
