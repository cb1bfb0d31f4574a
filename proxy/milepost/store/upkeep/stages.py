"""The stages of probing that a backend still has before it, once it has been identified.

    stage       finds                             costs the engine     afterwards it can
    measure     how large files are, and where    about 20 tokens      restore its own files
                they resume
    join        that another group is the same    one tiny restore     restore that group's files
    sample      that an earlier release's group   about 1,000 tokens   join that group
                has the same weights
    vocabulary  its `answers`, where its model's  a token for each in  join the groups that have
                files cannot be seen              the vocabulary       the same answers

The groups whose files a stage would bring are the backend's *prospects*. A request waits for a
stage only if one of those files spares it more tokens than the stages up to that one take.
"""

import math
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

from milepost.core.slot_files import CompatGroup
from milepost.engines.slots.probe import SlotProbe
from milepost.engines.slots.weights import has_kind
from milepost.store import recognition
from milepost.store.catalogue import Catalogue

# A prospect's tokens are rounded up to this, so that not every step changes the catalogue.
TOKEN_STEP = 1024

Prospects = tuple[tuple[str, int], ...]  # ids of groups, each with the tokens of probes until then


class Stage(NamedTuple):
    """One thing that is left to find out about a backend."""

    name: Literal["measure", "join", "sample", "vocabulary"]
    tokens: int  # that the engine has to prefill for it
    brings: list[CompatGroup]  # to join or sample, the one group that it is compared with

    def brings_only(self, group_id: str | None) -> bool:
        """Tell whether the stage is for that one group's sake."""
        return len(self.brings) == 1 and self.brings[0].id == group_id


def stages_left(
    probe: SlotProbe, own: CompatGroup, catalogue: Catalogue, ruled_out: Container[str]
) -> list[Stage]:
    """List the stages that an engine of group `own` has yet to take, in order."""
    untried = [group for group in catalogue.groups.values() if group.id not in ruled_out]
    same_weights = recognition.sharing(own.fingerprints, own, untried)
    same_shape = [
        group for group in recognition.same_shape(own, catalogue) if group.id not in ruled_out
    ]
    stages: list[Stage] = []
    if own.resumes is None:
        stages.append(Stage("measure", probe.tokens_to_measure(), [own, *same_weights]))
    stages += [Stage("join", 0, [group]) for group in same_weights if group.marker_bytes]
    stages += [
        Stage("sample", probe.tokens_to_sample(group.weights), [group])
        for group in same_shape
        if group.weights.answer
    ]
    if not is_recognisable(own):
        tokens = math.ceil(probe.tokens_of_vocabulary_left() / TOKEN_STEP) * TOKEN_STEP
        answered = [group for group in same_shape if has_kind(group.fingerprints, "answers")]
        stages.append(Stage("vocabulary", tokens, answered))
    return stages


def is_recognisable(group: CompatGroup) -> bool:
    """Tell whether a group has a fingerprint by which another engine could be told to match it."""
    return has_kind(group.fingerprints, "files") or has_kind(group.fingerprints, "answers")


def prospects_of(stages: Iterable[Stage]) -> Prospects:
    """List the groups that the stages would bring, each with the tokens of all up to its own."""
    tokens = 0
    prospects: dict[str, int] = {}
    for stage in stages:
        tokens += stage.tokens
        for group in stage.brings:
            prospects.setdefault(group.id, tokens)
    return tuple(prospects.items())
