"""The interface of a mirror: Milepost's copy of one backend's cache, kept by that engine's own rules.

`offers` only looks. `begin` and `finish` follow a request that was really sent.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Protocol

from milepost.cache.contents import Contents
from milepost.cache.entry import Entry
from milepost.cache.sighting import Sighting
from milepost.core.prompt import Prompt
from milepost.core.value import value

UNSEEN = Sighting()


@value()
class Ask:
    prompt: Prompt
    last_message_hash: int = 0
    exact: bool = True
    slot: int | None = None  # the client's own choice
    may_hint: bool = False
    use_cache: bool = True
    route: str = ""  # the dialect's name
    model: str = ""
    media: bool = False
    user_last: bool = False  # the last message is the user's
    side: bool = False  # marked by the client as a title, a summary or the like
    steers: bool = False  # Milepost may place checkpoints, and the client has not
    pin: int | None = None  # where a checkpoint is to be pinned (Strata)
    fleeting: bool = False  # it takes no checkpoints and is not kept (Strata)
    requantised: bool = False  # it names its own KV precision (SwiftLM)
    sightings: tuple[Sighting, ...] = ()
    user_starts: Sequence[int] = ()  # where user messages start, at which llama.cpp takes checkpoints
    primer: int = 0  # the length of this request cut after its tools, if that would leave a checkpoint worth having
    isolated: bool = False  # its backends have other tenants too, so it may resume only from its own slot

    def sighting(self, backend: str) -> Sighting:
        for each in self.sightings:
            if each.backend == backend:
                return each
        return UNSEEN

    @property
    def tolerance(self) -> int:
        """How far a count may be from a prediction and still agree with it: a block, or the estimate's error."""
        return 64 if self.exact else 64 + self.prompt.tokens // 16


@value()
class Loss:
    entry: Entry
    tokens: int  # what its conversation would have to read again
    cached: bool = False  # the engine's prompt cache should keep it, so `tokens` only prices the risk


@value()
class Offer:
    """One way that a backend could take a request."""

    reuse: int = 0
    source: Entry | None = None
    losses: tuple[Loss, ...] = ()
    hint: int | None = None  # what to tell the engine, in its own terms: for llama.cpp a slot, for Strata a position
    after: int | None = None  # the ticket of a running request that has to end first
    slot: int | None = None  # where it would run, on an engine whose slots can be saved
    leaving: tuple[tuple[int, Entry], ...] = ()  # the idle slots that would lose their contents, and those contents
    root_gain: int = 0  # tokens of the system prompt that it reads although another offer could reuse them
    scrub: int | None = None  # a slot to overwrite first, which makes llama.cpp turn to its prompt cache
    risk: float = 0.0  # above 0 if it resumes from the engine's prompt cache: the chance that the entry is gone
    unknown_slots: bool = False  # the engine picks among slots that may hold more than the mirror knows
    read_back: bool = False  # the mirror wants the slots' lengths once the request has ended


@value()
class Outcome:
    """What the engine did with a request. Positions are in the prompt's own tokens."""

    reached: int  # how far it read; 0 if it refused
    reply: int = 0
    cached: int | None = None
    counted: int | None = None  # the whole prompt, in the engine's tokens
    slot_lengths: Sequence[int | None] = ()  # as read back afterwards; None for a slot that was busy


class Verdict(StrEnum):
    UNKNOWN = "unknown"  # the backend gave no count
    HIT = "hit"
    MISS = "miss"
    INFERRED_HIT = "inferred_hit"  # from the time to the first token
    INFERRED_MISS = "inferred_miss"

    @classmethod
    def of(cls, cached: int | None, inferred: bool = False) -> "Verdict":
        if inferred and cached is not None:
            return cls.INFERRED_HIT if cached else cls.INFERRED_MISS
        return cls.UNKNOWN if cached is None else cls.HIT if cached else cls.MISS


class Mirror(Protocol):
    def offers(self, ask: Ask) -> Sequence[Offer]:
        """At least one."""

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None: ...

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        """A ticket from before the last `clear` is ignored."""

    def clear(self) -> None: ...

    def entries(self) -> Iterable[Entry]: ...

    def contents(self) -> Contents: ...

    def adopt(self, contents: Contents) -> None: ...
