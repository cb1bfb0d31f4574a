"""Take llama.cpp's slot files apart into rows and states, and lay out others that it accepts.

    "qsgg", u32 4, u32 count of words
    the words: -1, 1, the count of tokens, their ids, a list of media
    an attention section, and the live state       see `slot_sections`
    the checkpoints, and a draft model's cache     see `slot_file`

A checkpoint's first blob is a magic number, a sequence id, and a state like the live one, so each
can stand in for the other. A file with media or a draft is only summarised: its rows do not follow
from its token ids alone.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from mmap import ACCESS_READ, mmap

import msgspec
import numpy as np
from numpy.typing import NDArray

from milepost.engines.llamacpp.files.slot_file import (
    CHECKPOINT_HEAD,
    FILE_MAGIC,
    LENGTH,
    LIST_MAGIC,
    Span,
    parse_list,
)
from milepost.engines.llamacpp.files.slot_sections import (
    U32,
    WORD,
    Cursor,
    StateSections,
    read_attention,
    read_state,
    require,
)
from milepost.store.file_format import TOKEN_BYTES, Band, Blueprint, Layout, State, Summary

FILE_HEAD = struct.Struct("<4sII")
TOKENS_HEAD = struct.Struct("<iII")
VERSION = 4
BARE_IDS_VERSION = 2  # build 9222's
NO_MEDIA = U32.pack(0)
BLOB_MAGIC = U32.pack(0xAF143CD8)
BLOB_HEAD = BLOB_MAGIC + U32.pack(0)  # the engine ignores the sequence ids that it reads
NO_DRAFT_BLOBS = 2 * LENGTH.pack(0)
UNKNOWN_LAYOUT = (ValueError, struct.error)

CellWord = int | str  # a constant, "position" or "token"


class Shape(msgspec.Struct, frozen=True):
    """All of a file's headers that do not depend on its conversation. Manifests store it."""

    streams: int
    cell: list[CellWord]  # each of its words but the last, which is the sequence id
    heads: list[bytes]  # the table's, then each band's
    bands: list[tuple[int, int]]  # the width and the lanes of each
    state_heads: bytes
    rewind: int


class LlamaFormat:
    """The `FileFormat` of llama-server."""

    def read(self, descriptor: int) -> Layout | None:
        """Return a file's layout, or None unless it is understood to its last byte."""
        with suppress(*UNKNOWN_LAYOUT), mmap(descriptor, 0, access=ACCESS_READ) as data:
            return _read_layout(Cursor(data, 0, len(data)), descriptor)
        return None

    def summarise(self, descriptor: int) -> Summary:
        """Return a file's count of tokens and its checkpoints, as far as they can be read."""
        summary = Summary()
        with suppress(*UNKNOWN_LAYOUT), mmap(descriptor, 0, access=ACCESS_READ) as data:
            magic, version, words = FILE_HEAD.unpack_from(data)
            if (magic, version) == (FILE_MAGIC, BARE_IDS_VERSION):
                return Summary(words)
            cursor = Cursor(data, 0, len(data))
            tokens, _ = _read_tokens(cursor)
            summary = Summary(len(tokens) // TOKEN_BYTES)
            read_attention(cursor)
            read_state(cursor)
            spans = _checkpoint_spans(cursor, descriptor)
            heads = [CHECKPOINT_HEAD.unpack_from(data, span.start) for span in spans]
            return Summary(summary.tokens, tuple(sorted(position for position, _, _ in heads)))
        return summary

    def compose(
        self,
        shape: bytes,
        tokens: bytes,
        live: State | None,
        checkpoints: Sequence[State],
    ) -> Blueprint:
        """Lay out a file with these tokens and states, with gaps for its rows and the states."""
        known = msgspec.msgpack.decode(shape, type=Shape)
        file = _Composer()
        file.add_tokens(tokens)
        bands = file.add_attention(known, np.frombuffer(tokens, WORD))
        if live:
            live = file.place(live)
        if checkpoints:
            file.add(LIST_MAGIC + U32.pack(len(checkpoints)))
        placed = tuple(file.add_checkpoint(state) for state in checkpoints)
        layout = Layout(shape, tokens, bands, None, live, placed, known.rewind)
        return Blueprint(file.size, file.literals, layout)


class _Composer:
    """A file that is being laid out from its start: the bytes that are known, and gaps between."""

    def __init__(self) -> None:
        self.size = 0
        self.literals: list[tuple[int, bytes]] = []  # each with its offset

    def add(self, literal: bytes) -> None:
        self.literals.append((self.size, literal))
        self.size += len(literal)

    def leave(self, size: int) -> int:
        """Leave a gap, and return its offset."""
        start = self.size
        self.size += size
        return start

    def place(self, state: State) -> State:
        """Leave a gap for a state, and return the state with that offset."""
        return state._replace(start=self.leave(state.size))

    def add_tokens(self, tokens: bytes) -> None:
        words = TOKENS_HEAD.pack(-1, 1, len(tokens) // TOKEN_BYTES) + tokens + NO_MEDIA
        self.add(FILE_HEAD.pack(FILE_MAGIC, VERSION, len(words) // WORD.itemsize) + words)

    def add_attention(self, shape: Shape, ids: NDArray[np.int32]) -> tuple[Band, ...]:
        """Add an attention section, and return the bands that are left for its rows.

        The engine reads any stream into the slot's own, so the rows go in the first.
        """
        table_head, *band_heads = shape.heads
        cells = _make_cells(shape.cell, ids)
        self.add(U32.pack(shape.streams) + U32.pack(len(ids)) + cells + table_head)
        bands = []
        for head, (width, lanes) in zip(band_heads, shape.bands, strict=True):
            self.add(head)
            bands.append(Band(self.leave(len(ids) * width * lanes), width, lanes))
        self.add(U32.pack(0) * (shape.streams - 1))  # the other streams have no cells
        return tuple(bands)

    def add_checkpoint(self, state: State) -> State:
        """Add an item to the list of checkpoints, and return its state with its offset."""
        self.add(CHECKPOINT_HEAD.pack(state.position, state.note, state.position - 1))
        self.add(LENGTH.pack(len(BLOB_HEAD) + state.size) + BLOB_HEAD)
        placed = self.place(state)
        self.add(NO_DRAFT_BLOBS)
        return placed


def _read_layout(cursor: Cursor, descriptor: int) -> Layout:
    """Read a whole file. Raises one of UNKNOWN_LAYOUT unless it could be built again."""
    tokens, media = _read_tokens(cursor)
    require(media == NO_MEDIA)
    ids = np.frombuffer(tokens, WORD)

    # The cells may be in any order, but there must be one for each position.
    rows = read_attention(cursor)
    order = np.argsort(rows.cells[:, 0], kind="stable")
    cells = rows.cells[order]
    positions = cells[:, 0]
    require(np.array_equal(positions, np.arange(len(ids))))

    state_start = cursor.at
    sections = read_state(cursor)
    live = None
    rewind = 0
    if sections.heads:
        first_position = _first_position(sections, len(ids))
        live = State(len(ids), cursor.at - state_start, first_position, state_start)
        if not sections.recurrent:
            rewind = 1  # a window also serves a prompt that parts from it one token earlier

    spans = _checkpoint_spans(cursor, descriptor)
    checkpoints = [
        _read_checkpoint(Cursor(cursor.data, span.start, span.end), sections, len(ids))
        for span in spans
    ]
    understood_until = max((span.end for span in spans), default=cursor.at)
    require(understood_until == cursor.end)

    shape = Shape(
        streams=rows.streams,
        cell=[_describe_word(column, ids) for column in cells.T[:-1]],
        heads=rows.heads,
        bands=[(band.width, band.lanes) for band in rows.bands],
        state_heads=sections.heads,
        rewind=rewind,
    )
    in_order = np.array_equal(order, positions)
    return Layout(
        shape=msgspec.msgpack.encode(shape),
        tokens=tokens,
        bands=tuple(rows.bands),
        order=None if in_order else order,
        live=live,
        checkpoints=tuple(checkpoints),
        rewind=rewind,
    )


def _read_tokens(cursor: Cursor) -> tuple[bytes, bytes]:
    """Return the token ids, and the list of media."""
    magic, version, words = FILE_HEAD.unpack(cursor.take(FILE_HEAD.size))
    end = cursor.at + words * WORD.itemsize
    marker, tokens_version, count = cursor.unpack(TOKENS_HEAD)
    require((magic, version, marker, tokens_version) == (FILE_MAGIC, VERSION, -1, 1))
    tokens = cursor.take(count * TOKEN_BYTES)
    return tokens, cursor.take(end - cursor.at)


def _checkpoint_spans(cursor: Cursor, descriptor: int) -> list[Span]:
    """Return where each checkpoint is, if their list comes next."""
    if cursor.peek(len(LIST_MAGIC)) != LIST_MAGIC:
        return []
    found = parse_list(descriptor, cursor.at, os.fstat(descriptor).st_size)
    return [checkpoint.span for checkpoint in found.checkpoints]


def _read_checkpoint(cursor: Cursor, live: StateSections, tokens: int) -> State:
    """Read one checkpoint, whose state must have the same headers as the live one."""
    position, first, last = cursor.unpack(CHECKPOINT_HEAD)
    (size,) = cursor.unpack(LENGTH)
    blob = Cursor(cursor.data, cursor.at, cursor.at + size)
    cursor.skip(size)
    require(cursor.take(len(NO_DRAFT_BLOBS)) == NO_DRAFT_BLOBS)
    require(blob.take(len(BLOB_HEAD)).startswith(BLOB_MAGIC))
    start = blob.at
    sections = read_state(blob)
    require(blob.at == blob.end)
    require(live.heads and sections.heads == live.heads)
    require(last == position - 1 and position <= tokens)
    _require_end_at(sections, position)
    return State(position, blob.end - start, first, start)


def _first_position(sections: StateSections, tokens: int) -> int:
    """Return the `pos_min` of a state after this many tokens, by which the engine picks one."""
    _require_end_at(sections, tokens)
    return tokens - min(len(positions) for positions in sections.positions)


def _require_end_at(sections: StateSections, tokens: int) -> None:
    """Check that each section of a state holds a run of positions that ends with the last token."""
    for positions in sections.positions:
        require(np.array_equal(np.sort(positions), np.arange(tokens - len(positions), tokens)))


def _describe_word(column: NDArray[np.int32], ids: NDArray[np.int32]) -> CellWord:
    """Say how one word of every cell can be made again, so that cells need not be stored."""
    if np.array_equal(column, np.arange(len(ids))):
        return "position"
    if np.array_equal(column, ids):
        return "token"
    require((column == column[0]).all())
    return int(column[0])


def _make_cells(words: Sequence[CellWord], ids: NDArray[np.int32]) -> bytes:
    """Return the cell of each token, from what `_describe_word` said of its words."""
    columns: dict[CellWord, NDArray[np.int32]] = {
        "position": np.arange(len(ids), dtype=WORD),
        "token": ids,
    }
    cells = np.zeros((len(ids), len(words) + 1), WORD)  # the last word is the sequence id
    for index, word in enumerate(words):
        cells[:, index] = columns.get(word, word)
    return cells.tobytes()
