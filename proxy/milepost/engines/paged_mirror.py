"""A cache of blocks that all requests share, and that leave in least-recently-used order."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from milepost.core.entry import ATTENTION, Entry
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.protocols import UNBOUNDED, Capacity, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.mirror import BaseMirror

NEIGHBOURS = 3  # the nearest entry may keep no state early enough
MOST_STATES = 8
MOST_LOSSES = 16


class PagedMirror(BaseMirror):
    """Keeps one entry for each session, and counts a block that several of them share once."""

    def __init__(
        self,
        memory_type: MemoryTypeEstimator,
        block: int,
        capacity: int | None,
        max_entries: int,
    ) -> None:
        super().__init__(memory_type)
        self.block = memory_type.block = block
        self._capacity = capacity
        self.capacity = UNBOUNDED if not capacity else Capacity(capacity)
        self._max_entries = max_entries
        self.tokens = 0  # counted only where the capacity is known
        self._empty()

    def entries(self) -> Iterable[Entry]:
        return self._by_age

    def match(self, request: RoutingRequest) -> list[Candidate]:
        prompt, pending = request.prompt, self._pending() if self._running else []
        source, reuse = self._best([*self._near(prompt), *pending], prompt)
        fits = self._capacity is None or self.tokens + prompt.tokens <= self._capacity
        return [Candidate(reuse, source, () if fits else self._losses(request, source, Entry(prompt, 0.0)))]

    def _near(self, prompt: Prompt) -> list[Entry]:
        plain = self.memory_type.current is ATTENTION
        return sorted(self._index.near(prompt.keys, 1 if plain else NEIGHBOURS), key=attrgetter("used"))

    def _needs_aligning(self, request: RoutingRequest, usage: Usage) -> bool:
        return abs((usage.counted or 0) - request.prompt.tokens) > self.block and super()._needs_aligning(
            request, usage
        )

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        return self._whole_blocks(self.memory_type.reuse(entry, prompt)) if entry else 0

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self.block

    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        # A recurrent state stays at the last whole block, and where the prompt left one that was cached before.
        positions = {self._whole_blocks(request.prompt.tokens - 1)}
        if source:
            positions.add(self._whole_blocks(source.common(request.prompt)))
            positions.update([state.position for state in source.checkpoints if state.position <= reuse])
        kept = sorted(positions - {0})
        del kept[1 : 1 - MOST_STATES]
        checkpoints = tuple([Checkpoint(position, now) for position in kept])
        return Entry(request.prompt, now, request.last_message_hash, checkpoints=checkpoints)

    def _losses(self, request: RoutingRequest, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        excess = self.tokens + self._own_tokens(result) - (self._capacity or 0)
        losses: list[Loss] = []
        for entry in islice(self._by_age, MOST_LOSSES):
            if excess <= 0:
                break
            own = min(self._own_tokens(entry), entry.length - entry.common(result.prompt))
            losses.append(Loss(entry, min(own, excess), inevitable=True))
            excess -= own
        return tuple(losses)

    def _store(self, request: RoutingRequest, result: Entry, hit: Entry | None, output: int) -> None:
        for entry in self._index.near(result.prompt.keys):
            if entry.common(result.prompt) >= (entry.prompt.last_message_end or entry.length):
                self._drop(entry)
        self._add(replace(result, output=output) if output >= self.block else result)

    def _restore(self, stored: SnapshotEntry) -> None:
        if stored.entry not in self._by_age:
            self._add(stored.entry)

    def _add(self, entry: Entry) -> None:
        if self._capacity is not None:
            self.tokens += self._own_tokens(entry)
        self._index.add(entry)
        self._by_age[entry] = None
        while len(self._by_age) > self._max_entries:
            self._drop(next(iter(self._by_age)))
        while len(self._by_age) > 1 and (excess := self.tokens - (self._capacity or 0)) > 0:
            self._evict(next(iter(self._by_age)), excess)

    def _evict(self, oldest: Entry, excess: int) -> None:
        """Free tokens from the end of an entry, since the engine evicts a prompt's last blocks first."""
        own = self._own_tokens(oldest)
        self._drop(oldest)
        left = self._whole_blocks(oldest.length - excess)
        if left > oldest.length - own:
            prompt = oldest.prompt.cut(left)
            rest = replace(oldest, prompt=prompt, output=left - prompt.tokens, checkpoints=oldest.checkpoints_to(left))
            self.tokens += left - (oldest.length - own)
            self._index.add(rest)
            self._by_age[rest] = None
            self._by_age.move_to_end(rest, last=False)

    def _drop(self, entry: Entry) -> None:
        if self._capacity is not None:
            self.tokens = max(self.tokens - self._own_tokens(entry), 0)
        self._index.remove(entry)
        del self._by_age[entry]

    def _own_tokens(self, entry: Entry) -> int:
        others = (other for other in self._index.near(entry.prompt.keys, 2) if other is not entry)
        return entry.length - max((entry.common(other.prompt) for other in others), default=0)

    def _empty(self) -> None:
        self._index = PrefixIndex[Entry](attrgetter("prompt.keys"))
        self._by_age = OrderedDict[Entry, None]()
        self.tokens = 0
