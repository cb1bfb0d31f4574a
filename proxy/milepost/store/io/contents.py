"""What a saved conversation consists of, and where each part is. Nothing here does I/O.

A part, which is a block of rows or a state, is in one of these places:

    place          how to tell               next
    in a RAM file  its `file` is set         also on disk; set aside, if a state's file goes
    set aside      a state's `data` is set   on disk only
    also on disk   and its piece is present  on disk only, once the file goes
    on disk only   its piece is present      in a RAM file, once built; lost, if it is damaged
    lost           none of these             a checkpoint is left out; anything else is a miss
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np
from numpy.typing import NDArray

from milepost.core.protocols import Keep
from milepost.store.file_format import TOKEN_BYTES, Band, Layout, State, Summary
from milepost.store.io.manifests import Manifest, StoredState

Bytes = NDArray[np.uint8]

MAX_BLOCK_BYTES = 8 * 1024**2
MAX_BLOCK_ROWS = 256  # a conversation's last block is written again as it grows
MANIFEST_BYTES = 256  # at most, besides its tokens, shape and lists
MANIFEST_ITEM_BYTES = 128


@dataclass(slots=True, eq=False)
class RamFile:
    """A file in the RAM folder. It never changes once it is whole."""

    name: str
    size: int
    descriptor: int = -1
    layout: Layout | None = None  # None if it is not understood
    summary: Summary = field(default_factory=Summary)
    pins: int = 0  # it stays for as long as anything reads it
    deleted: bool = False
    overflow: bool = False  # there was no RAM for it, so it is a link to a temporary file on disk
    made_at: float = 0.0
    changed_ns: int | None = None  # its inode's time of change, where the engine wrote it to a disk
    awaited: bool = False  # it is held for a restore that has not come yet
    mapping: Bytes | None = None  # see `copying._mapped`

    @property
    def bands(self) -> tuple[Band, ...]:
        """Return its bands. A file that is not understood is one band, with a row for each byte."""
        if self.layout:
            return self.layout.bands
        return (Band(start=0, width=1),)


@dataclass(slots=True, eq=False)
class KeptState:
    """A state, which all the files that inherit it share."""

    position: int
    size: int
    note: int
    piece: str = ""
    saved_at: float = 0.0  # when it was first saved
    file: RamFile | None = None
    start: int = 0  # in `file`
    data: memoryview | None = None

    def is_available(self, present: Container[str]) -> bool:
        """Tell whether its bytes can still be had, in RAM or from one of the `present` pieces."""
        return self.file is not None or self.data is not None or self.piece in present

    def unplaced(self) -> State:
        """Describe it as a state that has no place in a file yet."""
        return State(self.position, self.size, self.note)


@dataclass(slots=True, eq=False)
class Contents:
    """The parts of one save. A file that is kept whole has no shape, and a row for each byte."""

    shape: bytes
    tokens: bytes
    count: int  # of rows
    bands: list[tuple[int, int]]  # width and lanes
    block_rows: int
    blocks: list[str]  # their pieces; empty until they are known
    live: KeptState | None = None
    checkpoints: list[KeptState] = field(default_factory=list)  # ascending
    rewind: int = 0
    file: RamFile | None = None  # it has all the rows

    @property
    def row_bytes(self) -> int:
        """Return the size of one token's row."""
        return sum(width * lanes for width, lanes in self.bands)

    @property
    def states(self) -> list[KeptState]:
        """List its checkpoints, and last its live state."""
        return [state for state in (*self.checkpoints, self.live) if state]

    @property
    def pieces(self) -> set[str]:
        """Return the names of its pieces, as far as they are known."""
        return {*self.blocks, *(state.piece for state in self.states)}

    @property
    def size(self) -> int:
        """Return the most that it takes up on disk: sharing nothing, and with two manifests.

        There are two while one replaces the other.
        """
        items = len(self.bands) + len(self.blocks) + len(self.states)
        manifest = MANIFEST_BYTES + len(self.shape) + len(self.tokens) + items * MANIFEST_ITEM_BYTES
        return 2 * manifest + self.count * self.row_bytes + sum(state.size for state in self.states)

    def rows_of(self, block: int) -> range:
        """Return the rows that make up a block."""
        return range(block * self.block_rows, min((block + 1) * self.block_rows, self.count))

    def origin(self, rows: int) -> bytes | memoryview:
        """Return what led to the part that ends after so many rows."""
        if self.shape:
            return memoryview(self.tokens)[: rows * TOKEN_BYTES]
        return str(rows).encode()

    def unwritten_blocks(self, present: Container[str]) -> list[int]:
        """List the blocks that are not among the `present` pieces."""
        return [block for block, piece in enumerate(self.blocks) if piece not in present]

    def lasting_blocks(self, present: Container[str]) -> list[int]:
        """List the unwritten blocks that the conversation's next save is likely to repeat."""
        if not self.shape:
            return []
        return [
            block
            for block in self.unwritten_blocks(present)
            if len(self.rows_of(block)) == self.block_rows
        ]

    def unwritten_states(self, present: Container[str], saved_by: float = inf) -> list[KeptState]:
        """List the states to write: the last two, for the next turn, and others saved by then."""
        available = [
            state for state in self.states if state is self.live or state.is_available(present)
        ]
        wanted = [state for state in available[:-2] if state.saved_at <= saved_by] + available[-2:]
        return [state for state in wanted if state.piece not in present]

    def manifest(self, present: Container[str]) -> Manifest:
        """Return its manifest, without the checkpoints that are not among the `present` pieces."""
        checkpoints = [_stored(state) for state in self.checkpoints if state.piece in present]
        live = None
        if self.live:
            live = _stored(self.live)
        blocks = list(self.blocks)
        return Manifest(
            self.shape,
            self.tokens,
            self.count,
            self.bands,
            self.block_rows,
            blocks,
            live,
            checkpoints,
            self.rewind,
        )


@dataclass(frozen=True, slots=True)
class Selection:
    """The parts that one restore needs."""

    count: int  # of rows
    live: KeptState | None
    checkpoints: list[KeptState]


def from_manifest(manifest: Manifest) -> Contents:
    """Return the contents of a file that is on disk only."""
    live = None
    if manifest.live:
        live = _kept(manifest.live)
    return Contents(
        shape=manifest.shape,
        tokens=manifest.tokens,
        count=manifest.count,
        bands=manifest.bands,
        block_rows=manifest.block_rows,
        blocks=list(manifest.blocks),
        live=live,
        checkpoints=[_kept(state) for state in manifest.checkpoints],
        rewind=manifest.rewind,
    )


def from_file(file: RamFile, saved_at: float) -> Contents:
    """Return the contents of a file that the engine has just written."""
    layout = file.layout
    if layout is None:
        blocks = [""] * len(range(0, file.size, MAX_BLOCK_BYTES))
        return Contents(b"", b"", file.size, [(1, 1)], MAX_BLOCK_BYTES, blocks, file=file)

    def in_file(state: State) -> KeptState:
        return KeptState(
            state.position, state.size, state.note, saved_at=saved_at, file=file, start=state.start
        )

    live = None
    if layout.live:
        live = in_file(layout.live)
    count = len(layout.tokens) // TOKEN_BYTES
    row_bytes = sum(band.width * band.lanes for band in layout.bands)
    block_rows = max(min(MAX_BLOCK_BYTES // row_bytes, MAX_BLOCK_ROWS), 1)
    return Contents(
        shape=layout.shape,
        tokens=layout.tokens,
        count=count,
        bands=[(band.width, band.lanes) for band in layout.bands],
        block_rows=block_rows,
        blocks=[""] * len(range(0, count, block_rows)),
        live=live,
        checkpoints=[in_file(state) for state in sorted(layout.checkpoints)],
        rewind=layout.rewind,
        file=file,
    )


def inherit(
    contents: Contents, earlier: Sequence[Contents], keep: Keep, present: Container[str]
) -> None:
    """Take over what earlier saves have for the same tokens, and thin the chain of checkpoints."""
    chain = {state.position: state for state in contents.checkpoints}
    for older in earlier:
        if (older.shape, older.block_rows) != (contents.shape, contents.block_rows):
            continue
        common = _common_tokens(older.tokens, contents.tokens)
        for block in _common_blocks(older, contents, common):
            if older.blocks[block] in present:
                contents.blocks[block] = older.blocks[block]
        for state in older.states:
            if state.position > common or not state.is_available(present):
                continue
            own = contents.live
            if state.position != contents.count:
                own = chain.setdefault(state.position, state)
            if own is None or (own.size, own.note) != (state.size, state.note):
                continue
            own.saved_at = min(own.saved_at, state.saved_at)
            if state.piece in present:
                own.piece = state.piece
    kept = set(keep(sorted(chain)))
    contents.checkpoints = [chain[position] for position in sorted(chain) if position in kept]


def select(contents: Contents, tokens: int | None, present: Container[str]) -> Selection | None:
    """Choose the parts for a prompt that shares so many tokens, or without them for any next turn.

    Return None if no state serves the prompt.

    A cut file gets one checkpoint before its end, in case the prompt parts from it sooner than was
    thought.
    """
    checkpoints = [state for state in contents.checkpoints if state.is_available(present)]
    if tokens is None or not contents.shape or tokens + contents.rewind >= contents.count:
        return Selection(contents.count, contents.live, checkpoints[-2:])
    if tokens <= 0:
        return None
    if contents.live is None:
        return Selection(tokens, None, [])
    serving = [state for state in checkpoints if state.position <= tokens + contents.rewind]
    if not serving:
        return None
    return Selection(serving[-1].position, serving[-1], serving[-2:-1])


def _common_tokens(left: bytes, right: bytes) -> int:
    length = min(len(left), len(right))
    differing = np.frombuffer(left, np.uint8, length) != np.frombuffer(right, np.uint8, length)
    if differing.any():
        length = int(differing.argmax())
    return length // TOKEN_BYTES


def _common_blocks(left: Contents, right: Contents, common: int) -> Iterator[int]:
    for block in range(min(len(left.blocks), len(right.blocks))):
        rows = left.rows_of(block)
        if rows == right.rows_of(block) and rows.stop <= common:
            yield block


def _stored(state: KeptState) -> StoredState:
    return StoredState(state.position, state.size, state.note, state.piece)


def _kept(state: StoredState) -> KeptState:
    return KeptState(state.position, state.size, state.note, state.piece)
