"""A prompt reduced to what caching needs: one short key for each block of tokens, and no text."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import field

from xxhash import xxh3_64_intdigest

from milepost.core.value import value

KEY_BYTES = 4
SHORT_KEYS = 512  # bytes
ENDING_BLOCKS = 12  # by which a history is found again: more than the header and the end of an empty message
RAW_FIRST_TURN = 256  # tokens that stand for the first turn of a prompt without messages


@value(eq=False)
class Prompt:
    """A row of blocks, and the places in it that matter. Positions count tokens from the start.

    Keys are compared in order, so a block matches only if all before it do, and prompts that
    sort next to each other by `keys` are the ones that share the most.
    """

    keys: bytes  # KEY_BYTES for each block; the first block is the scope and may hold no tokens
    ends: "array[int]"  # the position at which each block ends
    system_end: int = 0  # where the system prompt and tools end
    first_turn_end: int = 0  # where the first user turn ends; prompts that agree this far are one session
    last_message_end: int = 0  # where the last message ends; the next turn starts with this much whatever the output
    boundaries: Sequence[int] = ()  # where messages start, ascending
    raw: bool = False  # plain text or token ids: the next prompt may continue inside the last block
    tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = self.ends[-1]  # type: ignore[misc]  # it is read far too often to be a property

    @property
    def chain(self) -> int:
        """Name the session. The name is the same for all its turns and branches, while its first turn stays."""
        blocks = bisect_left(self.ends, self.first_turn_end or RAW_FIRST_TURN) + 1
        return xxh3_64_intdigest(self.keys[: blocks * KEY_BYTES])

    def common(self, other: "Prompt") -> int:
        """Count how many of this prompt's tokens `other` starts with, to the block."""
        blocks = common_blocks(self.keys, other.keys)
        if self.raw and 1 < blocks == len(self.ends) - 1 and other.tokens > self.tokens:
            return self.tokens  # a partial last block cannot match its own extension
        return self.ends[blocks - 1] if blocks else 0

    def drops_start_of(self, earlier: "Prompt") -> bool:
        """Tell whether this prompt goes on from `earlier` with its oldest messages left out, as a full chat does."""
        if earlier.raw or earlier.last_message_end <= earlier.system_end:
            return False
        shared = common_blocks(self.keys, earlier.keys) * KEY_BYTES
        history = earlier.keys[: (bisect_left(earlier.ends, earlier.last_message_end) + 1) * KEY_BYTES]
        ending = history[-ENDING_BLOCKS * KEY_BYTES :]
        found = self.keys.find(ending, shared)
        return found >= 0 and history[shared:].endswith(self.keys[shared : found + len(ending)])

    def cut(self, position: int) -> "Prompt":
        """Give the blocks that cover the first `position` tokens, the last of them shortened to fit."""
        if position >= self.tokens:
            return self
        blocks = bisect_left(self.ends, position) + 1
        ends = self.ends[:blocks]
        ends[-1] = position
        return Prompt(
            self.keys[: blocks * KEY_BYTES],
            ends,
            min(self.system_end, position),
            min(self.first_turn_end, position),
            min(self.last_message_end, position),
            self.boundaries[: bisect_left(self.boundaries, position)],
        )


def common_blocks(left: bytes, right: bytes) -> int:
    """Count the keys that two prompts start with."""
    if len(left) > len(right):
        left, right = right, left
    if right.startswith(left):
        return len(left) // KEY_BYTES
    if len(left) <= SHORT_KEYS:  # the first byte that differs is the highest that is set
        differing = int.from_bytes(left) ^ int.from_bytes(right[: len(left)])
        return (len(left) - (differing.bit_length() + 7) // 8) // KEY_BYTES
    low, high = 0, len(left) // KEY_BYTES
    while high - low > 1:
        middle = (low + high) // 2
        start = low * KEY_BYTES
        if right.startswith(left[start : middle * KEY_BYTES], start):
            low = middle
        else:
            high = middle
    return low
