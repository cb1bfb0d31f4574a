"""Get a saved conversation into a file that the engine can restore."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from milepost.core.protocols import StepFailed
from milepost.store.file_format import TOKEN_BYTES, Blueprint, FileFormat, Layout, Summary
from milepost.store.io import copying
from milepost.store.io.contents import Contents, RamFile, Selection
from milepost.store.io.disk import DiskTier
from milepost.store.io.pieces import DamagedPiece
from milepost.store.io.ram import RamTier
from milepost.store.io.threads import Threads


class Builder:
    """Reads the files that the engine writes, and builds others for it to restore."""

    def __init__(
        self, file_format: FileFormat, ram: RamTier, disk: DiskTier, threads: Threads
    ) -> None:
        self._format = file_format
        self._ram = ram
        self._disk = disk
        self._threads = threads

    async def lay_out(
        self, contents: Contents, selection: Selection
    ) -> tuple[RamFile, Blueprint | None]:
        """Return the file to be built, which does not exist yet."""
        if not contents.shape:
            return self._ram.new_file(contents.count), None
        tokens = contents.tokens[: selection.count * TOKEN_BYTES]
        live = None
        if selection.live:
            live = selection.live.unplaced()
        checkpoints = [state.unplaced() for state in selection.checkpoints]
        blueprint = await self._threads.run(
            self._format.compose, contents.shape, tokens, live, checkpoints
        )
        target = self._ram.new_file(blueprint.size)
        target.layout = blueprint.layout
        target.summary = summary_of(blueprint.layout)
        return target, blueprint

    async def fill(
        self, target: RamFile, blueprint: Blueprint | None, contents: Contents, wanted: Selection
    ) -> None:
        """Build a file, from RAM where its parts are there, and otherwise from disk."""
        jobs = list(copying.build_jobs(target, contents, wanted, self._disk.path))
        try:
            with self._ram.pinned([contents.file, *(state.file for state in contents.states)]):
                await self._threads.run(self._ram.make_empty, target.name, target.overflow)
                await self._threads.run(
                    copying.begin_file, self._ram.path / target.name, target, blueprint
                )
                await self._threads.run_all(jobs)
        except StepFailed as error:
            if isinstance(error.__cause__, DamagedPiece):
                with suppress(StepFailed):
                    await self._disk.lose(error.__cause__.piece)
            raise
        if blueprint is None:
            target.summary = await self._threads.run(self._format.summarise, target.descriptor)

    def describe(self, file: RamFile, split: bool) -> None:
        """Read the headers of a file that the engine has written. It blocks."""
        if split:
            file.layout = self._format.read(file.descriptor)
        if file.layout:
            file.summary = summary_of(file.layout)
        else:
            file.summary = self._format.summarise(file.descriptor)

    def link_whole(self, path: Path, link: RamFile, size: int | None, digest: str) -> None:
        """Check an earlier release's whole file, and link to it from the RAM folder. It blocks."""
        with path.open("rb") as file:
            # A file that is a few bytes short aborts llama.cpp.
            if size not in (None, os.fstat(file.fileno()).st_size):
                raise OSError("the file's size has changed since it was saved")
            if digest and hashlib.file_digest(file, xxh3_128).hexdigest() != digest:
                raise OSError("the file has changed since it was saved")
            link.summary = self._format.summarise(file.fileno())
        self._ram.link(link.name, path)


def summary_of(layout: Layout) -> Summary:
    """Return a file's tokens and the positions of its checkpoints."""
    positions = sorted(state.position for state in layout.checkpoints)
    return Summary(len(layout.tokens) // TOKEN_BYTES, tuple(positions))
