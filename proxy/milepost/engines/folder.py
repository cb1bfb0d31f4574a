"""The engines' --slot-save-path, where it is mounted here too. Its I/O runs in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from milepost.core.drivers import Keep, StepFailed, Thinned
from milepost.engines.llamacpp import slot_file

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class MountedFolder:
    """A `SlotFolder` on this machine."""

    path: Path
    executor: Executor

    async def size(self, name: str) -> int | None:
        try:
            return (await self._run((self.path / name).stat)).st_size
        except StepFailed:
            return None

    async def unlink(self, name: str) -> None:
        await self._run(lambda: (self.path / name).unlink(missing_ok=True))

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        def work() -> Thinned | None:
            try:
                return slot_file.thin(self.path / name, keep)
            except PermissionError:  # the engine runs as another user
                return None

        return await self._run(work)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self.executor, work)
        except OSError as error:
            raise StepFailed(error.strerror or type(error).__name__) from error
