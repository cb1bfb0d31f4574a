"""Walk the state in a llama.cpp slot file, by its headers alone. All numbers are little-endian.

An attention section (llama-kv-cache.cpp):

    u32 streams, and for each a u32 count of cells. Only the slot's own has any, and then come:
    each cell: position, 1, perhaps three words more, sequence id
    u32 values transposed, u32 layers, two u32 rotations
    each layer's keys: i32 type, u64 row size, a row for each cell
    each layer's values: the same; or, if they are transposed:
        i32 type, u32 element size, u32 lanes, each lane's cells

A recurrent section (llama-memory-recurrent.cpp):

    u32 1, i32 position, u32 0, u32 0, u32 layers
    two tensors for each recurrent layer: i32 type, u64 size, its bytes

A model has an attention section for its full layers. Its *state* follows: an attention section for
its sliding-window layers, a recurrent section, both, or nothing. Whatever else is met raises
ValueError.
"""

import struct
from mmap import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.engines.llamacpp.files.slot_file import DRAFT_MAGIC, LIST_MAGIC
from milepost.store.file_format import Band

WORD = np.dtype("<i4")
U32 = struct.Struct("<I")
TABLE_HEAD = struct.Struct("<IIII")
TENSOR_HEAD = struct.Struct("<IQ")
TRANSPOSED_HEAD = struct.Struct("<III")
RECURRENT_HEAD = struct.Struct("<IiIII")
CELL_WORDS = (3, 6)  # the widths that a cell may have
MAX_STREAMS = 256
MAX_LAYERS = 1024
MAX_TYPE = 63  # of ggml's types


class Cursor:
    """A place in a file, which cannot pass `end`."""

    def __init__(self, data: mmap, at: int, end: int) -> None:
        self.data = data
        self.at = at
        self.end = end

    def peek(self, size: int) -> bytes:
        """Return up to `size` bytes, without moving on."""
        return self.data[self.at : min(self.at + size, self.end)]

    def skip(self, size: int) -> None:
        """Move on by `size` bytes, or raise ValueError if there are fewer."""
        require(0 <= size <= self.end - self.at)
        self.at += size

    def take(self, size: int) -> bytes:
        """Return the next `size` bytes, and move past them."""
        self.skip(size)
        return self.data[self.at - size : self.at]

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        """Return the next numbers, and move past them."""
        return layout.unpack(self.take(layout.size))

    @property
    def state_ends(self) -> bool:
        """Tell whether the end comes next, or the checkpoints, or a draft model's cache."""
        return self.peek(len(LIST_MAGIC)) in (b"", LIST_MAGIC, DRAFT_MAGIC)


class Attention(NamedTuple):
    """An attention section: its cells, and where its keys and values are."""

    streams: int
    cells: NDArray[np.int32]
    heads: list[bytes]  # the table's, then each band's
    bands: list[Band]


class StateSections(NamedTuple):
    """What the headers of one state show."""

    heads: bytes  # equal for all the states of one model
    positions: list[NDArray[np.int32]]  # that each section holds
    recurrent: bool


def require(condition: object) -> None:
    """Raise ValueError unless a condition of the known layout holds."""
    if not condition:
        raise ValueError("the layout is not a known one")


def read_attention(cursor: Cursor) -> Attention:
    """Read the attention section at the cursor, of which exactly one stream must have cells."""
    (streams,) = cursor.unpack(U32)
    require(streams <= MAX_STREAMS)
    used = []
    for _ in range(streams):
        (count,) = cursor.unpack(U32)
        if count:
            cells = _read_cells(cursor, count)
            heads, bands = _read_bands(cursor, count)
            used.append(Attention(streams, cells, heads, bands))
    require(len(used) == 1)
    return used[0]


def read_state(cursor: Cursor) -> StateSections:
    """Read the state at the cursor, which is empty for a model with only full layers."""
    heads = b""
    positions = []
    if not cursor.state_ends and not _is_recurrent(cursor):
        window = read_attention(cursor)
        heads += b"".join(window.heads)
        positions.append(window.cells[:, 0])
    recurrent = _is_recurrent(cursor)
    if recurrent:
        _, position, _, _, layers = cursor.unpack(RECURRENT_HEAD)
        heads += _read_recurrent_tensors(cursor, layers)
        positions.append(np.array([position], WORD))
    require(cursor.state_ends)
    return StateSections(heads, positions, recurrent)


def _is_recurrent(cursor: Cursor) -> bool:
    """Tell whether a recurrent section comes next: its words start with 1, a position, 0, 0.

    An attention section of one stream starts with 1 too, but has 1 for its fourth word.
    """
    head = cursor.peek(16)
    return head[:4] == U32.pack(1) and head[8:] == bytes(8)


def _read_cells(cursor: Cursor, count: int) -> NDArray[np.int32]:
    """Read the cells, one to a row.

    The file does not state their width. At the right one, the second word of each is 1, its count
    of sequences.
    """
    for words in CELL_WORDS:
        size = count * words * WORD.itemsize
        if cursor.at + size > cursor.end:
            break
        cells = np.frombuffer(cursor.peek(size), WORD).reshape(count, words)
        if (cells[:, 1] == 1).all():
            cursor.skip(size)
            return cells
    raise ValueError("the cells are of no known width")


def _read_bands(cursor: Cursor, count: int) -> tuple[list[bytes], list[Band]]:
    """Return the headers and the bands of each layer's keys, and then of each layer's values."""
    heads = [cursor.take(TABLE_HEAD.size)]
    transposed, layers, _, _ = TABLE_HEAD.unpack(heads[0])
    require(transposed <= 1 and 0 < layers <= MAX_LAYERS)
    bands = []
    for index in range(2 * layers):
        head = cursor.take(TENSOR_HEAD.size)
        if transposed and index >= layers:
            kind, width, lanes = TRANSPOSED_HEAD.unpack(head)
        else:
            kind, width = TENSOR_HEAD.unpack(head)
            lanes = 1
        require(kind <= MAX_TYPE and width and lanes)
        heads.append(head)
        bands.append(Band(cursor.at, width, lanes))
        cursor.skip(count * width * lanes)
    return heads, bands


def _read_recurrent_tensors(cursor: Cursor, layers: int) -> bytes:
    """Move past the tensors of a recurrent section, and return their headers."""
    heads: list[bytes] = []
    while not cursor.state_ends:
        heads.append(cursor.take(TENSOR_HEAD.size))
        kind, size = TENSOR_HEAD.unpack(heads[-1])
        require(kind <= MAX_TYPE and len(heads) <= 2 * min(layers, MAX_LAYERS))
        cursor.skip(size)
    require(heads and len(heads) % 2 == 0)
    return b"".join(heads)
