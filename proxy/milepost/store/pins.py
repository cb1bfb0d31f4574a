"""Which files a pinned or forgotten conversation owns."""

from collections.abc import Mapping
from dataclasses import replace

from milepost.store.catalogue import Catalogue
from milepost.store.tree import FileTree


def repin(catalogue: Catalogue, pins: Mapping[int, float]) -> None:
    """Move each pin to its session's latest file, and to the file of its system prompt."""
    if not pins and not any(file.pinned_until for file in catalogue.files.values()):
        return
    tree = FileTree(catalogue.files.values())
    wanted: dict[str, float] = {}
    by_age = sorted(tree.files, key=lambda file: (not tree.children[file], file.entry.used))
    for (_, chain), last in {(file.group, file.entry.prompt.chain): file for file in by_age}.items():
        if until := pins.get(chain):
            roots = [file for file in tree.chain(last) if file.position == last.entry.prompt.system_end]
            wanted |= {file.name: max(until, wanted.get(file.name, 0.0)) for file in (*roots, last)}
    for file in tree.files:
        if file.pinned_until != wanted.get(file.name, 0.0):
            catalogue.put(replace(file, pinned_until=wanted.get(file.name, 0.0)))


def forget(catalogue: Catalogue, chain: int) -> int:
    """Drop a chain's files, but for those that another session goes on from, and return how many."""
    tree = FileTree(catalogue.files.values())
    own = {each for leaf in tree.leaves if leaf.entry.prompt.chain == chain for each in tree.chain(leaf)}
    others = {each for leaf in tree.leaves if leaf.entry.prompt.chain != chain for each in tree.chain(leaf)}
    catalogue.drop(file.name for file in own - others)
    return len(own - others)
