"""Blocks that all requests share and that leave in least-recently-used order."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from milepost.cache.beliefs import Habits
from milepost.cache.contents import Held
from milepost.cache.entry import ATTENTION, Entry
from milepost.cache.index import PrefixIndex
from milepost.cache.mirror import Ask, Loss, Offer
from milepost.cache.shelf import ShelfMirror
from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint

NEIGHBOURS = 3  # the nearest entry may be doubted, or keep no state early enough
MOST_STATES = 8
CLOSE_ENOUGH = 0.02  # an estimate's error that is not worth moving every block for
MOST_LOSSES = 16
DOOMED = 0.25  # what the oldest blocks are still worth, since the next request would push them out anyway


class PagedMirror(ShelfMirror):
    """Keeps one entry for each conversation, and counts a block that several of them share once."""

    def __init__(self, habits: Habits, block: int, capacity: int | None, most_entries: int, backend: str = "") -> None:
        super().__init__(habits)
        self._backend = backend
        self._block = block
        self._capacity = capacity
        self._most_entries = most_entries
        self._index = PrefixIndex[Entry]()
        self.tokens = 0

    def entries(self) -> Iterable[Entry]:
        return self._index

    def offers(self, ask: Ask) -> Sequence[Offer]:
        """KV events outrank the mirror's own guess, except for what a running request has yet to store."""
        source, reuse = self._best([*self._candidates(ask.prompt), *self._pending()], ask)
        fits = self._capacity is None or self.tokens + ask.prompt.tokens <= self._capacity
        losses = () if fits else self._losses(ask, source, Entry(ask.prompt, 0.0))
        seen = ask.sighting(self._backend)
        guess = self._best(self._pending(), ask)[1] if seen.whole else reuse
        return [Offer(max(seen.held, guess), source, losses)]

    def _candidates(self, prompt: Prompt) -> list[Entry]:
        plain = self.habits.rewind is ATTENTION and self._credit.level == 1
        return sorted(self._index.near(prompt.keys, 1 if plain else NEIGHBOURS), key=attrgetter("used"))

    def _needs_aligning(self, tokens: int, counted: int) -> bool:
        return abs(counted - tokens) > CLOSE_ENOUGH * tokens

    def _reuse(self, entry: Entry, prompt: Prompt) -> int:
        return self._whole_blocks(super()._reuse(entry, prompt))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._block

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        # A recurrent state stays at the last whole block, and where the prompt left one that was read before.
        junction = self._whole_blocks(source.common(ask.prompt)) if source else 0
        inherited = [state.position for state in source.checkpoints_to(reuse)] if source else []
        positions = sorted({*inherited, junction, self._whole_blocks(ask.prompt.tokens - 1)} - {0})
        kept = positions if len(positions) <= MOST_STATES else positions[:1] + positions[1 - MOST_STATES :]
        return Entry(
            ask.prompt, now, ask.last_message_hash, checkpoints=tuple(Checkpoint(position, now) for position in kept)
        )

    def _losses(self, ask: Ask, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        if self._capacity is None:
            return ()
        excess = self.tokens + self._own_tokens(result) - self._capacity
        losses: list[Loss] = []
        for entry in self._index:
            if excess <= 0 or len(losses) == MOST_LOSSES:
                break
            own = min(self._own_tokens(entry), entry.length - entry.common(result.prompt))
            losses.append(Loss(entry, self._credit.scale(entry, int(min(own, excess) * DOOMED))))
            excess -= own
        return tuple(losses)

    def _store(self, ask: Ask, result: Entry, hit: Entry | None, reply: int) -> None:
        for entry in self._index.near(result.prompt.keys):
            if entry.common(result.prompt) >= (entry.prompt.last_message_end or entry.length):
                self._drop(entry)
        self._add(result)

    def _adopt(self, held: Held) -> None:
        self._add(held.entry)

    def _add(self, entry: Entry) -> None:
        self.tokens += self._own_tokens(entry)
        self._index.put(entry.prompt.keys, entry)
        while len(self._index) > self._most_entries or (len(self._index) > 1 and self._overfull()):
            self._drop(next(iter(self._index)))

    def _overfull(self) -> bool:
        return self._capacity is not None and self.tokens > self._capacity

    def _drop(self, entry: Entry) -> None:
        self.tokens = max(self.tokens - self._own_tokens(entry), 0)
        self._index.remove(entry.prompt.keys)

    def _own_tokens(self, entry: Entry) -> int:
        others = (other for other in self._index.near(entry.prompt.keys, 2) if other is not entry)
        return entry.length - max((entry.common(other.prompt) for other in others), default=0)

    def _empty(self) -> None:
        self._index = PrefixIndex()
        self.tokens = 0
