"""What the store needs of a mirror."""

from collections.abc import Sequence
from typing import Protocol, TypeGuard

from milepost.cache.entry import Entry, Rewind
from milepost.cache.mirror import Mirror
from milepost.cache.prompt import Prompt


class Slotted(Mirror, Protocol):
    """The mirror of an engine whose slots can be saved. Its offers give `slot` and `leaving`."""

    @property
    def replies_return(self) -> bool: ...

    @property
    def keeps_idle(self) -> bool:
        """An idle slot is known to stay as it was left."""

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """The slots that run nothing, and their contents."""

    def load(self, slot: int, entry: Entry | None) -> None:
        """An idle slot has been restored or scrubbed."""

    def task_started(self) -> None:
        """The engine has started a task since `begin`, and treated the slots that are now idle as it always does."""

    def holding(self, prompt: Prompt) -> Sequence[Entry]:
        """Whatever the engine may still have, in or out of its slots, that starts with the whole prompt."""

    def will_hold(self, prompt: Prompt) -> bool:
        """Whether a request in progress will leave its slot holding just this prompt."""

    def may_load(self, prompt: Prompt, slot: int | None) -> bool:
        """Whether the engine may take an entry out of its host cache for this prompt, sent to that slot."""

    def rewinds_like(self, rewind: Rewind) -> None:
        """The files have shown what kind of model it is."""

    def weighs(self, token_bytes: float) -> None:
        """And how large its state is."""


def is_slotted(mirror: Mirror) -> TypeGuard[Slotted]:
    return hasattr(mirror, "idle")  # checking the whole protocol costs as much as a decision
