"""Read and thin the list of checkpoints in a llama.cpp slot file.

Every function blocks, so it belongs in a thread. All numbers are little-endian. A file is:

    "qsgg", a version, the tokens and the state     never touched
    "SCKP", u32 1, u32 count                        only if there are checkpoints
        each: i64 tokens, i32, i32, three blobs     a blob is a u64 length and that many bytes
    "SDFT", u32 1, two blobs                        only with a draft model; it must follow directly

No offset to the list is stored, so it is searched for, and a hit counts only if its lengths lead to
the file's end.
"""

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from milepost.core.plan import Thinned
from milepost.core.protocols import Keep

FILE_MAGIC = b"qsgg"
LIST_MAGIC = b"SCKP\1\0\0\0"
DRAFT_MAGIC = b"SDFT\1\0\0\0"
COUNT = struct.Struct("<I")
CHECKPOINT_HEAD = struct.Struct("<qii")
LENGTH = struct.Struct("<Q")
MAX_CHECKPOINTS = 1024
CHUNK = 1024**2  # searching one holds the interpreter's lock, so it is small


class Span(NamedTuple):
    """A range of a file's bytes."""

    start: int
    end: int


class Checkpoint(NamedTuple):
    """One item of a file's list."""

    position: int  # in tokens
    span: Span


class CheckpointList(NamedTuple):
    """Where a file's checkpoints are, and what follows them."""

    start: int  # of its magic
    checkpoints: list[Checkpoint]
    draft: Span  # empty without a draft model


def thin(path: Path, keep: Keep) -> Thinned | None:
    """Drop the checkpoints that `keep` leaves out, in place. None if no known list is found.

    The list's magic is blanked before anything moves, and written again last. So whenever the
    process is killed, the engine finds either a whole list or none, and the state before it is
    intact. Raises OSError.
    """
    started = time.perf_counter()
    with path.open("r+b", buffering=0) as file:
        descriptor = file.fileno()
        found = find_list(descriptor)
        if found is None:
            return None
        before = tuple(sorted(checkpoint.position for checkpoint in found.checkpoints))
        after = tuple(sorted(set(keep(before)) & set(before)))
        size = found.draft.end
        written = 0
        if after != before:
            staying = [span for position, span in found.checkpoints if position in after]
            size, written = _rewrite(descriptor, found, staying)
    return Thinned(before, after, size, written, time.perf_counter() - started)


def find_list(descriptor: int) -> CheckpointList | None:
    """Search a file for its list of checkpoints, and return None if it has none."""
    size = os.fstat(descriptor).st_size
    if os.pread(descriptor, len(FILE_MAGIC), 0) != FILE_MAGIC:
        return None
    for start in _offsets_of_magic(descriptor, size):
        try:
            return parse_list(descriptor, start, size)
        except (ValueError, struct.error):
            continue  # the same bytes, inside some state
    return None


def _offsets_of_magic(descriptor: int, size: int) -> Iterator[int]:
    """Find the list's magic from the end, since the state before the list may be far larger."""
    overlap = len(LIST_MAGIC) - 1  # it may lie across two chunks
    for end in range(size, 0, -CHUNK):
        start = max(end - CHUNK, 0)
        chunk = os.pread(descriptor, end - start + overlap, start)
        at = chunk.rfind(LIST_MAGIC)
        while at >= 0:
            yield start + at
            at = chunk.rfind(LIST_MAGIC, 0, at)


def parse_list(descriptor: int, start: int, size: int) -> CheckpointList:
    """Read the list at `start`, in a file of `size` bytes. Raises ValueError or struct.error."""

    def first_number(layout: struct.Struct, at: int) -> int:
        return int(layout.unpack(os.pread(descriptor, layout.size, at))[0])

    def past_blobs(at: int, blobs: int) -> int:
        for _ in range(blobs):
            at += LENGTH.size + first_number(LENGTH, at)
            if at > size:
                raise ValueError("a blob runs past the end")
        return at

    at = start + len(LIST_MAGIC)
    count = first_number(COUNT, at)
    if not 0 < count <= MAX_CHECKPOINTS:
        raise ValueError("no list has this many checkpoints")
    at += COUNT.size

    checkpoints = []
    for _ in range(count):
        span = Span(at, past_blobs(at + CHECKPOINT_HEAD.size, blobs=3))
        checkpoints.append(Checkpoint(first_number(CHECKPOINT_HEAD, at), span))
        at = span.end

    draft = Span(at, at)
    if os.pread(descriptor, len(DRAFT_MAGIC), at) == DRAFT_MAGIC:
        draft = Span(at, past_blobs(at + len(DRAFT_MAGIC), blobs=2))
    if draft.end != size:
        raise ValueError("something else follows the list")
    return CheckpointList(start, checkpoints, draft)


def _rewrite(descriptor: int, found: CheckpointList, staying: list[Span]) -> tuple[int, int]:
    """Close the gaps in the list. Return the file's new size, and the bytes that were written."""
    _write(descriptor, bytes(len(LIST_MAGIC)), found.start)
    count_at = found.start + len(LIST_MAGIC)
    end = count_at + COUNT.size
    written = 0
    for span in (*staying, found.draft):
        if span.start != end:
            for offset in range(span.start, span.end, CHUNK):
                chunk = os.pread(descriptor, min(CHUNK, span.end - offset), offset)
                written += _write(descriptor, chunk, end + offset - span.start)
        end += span.end - span.start
    os.ftruncate(descriptor, end)
    _write(descriptor, COUNT.pack(len(staying)), count_at)
    _write(descriptor, LIST_MAGIC, found.start)
    return end, written


def _write(descriptor: int, data: bytes, at: int) -> int:
    if os.pwrite(descriptor, data, at) != len(data):
        raise OSError("a write was cut short")
    return len(data)
