"""Keep within the byte budget: choose the files that give way to new ones, and name the new ones.

A file in pieces counts as if it shared none with any other. The exception is a save in progress,
which takes over the pieces of the files that it replaces, so that those count once.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from xxhash import xxh3_64_hexdigest

from milepost.core.plan import Discard, Save
from milepost.core.slot_files import BLANK_BYTES, CompatGroup, SlotFile, Tombstone
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits
from milepost.store.tree import FileTree

IN_PIECES = "pieces"  # the `hash` of a file that is split, or of a draft that is meant to be
# The share of the budget that is freed while files can be blanked, for the saves that come when
# they cannot.
HEADROOM = 0.05

Replacements = Mapping[SlotFile, Sequence[SlotFile]]  # drafts, each with the files that it replaces


def promised_bytes(catalogue: Catalogue) -> int:
    """Return the most that the files take up once the plans in progress have ended."""
    files = (*catalogue.files.values(), *catalogue.being_written)
    in_pieces = sum(file.size for file in files if file.hash == IN_PIECES)
    return whole_bytes(catalogue) + in_pieces - _all_shared_bytes(_saves_in_progress(catalogue))


def whole_bytes(catalogue: Catalogue) -> int:
    """Return the part of `promised_bytes` that is not in pieces, or may not be."""
    files = (*catalogue.files.values(), *catalogue.being_written)
    whole = sum(file.size for file in files if file.hash != IN_PIECES)
    dropped = sum(tombstone.size for tombstone in catalogue.tombstones.values())
    return whole + dropped + catalogue.marker_bytes


def shared_bytes(draft: SlotFile, replaced: Iterable[SlotFile]) -> int:
    """Return the bytes of the pieces that a draft takes over from the files that it replaces."""
    if draft.hash != IN_PIECES:
        return 0
    return min(draft.size, sum(file.size for file in replaced if file.hash == IN_PIECES))


def _all_shared_bytes(saves: Replacements) -> int:
    return sum(shared_bytes(draft, replaced) for draft, replaced in saves.items())


def _saves_in_progress(catalogue: Catalogue) -> Replacements:
    """Return the files that are being written, each with those that it replaces."""
    files = catalogue.files
    return {
        save.file: [files[name] for name in save.replaces if name in files]
        for plan in catalogue.plans.values()
        for save in plan.saves
    }


def fits_with_copies(size: int, budget: int, copies: int) -> bool:
    """Tell whether the budget holds a file's pieces, and so many temporary whole copies of it."""
    return size * (1 + copies) <= budget


def room_for_copies(files: Iterable[SlotFile], budget: int, copies: int) -> int:
    """Return the bytes to leave free for the temporary whole copies of any one of these files."""
    sizes = (file.size for file in files if file.hash == IN_PIECES)
    largest = max((size for size in sizes if fits_with_copies(size, budget, copies)), default=0)
    return copies * largest


def evictions(
    catalogue: Catalogue,
    limits: StoreLimits,
    drafts: Sequence[SlotFile],
    *,
    replaced: Replacements,
    now: float,
    headroom: bool = False,
    copies: int = 0,
    sparing: Collection[str] = (),
) -> set[SlotFile]:
    """Choose what must go, of the files and the drafts, for the rest to keep within the limits.

    The whole files that the drafts replace go first, though only if there is no room for both.
    Then the least recently used go, whether they are files or drafts.

    A file stays if it is pinned, being restored or named in `sparing`, or if a draft takes over
    its pieces. `copies` is as for `room_for_copies`.
    """
    saves = {**_saves_in_progress(catalogue), **replaced}
    max_bytes = _room_for_files(catalogue, limits, saves, headroom)
    protected = {*catalogue.being_restored, *sparing, *_names_taken_over(saves)}
    outdated = {file for files in replaced.values() for file in files}
    held = [*catalogue.files.values(), *drafts]
    evicted: set[SlotFile] = set()
    while True:
        tree = FileTree(file for file in held if file not in evicted)
        evictable = [
            file for file in tree.files if file.name not in protected and file.pinned_until <= now
        ]
        if len(tree.leaves) > limits.entries:
            leaves = [file for file in evictable if not tree.children[file]]
            if leaves:
                evicted.add(min(leaves, key=lambda leaf: leaf.entry.used))
                continue
        kept_free = room_for_copies((*tree.files, *catalogue.being_written), limits.budget, copies)
        fits = sum(file.size for file in tree.files) + kept_free <= max_bytes
        if fits or not evictable:
            return evicted
        evicted.add(min(evictable, key=lambda file: (file not in outdated, file.entry.used)))


def _room_for_files(
    catalogue: Catalogue, limits: StoreLimits, saves: Replacements, headroom: bool
) -> float:
    """Return what is left of the budget after the bytes that no eviction can free."""
    fixed = catalogue.marker_bytes + BLANK_BYTES * len(catalogue.tombstones)
    fixed += sum(file.size for file in catalogue.being_written)
    fixed -= _all_shared_bytes(saves)
    if headroom:
        return limits.budget * (1 - HEADROOM) - fixed
    return limits.budget - fixed


def _names_taken_over(saves: Replacements) -> set[str]:
    """Name the files whose pieces one of these saves takes over."""
    return {
        file.name
        for draft, replaced in saves.items()
        for file in replaced
        if shared_bytes(draft, [file])
    }


class FolderPlan:
    """The bytes on disk as a plan's steps would leave them, one step after another.

    `dropped` are the files that the plan drops. Those in `being_restored` are left as they are.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        budget: int,
        dropped: Collection[SlotFile],
        being_restored: Collection[str],
    ) -> None:
        self._budget = budget
        self._start_size = catalogue.size
        self._size = self._start_size
        self._peak_size = self._start_size
        self._taken_names = catalogue.names
        tombstones = list(catalogue.tombstones.values())
        tombstones += [Tombstone(file.name, file.group, file.size) for file in dropped]
        self._spare = {  # the dropped files that no step has dealt with yet
            tombstone.name: tombstone
            for tombstone in tombstones
            if tombstone.name not in being_restored
        }

    @property
    def reserved(self) -> int:
        """Return the most bytes by which the steps so far make the folder grow."""
        return self._peak_size - self._start_size

    def unlink(self, sparing: Collection[str] = ()) -> list[Discard]:
        """Plan to unlink every dropped file, but for those of the groups in `sparing`."""
        chosen = [tombstone for tombstone in self._spare.values() if tombstone.group not in sparing]
        for tombstone in chosen:
            del self._spare[tombstone.name]
            self._size -= tombstone.size
        return [Discard(tombstone) for tombstone in chosen]

    def blank(self, slot: int, groups: Collection[str], sparing: int = 0) -> list[Discard]:
        """Plan to blank the dropped files of these groups, but for the `sparing` largest.

        Later saves will overwrite those anyway. Blanking erases the slot, so it comes after the
        saves, and makes room only for later plans.
        """
        largest_first = sorted(self._spare.values(), key=lambda tombstone: -tombstone.size)
        full = [
            tombstone
            for tombstone in largest_first
            if tombstone.group in groups and not tombstone.blank
        ]
        return [Discard(tombstone, slot) for tombstone in full[sparing:]]

    def save(
        self, slot: int, draft: SlotFile, group: CompatGroup, replaces: Sequence[SlotFile]
    ) -> Save | None:
        """Plan a save, by preference over a dropped file. Return None if it does not fit."""
        overwritten = self._file_to_overwrite(draft, group)
        growth = draft.size
        if overwritten:
            # No credit for shrinking a file: the save may fail, and leave it as it was.
            growth = max(draft.size - overwritten.size, 0)
        size = self._size + growth - shared_bytes(draft, replaces)
        if size > self._budget:
            return None

        if overwritten:
            name = overwritten.name
            del self._spare[name]
        elif draft.hash == IN_PIECES:
            name = _unique_name(draft, self._taken_names)
        else:
            name = group.fresh_name(self._taken_names)
        self._taken_names.add(name)
        self._size = size
        self._peak_size = max(self._peak_size, size)
        replaced_names = tuple(file.name for file in replaces)
        return Save(slot, replace(draft, name=name), overwritten, replaced_names)

    def _file_to_overwrite(self, draft: SlotFile, group: CompatGroup) -> Tombstone | None:
        """Return the group's largest dropped file, unless the draft needs a name of its own."""
        if draft.hash == IN_PIECES:
            return None
        own = [
            tombstone
            for tombstone in self._spare.values()
            if tombstone.group == group.id and tombstone.name != group.marker
        ]
        return max(own, key=lambda tombstone: tombstone.size, default=None)


def _unique_name(draft: SlotFile, taken: Collection[str]) -> str:
    """Return a file name that no other save has had.

    A name cannot be used again, since a replica may still be writing the pieces of a dropped file.
    """
    save = repr((draft.writer, draft.saved_at, draft.tokens)).encode()
    digests = (xxh3_64_hexdigest(save, seed=number) for number in count())
    names = (f"milepost-{draft.group}-{digest}.bin" for digest in digests)
    return next(name for name in names if name not in taken)
