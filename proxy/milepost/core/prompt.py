"""A prompt reduced to what caching needs: one short key for each block of tokens, and no text."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import field

from xxhash import xxh3_64_intdigest

from milepost.core.value import value

KEY_BYTES = 4
MAX_XOR_BYTES = 512  # of two prompts' keys are compared as integers, and the rest by bisection
# A history is found again by this many of its last blocks. They are more than the header and the
# end of an empty message, which any history may have.
ENDING_BLOCKS = 12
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
    # Where the first user turn ends. Prompts that agree this far are one conversation.
    first_turn_end: int = 0
    # Where the last message ends. The next turn starts with this much, whatever the output.
    last_message_end: int = 0
    boundaries: Sequence[int] = ()  # where messages start, ascending
    raw: bool = False  # plain text or token ids: the next prompt may continue inside the last block
    tokens: int = field(init=False)  # its length, which is read far too often to be a property

    def __post_init__(self) -> None:
        self.tokens = self.ends[-1]  # type: ignore[misc]

    @property
    def history_end(self) -> int:
        """Return where the prompt's last message ends, or its length if it has no messages."""
        return self.last_message_end or self.tokens

    @property
    def has_messages(self) -> bool:
        """Tell whether the prompt is a chat with more than a system prompt."""
        return self.last_message_end > self.system_end

    @property
    def is_first_turn(self) -> bool:
        """Tell whether the prompt starts a conversation, or has no messages at all."""
        return self.first_turn_end >= self.last_message_end

    @property
    def first_turn_keys(self) -> bytes:
        """Return the keys up to the first turn's end, with which all its later turns start."""
        blocks = bisect_left(self.ends, self.first_turn_end or RAW_FIRST_TURN) + 1
        return self.keys[: blocks * KEY_BYTES]

    @property
    def chain(self) -> int:
        """Return the name of the prompt's conversation, which is a hash of its first turn.

        So all the turns and branches of a conversation have one name, while its first turn stays.
        """
        return xxh3_64_intdigest(self.first_turn_keys)

    def common(self, other: "Prompt") -> int:
        """Count how many of this prompt's tokens `other` starts with, to the block."""
        blocks = common_blocks(self.keys, other.keys)
        if not blocks:
            return 0
        if self.raw and other.tokens > self.tokens:
            # A partial last block cannot match its own extension, so it is taken to, if all the
            # blocks before it do and they are more than the scope.
            only_last_differs = blocks == len(self.ends) - 1
            if only_last_differs and blocks > 1:
                return self.tokens
        return self.ends[blocks - 1]

    def drops_start_of(self, earlier: "Prompt") -> bool:
        """Tell whether this prompt goes on from `earlier`, with its oldest messages left out.

        A chat does that once it has filled the context. What the two prompts share at the start
        is then followed by a later part of the earlier history, up to that history's end.
        """
        if earlier.raw or not earlier.has_messages:
            return False
        shared_bytes = common_blocks(self.keys, earlier.keys) * KEY_BYTES
        history_blocks = bisect_left(earlier.ends, earlier.last_message_end) + 1
        history = earlier.keys[: history_blocks * KEY_BYTES]
        ending = history[-ENDING_BLOCKS * KEY_BYTES :]
        ending_offset = self.keys.find(ending, shared_bytes)
        if ending_offset < 0:
            return False
        carried_over = self.keys[shared_bytes : ending_offset + len(ending)]
        return history[shared_bytes:].endswith(carried_over)

    def cut(self, position: int) -> "Prompt":
        """Return the prompt's first `position` tokens. The last block is shortened to fit."""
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
    """Count the blocks that two prompts start with, given their keys.

    Every decision calls this many times, so it never loops over single keys.
    """
    if len(left) > len(right):
        left, right = right, left
    if right.startswith(left):
        return len(left) // KEY_BYTES
    head = left[:MAX_XOR_BYTES]
    if not right.startswith(head):
        # The first byte that differs is the highest that is set in the difference.
        difference = int.from_bytes(head) ^ int.from_bytes(right[: len(head)])
        bytes_from_there = (difference.bit_length() + 7) // 8
        return (len(head) - bytes_from_there) // KEY_BYTES
    # The first `low` blocks match, and the first `high` do not.
    low = 0
    high = len(left) // KEY_BYTES
    while high - low > 1:
        middle = (low + high) // 2
        start = low * KEY_BYTES
        if right.startswith(left[start : middle * KEY_BYTES], start):
            low = middle
        else:
            high = middle
    return low
