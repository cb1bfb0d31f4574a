"""Take llama.cpp's slot files apart into rows and states, and lay out others that it accepts.

    "qsgg", u32 4, u32 count of words; the words: -1, 1, the count of tokens, their ids, a list of media
    an attention section, and the live state       see `slot_sections`
    the checkpoints, and a draft model's cache     see `slot_file`

A checkpoint's first blob is a magic number, a sequence id, and a state like the live one, so each can stand in for the
other. A file with media or a draft is only summarised: its rows do not follow from its token ids alone.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from mmap import ACCESS_READ, mmap

import msgspec
import numpy as np
from numpy.typing import NDArray

from milepost.engines.llamacpp.slot_file import (
    CHECKPOINT_HEAD,
    FILE_MAGIC,
    LENGTH,
    LIST_MAGIC,
    parse_list,
)
from milepost.engines.llamacpp.slot_sections import (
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
    cell: list[CellWord]
    heads: list[bytes]
    bands: list[tuple[int, int]]  # width and lanes
    state_heads: bytes
    rewind: int


class LlamaFormat:
    """The `FileFormat` of llama-server."""

    def read(self, descriptor: int) -> Layout | None:
        with suppress(*UNKNOWN_LAYOUT), mmap(descriptor, 0, access=ACCESS_READ) as data:
            return _read_layout(Cursor(data, 0, len(data)), descriptor)
        return None

    def summarise(self, descriptor: int) -> Summary:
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
            heads = [CHECKPOINT_HEAD.unpack_from(data, start) for start, _ in _checkpoint_spans(cursor, descriptor)]
            return Summary(summary.tokens, tuple(sorted(position for position, _, _ in heads)))
        return summary

    def compose(self, shape: bytes, tokens: bytes, live: State | None, checkpoints: Sequence[State]) -> Blueprint:
        known = msgspec.msgpack.decode(shape, type=Shape)
        ids = np.frombuffer(tokens, WORD)
        words = TOKENS_HEAD.pack(-1, 1, len(ids)) + tokens + NO_MEDIA
        file = _Composer()
        file.add(FILE_HEAD.pack(FILE_MAGIC, VERSION, len(words) // WORD.itemsize) + words)
        # The engine reads any stream into the slot's own, so the rows go in the first.
        file.add(U32.pack(known.streams) + U32.pack(len(ids)) + _make_cells(known.cell, ids) + known.heads[0])
        bands = []
        for head, (width, lanes) in zip(known.heads[1:], known.bands, strict=True):
            file.add(head)
            bands.append(Band(file.leave(len(ids) * width * lanes), width, lanes))
        file.add(U32.pack(0) * (known.streams - 1))
        if live:
            live = live._replace(start=file.leave(live.size))
        if checkpoints:
            file.add(LIST_MAGIC + U32.pack(len(checkpoints)))
        placed = []
        for state in checkpoints:
            file.add(CHECKPOINT_HEAD.pack(state.position, state.note, state.position - 1))
            file.add(LENGTH.pack(len(BLOB_HEAD) + state.size) + BLOB_HEAD)
            placed.append(state._replace(start=file.leave(state.size)))
            file.add(NO_DRAFT_BLOBS)
        layout = Layout(shape, tokens, tuple(bands), None, live, tuple(placed), known.rewind)
        return Blueprint(file.size, file.literals, layout)


class _Composer:
    def __init__(self) -> None:
        self.size = 0
        self.literals: list[tuple[int, bytes]] = []

    def add(self, literal: bytes) -> None:
        self.literals.append((self.leave(len(literal)), literal))

    def leave(self, size: int) -> int:
        """Leave a gap, and return its offset."""
        self.size += size
        return self.size - size


def _read_layout(cursor: Cursor, descriptor: int) -> Layout:
    tokens, media = _read_tokens(cursor)
    require(media == NO_MEDIA)
    ids = np.frombuffer(tokens, WORD)
    rows = read_attention(cursor)
    order = np.argsort(rows.cells[:, 0], kind="stable")
    cells = rows.cells[order]
    require(np.array_equal(cells[:, 0], np.arange(len(ids))))

    start = cursor.at
    sections = read_state(cursor)
    live = None
    if sections.heads:
        live = State(len(ids), cursor.at - start, _first_position(sections, len(ids)), start)
    spans = _checkpoint_spans(cursor, descriptor)
    checkpoints = [_read_checkpoint(Cursor(cursor.data, *span), sections, len(ids)) for span in spans]
    require(max((end for _, end in spans), default=cursor.at) == cursor.end)

    rewind = int(live is not None and not sections.recurrent)
    cell = [_describe_word(column, ids) for column in cells.T[:-1]]
    shape = Shape(rows.streams, cell, rows.heads, [band[1:] for band in rows.bands], sections.heads, rewind)
    in_order = np.array_equal(order, cells[:, 0])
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


def _checkpoint_spans(cursor: Cursor, descriptor: int) -> list[tuple[int, int]]:
    if cursor.peek(len(LIST_MAGIC)) != LIST_MAGIC:
        return []
    return [span for _, span in parse_list(descriptor, cursor.at, os.fstat(descriptor).st_size).checkpoints]


def _read_checkpoint(cursor: Cursor, live: StateSections, tokens: int) -> State:
    position, first, last = cursor.unpack(CHECKPOINT_HEAD)
    (size,) = cursor.unpack(LENGTH)
    blob = Cursor(cursor.data, cursor.at, cursor.at + size)
    cursor.skip(size)
    require(cursor.take(len(NO_DRAFT_BLOBS)) == NO_DRAFT_BLOBS)
    require(blob.take(len(BLOB_HEAD)).startswith(BLOB_MAGIC))
    start = blob.at
    sections = read_state(blob)
    require(blob.at == blob.end and live.heads and sections.heads == live.heads)
    require(last == position - 1 and position <= tokens)
    _first_position(sections, position)
    return State(position, blob.end - start, first, start)


def _first_position(sections: StateSections, tokens: int) -> int:
    """Check that a state ends with the last of `tokens`, and return its `pos_min`, by which the engine picks one."""
    for positions in sections.positions:
        require(np.array_equal(np.sort(positions), np.arange(tokens - len(positions), tokens)))
    return tokens - min(len(positions) for positions in sections.positions)


def _describe_word(column: NDArray[np.int32], ids: NDArray[np.int32]) -> CellWord:
    """Say how one word of every cell can be made again, so that cells need not be stored."""
    if np.array_equal(column, np.arange(len(ids))):
        return "position"
    if np.array_equal(column, ids):
        return "token"
    require((column == column[0]).all())
    return int(column[0])


def _make_cells(words: Sequence[CellWord], ids: NDArray[np.int32]) -> bytes:
    columns: dict[CellWord, NDArray[np.int32]] = {"position": np.arange(len(ids), dtype=WORD), "token": ids}
    cells = np.zeros((len(ids), len(words) + 1), WORD)  # the last word is the sequence id
    for index, word in enumerate(words):
        cells[:, index] = columns.get(word, word)
    return cells.tobytes()
