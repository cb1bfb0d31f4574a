"""Decide which group an engine saves to at once, and which others may prove to be the same.

An engine never waits to be recognised. If its set-up is on record, it takes that group. Otherwise
it founds one, and saves there. Whenever a probe then shows that another group has the same weights
and folder, the two become one.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from milepost.core.file_sizes import UNMEASURED
from milepost.core.prompt import Prompt
from milepost.core.slot_files import Capabilities, CompatGroup, Weights, group_id
from milepost.store.backend import StoreBackend
from milepost.store.catalogue import Catalogue

MAX_FINGERPRINTS = 32  # on record for a group


def is_same_process(before: Capabilities, now: Capabilities) -> bool:
    """Tell whether an engine is the process that was probed before, with the same adapters."""
    if not now.instance or now.instance != before.instance:
        return False
    return now.model == before.model and now.adapters == before.adapters


def with_fingerprints(group: CompatGroup, fingerprints: Iterable[str]) -> CompatGroup:
    """Return a group with more fingerprints. If there are too many, the oldest go."""
    latest_first = dict.fromkeys([*fingerprints, *group.fingerprints])
    return replace(group, fingerprints=tuple(latest_first)[:MAX_FINGERPRINTS])


def found_group(shape: str, founder: str, groups: Collection[CompatGroup]) -> CompatGroup:
    """Make a new group.

    Until it is measured, its files are taken to be as large as those of a model of the same shape.
    """
    weights = Weights(shape)
    sizes = next((group.sizes for group in groups if group.weights.shape == shape), UNMEASURED)
    return CompatGroup(group_id(weights, founder, {group.id for group in groups}), weights, sizes)


def sharing(
    fingerprints: Iterable[str], own: CompatGroup, groups: Iterable[CompatGroup]
) -> list[CompatGroup]:
    """List the other groups that have one of these fingerprints."""
    wanted = set(fingerprints)
    return [
        group
        for group in groups
        if group.id != own.id and not wanted.isdisjoint(group.fingerprints)
    ]


def merged(own: CompatGroup, other: CompatGroup, *, other_in_use: bool) -> tuple[CompatGroup, str]:
    """Return the group that two become, and the id that goes. One must have been measured.

    Two backends may find each other at the same time, so both choose the lower id.
    """
    both_measured = own.resumes is not None and other.resumes is not None
    if both_measured:
        keeps_other = other_in_use and other.id < own.id
    else:
        keeps_other = other.resumes is not None
    if keeps_other:
        return with_fingerprints(other, own.fingerprints), own.id
    kept = replace(own, fingerprints=other.fingerprints)
    return with_fingerprints(kept, own.fingerprints), other.id


def same_shape(own: CompatGroup, catalogue: Catalogue) -> list[CompatGroup]:
    """List the other groups whose weights could be this one's, and that have files to gain."""
    with_files = {file.group for file in catalogue.files.values()}
    others = [
        group for group in catalogue.groups.values() if group.id != own.id and group.marker_bytes
    ]
    return [
        group
        for group in others
        if group.id in with_files and group.weights.shape == own.weights.shape
    ]


def may_have_heir(own: CompatGroup, catalogue: Catalogue, backends: Iterable[StoreBackend]) -> bool:
    """Tell whether a group has files that an engine of another group may yet prove to share."""
    in_use = {backend.capabilities.group for backend in backends}
    others = [
        group for group in catalogue.groups.values() if group.id != own.id and group.id in in_use
    ]
    has_files = any(file.group == own.id for file in catalogue.files.values())
    return has_files and any(group.weights.shape == own.weights.shape for group in others)


def best_gain(
    catalogue: Catalogue, prospects: Iterable[tuple[str, int]], prompt: Prompt
) -> tuple[int, int]:
    """Return the most tokens that a prospect's file would spare, and the tokens of its probes.

    The first is net of the second.
    """
    gains = [
        (file.reuse(prompt) - probe_tokens, probe_tokens)
        for group, probe_tokens in prospects
        for file in catalogue.matching(group, prompt)
    ]
    return max(gains, default=(0, 0))
