"""The mirror of a backend that only other replicas have reached."""

from collections.abc import Sequence

from milepost.cache.contents import Contents
from milepost.cache.entry import Entry, Rewind
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.cache.prompt import Prompt


class Unseen:
    """Holds nothing. It passes for a slotted mirror, so that the catalogue still follows that backend's saves."""

    replies_return = False
    keeps_idle = False

    def offers(self, ask: Ask) -> Sequence[Offer]:
        return [Offer()]

    def entries(self) -> Sequence[Entry]:
        return ()

    def contents(self) -> Contents:
        return Contents()

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return ()

    def holding(self, prompt: Prompt) -> Sequence[Entry]:
        return ()

    def will_hold(self, prompt: Prompt) -> bool:
        return False

    def may_load(self, prompt: Prompt, slot: int | None) -> bool:
        return False

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None: ...

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None: ...

    def clear(self) -> None: ...

    def adopt(self, contents: Contents) -> None: ...

    def load(self, slot: int, entry: Entry | None) -> None: ...

    def task_started(self) -> None: ...

    def rewinds_like(self, rewind: Rewind) -> None: ...

    def weighs(self, token_bytes: float) -> None: ...
