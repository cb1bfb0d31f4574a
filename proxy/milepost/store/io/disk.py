"""Write saved files to disk as pieces and manifests, and delete what nothing lists.

Until a file is flushed, its name resolves on disk to the manifest of the file that it followed: its
*fallback*. So a crash loses a conversation's last turns, and not the conversation, whichever of the
two names the catalogue has by then.

In a `shared` folder, what is known here is what `refresh` last saw, and other processes' manifests
protect pieces too.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from math import inf
from pathlib import Path

from milepost.core.protocols import StepFailed
from milepost.private_files import replace_private
from milepost.store.io import copying, manifests, pieces
from milepost.store.io.contents import Contents, KeptState, from_manifest
from milepost.store.io.manifests import Stored
from milepost.store.io.ram import RamTier
from milepost.store.io.saved_file import MIN_FLUSH_INTERVAL, SavedFile, contents_in_use
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.io.threads import Threads

Part = int | KeptState  # a block, by its index, or a state


class DiskTier:
    """The pieces and manifests on disk. The methods must not be cancelled: see `Threads.finish`."""

    def __init__(
        self,
        path: Path,
        whole_folder: Path,
        files: dict[str, SavedFile],
        present: dict[str, int],
        ram: RamTier,
        threads: Threads,
        clock: Callable[[], float],
        shared: SharedFolder | None,
    ) -> None:
        self.path = path
        self.whole_folder = whole_folder  # of the markers, and the files that are not in pieces
        self.budget: float = inf
        # Tells whether a name is in the catalogue that a crash would leave.
        self.is_recorded: Callable[[str], bool] = lambda _: False
        self.stored: dict[str, Stored] = {}
        self.written = {"rows": 0, "states": 0, "manifests": 0}  # bytes
        self.naming = asyncio.Lock()  # held while a name changes on disk, which is brief
        self._writing = asyncio.Lock()  # held to write or delete pieces; taken before `naming`
        self._files = files
        self._present = present  # the sizes of the pieces that are synced
        self._ram = ram
        self._threads = threads
        self._clock = clock
        self._shared = shared
        self._drafts: Path | None = None  # where pieces are written, if not in their place
        if shared:
            self._drafts = shared.own
        self._being_deleted = 0  # bytes

    @property
    def size(self) -> int:
        """Return the bytes on disk, with the temporary files where there is no RAM tier."""
        linked_once = {id(stored): stored.size for stored in self.stored.values()}
        size = sum(self._present.values()) + sum(linked_once.values()) + self._being_deleted
        if self._ram.has_ram:
            return size
        return size + self._ram.size

    async def open(self) -> None:
        """Read a folder that is this process's alone, and link its markers into the RAM folder."""
        survey = await self._threads.run(manifests.recover, self.path, self.whole_folder)
        self.stored.update(survey.files)
        self._present.update(survey.pieces)
        for name in self.markers:
            await self._threads.run(self._ram.link, name, self.whole_folder / name)

    async def refresh(self, wanted: Container[str]) -> tuple[set[str], list[str]]:
        """Take in others' manifests, and return the names on disk and those that have gone."""
        if self._shared is None:
            return {*self.stored}, []
        async with self.naming:
            found = await self._threads.run(self._shared.scan)
            for name, stored in found.items():
                if name in wanted and stored.manifest and self._is_news(name, stored):
                    self.stored[name] = stored
                    self._present.update(stored.manifest.piece_sizes)
                    self._files[name] = SavedFile(name, from_manifest(stored.manifest))
            gone = [name for name in self.stored if name not in found]
            for name in gone:
                del self.stored[name]
        return {*found}, gone

    def _is_news(self, name: str, stored: Stored) -> bool:
        if name in self._files and not self._files[name].flushed:  # it is this process's to write
            return False
        return name not in self.stored or self.stored[name].digest != stored.digest

    @property
    def markers(self) -> list[str]:
        """List the names of the markers on disk."""
        return [
            name
            for name, stored in self.stored.items()
            if manifests.is_marker(name) and not stored.manifest
        ]

    async def keep_marker(self, name: str) -> None:
        """Move a marker from the RAM folder to disk, and leave a link in its place."""

        def move() -> int:
            data = (self._ram.path / name).read_bytes()
            replace_private(self.whole_folder / name, data)
            self._ram.link(name, self.whole_folder / name)
            return len(data)

        async with self.naming:
            self.stored[name] = Stored(None, await self._threads.run(move), self._clock())

    def is_fallback(self, name: str) -> bool:
        """Tell whether a name's manifest stands in for a file that is not flushed."""
        stored = self.stored.get(name)
        waiting = (file for file in self._files.values() if not file.flushed)
        return stored is not None and any(self.stored.get(file.name) is stored for file in waiting)

    async def link(self, existing: str, name: str) -> None:
        """Give a name the manifest of another. The caller holds `naming`."""
        await self._threads.run(manifests.link, self.path, existing, name)
        self.stored[name] = self.stored[existing]

    async def delete(self, name: str) -> None:
        """Delete a name, but not yet its pieces. The caller holds `naming`."""
        if name in self.stored:
            await self._threads.run(manifests.delete, self.path, name, self.whole_folder)
            del self.stored[name]

    async def tidy(self) -> None:
        """Delete the manifests and pieces that nothing needs any more."""
        async with self._writing:
            await self._tidy()

    async def lose(self, piece: str) -> None:
        """Forget a damaged piece, so that any file that still has its bytes writes it again."""
        async with self._writing:
            await self._lose([piece])

    async def write_some(
        self, file: SavedFile, at_once: int, saved_by: float = inf, *, rows_only: bool = False
    ) -> None:
        """Take one step towards a file's being on disk: write some pieces, or at last its manifest.

        Checkpoints that were saved after `saved_by` are left for later, but for the last.
        """
        async with self._writing:
            if file.flushed or self._files.get(file.name) is not file:
                return
            contents = file.flushing or file.contents
            try:
                if blocks := contents.lasting_blocks(self._present):
                    await self._write_parts(contents, blocks[:at_once])
                elif not rows_only:
                    file.flushing = contents
                    await self._flush_some(contents, at_once, saved_by)
            except StepFailed:
                for failed in (file, *self._flushing(contents)):
                    failed.flushing = None
                    failed.retry_at = self._clock() + MIN_FLUSH_INTERVAL
                raise

    async def _flush_some(self, contents: Contents, at_once: int, saved_by: float) -> None:
        parts: list[Part] = [*contents.unwritten_blocks(self._present)]
        parts += contents.unwritten_states(self._present, saved_by)
        if parts:
            await self._write_parts(contents, parts[:at_once])
        else:
            await self._write_manifest(contents)

    async def _write_parts(self, contents: Contents, parts: Sequence[Part]) -> None:
        await self._make_room(sum(_part_size(contents, part) for part in parts))
        with self._ram.pinned([contents.file, *(state.file for state in contents.states)]):
            writes = (self._write_part(contents, part) for part in parts)
            for outcome in await asyncio.gather(*writes, return_exceptions=True):
                if outcome:
                    raise outcome

    async def _write_part(self, contents: Contents, part: Part) -> None:
        if isinstance(part, KeptState):
            part.piece = await self._threads.run(self._write_state, contents, replace(part))
            part.data = None
            self._count(part.piece, part.size, "states")
        else:
            contents.blocks[part] = await self._threads.run(
                self._write_block, replace(contents), part
            )
            self._count(contents.blocks[part], _part_size(contents, part), "rows")

    def _write_state(self, contents: Contents, state: KeptState) -> str:
        data = copying.read_state(state, self.path)
        return pieces.write(
            self.path, contents.origin(state.position), [data], self._present, self._drafts
        )

    def _write_block(self, contents: Contents, block: int) -> str:
        if contents.file is None:
            raise pieces.DamagedPiece(contents.blocks[block])
        rows = contents.rows_of(block)
        parts = copying.pack_block(contents.file, rows)
        return pieces.write(
            self.path, contents.origin(rows.stop), parts, self._present, self._drafts
        )

    def _count(self, piece: str, size: int, kind: str) -> None:
        if piece not in self._present:
            self._present[piece] = size
            self.written[kind] += size

    async def _write_manifest(self, contents: Contents) -> None:
        manifest = contents.manifest(self._present)
        data = manifests.encode(manifest)
        await self._make_room(len(data))
        async with self._pieces_held():
            # A cleaner of caches may have taken some, or another process that took them for unused.
            if missing := await self._threads.run(pieces.missing, self.path, manifest.pieces):
                await self._lose(missing)
                return
            await self._threads.run(manifests.write_draft, self.path, data)
            self.written["manifests"] += len(data)
            async with self.naming:
                head = data[: manifests.HEAD_BYTES]
                await self._publish(contents, Stored(manifest, len(data), self._clock(), head))
        await self._threads.run(manifests.sync, self.path)
        await self._tidy()
        await self._ram.tidy()

    @asynccontextmanager
    async def _pieces_held(self) -> AsyncIterator[None]:
        """Keep other processes from deleting pieces, and from using the draft."""
        if self._shared is None:
            yield
            return
        with await self._threads.run(self._shared.lock):
            yield

    async def _publish(self, contents: Contents, stored: Stored) -> None:
        """Give the draft to the file that it describes, and as a fallback to its followers."""
        files = sorted(self._flushing(contents), key=lambda file: file.contents is not contents)
        if not files:
            await self._threads.run(manifests.delete, self.path, manifests.DRAFT)
            return
        await self._threads.run(manifests.publish, self.path, files[0].name)
        self.stored[files[0].name] = stored
        for file in files:
            file.flushing = None
            file.flushed_at = self._clock()
            file.unflushed_since = file.saved_at
            if file.contents is contents:
                file.lacks_only_checkpoints = bool(contents.unwritten_states(self._present))
                if not file.lacks_only_checkpoints:
                    file.unflushed_since = None
        if self._shared and files[0].contents is contents:
            await self._threads.run(self._shared.withdraw, files[0].name)
        for file in files[1:]:
            with suppress(StepFailed):  # it then has no fallback
                await self.delete(file.name)
                await self.link(files[0].name, file.name)

    def _flushing(self, contents: Contents) -> list[SavedFile]:
        return [file for file in self._files.values() if file.flushing is contents]

    async def _make_room(self, size: int) -> None:
        """Make room within the budget for so many more bytes, or raise StepFailed.

        Temporary files and fallbacks are not paid for in the catalogue, so they give way.
        """
        if self.size + size > self.budget:
            await self._ram.tidy(needs_room=True)
            await self._tidy(needs_room=True)
        for file in list(self._files.values()):
            has_own_manifest = file.flushed or file.lacks_only_checkpoints
            if not has_own_manifest and self.size + size > self.budget:
                async with self.naming:
                    await self.delete(file.name)
                await self._tidy(needs_room=True)
        if self.size + size > self.budget:
            raise StepFailed("the disk budget is used up")

    async def _lose(self, names: Sequence[str]) -> None:
        for name in names:
            self._present.pop(name, None)
        for file in self._files.values():
            if file.flushed and file.contents.file and not file.contents.pieces.isdisjoint(names):
                file.unflushed_since = self._clock()
        await self._threads.run(pieces.delete, self.path, names)

    async def _tidy(self, *, needs_room: bool = False) -> None:
        async with self.naming:
            for name, stored in list(self.stored.items()):
                is_superseded = (
                    stored.manifest and name not in self._files and not self.is_fallback(name)
                )
                if is_superseded and (needs_room or not self.is_recorded(name)):
                    await self.delete(name)
        unused = set(self._present)
        for contents in contents_in_use(self._files.values()):
            unused -= contents.pieces
        for stored in self.stored.values():
            if stored.manifest and unused:
                unused -= stored.manifest.pieces
        self._being_deleted = sum(self._present.pop(name) for name in unused)
        try:
            if self._shared:
                await self._threads.run(self._shared.collect, unused, {*self._present})
            else:
                await self._threads.run(pieces.delete, self.path, unused)
        finally:
            self._being_deleted = 0


def _part_size(contents: Contents, part: Part) -> int:
    if isinstance(part, KeptState):
        return part.size
    return len(contents.rows_of(part)) * contents.row_bytes
