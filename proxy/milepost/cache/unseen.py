"""The mirror of a backend that only other replicas have reached."""

from collections.abc import Sequence

from milepost.cache.contents import Contents
from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Offer, Outcome


class Unseen:
    """Holds nothing. It passes for a slotted mirror, so that the catalogue still follows that backend's saves."""

    replies_return = False

    def offers(self, ask: Ask) -> Sequence[Offer]:
        return [Offer()]

    def entries(self) -> Sequence[Entry]:
        return ()

    def contents(self) -> Contents:
        return Contents()

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return ()

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None: ...

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None: ...

    def clear(self) -> None: ...

    def adopt(self, contents: Contents) -> None: ...

    def load(self, slot: int, entry: Entry | None) -> None: ...

    def task_started(self) -> None: ...

    def scrub(self, slot: int) -> None: ...

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None: ...
