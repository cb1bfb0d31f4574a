"""The base of the mirrors, which follows a request and learns from the engine's count.

A *mirror* is Milepost's copy of one backend's cache. It holds *entries*, which are cached prompts.
The entry that a request resumes from is its *source*, and the one that it leaves is its *result*.
A subclass supplies one engine's rules: what a prefill leaves, and what that pushes out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from milepost.core.entry import Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import UNBOUNDED, CacheKind, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.core.stretching import is_believable
from milepost.engines.mirrors.alignment import aligned
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.insight.gain import Steerable

MAX_PENDING = 16  # the running requests that a new one is compared with


class Running(NamedTuple):
    """A request that has been sent and has not ended."""

    request: RoutingRequest
    source: Entry | None
    result: Entry  # as expected


class BaseMirror(Steerable, ABC):
    """A `Mirror` that stores a request's entry only at its end, since a refused one leaves none."""

    capacity = UNBOUNDED
    has_slots = False
    count_slack = 0.0  # an estimate's error, as a share of the prompt, that is not worth aligning

    def __init__(self, memory_type: MemoryTypeEstimator) -> None:
        self.memory_type = memory_type
        self._running: dict[int, Running] = {}  # by ticket, oldest first

    # The rules that a subclass must supply

    @abstractmethod
    def entries(self) -> Iterable[Entry]:
        """List the entries, least recently used first."""

    @abstractmethod
    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        """Return the entry that a request leaves, if it reuses `reuse` tokens of `source`."""

    @abstractmethod
    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        """List what storing `result` would push out, without storing it."""

    @abstractmethod
    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        """Store the result of a request that has ended after generating `output` tokens.

        `hit` is its source if it reused any of that, and otherwise None.
        """

    @abstractmethod
    def _empty(self) -> None:
        """Drop every entry."""

    @abstractmethod
    def _restore(self, stored: SnapshotEntry) -> None:
        """Add one entry of a snapshot, as the most recently used."""

    # The rules that a subclass may change

    def _near(self, prompt: Prompt) -> Iterable[Entry]:
        """List the entries that may be a prompt's best match, least recently used first."""
        return self.entries()

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        """Count the tokens of a prompt that the engine would take from an entry."""
        if entry is None:
            return 0
        return self.memory_type.reuse(entry, prompt)

    def _needs_aligning(self, request: RoutingRequest, usage: Usage) -> bool:
        """Tell whether a request's estimated positions should be stretched to the engine's."""
        estimated = request.prompt.tokens
        prefill_finished = usage.reached == estimated
        if request.exact or not prefill_finished:
            return False
        counted = usage.counted or 0
        if abs(counted - estimated) <= self.count_slack * estimated:
            return False
        return is_believable(counted, estimated)

    def _aligned(
        self,
        request: RoutingRequest,
        usage: Usage,
        source: Entry | None,
    ) -> tuple[RoutingRequest, Usage]:
        """Return a request and its usage with their positions in the engine's own tokens."""
        return aligned(request, usage, source)

    def _vanished(self, entry: Entry) -> None:
        """Note that the engine should have held `entry` and did not."""

    # The `Mirror` protocol

    @property
    def cache_kind(self) -> CacheKind:
        """Return whether the model rewinds, as far as its counts have shown."""
        return CacheKind(self.memory_type.rewinds)

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request: from the best entry, held or about to be."""
        entries = [*self._near(request.prompt), *self._pending()]
        source, reuse = self._best(entries, request.prompt)
        result = self._result(request, source, reuse, 0.0)
        return [Candidate(reuse, source, self._losses(request, source, result))]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent. Nothing is stored or evicted until it ends."""
        source, reuse = self._best(self._near(request.prompt), request.prompt)
        result = self._result(request, source, reuse, now)
        self._running[ticket] = Running(request, source, result)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end: learn from the engine's count, and store what was prefilled."""
        running = self._running.pop(ticket, None)
        if running is None or not usage.reached:
            return
        request = running.request
        source = running.source
        if self._needs_aligning(request, usage):
            request, usage = self._aligned(request, usage, source)

        reuse = usage.cached
        if reuse is None:
            reuse = self._reuse(source, request.prompt)
        elif source:
            self._learn(source, request, reuse)

        if usage.reached < request.prompt.tokens:  # it was cut off in its prefill
            request = replace(request, prompt=request.prompt.cut(usage.reached))
        result = self._result(request, source, reuse, now)
        hit = None
        if reuse:
            hit = source
        self._store(request, result, hit, usage.output)

    def snapshot(self) -> MirrorSnapshot:
        """Return the entries, and what has been learnt of the model, for another replica."""
        return self.memory_type.snapshot(map(SnapshotEntry, self.entries()))

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add a snapshot to what the mirror holds."""
        self.memory_type.restore(snapshot)
        for stored in snapshot.entries:
            self._restore(stored)

    def clear(self) -> None:
        """Forget the entries and the running requests, but not what was learnt of the model."""
        self._running.clear()
        self._empty()

    # What the subclasses share

    def _learn(self, source: Entry, request: RoutingRequest, cached: int) -> None:
        """Learn from a count what kind the model is. A miss that this leaves open is a loss."""
        self.memory_type.learn(source, request, cached)
        expected = self._reuse(source, request.prompt)
        is_long_enough_to_tell = expected > 2 * request.tolerance
        if is_long_enough_to_tell and cached < expected // 2:
            self._vanished(source)

    def _pending(self) -> list[Entry]:
        """List the entries that the latest running requests will leave, newest first."""
        latest = islice(reversed(self._running.values()), MAX_PENDING)
        return [running.result for running in latest]

    def _best(self, entries: Iterable[Entry], prompt: Prompt) -> tuple[Entry | None, int]:
        """Return the entry from which a prompt reuses the most tokens, and how many those are.

        A tie goes to the entry that shares more with the prompt, and then to the later one. So
        with nothing usable the nearest entry is still the source, and the request's count may
        show that the model can rewind after all.
        """
        best = None
        best_reuse = 0
        best_common = 0
        for entry in entries:
            common = entry.prompt.common(prompt)
            max_reuse = common + entry.output
            if not common or max_reuse < best_reuse:
                continue
            reuse = self._reuse(entry, prompt)
            if (reuse, common) >= (best_reuse, best_common):
                best = entry
                best_reuse = reuse
                best_common = common
        return best, best_reuse

    def _loss(self, entry: Entry, survivors: Iterable[Entry]) -> Loss:
        """Return the loss of an evicted entry: its tokens that no survivor can supply."""
        kind = self.memory_type.current
        supplied = (other.resume(other.common(entry.prompt), kind) for other in survivors)
        kept = max(supplied, default=0)
        return Loss(entry, max(entry.length - kept, 0))
