"""Saved files as a tree, in which each is a prefix of its children, and what each is worth.

Where a file holds a whole chain, nearly every file is a leaf without a parent.
"""

from collections.abc import Iterable

from milepost.core.protocols import ReturnChance
from milepost.core.slot_files import SlotFile

BRANCH = 0.15  # the chance that a live conversation goes back to an earlier point
RETRY = 0.02  # that it needs one given checkpoint, however near the next
NEWCOMER = 0.5  # that a system prompt in use gets another conversation
FORGOTTEN = 0.02  # that anybody returns to a file, as after a restart, when no conversation is known to be live
FADE_SECONDS = 3600.0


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

    def densities(self, p_return: ReturnChance, now: float) -> dict[SlotFile, float]:
        """Give for each byte of a file the tokens that are expected to be prefilled again without it."""
        live: dict[SlotFile, float] = {}
        depth: dict[SlotFile, int] = {}
        densities = {}
        for file in reversed(self.files):
            children, parent = self.children[file], self.parent[file]
            returns = p_return(file.entry.last_message_hash)
            live[file] = returns + sum(live[child] for child in children)
            depth[file] = max([file.position, *(depth[child] for child in children)])
            demand = returns + FORGOTTEN / (1 + max(now - file.entry.used, 0) / FADE_SECONDS) / (1 + 3 * len(children))
            for child in children:
                demand += live[child] * (RETRY + BRANCH * (child.position - file.position) / max(depth[child], 1))
            if file.position == file.entry.prompt.system_end:
                demand += NEWCOMER * min(live[file], 1.0)
            densities[file] = demand * (file.position - (parent.position if parent else 0)) / max(file.size, 1)
        return densities
