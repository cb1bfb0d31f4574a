"""Files in the order of their prompts, so that those which serve a prompt are found without looking at the rest."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from milepost.core.prompt import KEY_BYTES, common_blocks
from milepost.store.files import SlotFile

NEIGHBOURS = 4  # on each side; the one that shares most may lack a checkpoint that another branch has


class FileIndex:
    def __init__(self, files: Iterable[SlotFile]) -> None:
        self._files = sorted(files, key=_stem)

    def along(self, keys: bytes) -> Iterator[SlotFile]:
        """Yield the files whose stem `keys` starts with, the longest first."""
        at = bisect_right(self._files, keys, key=_stem)
        while at:
            file = self._files[at - 1]
            if keys.startswith(file.stem):
                yield file
                at -= 1
            else:
                shared = keys[: common_blocks(keys, file.stem) * KEY_BYTES]
                at = bisect_right(self._files, shared, hi=at - 1, key=_stem)

    def near(self, keys: bytes) -> list[SlotFile]:
        """List the files that share the most with `keys`."""
        at = bisect_right(self._files, keys, key=_stem)
        return self._files[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS]


def _stem(file: SlotFile) -> bytes:
    return file.stem
