"""Keep other users of the machine from the slot files, although a runner takes no key.

Anyone who finds a runner's port can have it restore a file from its folder, and then find out the
prompt by which guesses it reuses. So the runner is not given the store's folder, but the *gate*: an
empty one that it cannot write to. For the length of one save or restore, the gate has a link to the
real file, under a name that nobody can guess.
"""

import asyncio
import os
import secrets
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from milepost.core.protocols import Postponed

CLOSED = 0o500
OPEN = 0o700
SECRET_BYTES = 16


class Gate:
    """The folder at `path`, through which runners reach the files in `slot_folder`."""

    def __init__(self, path: Path, slot_folder: Path) -> None:
        self.path = path
        self.slot_folder = slot_folder
        self._links: dict[str, Path] = {}  # those that it should have now, by name
        self._changing = threading.Lock()

    @asynccontextmanager
    async def lending(self, name: str) -> AsyncIterator[str]:
        """Yield a name by which a runner reaches a file during the block. Raises StepFailed."""
        secret = secrets.token_hex(SECRET_BYTES)
        self._links[secret] = self.slot_folder.absolute() / name
        try:
            try:
                await asyncio.to_thread(self._update)
            except OSError as error:
                raise Postponed(f"no link can be made to the file ({error.strerror})") from error
            yield secret
        finally:
            del self._links[secret]
            await self.sweep()

    async def sweep(self) -> None:
        """Delete all that is not on loan, as a runner that is root can write here all the same."""
        with suppress(OSError):  # the next loan reports it
            await asyncio.to_thread(self._update)

    def _update(self) -> None:
        """Make the folder hold the links, and nothing else. It blocks."""
        with self._changing:
            os.utime(self.path)  # or a cleaner of /tmp would take it, and no runner would start
            wanted = dict(self._links)
            present = {entry.name for entry in self.path.iterdir()}
            if present == wanted.keys():
                return
            self.path.chmod(OPEN)
            try:
                for name in present - wanted.keys():
                    (self.path / name).unlink()
                for name in wanted.keys() - present:
                    (self.path / name).symlink_to(wanted[name])
            finally:
                self.path.chmod(CLOSED)
