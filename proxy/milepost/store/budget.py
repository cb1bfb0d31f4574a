"""Keeping within the byte budget: which files give way to new ones, and which name each new one takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, starmap

from xxhash import xxh3_64_hexdigest

from milepost.core.plan import Discard, Save
from milepost.core.slot_files import BLANK_BYTES, CompatGroup, SlotFile, Tombstone
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits
from milepost.store.tree import FileTree

IN_PIECES = "pieces"  # in place of the hash of a file that is split, or of a draft that is meant to be
HEADROOM = 0.05  # of the budget, freed while files can be blanked, for the saves that come when they cannot


def promised_bytes(catalogue: Catalogue) -> int:
    """Return the most that the files take up once the plans in progress have ended."""
    files = (*catalogue.files.values(), *catalogue.being_written)
    shared = sum(starmap(shared_bytes, _saves_in_progress(catalogue).items()))
    return whole_bytes(catalogue) + sum(file.size for file in files if file.hash == IN_PIECES) - shared


def whole_bytes(catalogue: Catalogue) -> int:
    """Return the part of `promised_bytes` that is not in pieces, or may not be."""
    files = (*catalogue.files.values(), *catalogue.being_written)
    size = sum(file.size for file in files if file.hash != IN_PIECES)
    size += sum(tombstone.size for tombstone in catalogue.tombstones.values())
    return size + sum(group.marker_bytes for group in catalogue.groups.values())


def shared_bytes(draft: SlotFile, replaced: Iterable[SlotFile]) -> int:
    """Return the bytes that a draft has in common with the files that it replaces, whose pieces it takes over."""
    if draft.hash != IN_PIECES:
        return 0
    return min(draft.size, sum(file.size for file in replaced if file.hash == IN_PIECES))


def _saves_in_progress(catalogue: Catalogue) -> dict[SlotFile, Sequence[SlotFile]]:
    """Return the files that are being written, each with those that it replaces."""
    saves = (save for plan in catalogue.plans.values() for save in plan.saves)
    return {save.file: [catalogue.files[name] for name in save.replaces if name in catalogue.files] for save in saves}


def fits_with_copies(size: int, budget: int, copies: int) -> bool:
    """Tell whether the budget holds a file's pieces, and so many temporary whole copies of it."""
    return size * (1 + copies) <= budget


def room_for_copies(files: Iterable[SlotFile], budget: int, copies: int) -> int:
    """Return the bytes to leave free, so that any of these files can pass through its temporary copies."""
    sizes = (file.size for file in files if file.hash == IN_PIECES)
    return copies * max((size for size in sizes if fits_with_copies(size, budget, copies)), default=0)


def evictions(
    catalogue: Catalogue,
    limits: StoreLimits,
    drafts: Sequence[SlotFile],
    *,
    replaced: Mapping[SlotFile, Sequence[SlotFile]],
    now: float,
    headroom: bool = False,
    copies: int = 0,
    sparing: Collection[str] = (),
) -> set[SlotFile]:
    """Choose what must go, of the files and the drafts, for the rest to keep within the limits.

    The whole files that the drafts will replace go first, though only if there is no room for both. Then the least
    recently used go. `copies` is for `room_for_copies`, and the files in `sparing` stay,
    as do those whose pieces a draft takes over.
    """
    held = [*catalogue.files.values(), *drafts]
    saves = {**_saves_in_progress(catalogue), **replaced}
    inherited = {file.name for draft, files in saves.items() for file in files if shared_bytes(draft, [file])}
    outdated = {file for files in replaced.values() for file in files}
    fixed = sum(group.marker_bytes for group in catalogue.groups.values()) + BLANK_BYTES * len(catalogue.tombstones)
    fixed += sum(file.size for file in catalogue.being_written)
    fixed -= sum(starmap(shared_bytes, saves.items()))
    limit = limits.budget * (1 - HEADROOM * headroom) - fixed
    busy = {*catalogue.being_restored, *sparing, *inherited}
    gone: set[SlotFile] = set()
    while True:
        tree = FileTree(file for file in held if file not in gone)
        free = [file for file in tree.files if file.name not in busy and file.pinned_until <= now]
        left_free = room_for_copies((*tree.files, *catalogue.being_written), limits.budget, copies)
        over_budget = sum(file.size for file in tree.files) + left_free > limit
        if len(tree.leaves) > limits.entries and (leaves := [file for file in free if not tree.children[file]]):
            gone.add(min(leaves, key=lambda leaf: leaf.entry.used))
        elif over_budget and free:
            gone.add(min(free, key=lambda file: (file not in outdated, file.entry.used)))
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
        over = None
        if draft.hash != IN_PIECES:
            over = max(own, key=lambda tombstone: tombstone.size, default=None)
        # No credit for shrinking a file: the save may fail, and leave it as it was.
        size = self._size + max(draft.size - (over.size if over else 0), 0)
        size -= shared_bytes(draft, replaces)
        if size > self._budget:
            return None
        if over:
            name = self._spare.pop(over.name).name
        elif draft.hash == IN_PIECES:
            name = _unique_name(draft, self._names)
        else:
            name = group.fresh_name(self._names)
        self._names.add(name)
        self._size, self._peak = size, max(self._peak, size)
        return Save(slot, replace(draft, name=name), over, tuple(file.name for file in replaces))


def _unique_name(draft: SlotFile, taken: Collection[str]) -> str:
    """Return a name that no other save has had. A replica may still be writing the pieces of one that was dropped."""
    save = repr((draft.writer, draft.saved_at, draft.tokens)).encode()
    names = (f"milepost-{draft.group}-{xxh3_64_hexdigest(save, seed=number)}.bin" for number in count())
    return next(name for name in names if name not in taken)
