"""Keeping within the byte budget: which files give way to new ones, and which name each new one takes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from milepost.core.plan import Discard, Save
from milepost.core.slot_files import BLANK_BYTES, CompatGroup, SlotFile, Tombstone
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits
from milepost.store.tree import FileTree

HEADROOM = 0.05  # of the budget, freed while files can be blanked, for the saves that come when they cannot


def evictions(
    catalogue: Catalogue,
    limits: StoreLimits,
    drafts: Sequence[SlotFile],
    *,
    replaced: Collection[SlotFile],
    now: float,
    headroom: bool = False,
) -> set[SlotFile]:
    """Choose what must go, of the files and the drafts, for the rest to keep within the limits.

    The files that the drafts will replace go first, though only if there is no room for both. Then the least
    recently used go.
    """
    held = [*catalogue.files.values(), *drafts]
    fixed = sum(group.marker_bytes for group in catalogue.groups.values()) + BLANK_BYTES * len(catalogue.tombstones)
    fixed += sum(file.size for file in catalogue.being_written)
    limit = limits.budget * (1 - HEADROOM * headroom) - fixed
    busy = catalogue.being_restored
    gone: set[SlotFile] = set()
    while True:
        tree = FileTree(file for file in held if file not in gone)
        free = [file for file in tree.files if file.name not in busy and file.pinned_until <= now]
        over_budget = sum(file.size for file in tree.files) > limit
        if len(tree.leaves) > limits.entries and (leaves := [file for file in free if not tree.children[file]]):
            gone.add(min(leaves, key=lambda leaf: leaf.entry.used))
        elif over_budget and free:
            gone.add(min(free, key=lambda file: (file not in replaced, file.entry.used)))
        else:
            return gone | {*drafts} if over_budget else gone


class FolderPlan:
    """The bytes on disk as a plan's steps would leave them, one after another."""

    def __init__(self, catalogue: Catalogue, budget: int, dropped: Collection[SlotFile], restoring: str = "") -> None:
        self._budget = budget
        self._start = self._size = self._peak = catalogue.size
        self._names = catalogue.names
        busy = {*catalogue.being_restored, restoring}
        spare = [*catalogue.tombstones.values(), *(Tombstone(file.name, file.group, file.size) for file in dropped)]
        self._spare = {tombstone.name: tombstone for tombstone in spare if tombstone.name not in busy}

    @property
    def reserved(self) -> int:
        return self._peak - self._start

    def unlink(self, sparing: Collection[str] = ()) -> list[Discard]:
        """Unlink every dropped file, but for those of the groups in `sparing`."""
        steps = [Discard(tombstone) for tombstone in self._spare.values() if tombstone.group not in sparing]
        for step in steps:
            self._size -= self._spare.pop(step.tombstone.name).size
        return steps

    def blank(self, slot: int, groups: Collection[str], sparing: int = 0) -> list[Discard]:
        """Blank the dropped files of these groups, but for the largest few, which later saves will overwrite."""
        full = [tombstone for tombstone in self._spare.values() if tombstone.group in groups and not tombstone.blank]
        steps = [Discard(tombstone, slot) for tombstone in sorted(full, key=lambda each: -each.size)[sparing:]]
        for step in steps:
            self._size -= self._spare.pop(step.tombstone.name).size - BLANK_BYTES
        return steps

    def save(self, slot: int, draft: SlotFile, group: CompatGroup, replaces: Sequence[SlotFile]) -> Save | None:
        """Give a draft a name, by preference a dropped file's. None if it does not fit."""
        own = [each for each in self._spare.values() if each.group == group.id and each.name != group.marker]
        over = max(own, key=lambda tombstone: tombstone.size, default=None)
        # No credit for shrinking a file: the save may fail, and leave it as it was.
        size = self._size + max(draft.size - (over.size if over else 0), 0)
        if size > self._budget:
            return None
        name = self._spare.pop(over.name).name if over else group.fresh_name(self._names)
        self._names.add(name)
        self._size, self._peak = size, max(self._peak, size)
        return Save(slot, replace(draft, name=name), over, tuple(file.name for file in replaces))
