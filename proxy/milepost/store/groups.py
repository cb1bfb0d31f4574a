"""The life of a compat group in the catalogue: recorded, merged into another, and retired.

`recognition` decides which group an engine belongs to. This module applies the outcome.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from milepost.core.slot_files import CompatGroup, Tombstone, Weights
from milepost.store.backend import StoreBackend
from milepost.store.catalogue import Catalogue


def record_group(catalogue: Catalogue, group: CompatGroup, member: str) -> None:
    """Put a group in the catalogue as a probe has found it, with one more backend as a member."""
    known = catalogue.groups.get(group.id, group)
    catalogue.groups[group.id] = replace(group, members=_distinct([*known.members, member]))
    if group.marker_bytes:  # it may have been retired, and measured again
        catalogue.tombstones.pop(group.marker, None)
    is_newly_measured = group.resumes is not None and known.resumes is None
    if is_newly_measured:
        catalogue.hand_over(group.id, group)


def merge_groups(
    catalogue: Catalogue, backends: Iterable[StoreBackend], old: CompatGroup, new: CompatGroup
) -> None:
    """Move a group's files and engines to another group that has proved to be the same.

    The old group loses its fingerprints and answers, so that no engine can join it again.
    """
    catalogue.hand_over(old.id, new)
    catalogue.groups[new.id] = replace(new, members=_distinct([*new.members, *old.members]))
    marker_bytes = old.marker_bytes or new.marker_bytes  # a probe may have begun to write it
    catalogue.groups[old.id] = replace(
        old, weights=Weights(old.weights.shape), fingerprints=(), marker_bytes=marker_bytes
    )
    for backend in backends:
        if backend.capabilities.group == old.id:
            backend.capabilities = replace(backend.capabilities, group=new.id, resumes=new.resumes)


def retire_groups(catalogue: Catalogue, backends: Collection[StoreBackend]) -> None:
    """Forget the groups that no engine uses. One with files stays, in case its model comes back.

    That takes two calls. The first drops the group's marker, and a later one removes the group,
    once its dropped files take up no room.
    """
    wanted = {backend.capabilities.group for backend in backends}
    wanted |= {file.group for file in catalogue.files.values()}
    wanted |= {plan.group for plan in catalogue.plans.values()}
    unwanted = [group for group in catalogue.groups.values() if group.id not in wanted]
    for group in unwanted:
        if group.marker_bytes:
            _drop_marker(catalogue, group)
        else:
            _remove_if_blank(catalogue, group)


def _drop_marker(catalogue: Catalogue, group: CompatGroup) -> None:
    catalogue.tombstones[group.marker] = Tombstone(group.marker, group.id, group.marker_bytes)
    catalogue.groups[group.id] = replace(group, marker_bytes=0, resumes=None)


def _remove_if_blank(catalogue: Catalogue, group: CompatGroup) -> None:
    """Remove a group with its tombstones, unless one of those still takes up room."""
    tombstones = catalogue.tombstones
    if all(tombstone.blank for tombstone in tombstones.values() if tombstone.group == group.id):
        catalogue.tombstones = {
            name: tombstone for name, tombstone in tombstones.items() if tombstone.group != group.id
        }
        del catalogue.groups[group.id]


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
