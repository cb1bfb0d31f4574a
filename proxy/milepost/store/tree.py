"""Saved files as a tree, in which each is a prefix of its children.

Where a file holds a whole chain, nearly every file is a leaf without a parent.
"""

from collections.abc import Iterable

from milepost.core.slot_files import SlotFile


class FileTree:
    """Files, each below the longest other of its group that its conversation goes on from."""

    def __init__(self, files: Iterable[SlotFile]) -> None:
        # In this order, parents come before their children.
        self.files = sorted(files, key=lambda file: (file.group, file.stem))
        self.parent: dict[SlotFile, SlotFile | None] = {}
        self.children: dict[SlotFile, list[SlotFile]] = {}
        path: list[SlotFile] = []
        for file in self.files:
            while path and not _goes_on_from(file, path[-1]):
                path.pop()
            self.parent[file] = None
            self.children[file] = []
            if path:
                self.parent[file] = path[-1]
                self.children[path[-1]].append(file)
            path.append(file)

    @property
    def leaves(self) -> list[SlotFile]:
        """List one file for each session."""
        return [file for file in self.files if not self.children[file]]

    def chain(self, file: SlotFile) -> list[SlotFile]:
        """List the files from the root down to `file`."""
        chain = [file]
        while parent := self.parent[chain[-1]]:
            chain.append(parent)
        return chain[::-1]


def _goes_on_from(file: SlotFile, earlier: SlotFile) -> bool:
    return file.group == earlier.group and file.stem.startswith(earlier.stem)
