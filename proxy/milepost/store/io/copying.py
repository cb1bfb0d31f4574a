"""Copy rows and states between RAM files and pieces. Every function blocks, and may raise OSError.

A block's piece has each band's share in turn, as an array of lanes by rows by width, with the rows
in token order.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from mmap import ACCESS_READ, ACCESS_WRITE, mmap
from pathlib import Path

import numpy as np

from milepost.store.file_format import TOKEN_BYTES, Band, Blueprint
from milepost.store.io import pieces
from milepost.store.io.contents import Bytes, Contents, KeptState, RamFile, Selection


def pack_block(file: RamFile, rows: range) -> list[memoryview]:
    """Return the parts of a block's piece. Only a share that is scattered over lanes is copied."""
    return [share.ravel().data for share in _shares_in_file(file, rows)]


def read_state(state: KeptState, disk: Path) -> memoryview:
    """Return a state's bytes, from RAM if they are there, and otherwise from its piece."""
    if state.data is not None:
        return state.data
    if state.file:
        return _mapped(state.file, ACCESS_READ)[state.start : state.start + state.size].data
    return pieces.read(disk, state.piece, state.size)


def begin_file(path: Path, file: RamFile, blueprint: Blueprint | None) -> None:
    """Write all but its rows and states into the empty file at `path`."""
    file.descriptor = os.open(path, os.O_RDWR)
    os.ftruncate(file.descriptor, file.size)
    if blueprint is None:
        return
    for offset, literal in blueprint.literals:
        pieces.write_at(file.descriptor, literal, offset)
    for band in file.bands:
        if band.lanes > 1:
            _allocate(file.descriptor, band.start, band.lanes * _row_count(file) * band.width)


def build_jobs(
    target: RamFile, contents: Contents, selection: Selection, disk: Path
) -> Iterator[Callable[[], None]]:
    """Yield the copies that fill a file.

    They may run at once, and later changes to `contents` do not reach them.
    """
    source = replace(contents, blocks=list(contents.blocks))
    if target.layout:
        states = (selection.live, *selection.checkpoints)
        for state, place in zip(
            states, (target.layout.live, *target.layout.checkpoints), strict=True
        ):
            if state and place:
                yield partial(_copy_state, replace(state), disk, target, place.start)
    for block in range(len(range(0, selection.count, source.block_rows))):
        yield partial(_copy_block, source, block, disk, target)


def _copy_state(state: KeptState, disk: Path, target: RamFile, offset: int) -> None:
    pieces.write_at(target.descriptor, read_state(state, disk), offset)


def _copy_block(source: Contents, block: int, disk: Path, target: RamFile) -> None:
    rows = source.rows_of(block)
    if source.file:
        shares = _shares_in_file(source.file, rows)
    else:
        data = pieces.read(disk, source.blocks[block], len(rows) * source.row_bytes)
        shares = _shares_in_piece(np.frombuffer(data, np.uint8), source.bands, len(rows))
    count = _row_count(target)
    stop = min(rows.stop, count)
    for band, share in zip(target.bands, shares, strict=True):
        wanted = share[:, : stop - rows.start]
        if band.lanes == 1:
            pieces.write_at(
                target.descriptor, wanted.reshape(-1).data, band.start + rows.start * band.width
            )
        else:  # a write for each lane would be thousands for each block
            _band_array(_mapped(target, ACCESS_WRITE), band, count)[:, rows.start : stop] = wanted


def _shares_in_file(file: RamFile, rows: range) -> list[Bytes]:
    """Return each band's share of some rows, in token order."""
    mapped = _mapped(file, ACCESS_READ)
    arrays = [_band_array(mapped, band, _row_count(file)) for band in file.bands]
    if file.layout and file.layout.order is not None:
        return [array.take(file.layout.order[rows.start : rows.stop], axis=1) for array in arrays]
    return [array[:, rows.start : rows.stop] for array in arrays]


def _shares_in_piece(data: Bytes, bands: Sequence[tuple[int, int]], count: int) -> list[Bytes]:
    shares = []
    start = 0
    for width, lanes in bands:
        shares.append(_band_array(data, Band(start, width, lanes), count))
        start += shares[-1].size
    return shares


def _band_array(data: Bytes, band: Band, count: int) -> Bytes:
    """View a band of `count` rows as an array of lanes by rows by width."""
    end = band.start + band.lanes * count * band.width
    return data[band.start : end].reshape(band.lanes, count, band.width)


def _row_count(file: RamFile) -> int:
    if file.layout:
        return len(file.layout.tokens) // TOKEN_BYTES
    return file.size


def _mapped(file: RamFile, access: int) -> Bytes:
    """Map a file, as a rule for one job only, so that its pages do not count as this process's.

    A file with lanes stays mapped. Each block has a little of thousands of its pages, and mapping
    those again for every block would take most of the time.
    """
    if file.mapping is not None:
        return file.mapping
    try:
        mapping = np.frombuffer(mmap(file.descriptor, file.size, access=access), np.uint8)
    except ValueError as error:
        raise OSError("a file is cut short") from error
    if any(band.lanes > 1 for band in file.bands):
        file.mapping = mapping
    return mapping


def _allocate(descriptor: int, offset: int, size: int) -> None:
    """Take the space now: a store through a map into a full file system would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size)
    else:
        pieces.write_at(descriptor, bytes(size), offset)
