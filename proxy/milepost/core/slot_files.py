"""Slot files, and which engines can use each other's.

A *compat group* is a set of engines that share a folder and compute the same state, so that each can restore the
others' files. A probe finds an engine's group, and what its files can do.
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

FILE_NAME = re.compile(r"milepost-[0-9a-f]+-\w+\.bin", re.ASCII)
BLANK_BYTES = 1024  # the most that a blanked file keeps
USUAL_TAIL = 516  # tokens, by llama.cpp's default --ubatch-size
SAME_LOGPROB = 0.01  # calling equal weights different only costs sharing; the reverse would change answers

# Where a prompt can resume in a restored file: at any token, at any checkpoint in its list, or only at its end.
Resumes = Literal["anywhere", "checkpoints", "end"]
Likeliest = tuple[tuple[int, float], ...]  # next tokens, with their log-probabilities


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one engine process can do with slot files, as a probe found it."""

    instance: str = ""  # names the process
    model: str = ""
    context: int | None = None
    group: str | None = None  # the id of its compat group
    reason: str | None = None  # why it has no group
    resumes: Resumes | None = None  # None until that has been measured; it then saves, but does not restore
    erases: bool = False  # its slots can be erased and scrubbed
    adapters: tuple[float, ...] = ()  # the scales in force of its LoRA adapters, which files do not record
    max_checkpoints: int = 0  # in a slot's list
    other_folder: bool = False  # --checkpoint-dir is not the folder that it saves in
    tail: int = USUAL_TAIL  # how far before a prompt's end it takes a checkpoint that only a retry would use
    unknown_projector: bool = False  # so the state of an image is valid in this process alone
    prospects: tuple[tuple[str, int], ...] = ()  # groups whose files it may come to use, after so many tokens of probes


@dataclass(frozen=True, slots=True)
class Weights:
    """A model's shape. A group from before release 0.3 has no fingerprints, and is known by two answers instead."""

    shape: str
    answer: Likeliest = ()  # to a short prompt, with the adapters in force
    long_answer: Likeliest = ()  # with every adapter on, far enough in for RoPE settings to show; none in version 1

    def match(self, other: "Weights") -> bool:
        far = not self.long_answer or _alike(self.long_answer, other.long_answer)
        return self.shape == other.shape and _alike(self.answer, other.answer) and far


@dataclass(frozen=True, slots=True)
class CompatGroup:
    """Engines that have a fingerprint of their weights in common, and can each restore the group's marker file."""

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
        return marker_name(self.id)

    def fresh_name(self, taken: Collection[str]) -> str:
        """Give the lowest free file name, so that names stay within a pool as large as the most files ever held."""
        return next(name for index in count() if (name := f"milepost-{self.id}-{index}.bin") not in taken)


Probed = tuple[Capabilities, CompatGroup | None]


def marker_name(group: str) -> str:
    return f"milepost-{group}-marker.bin"


def group_id(weights: Weights, founder: str, taken: Collection[str]) -> str:
    """Name a new group. `founder` is unique to one Milepost and one backend, so two never share a file name.

    The name is not random, so that files which a lost catalogue left are overwritten in time.
    """
    model = xxh3_64_hexdigest(repr((weights.shape, [token for token, _ in weights.answer])).encode())[:8]
    ids = (model + xxh3_64_hexdigest(founder.encode(), seed=number)[:8] for number in count())
    return next(each for each in ids if each not in taken)


def _alike(left: Likeliest, right: Likeliest) -> bool:
    return len(left) == len(right) and all(
        mine[0] == theirs[0] and abs(mine[1] - theirs[1]) <= SAME_LOGPROB
        for mine, theirs in zip(left, right, strict=True)
    )


@dataclass(frozen=True, slots=True, eq=False)
class SlotFile:
    """A saved slot: one session's KV cache, with its chain of checkpoints."""

    name: str  # empty until a plan has found it room
    group: str
    entry: Entry  # the conversation, with the checkpoints that the file holds
    size: int  # bytes; an upper bound until the engine has confirmed the file
    tokens: int  # that the engine reports for the file
    trimmable: bool = False  # it serves any prefix; otherwise it resumes at its end or at a checkpoint
    pinned_until: float = 0.0
    hash: str = ""  # of its bytes, where Milepost could read them
    writer: str = ""  # the instance of the engine that saved it
    synced: bool = True  # it has a hash, or its host has had the time to write it to disk
    saved_at: float = 0.0
    stem: bytes = field(init=False)  # the keys that the conversation's next turn starts with

    def __post_init__(self) -> None:
        prompt = self.entry.prompt
        object.__setattr__(self, "stem", prompt.cut(prompt.last_message_end or prompt.tokens).keys)

    @property
    def position(self) -> int:
        return self.entry.prompt.tokens

    @property
    def checkpoints(self) -> list[int]:
        return [checkpoint.position for checkpoint in self.entry.checkpoints]

    def reuse(self, prompt: Prompt, output_reused: bool = False) -> int:
        """Give how many of a prompt's tokens a restore would spare. The engine always prefills the last."""
        common = self.entry.common(prompt, output_reused)
        if self.entry.prompt.keys.startswith(prompt.keys):
            common = min(common, prompt.tokens - 1)
        return min(self.entry.resume(common, ATTENTION if self.trimmable else HYBRID), prompt.tokens - 1)

    def covers(self, entry: Entry) -> int:
        """Give how much of what a slot holds this file has too."""
        if self.entry.prompt.keys == entry.prompt.keys:
            return min(self.entry.length, entry.length)
        return self.reuse(entry.prompt, output_reused=True)


@dataclass(frozen=True, slots=True)
class Tombstone:
    """A dropped file. Engines cannot delete, so it counts against the budget until it is unlinked or overwritten."""

    name: str
    group: str
    size: int

    @property
    def blank(self) -> bool:
        return self.size <= BLANK_BYTES
