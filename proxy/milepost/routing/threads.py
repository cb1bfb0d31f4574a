"""Which conversations are likely to send another turn. Losing an entry costs nothing if nobody returns to it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from milepost.core.value import value

# The chance of another turn, straight after a request.
ONGOING = 0.9
UNPROVEN = 0.8  # a first turn, or a branch
SIDE = 0.02  # marked by the client as a title, a summary or the like
LEFT_BEHIND = 0.01  # the client's conversation has gone on in another chain
PINNED = 50.0  # no chance but a weight: losing it is this much worse than losing any other

OVERDUE = 20  # the chance halves after this many of a conversation's usual gaps, counted in requests
HALF_LIFE = 1800.0  # and after this many seconds
RESIDENT_SECONDS = 600.0


@value()
class Turn:
    """A request's place in its conversation."""

    message_hashes: Sequence[int] = ()
    label: int | None = None  # the client's id for the conversation, with its root: a hint, never a key
    side: bool = False
    chain: int = 0

    @property
    def last_message_hash(self) -> int:
        return self.message_hashes[-1] if self.message_hashes else 0


@value()
class Thread:
    backend: str
    seen: float
    number: int  # of its last request, among all
    gap: float  # requests between its turns
    chance: float
    chain: int = 0


class Threads:
    """Conversations by their tip, the hash of their last message. A turn moves the tip and leaves old copies dead."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._threads: OrderedDict[int, Thread] = OrderedDict()
        self._labels: OrderedDict[int, int] = OrderedDict()
        self._residents: dict[str, OrderedDict[int, float]] = {}
        self._requests = 0
        self.pins: dict[int, float] = {}  # when each pinned chain's pin ends

    def __len__(self) -> int:
        return len(self._threads)

    def parent(self, turn: Turn) -> int | None:
        """The tip that this turn continues or repeats."""
        return next((key for key in reversed(turn.message_hashes) if key in self._threads), None)

    def home(self, last_message_hash: int | None) -> str | None:
        return (
            self._threads[last_message_hash].backend
            if last_message_hash is not None and last_message_hash in self._threads
            else None
        )

    def chance(self, last_message_hash: int, now: float) -> float:
        thread = self._threads.get(last_message_hash)
        if thread is None:
            return 0.0
        if self.pins and self.pins.get(thread.chain, 0.0) > now:
            return PINNED
        overdue = (self._requests - thread.number) / (OVERDUE * thread.gap)
        return thread.chance / (1 + overdue**2) / (1 + max(now - thread.seen, 0) / HALF_LIFE)

    def residents(self, backend: str) -> int:
        """Conversations whose last turn went there, and not long ago."""
        return len(self._residents.get(backend, ()))

    def advance(self, turn: Turn, backend: str, now: float) -> None:
        if not turn.message_hashes:
            return
        self._requests += 1
        parent = self.parent(turn)
        crowd = float(max(sum(map(len, self._residents.values())), 2))
        if parent is None:
            thread = Thread(backend, now, self._requests, crowd, SIDE if turn.side else UNPROVEN, turn.chain)
        else:
            before = self._forget(parent)
            gap = max((before.gap + self._requests - before.number) / 2, crowd / 2)
            chance = SIDE if turn.side else before.chance if parent == turn.last_message_hash else ONGOING
            thread = Thread(backend, now, self._requests, gap, chance, turn.chain)
            self._relabel(turn)
        self._threads[turn.last_message_hash] = thread
        if not turn.side:
            self._residents.setdefault(backend, OrderedDict())[turn.last_message_hash] = now
        self._expire(now)

    def contents(self) -> tuple[list[tuple[int, Thread]], list[tuple[int, int]]]:
        """The conversations and the labels, oldest first."""
        return list(self._threads.items()), list(self._labels.items())

    def adopt(self, threads: Iterable[tuple[int, Thread]], labels: Iterable[tuple[int, int]]) -> None:
        self._labels.update(labels)
        for last_message_hash, thread in threads:
            self._threads[last_message_hash], self._requests = thread, max(self._requests, thread.number)
            if thread.chance > SIDE:
                self._residents.setdefault(thread.backend, OrderedDict())[last_message_hash] = thread.seen
            self._expire(thread.seen)

    def newest(self) -> Iterator[tuple[int, Thread]]:
        return reversed(self._threads.items())

    def forget_chain(self, chain: int) -> None:
        for last_message_hash in [
            last_message_hash for last_message_hash, thread in self._threads.items() if thread.chain == chain
        ]:
            self._forget(last_message_hash)

    def clear(self) -> None:
        for collection in (self._threads, self._labels, self._residents):
            collection.clear()
        self._requests = 0

    def _relabel(self, turn: Turn) -> None:
        """Only a chain that has been continued takes over a label, so a side request with the same id does not."""
        if turn.label is None or turn.side:
            return
        old = self._labels.pop(turn.label, None)
        if old is not None and old in self._threads:
            self._threads[old] = replace(self._threads[old], chance=LEFT_BEHIND)
            self._residents.get(self._threads[old].backend, OrderedDict()).pop(old, None)
        self._labels[turn.label] = turn.last_message_hash
        if len(self._labels) > self._capacity:
            self._labels.popitem(last=False)

    def _forget(self, last_message_hash: int) -> Thread:
        thread = self._threads.pop(last_message_hash)
        self._residents.get(thread.backend, OrderedDict()).pop(last_message_hash, None)
        return thread

    def _expire(self, now: float) -> None:
        if len(self._threads) > self._capacity:
            unpinned = (
                last_message_hash
                for last_message_hash, thread in self._threads.items()
                if thread.chain not in self.pins
            )
            self._forget(next(unpinned, next(iter(self._threads))))
        if self.pins and min(self.pins.values()) <= now:
            self.pins = {chain: until for chain, until in self.pins.items() if until > now}
        for tips in self._residents.values():
            while tips and next(iter(tips.values())) < now - RESIDENT_SECONDS:
                tips.popitem(last=False)
