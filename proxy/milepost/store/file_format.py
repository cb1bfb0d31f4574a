"""What the store needs to know of an engine's slot files, to take them apart and build others.

A file has a *row* of keys and values for each token, spread over *bands*, and a few *states*: what
the recurrent or sliding-window layers hold at one position. The *live* state is the one at its end;
the others are checkpoints.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4


class Band(NamedTuple):
    """A stretch of a file with a part of every row, as `lanes` by rows by `width` bytes."""

    start: int
    width: int
    lanes: int = 1


class State(NamedTuple):
    """What the recurrent or sliding-window layers hold at one position, as a part of a file."""

    position: int  # the tokens that it has seen
    size: int
    note: int  # the format's own, which it gets back with the state
    start: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """Where a file's rows and states are."""

    shape: bytes  # the format's own; files of one shape can be joined
    tokens: bytes  # the ids, of TOKEN_BYTES each
    bands: tuple[Band, ...]
    order: NDArray[np.intp] | None = None  # each token's row, if they are not in order
    live: State | None = None  # None if the rows alone serve any prefix
    checkpoints: tuple[State, ...] = ()
    # A state also serves a prompt that parts from it this many tokens before its position.
    rewind: int = 0


class Summary(NamedTuple):
    """What can be told of a file that is kept whole. None is unknown."""

    tokens: int | None = None
    checkpoints: tuple[int, ...] | None = None


class Blueprint(NamedTuple):
    """A file to be built: every byte of it is in `literals`, a band or a state."""

    size: int
    literals: list[tuple[int, bytes]]  # by offset
    layout: Layout


class FileFormat(Protocol):
    """One engine's slot files. The methods block, but read only headers. They may raise OSError."""

    def read(self, descriptor: int) -> Layout | None:
        """Return a file's layout, or None unless it is understood to its last byte."""

    def summarise(self, descriptor: int) -> Summary:
        """Return what can be told of a file without understanding all of it."""

    def compose(
        self, shape: bytes, tokens: bytes, live: State | None, checkpoints: Sequence[State]
    ) -> Blueprint:
        """Lay out a file with these tokens and states, whose own `start` is ignored."""
