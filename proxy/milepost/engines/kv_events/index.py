"""The blocks that one engine says it holds, and how much of a prompt they cover.

`blocks` explains keys, pages and spans.

An event whose parent was never seen, because it went out before the subscription or in a gap, is
an *orphan*: its blocks cannot be given keys. It waits until a prompt's tokens show where it
belongs. The unseen blocks before it are then *implied*, since the engine must hold them too.

Methods that return `Steps` pause often, so that a long batch does not hold up the event loop.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from cachetools import FIFOCache

from milepost.engines.kv_events.blocks import (
    PLAIN_ORIGIN,
    Block,
    Prefix,
    block_origin,
    blocks_of,
    continue_key,
    count_blocks,
    cut_span,
    find_aligned,
    has_tokens,
    is_in_pages,
    short_hash,
    unit_of,
)
from milepost.engines.kv_events.decode import ACCELERATOR, Cleared, Event, Hash, Removed, Stored
from milepost.engines.kv_events.merging import merged
from milepost_tokenizers.steps import Steps, finish

MAX_BLOCKS = 1_000_000  # in all tiers together
MAX_TIERS = 256
MAX_ORPHAN_TOKENS = 1 << 18
MAX_IMPLIED_BLOCKS = 1 << 16
MAX_RETREAT_BLOCKS = 4096  # searched backwards for a surviving state
STRIDES = 256  # a look-up checks about this many places, then every block between the last two
ORPHAN_SAMPLE_TOKENS = 256  # an orphan is found in a prompt by this many of its first tokens

# The number of copies of each block. vLLM keeps duplicates, and announces each as it comes or goes.
Tier = dict[Hash, int]


class Overflow(Exception):
    """The events describe more blocks or tiers than the index is allowed to hold."""


class TierKey(NamedTuple):
    """The name of a tier: one kind of memory, for one group of layers."""

    medium: str
    group: int


class Match(NamedTuple):
    """How many of a prompt's first tokens an engine holds."""

    matched: int  # the tokens whose attention blocks are held
    reusable: int  # of those, up to where the other layers have their state too


class BlockIndex:
    """One engine's blocks, by their hashes for its events, and by their keys for look-ups."""

    def __init__(self) -> None:
        self.tiers: dict[TierKey, Tier] = {}
        self.unit = 0  # the tokens in a block or a span, to which a look-up is exact
        self._blocks: dict[Hash, Block] = {}
        self._hash_by_key: dict[int, Hash] = {}
        self._reach_by_group: dict[int, int] = {}  # of the groups that keep only recent state
        # Each orphan is under the hash of its last block.
        self._orphans = FIFOCache[Hash, Stored](MAX_ORPHAN_TOKENS, lambda event: len(event.tokens))
        self._implied_keys = FIFOCache[int, None](MAX_IMPLIED_BLOCKS)

    # Looking a prompt up

    def held(self, tokens: "array[int]", origin: int = PLAIN_ORIGIN) -> int:
        """Count how many of a prompt's tokens need no prefill. The last always needs one."""
        return self.match(memoryview(tokens)[:-1], origin).reusable

    def match(self, tokens: memoryview, origin: int) -> Match:
        """Return how far the engine holds these tokens, whose keys continue from `origin`.

        The search takes long strides while they land on held blocks, then goes block by block.
        """
        if not self.unit:
            return Match(0, 0)
        attention_tiers = self._attention_tiers()
        blocks_per_stride = max(len(tokens) // self.unit // STRIDES, 1)
        steps = [self.unit]
        if blocks_per_stride > 1:
            steps.insert(0, blocks_per_stride * self.unit)

        key = origin
        matched = 0
        for step in steps:
            while matched + step <= len(tokens):
                next_key = continue_key(key, tokens[matched : matched + step])
                block_hash = self._hash_by_key.get(next_key)
                is_held = any(block_hash in tier for tier in attention_tiers)
                if not is_held and next_key not in self._implied_keys:
                    break
                key = next_key
                matched += step

        if not self._reach_by_group:
            return Match(matched, matched)
        return Match(matched, self._resume_position(self._hash_by_key.get(key), matched))

    def _resume_position(self, block_hash: Hash | None, end: int) -> int:
        """Return the deepest position at which recurrent and sliding-window layers can resume.

        The search goes back from the block that ends at `end`. A position serves if every such
        group holds the blocks within its reach before it, or all the blocks that there are.
        """
        tiers_by_group = {group: self._tiers_of(group) for group in self._reach_by_group}
        candidate = end
        covered = 0  # the tokens just before `candidate` that each group holds, if it needs them
        for _ in range(MAX_RETREAT_BLOCKS):
            if block_hash is None or block_hash not in self._blocks:
                break
            block = self._blocks[block_hash]
            needing = [group for group, reach in self._reach_by_group.items() if covered < reach]
            if not needing:
                return candidate
            end -= block.size
            if all(_is_in_any(block_hash, tiers_by_group[group]) for group in needing):
                covered += block.size
            else:
                candidate = end
                covered = 0
            if block.parent is None:
                return candidate
            block_hash = block.parent
        return 0

    def _attention_tiers(self) -> list[Tier]:
        recent_only = self._reach_by_group
        return [tier for name, tier in self.tiers.items() if name.group not in recent_only]

    def _tiers_of(self, group: int) -> list[Tier]:
        return [tier for name, tier in self.tiers.items() if name.group == group]

    # Following events

    def apply(self, events: Iterable[Event]) -> None:
        """Follow a batch of events without a pause. Raises Overflow."""
        finish(self.applying(events))

    def applying(self, events: Iterable[Event]) -> Steps[None]:
        """Follow a batch of events in steps. Raises Overflow."""
        merged_events = yield from merged(events)
        for event in merged_events:
            match event:
                case Stored():
                    yield from self._store(event)
                case Removed():
                    yield from self._remove(event)
                case Cleared():
                    self.clear()

    def clear(self) -> None:
        """Forget every block, but not the engine's block size or its kinds of layer."""
        self.tiers = {}
        self._blocks = {}
        self._hash_by_key = {}
        self._orphans.clear()
        self._implied_keys.clear()

    def _store(self, event: Stored) -> Steps[None]:
        tier = self._tier_for(event)
        if event.reach is not None:
            # Such a group lists only some of the blocks that its tokens cover, by hashes that all
            # groups share. So the blocks themselves come from the attention layers' event.
            self._reach_by_group[event.group] = event.reach
            self._count_copies(tier, event.hashes)
            return
        if not has_tokens(event):  # a copy to another tier may have none
            self._count_copies(tier, [known for known in event.hashes if known in self._blocks])
            return

        if event.tier == ACCELERATOR or not self.unit:
            # Smaller blocks are parts of one, from --prefix-match-unit.
            self.unit = max(self.unit, unit_of(event))
        prefix = yield from self._prefix_before(event)
        if prefix is None:
            self._keep_orphan(event)
            return
        self._check_room(count_blocks(event, prefix))
        for block_hash, block in blocks_of(event, prefix):
            self._add(tier, block_hash, block)
            yield

    def _tier_for(self, event: Stored) -> Tier:
        """Return the tier that an event stores to, which is made if it is new. Raises Overflow."""
        tier = self.tiers.setdefault(TierKey(event.tier, event.group), {})
        if len(self.tiers) > MAX_TIERS:
            raise Overflow
        return tier

    def _check_room(self, coming: int) -> None:
        """Raise Overflow if this many more blocks would take the index past its bound."""
        held = sum(map(len, self.tiers.values()))
        if held + coming > MAX_BLOCKS:
            raise Overflow

    def _count_copies(self, tier: Tier, hashes: Sequence[Hash]) -> None:
        self._check_room(len(hashes))
        for block_hash in hashes:
            tier[block_hash] = tier.get(block_hash, 0) + 1

    def _prefix_before(self, event: Stored) -> Steps[Prefix | None]:
        """Return the prefix that an event's blocks follow, or None if its parent was never seen."""
        if event.parent is None:
            return Prefix(block_origin(event.adapter, event.salt), 0)
        parent = self._blocks.get(event.parent)
        if parent is None and is_in_pages(event):
            parent = yield from self._span_up_to(event.parent)
        if parent is None:
            return None
        return Prefix(parent.key, parent.end)

    def _span_up_to(self, page_hash: Hash) -> Steps[Block | None]:
        """Search the spans for a page, newest first, and return its span cut just after it."""
        wanted = array("I", [short_hash(page_hash)]).tobytes()
        for block in reversed(list(self._blocks.values())):
            if block.pages:
                offset = find_aligned(block.pages.hashes, wanted, alignment=len(wanted))
                if offset >= 0:
                    return cut_span(block, offset // len(wanted) + 1)
            yield
        return None

    def _add(self, tier: Tier, block_hash: Hash, block: Block) -> None:
        if block.pages:
            tier[block_hash] = 1  # SGLang's radix tree has no copies
        else:
            tier[block_hash] = tier.get(block_hash, 0) + 1
        self._forget(block_hash)
        self._blocks[block_hash] = block
        self._hash_by_key[block.key] = block_hash
        self._implied_keys.pop(block.key, None)

    def _remove(self, event: Removed) -> Steps[None]:
        tier = self.tiers.get(TierKey(event.tier, event.group), {})
        removed_pages = set(map(short_hash, event.hashes))
        for block_hash in event.hashes:
            yield
            if block_hash in self._orphans:
                del self._orphans[block_hash]
            if block_hash in tier:
                self._remove_copy(tier, block_hash, removed_pages)
            elif short_hash(block_hash) in tier:  # a span that has been cut
                self._remove_copy(tier, short_hash(block_hash), removed_pages)

    def _remove_copy(self, tier: Tier, block_hash: Hash, removed_pages: set[int]) -> None:
        """Remove one copy of a block. Of a span, keep the pages before the first removed one."""
        tier[block_hash] -= 1
        if tier[block_hash]:
            return
        del tier[block_hash]
        block = self._blocks.get(block_hash)
        if not _is_in_any(block_hash, self.tiers.values()):
            self._forget(block_hash)
        if block is None or block.pages is None:
            return
        page_hashes = array("I", block.pages.hashes)
        staying = list(takewhile(lambda page: page not in removed_pages, page_hashes))
        if staying:
            self._add(tier, staying[-1], cut_span(block, len(staying)))

    def _forget(self, block_hash: Hash) -> None:
        """Forget a block, and its key too unless a newer block has taken that."""
        block = self._blocks.pop(block_hash, None)
        if block and self._hash_by_key.get(block.key) == block_hash:
            del self._hash_by_key[block.key]

    # Orphans

    def adopt(self, tokens: "array[int]", origin: int) -> Steps[None]:
        """Store the orphans of a prompt that the engine has just prefilled. Raises Overflow."""
        prompt_bytes = tokens.tobytes()
        for last_hash, orphan in list(self._orphans.items()):
            yield
            is_still_waiting = last_hash in self._orphans  # events arrive between the steps
            if not is_still_waiting or orphan.parent is None:
                continue
            if orphan.parent not in self._blocks:
                start = _position_in(prompt_bytes, orphan)
                if start <= 0:
                    continue
                before = memoryview(tokens)[:start]
                self._imply_blocks(before, origin, unit_of(orphan))
                # One block with all the tokens before the orphan stands in for its parent.
                parent = Block(continue_key(origin, before), None, size=start, end=start)
                self._add(self._tier_for(orphan), orphan.parent, parent)
            del self._orphans[last_hash]
            yield from self._store(orphan)

    def _keep_orphan(self, event: Stored) -> None:
        """Keep an event for `adopt`, unless it is too long, or has only parts of blocks."""
        if len(event.tokens) <= MAX_ORPHAN_TOKENS and unit_of(event) >= self.unit:
            self._orphans[event.hashes[-1]] = event

    def _imply_blocks(self, tokens: memoryview, origin: int, unit: int) -> None:
        """Take these tokens for held. An engine that stores a block holds all those before it."""
        key = origin
        for end in range(unit, len(tokens) + 1, unit):
            key = continue_key(key, tokens[end - unit : end])
            if key not in self._hash_by_key:
                self._implied_keys[key] = None


def _position_in(prompt_bytes: bytes, orphan: Stored) -> int:
    """Return the position of the block of a prompt at which an orphan's tokens start, or -1."""
    token_bytes = orphan.tokens.itemsize
    sample = orphan.tokens[:ORPHAN_SAMPLE_TOKENS].tobytes()
    offset = find_aligned(prompt_bytes, sample, alignment=orphan.block_size * token_bytes)
    return offset // token_bytes


def _is_in_any(block_hash: Hash, tiers: Iterable[Tier]) -> bool:
    return any(block_hash in tier for tier in tiers)
