"""Slot files, and which engines can use each other's.

A *compat group* is a set of engines that share a folder and compute the same state, so that each
can restore the others' files. A probe finds an engine's group, and what its files can do.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from xxhash import xxh3_64_hexdigest

from milepost.core.entry import ATTENTION, HYBRID, Entry
from milepost.core.file_sizes import FileSizes
from milepost.core.prompt import Prompt

FILE_NAME = re.compile(r"milepost-[0-9a-f]+-\w+\.bin", re.ASCII)  # of every file Milepost saves
BLANK_BYTES = 1024  # the most that a blanked file keeps
USUAL_TAIL = 516  # tokens, by llama.cpp's default --ubatch-size
# The most by which equal weights' log-probabilities may differ. Calling equal weights different
# only costs sharing, whereas the reverse would change answers.
SAME_LOGPROB = 0.01

# Where a prompt can resume in a restored file: at any token, at any of its checkpoints, or only at
# its end.
Resumes = Literal["anywhere", "checkpoints", "end"]
Likeliest = tuple[tuple[int, float], ...]  # next tokens, with their log-probabilities


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one engine process can do with slot files, as a probe found it."""

    instance: str = ""  # names the process
    model: str = ""
    context: int | None = None  # the longest request that it takes
    group: str | None = None  # the id of its compat group
    reason: str | None = None  # why it has no group
    resumes: Resumes | None = None  # while this is unmeasured, it saves but does not restore
    erases: bool = False  # its slots can be erased and scrubbed
    adapters: tuple[float, ...] = ()  # the scales of its LoRA adapters, which files do not record
    max_checkpoints: int = 0  # in a slot's list
    other_folder: bool = False  # --checkpoint-dir is not the folder that it saves in
    # How far before a prompt's end it takes a checkpoint that only a retry would use.
    tail: int = USUAL_TAIL
    # Its projector could not be identified, so an image's state is valid in this process alone.
    unknown_projector: bool = False
    # The groups whose files it may come to use, each with the tokens of probes that it takes first.
    prospects: tuple[tuple[str, int], ...] = ()
    # Why a restore would lead to wrong answers, if its model turns out to have a sliding window.
    window_fault: str | None = None

    def checked_against(self, group: "CompatGroup | None") -> "Capabilities":
        """Return these capabilities, or only a reason if the group's files would mislead it."""
        if self.window_fault and group and group.has_window:
            return Capabilities(self.instance, reason=self.window_fault)
        return self


@dataclass(frozen=True, slots=True)
class Weights:
    """A model's shape, and for an old compat group, two of its answers.

    A group from before release 0.3 has no fingerprints, and is known by those answers instead.
    """

    shape: str
    # To a short prompt, with the adapters in force.
    answer: Likeliest = ()
    # With every adapter on, and far enough in for RoPE settings to show. Version 1 stored none.
    long_answer: Likeliest = ()

    def match(self, other: "Weights") -> bool:
        """Tell whether `other` has this shape and these answers. Our long one may be missing."""
        if self.shape != other.shape or not _are_alike(self.answer, other.answer):
            return False
        return not self.long_answer or _are_alike(self.long_answer, other.long_answer)


@dataclass(frozen=True, slots=True)
class CompatGroup:
    """Engines that can restore each other's files.

    They have a fingerprint of their weights in common. Each can also restore the group's *marker*
    file, which shows that they share a folder.
    """

    id: str
    weights: Weights
    sizes: FileSizes
    marker_bytes: int = 0  # 0 until it is measured, and where engines cannot be probed
    members: tuple[str, ...] = ()  # backends that have reached the folder, whatever they run now
    disk: str = ""  # the host whose disk holds the folder; empty for Milepost's own
    fingerprints: tuple[str, ...] = ()  # the latest first; see `engines.weights`
    resumes: Resumes | None = None  # None until it is measured

    @property
    def marker(self) -> str:
        """Return the name of the group's marker file."""
        return marker_name(self.id)

    @property
    def has_window(self) -> bool:
        """Tell whether its files have shown that the model has a sliding window.

        A window's checkpoints grow with the prompt. Where files have no checkpoints, a model that
        cannot rewind has a window or a recurrent state, and the latter outweighs any one token.
        """
        if self.resumes == "end":
            return self.sizes.base < self.sizes.per_token
        return self.sizes.checkpoint_per_token > 0

    def fresh_name(self, taken: Collection[str]) -> str:
        """Return the lowest file name that is not taken.

        Names are reused, so that there are never more of them than the most files ever held.
        """
        names = (f"milepost-{self.id}-{index}.bin" for index in count())
        return next(name for name in names if name not in taken)


Probed = tuple[Capabilities, CompatGroup | None]  # what a probe finds


def marker_name(group: str) -> str:
    """Return the name of the marker file of the group with this id."""
    return f"milepost-{group}-marker.bin"


def group_id(weights: Weights, founder: str, taken: Collection[str]) -> str:
    """Return the id for a new compat group.

    `founder` is unique to one Milepost and one backend, so two groups never share a file name. The
    id is not random, so that the files which a lost catalogue left are overwritten in time.
    """
    answer_tokens = [token for token, _ in weights.answer]
    model_part = xxh3_64_hexdigest(repr((weights.shape, answer_tokens)).encode())[:8]
    founder_parts = (xxh3_64_hexdigest(founder.encode(), seed=seed)[:8] for seed in count())
    ids = (model_part + founder_part for founder_part in founder_parts)
    return next(new_id for new_id in ids if new_id not in taken)


def _are_alike(left: Likeliest, right: Likeliest) -> bool:
    """Tell whether two answers have the same tokens, with nearly the same log-probabilities."""
    if len(left) != len(right):
        return False
    return all(
        token == other_token and abs(logprob - other_logprob) <= SAME_LOGPROB
        for (token, logprob), (other_token, other_logprob) in zip(left, right, strict=True)
    )


@dataclass(frozen=True, slots=True, eq=False)
class SlotFile:
    """A saved slot: one session's KV cache, with its chain of checkpoints."""

    name: str  # empty until a plan has found it room
    group: str  # the id of its compat group
    entry: Entry  # the conversation, with the checkpoints that the file holds
    size: int  # bytes; an upper bound until the engine has confirmed the file
    tokens: int  # that the engine reports for the file
    trimmable: bool = False  # it serves any prefix; otherwise it resumes at its end or a checkpoint
    pinned_until: float = 0.0
    hash: str = ""  # of its bytes, where Milepost could read them
    writer: str = ""  # the instance of the engine that saved it
    synced: bool = True  # it has a hash, or its host has had the time to write it to disk
    saved_at: float = 0.0
    stem: bytes = field(init=False)  # the keys that the conversation's next turn starts with

    def __post_init__(self) -> None:
        prompt = self.entry.prompt
        history = prompt.cut(prompt.history_end)
        object.__setattr__(self, "stem", history.keys)  # the class is frozen

    @property
    def position(self) -> int:
        """Return the length of the saved prompt, without its output."""
        return self.entry.prompt.tokens

    @property
    def checkpoints(self) -> list[int]:
        """List the positions of the file's checkpoints."""
        return [checkpoint.position for checkpoint in self.entry.checkpoints]

    def reuse(self, prompt: Prompt, output_reused: bool = False) -> int:
        """Return how many of a prompt's tokens a restore of this file would spare."""
        all_but_last = prompt.tokens - 1  # the engine always prefills the last token
        common = self.entry.common(prompt, output_reused)
        has_whole_prompt = self.entry.prompt.keys.startswith(prompt.keys)
        if has_whole_prompt:
            common = min(common, all_but_last)
        memory_type = HYBRID
        if self.trimmable:
            memory_type = ATTENTION
        return min(self.entry.resume(common, memory_type), all_but_last)

    def covers(self, entry: Entry) -> int:
        """Return how many of the tokens that a slot holds this file could bring back."""
        if self.entry.prompt.keys == entry.prompt.keys:
            return min(self.entry.length, entry.length)
        return self.reuse(entry.prompt, output_reused=True)


@dataclass(frozen=True, slots=True)
class Tombstone:
    """A file that has been dropped from the catalogue, but is still in the folder.

    Engines cannot delete, so it counts against the budget until it is unlinked or overwritten.
    """

    name: str
    group: str
    size: int

    @property
    def blank(self) -> bool:
        """Tell whether the file is as small as one that an empty slot has been saved over."""
        return self.size <= BLANK_BYTES
