"""The blocks that one engine says it holds.

An engine's hashes are opaque, so each block is also given a key: a checksum of all the tokens up to its end.
Checksums can be continued from a parent's, and do not depend on how the tokens were cut into blocks.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple
from zlib import adler32, crc32

from milepost.engines.kv_events.decode import Cleared, Event, Hash, Removed, Stored

MOST_BLOCKS = 1_000_000
MOST_TIERS = 256
STRIDES = 256  # a look-up checks this many places along a prompt, then every block between the last two
LONGEST_RETREAT = 4096  # blocks searched backwards for a surviving state


class Overflow(Exception):
    """More than the index is allowed to hold."""


class Block(NamedTuple):
    key: int
    parent: Hash | None
    size: int


def _continued(key: int, data: bytes | memoryview) -> int:
    return crc32(data, key >> 32) << 32 | adler32(data, key & 0xFFFFFFFF)


def block_origin(adapter: str = "", salt: str = "") -> int:
    """Give the checksum from which a prompt's first block continues."""
    return _continued(1, f"{adapter}\0{salt}".encode(errors="surrogatepass"))


PLAIN_ORIGIN = block_origin()


class BlockIndex:
    def __init__(self) -> None:
        self.tiers: dict[tuple[str, int], set[Hash]] = {}  # by tier and group of layers
        self.strays = 0  # blocks whose parent was never seen, so that no prompt can be matched with them
        self._blocks: dict[Hash, Block] = {}
        self._hashes: dict[int, Hash] = {}  # by key
        self._reaches: dict[int, int] = {}  # by group, for those that keep only recent state
        self._unit = 0  # the smallest block seen

    def apply(self, events: Iterable[Event]) -> None:
        """Raises Overflow."""
        for event in events:
            match event:
                case Stored():
                    self._store(event)
                case Removed():
                    self._remove(event)
                case Cleared():
                    self.clear()

    def clear(self) -> None:
        for each in (self.tiers, self._blocks, self._hashes):
            each.clear()
        self.strays = 0

    def held(self, tokens: "array[int]", origin: int = PLAIN_ORIGIN) -> int:
        """Count how many of a prompt's tokens need no prefill."""
        if not self._unit:
            return 0
        view, key, end = memoryview(tokens)[:-1], origin, 0
        stride = max(len(view) // self._unit // STRIDES, 1) * self._unit
        full = [hashes for (_, group), hashes in self.tiers.items() if group not in self._reaches]
        for step in dict.fromkeys((stride, self._unit)):
            while end + step <= len(view):
                following = _continued(key, view[end : end + step])
                if not any(self._hashes.get(following) in hashes for hashes in full):
                    break
                key, end = following, end + step
        return self._resumable(self._hashes[key], end) if end else 0

    def _resumable(self, last: Hash, end: int) -> int:
        """Step back to where recurrent and sliding-window layers still have their own state."""
        tiers = {
            group: [hashes for (_, each), hashes in self.tiers.items() if each == group] for group in self._reaches
        }
        covered = dict.fromkeys(self._reaches, 0)
        candidate, at = end, last
        for _ in range(LONGEST_RETREAT):
            if (block := self._blocks.get(at)) is None:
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

    def _store(self, event: Stored) -> None:
        tier = self.tiers.setdefault((event.tier, event.group), set())
        tier.update(event.hashes)
        if max(len(tier), len(self._blocks)) > MOST_BLOCKS or len(self.tiers) > MOST_TIERS:
            raise Overflow
        size = event.block_size
        if event.reach is not None:
            # Such a group lists only some of the blocks that its tokens cover, by hashes that all groups share.
            self._reaches[event.group] = event.reach
        elif size > 0 and len(event.tokens) == size * len(event.hashes):  # a copy to another tier may have no tokens
            self._place(event)

    def _place(self, event: Stored) -> None:
        parent, size, view = event.parent, event.block_size, memoryview(event.tokens)
        if parent is not None and parent not in self._blocks:
            self.strays += len(event.hashes)
            return
        key = block_origin(event.adapter, event.salt) if parent is None else self._blocks[parent].key
        self._unit = min(self._unit or size, size)
        for number, name in enumerate(event.hashes):
            key = _continued(key, view[number * size : (number + 1) * size])
            self._forget(name)
            self._blocks[name], self._hashes[key] = Block(key, parent, size), name
            parent = name

    def _remove(self, event: Removed) -> None:
        self.tiers.get((event.tier, event.group), set()).difference_update(event.hashes)
        for name in event.hashes:
            if not any(name in hashes for hashes in self.tiers.values()):
                self._forget(name)

    def _forget(self, name: Hash) -> None:
        if (block := self._blocks.pop(name, None)) and self._hashes.get(block.key) == name:
            del self._hashes[block.key]
