"""The mirror of an engine that runs each request in a slot."""

from collections.abc import Sequence
from typing import Protocol, TypeGuard

from milepost.cache.entry import Entry
from milepost.cache.mirror import Mirror


class SlotMirror(Mirror, Protocol):
    """A mirror that can follow a plan's steps. Its offers give `slot` and `leaving`."""

    @property
    def replies_return(self) -> bool:
        """Whether replies come back in the next prompt as they were generated."""

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the slots that run nothing, with their contents."""

    def load(self, slot: int, entry: Entry | None) -> None:
        """Note that an idle slot has been restored or erased."""

    def scrub(self, slot: int) -> None:
        """Note that an idle slot has run a task of one token."""

    def task_started(self) -> None:
        """Note that a task starts now, which affects the slots that have fallen idle since `begin`."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Take what slot files have shown of the model: whether it can rewind, and how large its state is."""


def has_slots(mirror: Mirror) -> TypeGuard[SlotMirror]:
    return hasattr(mirror, "idle")  # checking the whole protocol costs as much as a decision
