"""Which files a pinned or forgotten conversation owns."""

from collections.abc import Mapping
from dataclasses import replace

from milepost.core.slot_files import SlotFile
from milepost.store.catalogue import Catalogue
from milepost.store.tree import FileTree


def repin(catalogue: Catalogue, pins: Mapping[int, float]) -> None:
    """Move each pin to its session's latest file, and to the file of its system prompt."""
    if not pins and not any(file.pinned_until for file in catalogue.files.values()):
        return
    tree = FileTree(catalogue.files.values())
    wanted = _times_pinned(tree, pins)
    for file in tree.files:
        until = wanted.get(file.name, 0.0)
        if file.pinned_until != until:
            catalogue.put(replace(file, pinned_until=until))


def _times_pinned(tree: FileTree, pins: Mapping[int, float]) -> dict[str, float]:
    """Return until when each file is pinned, by its name. `pins` has that for each chain."""
    leaves_last = sorted(tree.files, key=lambda file: (not tree.children[file], file.entry.used))
    latest = {(file.group, file.entry.prompt.chain): file for file in leaves_last}
    wanted: dict[str, float] = {}
    for last in latest.values():
        until = pins.get(last.entry.prompt.chain)
        if not until:
            continue
        roots = [file for file in tree.chain(last) if file.position == last.entry.prompt.system_end]
        for file in (*roots, last):
            wanted[file.name] = max(until, wanted.get(file.name, 0.0))
    return wanted


def forget(catalogue: Catalogue, chain: int) -> int:
    """Drop a chain's files, but for any that another goes on from, and return how many."""
    tree = FileTree(catalogue.files.values())
    own: set[SlotFile] = set()
    others: set[SlotFile] = set()
    for leaf in tree.leaves:
        if leaf.entry.prompt.chain == chain:
            own.update(tree.chain(leaf))
        else:
            others.update(tree.chain(leaf))
    catalogue.drop(file.name for file in own - others)
    return len(own - others)
