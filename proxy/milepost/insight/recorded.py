"""One line of the trace that `serve --record` writes: hashes, positions and times, and no text."""

import sys
from array import array

from msgspec import Struct

from milepost.core.prompt import KEY_BYTES, Prompt

VERSION = 1


class Recorded(Struct, omit_defaults=True):
    milepost: int  # the format's version
    t: float  # when it arrived, in seconds
    seconds: float
    model: str
    out: int
    keys: bytes
    ends: bytes  # little-endian 32-bit positions
    root: int
    opening: int
    settled: int
    boundaries: list[int]
    outline: list[int]
    label: int | None = None
    side: bool = False

    def prompt(self) -> Prompt:
        """Raises ValueError."""
        ends = _little_endian(array("I", self.ends))
        if not ends or len(ends) * KEY_BYTES != len(self.keys) or list(ends) != sorted(ends):
            raise ValueError("its keys and positions do not agree")
        if not all(0 <= mark <= ends[-1] for mark in (self.root, self.opening, self.settled, *self.boundaries)):
            raise ValueError("a position lies outside the prompt")
        return Prompt(self.keys, ends, self.root, self.opening, self.settled, self.boundaries)


def packed(ends: "array[int]") -> bytes:
    return _little_endian(ends[:]).tobytes()


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers
