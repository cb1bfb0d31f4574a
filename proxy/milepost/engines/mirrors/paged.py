"""The mirror of a cache of blocks that all requests share, and that leave least recently used.

The mirror does not keep single blocks. It keeps one entry for each conversation, and counts what
several of them share once. An entry's *own* tokens are those that no other entry has, and so those
that its eviction frees.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from milepost.core.entry import ATTENTION, Entry
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.protocols import CacheKind, Capacity, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.engines.mirrors.base import BaseMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

# The entries to try on each side of a prompt in the index, if the model cannot rewind. The nearest
# may keep no state early enough.
NEIGHBOURS = 3
MAX_CHECKPOINTS = 8  # for each entry
MAX_LOSSES = 16  # listed for one request


class PagedMirror(BaseMirror):
    """A mirror of `capacity` tokens in blocks of `block`. A capacity of None is unknown."""

    def __init__(
        self,
        memory_type: MemoryTypeEstimator,
        block: int,
        capacity: int | None,
        max_entries: int,
    ) -> None:
        super().__init__(memory_type)
        self.block = block
        memory_type.block = block
        if capacity:
            self.capacity = Capacity(capacity)
        self._counts_tokens = capacity is not None
        self._max_tokens = capacity or 0
        self._max_entries = max_entries
        self.tokens = 0  # that the entries hold together; it stays 0 if the capacity is unknown
        self._empty()

    @property
    def cache_kind(self) -> CacheKind:
        """Return whether the model rewinds, and the size of the cache's blocks."""
        return CacheKind(self.memory_type.rewinds, self.block)

    def entries(self) -> Iterable[Entry]:
        """List the entries, least recently used first."""
        return self._by_age

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request. Its losses are worked out only if it may not fit."""
        prompt = request.prompt
        entries = self._near(prompt)
        if self._running:
            entries += self._pending()
        source, reuse = self._best(entries, prompt)
        losses: tuple[Loss, ...] = ()
        if self._counts_tokens and self.tokens + prompt.tokens > self._max_tokens:
            losses = self._losses(request, source, Entry(prompt, 0.0))
        return [Candidate(reuse, source, losses)]

    def _near(self, prompt: Prompt) -> list[Entry]:
        each_side = NEIGHBOURS
        if self.memory_type.current is ATTENTION:
            each_side = 1
        return sorted(self._index.near(prompt.keys, each_side), key=attrgetter("used"))

    def _needs_aligning(self, request: RoutingRequest, usage: Usage) -> bool:
        """Leave an estimate alone if it is within a block of the engine's count."""
        counted = usage.counted or 0
        if abs(counted - request.prompt.tokens) <= self.block:
            return False
        return super()._needs_aligning(request, usage)

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        if entry is None:
            return 0
        return self._whole_blocks(self.memory_type.reuse(entry, prompt))

    def _whole_blocks(self, tokens: int) -> int:
        """Round a number of tokens down to whole blocks."""
        return tokens - tokens % self.block

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        """Return the request's entry, with a checkpoint wherever a recurrent state stays.

        That is at its last whole block, where it left its source, and at the source's own
        checkpoints as far as it reused them.
        """
        prompt = request.prompt
        positions = {self._whole_blocks(prompt.tokens - 1)}
        if source:
            positions.add(self._whole_blocks(source.common(prompt)))
            for checkpoint in source.checkpoints:
                if checkpoint.position <= reuse:
                    positions.add(checkpoint.position)
        positions.discard(0)
        kept = sorted(positions)
        while len(kept) > MAX_CHECKPOINTS:
            del kept[1]  # the first and the deepest ones stay
        checkpoints = tuple([Checkpoint(position, now) for position in kept])
        return Entry(prompt, now, request.last_message_hash, checkpoints=checkpoints)

    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        """List what the oldest entries would give up. Any other request would take it as well."""
        excess = self.tokens + self._own_tokens(result) - self._max_tokens
        losses: list[Loss] = []
        for entry in islice(self._by_age, MAX_LOSSES):
            if excess <= 0:
                break
            not_in_result = entry.length - entry.common(result.prompt)
            freed = min(self._own_tokens(entry), not_in_result)
            losses.append(Loss(entry, min(freed, excess), inevitable=True))
            excess -= freed
        return tuple(losses)

    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        """Store a request's entry in place of its conversation's previous turn."""
        for entry in self._index.near(result.prompt.keys):
            if entry.is_continued_by(result.prompt):
                self._drop(entry)
        if output >= self.block:
            result = replace(result, output=output)
        self._add(result)

    def _restore(self, stored: SnapshotEntry) -> None:
        if stored.entry not in self._by_age:
            self._add(stored.entry)

    def _add(self, entry: Entry) -> None:
        """Add an entry as the most recently used, and evict others until the cache fits."""
        if self._counts_tokens:
            self.tokens += self._own_tokens(entry)
        self._index.add(entry)
        self._by_age[entry] = None
        while len(self._by_age) > self._max_entries:
            self._drop(self._oldest())
        while len(self._by_age) > 1 and self.tokens > self._max_tokens:
            self._evict_from_oldest(self.tokens - self._max_tokens)

    def _oldest(self) -> Entry:
        return next(iter(self._by_age))

    def _evict_from_oldest(self, excess: int) -> None:
        """Free up to `excess` tokens from the oldest entry's end, as the engine evicts that first.

        What is left of it stays the oldest, unless other entries have all of that too.
        """
        oldest = self._oldest()
        shared = oldest.length - self._own_tokens(oldest)
        self._drop(oldest)
        length = self._whole_blocks(oldest.length - excess)
        if length <= shared:
            return
        prompt = oldest.prompt.cut(length)
        remainder = replace(
            oldest,
            prompt=prompt,
            output=length - prompt.tokens,
            checkpoints=oldest.checkpoints_to(length),
        )
        self.tokens += length - shared
        self._index.add(remainder)
        self._by_age[remainder] = None
        self._by_age.move_to_end(remainder, last=False)

    def _drop(self, entry: Entry) -> None:
        if self._counts_tokens:
            self.tokens = max(self.tokens - self._own_tokens(entry), 0)
        self._index.remove(entry)
        del self._by_age[entry]

    def _own_tokens(self, entry: Entry) -> int:
        """Count the tokens of an entry that no other has."""
        neighbours = self._index.near(entry.prompt.keys, each_side=2)  # one may be the entry itself
        shared = (entry.common(other.prompt) for other in neighbours if other is not entry)
        return entry.length - max(shared, default=0)

    def _empty(self) -> None:
        self._index = PrefixIndex[Entry](attrgetter("prompt.keys"))
        self._by_age = OrderedDict[Entry, None]()  # a set, least recently used first
        self.tokens = 0
