"""The blocks that one engine says it holds.

An engine's hashes are opaque, so each block is also given a key: a checksum of all the tokens up to its end.
Checksums can be continued from a parent's, and do not depend on how the tokens were cut into blocks.

SGLang's default page is one token, and an object for each would take 280 bytes. Such pages are packed into *spans*,
which take about 13 bytes a token and otherwise pass for blocks. A span goes by the hash of its last page.

An event whose parent was never seen, because it went out before the subscription or in a gap, is an *orphan*. It waits
until a prompt's tokens show where it belongs.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, takewhile
from typing import NamedTuple
from zlib import adler32, crc32

from cachetools import FIFOCache

from milepost.engines.kv_events.decode import ACCELERATOR, Cleared, Event, Hash, Removed, Stored
from milepost_tokenizers.steps import Steps, finish

MOST_BLOCKS = 1_000_000
MOST_TIERS = 256
MOST_ORPHAN_TOKENS = 1 << 18
MOST_IMPLIED = 1 << 16
SPAN = 128  # pages of one token
STRIDES = 256  # a look-up checks this many places along a prompt, then every block between the last two
LONGEST_RETREAT = 4096  # blocks searched backwards for a surviving state
ORPHAN_SAMPLE = 256  # of its first tokens, by which an orphan is found in a prompt


class Overflow(Exception):
    """More than the index is allowed to hold."""


class Pages(NamedTuple):
    """What a span is made of, so that a prompt can branch off it, or the engine evict its end."""

    start_key: int
    names: bytes  # see `_short`
    tokens: bytes


class Block(NamedTuple):
    key: int
    parent: Hash | None
    size: int
    end: int
    pages: Pages | None = None


class Match(NamedTuple):
    matched: int  # tokens whose attention blocks are held
    reusable: int  # of those, up to where the other layers have their state too


def _continued(key: int, data: bytes | memoryview) -> int:
    return crc32(data, key >> 32) << 32 | adler32(data, key & 0xFFFFFFFF)


def block_origin(adapter: str = "", salt: str = "") -> int:
    """Give the checksum from which a prompt's first block continues."""
    return _continued(1, f"{adapter}\0{salt}".encode(errors="surrogatepass"))


PLAIN_ORIGIN = block_origin()


class BlockIndex:
    def __init__(self) -> None:
        # By tier and group of layers, the number of copies of each block. vLLM announces the coming and going of each.
        self.tiers: dict[tuple[str, int], dict[Hash, int]] = {}
        self.unit = 0  # tokens in a block or span, to which a look-up is exact
        self._blocks: dict[Hash, Block] = {}
        self._hashes: dict[int, Hash] = {}  # by key
        self._reaches: dict[int, int] = {}  # by group, for those that keep only recent state
        self._orphans = FIFOCache[Hash, Stored](MOST_ORPHAN_TOKENS, lambda event: len(event.tokens))  # by last hash
        self._implied = FIFOCache[int, None](MOST_IMPLIED)  # the keys of unseen blocks that an orphan followed

    def apply(self, events: Iterable[Event]) -> None:
        finish(self.applying(events))

    def applying(self, events: Iterable[Event]) -> Steps[None]:
        """Raises Overflow."""
        for event in (yield from _joined(events)):
            match event:
                case Stored():
                    yield from self._store(event)
                case Removed():
                    yield from self._remove(event)
                case Cleared():
                    self.clear()

    def clear(self) -> None:
        self.tiers, self._blocks, self._hashes = {}, {}, {}
        self._orphans.clear()
        self._implied.clear()

    def held(self, tokens: "array[int]", origin: int = PLAIN_ORIGIN) -> int:
        """Count how many of a prompt's tokens need no prefill. The last always does."""
        return self.match(memoryview(tokens)[:-1], origin).reusable

    def match(self, view: memoryview, origin: int) -> Match:
        if not self.unit:
            return Match(0, 0)
        key, end = origin, 0
        stride = max(len(view) // self.unit // STRIDES, 1) * self.unit
        full = [hashes for (_, group), hashes in self.tiers.items() if group not in self._reaches]
        for step in dict.fromkeys((stride, self.unit)):
            while end + step <= len(view):
                following = _continued(key, view[end : end + step])
                name = self._hashes.get(following)
                if not any(name in hashes for hashes in full) and following not in self._implied:
                    break
                key, end = following, end + step
        return Match(end, self._resumable(self._hashes.get(key), end) if self._reaches else end)

    def adopt(self, tokens: "array[int]", origin: int) -> Steps[None]:
        """Place the orphans that belong to this prompt. An engine that stores a block holds all those before it."""
        data, view = tokens.tobytes(), memoryview(tokens)
        for last, event in list(self._orphans.items()):
            yield
            if last not in self._orphans or event.parent is None:
                continue
            if event.parent not in self._blocks:
                start = _find(data, event.tokens[:ORPHAN_SAMPLE].tobytes(), event.block_size * tokens.itemsize)
                end = start // tokens.itemsize
                if end <= 0:
                    continue
                unit, key = _unit_of(event), origin
                for at in range(unit, end + 1, unit):
                    key = _continued(key, view[at - unit : at])
                    if key not in self._hashes:
                        self._implied[key] = None
                parent = Block(_continued(origin, view[:end]), None, size=end, end=end)
                self._add(self.tiers.setdefault((event.tier, event.group), {}), event.parent, parent)
            del self._orphans[last]
            yield from self._store(event)

    def _resumable(self, at: Hash | None, end: int) -> int:
        """Step back to where recurrent and sliding-window layers still have their own state."""
        tiers = {
            group: [hashes for (_, each), hashes in self.tiers.items() if each == group] for group in self._reaches
        }
        covered = dict.fromkeys(self._reaches, 0)
        candidate = end
        for _ in range(LONGEST_RETREAT):
            if at is None or (block := self._blocks.get(at)) is None:
                break
            needing = [group for group, reach in self._reaches.items() if covered[group] < reach]
            if not needing:
                return candidate
            end -= block.size
            if all(any(at in hashes for hashes in tiers[group]) for group in needing):
                covered = {group: tokens + block.size for group, tokens in covered.items()}
            else:
                candidate, covered = end, dict.fromkeys(covered, 0)
            if block.parent is None:
                return candidate
            at = block.parent
        return 0

    def _store(self, event: Stored) -> Steps[None]:
        tier = self.tiers.setdefault((event.tier, event.group), {})
        coming = len(event.hashes) // (SPAN if event.block_size == 1 else 1)
        if max(len(tier), len(self._blocks)) + coming > MOST_BLOCKS or len(self.tiers) > MOST_TIERS:
            raise Overflow
        if event.reach is not None:
            # Such a group lists only some of the blocks that its tokens cover, by hashes that all groups share.
            self._reaches[event.group] = event.reach
        if event.reach is not None or not _has_tokens(event):  # a copy to another tier may have none
            for name in event.hashes:
                if event.reach is not None or name in self._blocks:
                    tier[name] = tier.get(name, 0) + 1
            return
        if event.tier == ACCELERATOR or not self.unit:  # smaller blocks are parts of one, from --prefix-match-unit
            self.unit = max(self.unit, _unit_of(event))
        if event.parent is None:
            start = block_origin(event.adapter, event.salt), 0
        elif found := (yield from self._end_of(event.parent, among_pages=event.block_size == 1)):
            start = found
        else:
            if len(event.tokens) <= MOST_ORPHAN_TOKENS and _unit_of(event) >= self.unit:
                self._orphans[event.hashes[-1]] = event
            return
        for name, block in _blocks_of(event, *start):
            self._add(tier, name, block)
            yield

    def _add(self, tier: dict[Hash, int], name: Hash, block: Block) -> None:
        tier[name] = 1 if block.pages else tier.get(name, 0) + 1  # a radix tree has no copies
        self._forget(name)
        self._blocks[name], self._hashes[block.key] = block, name
        self._implied.pop(block.key, None)

    def _end_of(self, name: Hash, *, among_pages: bool) -> Steps[tuple[int, int] | None]:
        """Give the key and the position at which a block ends, or a page within a span."""
        if block := self._blocks.get(name):
            return block.key, block.end
        wanted = array("I", [_short(name)])
        for block in reversed(list(self._blocks.values())) if among_pages else ():
            if block.pages and (at := _find(block.pages.names, wanted.tobytes(), wanted.itemsize)) >= 0:
                start = _start_of(block, block.pages, at // wanted.itemsize + 1)
                return start.key, start.end
            yield
        return None

    def _remove(self, event: Removed) -> Steps[None]:
        tier = self.tiers.get((event.tier, event.group), {})
        leaving = set(map(_short, event.hashes))
        for given in event.hashes:
            yield
            if given in self._orphans:
                del self._orphans[given]
            name = given if given in tier else _short(given)
            if name not in tier:
                continue
            tier[name] -= 1
            if tier[name]:
                continue
            del tier[name]
            block = self._blocks.get(name)
            if not any(name in hashes for hashes in self.tiers.values()):
                self._forget(name)
            if block and block.pages:
                staying = list(takewhile(lambda page: page not in leaving, array("I", block.pages.names)))
                if staying:
                    self._add(tier, staying[-1], _start_of(block, block.pages, len(staying)))

    def _forget(self, name: Hash) -> None:
        if (block := self._blocks.pop(name, None)) and self._hashes.get(block.key) == name:
            del self._hashes[block.key]


def _short(name: Hash) -> int:
    """Give the 32 bits by which a page is known inside a span, and by which a span is known once it has been cut."""
    return hash(name) & 0xFFFFFFFF


def _has_tokens(event: Stored) -> bool:
    return 0 < len(event.tokens) == event.block_size * len(event.hashes)


def _unit_of(event: Stored) -> int:
    return SPAN if event.block_size == 1 else event.block_size


def _find(data: bytes, wanted: bytes, alignment: int) -> int:
    at = data.find(wanted)
    while at > 0 and at % alignment:
        at = data.find(wanted, at - at % alignment + alignment)
    return at


def _blocks_of(event: Stored, key: int, position: int) -> Iterator[tuple[Hash, Block]]:
    """Yield the event's blocks, which follow that key and position. Spans end at multiples of SPAN, or at its end."""
    parent, size, view, start = event.parent, event.block_size, memoryview(event.tokens), 0
    while start < len(view):
        end, pages = start + size, None
        if size == 1:
            end = min(start + SPAN - (position + start) % SPAN, len(view))
            pages = Pages(key, array("I", map(_short, event.hashes[start:end])).tobytes(), view[start:end].tobytes())
        key, name = _continued(key, view[start:end]), event.hashes[end // size - 1]
        yield name, Block(key, parent, end - start, position + end, pages)
        parent, start = name, end


def _start_of(span: Block, pages: Pages, count: int) -> Block:
    """Give the first `count` pages of a span as a span."""
    length = len(pages.names) // span.size * count
    kept = Pages(pages.start_key, pages.names[:length], pages.tokens[:length])
    return Block(_continued(kept.start_key, kept.tokens), span.parent, count, span.end - span.size + count, kept)


def _joined(events: Iterable[Event]) -> Steps[list[Event]]:
    """Join the events that carry on from each other. Some releases of SGLang send one for each page."""
    runs: list[list[Event]] = []
    for event in events:
        if runs and _carries_on(runs[-1][-1], event):
            runs[-1].append(event)
        else:
            runs.append([event])
        yield
    return [*map(_as_one, runs)]


def _carries_on(last: Event, event: Event) -> bool:
    if isinstance(last, Cleared) or isinstance(event, Cleared) or (last.tier, last.group) != (event.tier, event.group):
        return False
    if isinstance(last, Stored) and isinstance(event, Stored):
        are_pages = all(each.block_size == 1 and _has_tokens(each) for each in (last, event))
        return are_pages and event.parent == last.hashes[-1]
    return type(last) is type(event)


def _as_one(run: list[Event]) -> Event:
    first = run[0]
    if len(run) == 1 or isinstance(first, Cleared):
        return first
    hashes = tuple(chain.from_iterable(each.hashes for each in run if not isinstance(each, Cleared)))
    if isinstance(first, Removed):
        return replace(first, hashes=hashes)
    tokens = b"".join(each.tokens.tobytes() for each in run if isinstance(each, Stored))
    return replace(first, hashes=hashes, tokens=array("I", tokens))
