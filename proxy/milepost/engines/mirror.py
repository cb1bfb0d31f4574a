"""What the mirrors of engines without slots have in common: following a request and learning from its count."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import UNBOUNDED, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.engines.alignment import aligned
from milepost.engines.memory_type import MemoryTypeEstimator

MOST_PENDING = 16  # running requests that a new one is compared with
LARGEST_RATIO = 4  # no two tokenizers differ by more


class Running(NamedTuple):
    request: RoutingRequest
    source: Entry | None
    result: Entry  # as expected


class BaseMirror(ABC):
    """A `Mirror` in which a request leaves its entry only when it ends, because a refused one leaves nothing."""

    capacity = UNBOUNDED
    count_slack = 0.0  # of a prompt: an estimate's error that is not worth moving every block for

    def __init__(self, memory_type: MemoryTypeEstimator) -> None:
        self.memory_type = memory_type
        self._running: dict[int, Running] = {}

    @abstractmethod
    def entries(self) -> Iterable[Entry]:
        """List the entries, least recently used first."""

    @abstractmethod
    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        """Give the entry that prefilling this prompt leaves."""

    @abstractmethod
    def _losses(self, request: RoutingRequest, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        """List what storing that entry would push out."""

    @abstractmethod
    def _store(self, request: RoutingRequest, result: Entry, hit: Entry | None, output: int) -> None: ...

    @abstractmethod
    def _empty(self) -> None: ...

    @abstractmethod
    def _restore(self, stored: SnapshotEntry) -> None: ...

    def _near(self, prompt: Prompt) -> Iterable[Entry]:
        """List the entries that may be the best match, least recently used first."""
        return self.entries()

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        return self.memory_type.reuse(entry, prompt) if entry else 0

    def _aligned(self, request: RoutingRequest, usage: Usage, source: Entry | None) -> tuple[RoutingRequest, Usage]:
        return aligned(request, usage, source)

    def _vanished(self, entry: Entry) -> None:  # noqa: B027 - most engines have no rule for it
        """Note that the engine should have held `entry` and did not."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        source, reuse = self._best([*self._near(request.prompt), *self._pending()], request.prompt)
        result = self._result(request, source, reuse, 0.0)
        return [Candidate(reuse, source, self._losses(request, source, result))]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        source, reuse = self._best(self._near(request.prompt), request.prompt)
        self._running[ticket] = Running(request, source, self._result(request, source, reuse, now))

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        running = self._running.pop(ticket, None)
        if running is None or not usage.reached:
            return
        request, source, _ = running
        if self._needs_aligning(request, usage):
            request, usage = self._aligned(request, usage, source)
        reuse = usage.cached
        if reuse is None:
            reuse = self._reuse(source, request.prompt)
        elif source:
            self._learn(source, request, reuse)
        if usage.reached < request.prompt.tokens:
            request = replace(request, prompt=request.prompt.cut(usage.reached))
        self._store(request, self._result(request, source, reuse, now), source if reuse else None, usage.output)

    def snapshot(self) -> MirrorSnapshot:
        return self.memory_type.snapshot(map(SnapshotEntry, self.entries()))

    def restore(self, snapshot: MirrorSnapshot) -> None:
        self.memory_type.restore(snapshot)
        for stored in snapshot.entries:
            self._restore(stored)

    def clear(self) -> None:
        self._running.clear()
        self._empty()

    def _needs_aligning(self, request: RoutingRequest, usage: Usage) -> bool:
        tokens, counted = request.prompt.tokens, usage.counted or 0
        if request.exact or usage.reached != tokens:
            return False
        return (
            abs(counted - tokens) > self.count_slack * tokens and 1 / LARGEST_RATIO <= counted / tokens <= LARGEST_RATIO
        )

    def _learn(self, source: Entry, request: RoutingRequest, cached: int) -> None:
        self.memory_type.learn(source, request, cached)
        expected = self._reuse(source, request.prompt)
        if expected > 2 * request.tolerance and cached < expected // 2:
            self._vanished(source)

    def _pending(self) -> list[Entry]:
        return [running.result for running in islice(reversed(self._running.values()), MOST_PENDING)]

    def _best(self, entries: Iterable[Entry], prompt: Prompt) -> tuple[Entry | None, int]:
        """Find the entry that spares the most, and how much that is.

        With nothing usable, the nearest entry is still the source: its count may show that the model rewinds.
        """
        best, most = None, (0, 0)
        for entry in entries:
            common = entry.prompt.common(prompt)
            if common and common + entry.output >= most[0]:
                worth = self._reuse(entry, prompt), common
                if worth >= most:
                    best, most = entry, worth
        return best, most[0]

    def _loss(self, entry: Entry, survivors: Iterable[Entry]) -> Loss:
        kind = self.memory_type.current
        kept = max((other.resume(other.common(entry.prompt), kind) for other in survivors), default=0)
        return Loss(entry, max(entry.length - kept, 0))
