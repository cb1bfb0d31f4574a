"""One history with a chain of checkpoints along it, under the rules of `retention`."""

from collections.abc import Iterator
from dataclasses import replace

from milepost.cache.beliefs import Habits
from milepost.cache.entry import HYBRID, Entry
from milepost.cache.mirror import Ask, Loss
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Checkpoint, Retention, thin
from milepost.cache.shelf import ShelfMirror

SHORTEST_ROOT = 2048
TAIL_DISTANCE = 512
TICK = 1e-6  # orders the checkpoints of one request in time


def stops(prompt: Prompt, start: int, every: int, tail: bool, shortest_root: int = SHORTEST_ROOT) -> list[Checkpoint]:
    """Where a read from `start` takes checkpoints: the root, periodic ones, the tail and the end of the turn."""
    turn = prompt.settled or prompt.tokens
    marks = {turn: False}
    if not start and prompt.root >= shortest_root:
        marks[prompt.root] = False
    if every:
        marks |= dict.fromkeys(range(start + every, turn, every), False)
    if tail:
        marks.setdefault(turn - TAIL_DISTANCE, True)
    return [Checkpoint(position, 0.0, tail=marks[position]) for position in sorted(marks) if start < position <= turn]


def grow(
    chain: tuple[Checkpoint, ...], start: int, new: list[Checkpoint], retention: Retention, now: float
) -> tuple[Checkpoint, ...]:
    """Resume at `start`, which drops all that lies beyond it, then take the new checkpoints in turn."""
    times = _ticks(now)
    chain = tuple(replace(c, used=next(times)) if c.position == start else c for c in chain if c.position <= start)
    for checkpoint in new:
        chain = thin((*chain, replace(checkpoint, used=next(times))), retention)
    return chain


def _ticks(now: float) -> Iterator[float]:
    while True:
        yield now
        now += TICK


class ChainMirror(ShelfMirror):
    def __init__(self, retention: Retention, tail: bool = False) -> None:
        super().__init__(Habits([HYBRID]))
        self._retention = retention
        self._tail = tail
        self._live: tuple[Entry, ...] = ()

    def entries(self) -> tuple[Entry, ...]:
        return self._live

    def _candidates(self, prompt: Prompt) -> tuple[Entry, ...]:
        return self._live

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        # A scaled or doubted count need not fall on a checkpoint, so the chain itself says where the read starts.
        start = self._reuse(source, ask.prompt) if source and reuse else 0
        new = stops(ask.prompt, start, self._retention.every, self._tail)
        chain = grow(source.checkpoints if source else (), start, new, self._retention, now)
        return Entry(ask.prompt, now, ask.tip, checkpoints=chain)

    def _losses(self, result: Entry) -> tuple[Loss, ...]:
        return tuple(self._loss(entry, result) for entry in self._live)

    def _store(self, result: Entry, hit: Entry | None) -> None:
        self._live = (result,)

    def _empty(self) -> None:
        self._live = ()
