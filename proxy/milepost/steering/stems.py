"""Files in the order of their prompts, so that those which serve a prompt are found without looking at the rest."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from milepost.cache.prompt import KEY_BYTES, common_blocks
from milepost.steering.saved import Saved


class Stems:
    def __init__(self, files: Iterable[Saved]) -> None:
        self._files = sorted(files, key=_stem)
        self._trimmable = [file for file in self._files if file.trimmable]

    def along(self, keys: bytes) -> Iterator[Saved]:
        """Those whose stem `keys` starts with, the longest first."""
        at = bisect_right(self._files, keys, key=_stem)
        while at:
            file = self._files[at - 1]
            if keys.startswith(file.stem):
                yield file
                at -= 1
            else:
                shared = keys[: common_blocks(keys, file.stem) * KEY_BYTES]
                at = bisect_right(self._files, shared, hi=at - 1, key=_stem)

    def near(self, keys: bytes) -> list[Saved]:
        """Of the files that serve any prefix, those that share the most."""
        at = bisect_right(self._trimmable, keys, key=_stem)
        return self._trimmable[max(at - 2, 0) : at + 2]


def _stem(file: Saved) -> bytes:
    return file.stem
