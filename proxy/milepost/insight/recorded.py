"""The format of the trace that `serve --record` writes: hashes, positions and times, no text."""

import sys
from array import array

from msgspec import Struct

from milepost.core.prompt import KEY_BYTES, Prompt

VERSION = 1


class Recorded(Struct, omit_defaults=True):
    """One request, as a line of the trace. The fields' names are the keys in the file."""

    milepost: int  # the format's version
    t: float  # when it arrived, in seconds
    seconds: float  # from then to its end
    model: str
    out: int  # tokens of output
    keys: bytes  # `Prompt.keys`
    ends: bytes  # `Prompt.ends`, as little-endian 32-bit positions
    root: int  # `Prompt.system_end`
    opening: int  # `Prompt.first_turn_end`
    settled: int  # `Prompt.last_message_end`
    boundaries: list[int]  # `Prompt.boundaries`
    outline: list[int]  # `RoutingRequest.message_hashes`
    label: int | None = None  # `Origin.session_label`
    side: bool = False  # `Origin.side`

    def prompt(self) -> Prompt:
        """Return the request's prompt. Raise ValueError if the line contradicts itself."""
        ends = _little_endian(array("I", self.ends))
        has_key_for_each_end = len(ends) * KEY_BYTES == len(self.keys)
        is_ascending = list(ends) == sorted(ends)
        if not (ends and has_key_for_each_end and is_ascending):
            raise ValueError("its keys and positions do not agree")
        positions = (self.root, self.opening, self.settled, *self.boundaries)
        if not all(0 <= position <= ends[-1] for position in positions):
            raise ValueError("a position lies outside the prompt")
        return Prompt(self.keys, ends, self.root, self.opening, self.settled, self.boundaries)


def packed(ends: "array[int]") -> bytes:
    """Return a prompt's `ends` as the trace stores them."""
    return _little_endian(ends[:]).tobytes()


def _little_endian(numbers: "array[int]") -> "array[int]":
    """Convert numbers in place between this machine's byte order and the trace's."""
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers
