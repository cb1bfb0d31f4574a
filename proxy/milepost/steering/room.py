"""Making room: which files give way to new ones, and which name each new one takes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from milepost.steering.catalogue import Catalogue
from milepost.steering.rules import Rules
from milepost.steering.saved import BLANK_BYTES, Junk, Saved
from milepost.steering.steps import Discard, Save
from milepost.steering.tree import Chance, Tree
from milepost.steering.vault import Vault

HEADROOM = 0.05  # of the budget, freed while files can be blanked, for the saves that come when they cannot


def evictions(
    catalogue: Catalogue,
    rules: Rules,
    drafts: Sequence[Saved],
    leaving: Collection[Saved],
    chance: Chance,
    now: float,
    roomy: bool = False,
) -> set[Saved]:
    """What must go, of the files and the drafts, for the rest to keep within the limits."""
    held = [*(file for file in catalogue.files.values() if file not in leaving), *drafts]
    fixed = sum(vault.marker_bytes for vault in catalogue.vaults.values()) + BLANK_BYTES * len(catalogue.junk)
    fixed += sum(save.file.size for plan in catalogue.plans.values() for save in plan.saves)
    limit = rules.budget * (1 - HEADROOM * roomy) - fixed
    busy = catalogue.being_read
    gone: set[Saved] = set()
    while True:
        tree = Tree(file for file in held if file not in gone)
        free = [file for file in tree.files if file.name not in busy and file.pinned_until <= now]
        if len(tree.leaves) > rules.entries and (leaves := [file for file in free if not tree.children[file]]):
            gone.add(min(leaves, key=lambda leaf: leaf.entry.used))
        elif sum(file.size for file in tree.files) > limit and free:
            gone.add(min(free, key=tree.densities(chance, now).__getitem__))
        else:
            return gone | {draft for draft in drafts if sum(file.size for file in tree.files) > limit}


class Folder:
    """The bytes on disk as a plan's steps would leave them, one after another."""

    def __init__(self, catalogue: Catalogue, budget: int, dropped: Collection[Saved]) -> None:
        self._budget = budget
        self._start = self._size = self._peak = catalogue.size
        self._names = catalogue.names
        busy = catalogue.being_read
        spare = [*catalogue.junk.values(), *(Junk(file.name, file.vault, file.size) for file in dropped)]
        self._spare = {junk.name: junk for junk in spare if junk.name not in busy}
        self._kept: dict[str, Junk] = {}

    @property
    def reserved(self) -> int:
        return self._peak - self._start

    def keep(self, name: str) -> None:
        """The plan has yet to restore this file."""
        if name in self._spare:
            self._kept[name] = self._spare.pop(name)

    def let_go(self) -> None:
        self._spare |= self._kept
        self._kept = {}

    def unlink(self) -> list[Discard]:
        steps = [Discard(junk) for junk in self._spare.values()]
        self._size -= sum(junk.size for junk in self._spare.values())
        self._spare.clear()
        return steps

    def blank(self, slot: int, vaults: Collection[str], sparing: int = 0) -> list[Discard]:
        """All that can be reached, but for the largest few, which saves are about to overwrite."""
        full = [junk for junk in self._spare.values() if junk.vault in vaults and not junk.blank]
        steps = [Discard(junk, slot) for junk in sorted(full, key=lambda junk: -junk.size)[sparing:]]
        for step in steps:
            self._size -= self._spare.pop(step.junk.name).size - BLANK_BYTES
        return steps

    def save(self, slot: int | None, draft: Saved, vault: Vault) -> Save | None:
        """None if it does not fit."""
        mine = [junk for junk in self._spare.values() if junk.vault == vault.id and junk.name != vault.marker]
        over = max(mine, key=lambda junk: junk.size, default=None)
        # No credit for shrinking a file: the save may fail, and leave it as it was.
        size = self._size + max(draft.size - (over.size if over else 0), 0)
        if size > self._budget:
            return None
        name = self._spare.pop(over.name).name if over else vault.fresh_name(self._names)
        self._names.add(name)
        self._size, self._peak = size, max(self._peak, size)
        return Save(slot, replace(draft, name=name), over)
