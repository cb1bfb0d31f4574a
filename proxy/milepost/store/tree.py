"""Saved files as a tree, in which each is a prefix of its children.

Where a file holds a whole chain, nearly every file is a leaf without a parent.
"""

from collections.abc import Iterable

from milepost.core.slot_files import SlotFile


class FileTree:
    def __init__(self, files: Iterable[SlotFile]) -> None:
        self.files = sorted(files, key=lambda file: (file.group, file.stem))  # parents come before their children
        self.parent: dict[SlotFile, SlotFile | None] = {}
        self.children: dict[SlotFile, list[SlotFile]] = {}
        path: list[SlotFile] = []
        for file in self.files:
            while path and not (path[-1].group == file.group and file.stem.startswith(path[-1].stem)):
                path.pop()
            self.parent[file], self.children[file] = path[-1] if path else None, []
            if path:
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
