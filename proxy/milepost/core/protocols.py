"""The interfaces between the packages, and the values that cross them.

- `Mirror` is an engine's cache, as decisions see it.
- `Store` is the saved slot files, as the scheduler and the ledger see them.
- `SlotDriver` and `SlotFolder` are the I/O by which a plan is carried out.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

from milepost.core.backend_state import BackendState
from milepost.core.entry import Entry, MemoryType
from milepost.core.plan import Plan, Thinned, Transfer
from milepost.core.prefill_speed import DEFAULT_SPEED, PrefillSpeed
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.core.value import value

PROMPT_CACHE = -1  # the place of an entry that is in no slot
WITH_STORE = "with_store"  # a key of `RoutingRequest.engine`: it is the store that asks the mirror

# Returns the chance that a session sends another turn, given the hash of its last message.
ReturnChance = Callable[[int], float]
# Returns the positions of the checkpoints that stay, given all of a file's in ascending order.
Keep = Callable[[Sequence[int]], Collection[int]]


@value()
class SnapshotEntry:
    """A cached entry in a `MirrorSnapshot`, with where the engine keeps it."""

    entry: Entry
    place: int = 0  # in the engine's own terms: a slot, a kind of entry, or PROMPT_CACHE
    model: str = ""  # on an engine with a cache for each model
    peak: int = 0  # the most that it and newer entries have come to, in a cache of unknown size


@value()
class MirrorSnapshot:
    """A mirror's contents as plain values, from which another replica fills its own mirror."""

    entries: tuple[SnapshotEntry, ...] = ()  # least recently used first
    memory_type: MemoryType | None = None  # None until an engine's count has shown it
    output_reused: bool = True  # output comes back in the next prompt as it was generated
    guess: str = ""  # how the server seems to have been started
    capacity: int | None = None  # the size of its cache, where the mirror has had to learn it


@value()
class Capacity:
    """What a backend's cache holds at once, as far as is known."""

    tokens: float = math.inf
    entries: int = 0  # whole prompts, besides those tokens
    tokens_per_entry: float = 0.0  # what an entry's checkpoints take up
    shares_prefixes: bool = True  # a start that several prompts have is kept only once
    pooled: bool = False  # running requests share one context, and fail if they outgrow it together
    empties_idle: bool = False  # the start of a request empties every idle slot


UNBOUNDED = Capacity()


@value()
class CacheKind:
    """The ways in which a backend's cache can fall short of a prompt that it has seen."""

    # The model resumes at any token, so it needs no checkpoint.
    rewinds: bool = False
    # Above 0 for a paged cache, which keeps only whole blocks and evicts them from a prompt's end.
    block: int = 0


class Mirror(Protocol):
    """Milepost's copy of one backend's cache, kept by that engine's own rules."""

    @property
    def capacity(self) -> Capacity:
        """Return what the cache holds at once."""

    @property
    def cache_kind(self) -> CacheKind:
        """Return what is known of where the cache can resume a prompt."""

    @property
    def has_slots(self) -> bool:
        """Tell whether this is a `SlotMirror`."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the ways to serve a request, at least one. Change nothing."""

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow the start of a request that is really being sent, with its candidate's hint."""

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow the end of a request, and learn from the engine's count.

        A ticket from before the last `clear` is ignored.
        """

    def snapshot(self) -> MirrorSnapshot:
        """Return the mirror's contents, for another replica."""

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add a snapshot to what the mirror holds, so that a long one can be restored in parts."""

    def clear(self) -> None:
        """Forget every cached entry and running request."""

    def entries(self) -> Iterable[Entry]:
        """Return the entries that the engine is thought to hold."""


class SlotMirror(Mirror, Protocol):
    """The mirror of an engine with slots, which can follow a plan's steps.

    Its candidates have their `slot` and `leaving` filled in.
    """

    @property
    def output_reused(self) -> bool:
        """Tell whether output comes back in the next prompt as it was generated."""

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the slots that run nothing, with their contents."""

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        """Tell whether a request would be allowed to use an entry that is put in its slot."""

    def load(self, slot: int, entry: Entry | None) -> None:
        """Note that an idle slot has been restored to an entry, or with None, erased."""

    def scrub(self, slot: int) -> None:
        """Note that an idle slot has run a task of one token."""

    def task_started(self) -> None:
        """Note that a task starts now, which affects slots that have fallen idle since `begin`."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Learn what slot files have shown: whether the model can rewind, and its state's size."""


class NullMirror:
    """The mirror of a backend that only other replicas have reached.

    It holds nothing, and ignores every request and every step of a plan.
    """

    output_reused = False
    capacity = UNBOUNDED
    cache_kind = CacheKind()
    has_slots = True

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """Return one candidate, which reuses nothing."""
        return [Candidate()]

    def snapshot(self) -> MirrorSnapshot:
        """Return an empty snapshot."""
        return MirrorSnapshot()

    def _nothing(self, *arguments: Any, **options: Any) -> Any:
        """Do nothing. The result serves both as an empty sequence and as a no."""
        return ()

    begin = finish = restore = clear = entries = _nothing
    idle = may_resume = load = scrub = task_started = calibrate = _nothing


def has_slots(mirror: Mirror) -> TypeGuard[SlotMirror]:
    """Tell whether a mirror is a `SlotMirror`, in a way that the type checker follows."""
    return mirror.has_slots


@value()
class PricingContext:
    """What prices depend on besides the request and the backend, for scheduler and store alike."""

    now: float
    p_return: ReturnChance
    parent: int | None = None  # the key of the session that the request continues
    usual_speed: PrefillSpeed = DEFAULT_SPEED  # for a backend that has not been measured
    # For a backend's name, the chance that its prompt cache drops an entry that is wanted again.
    p_evicted: Callable[[str], float] = lambda _: 1.0

    def prefill_speed(self, backend: BackendState) -> PrefillSpeed:
        """Return the speed at which to price a backend's prefills."""
        return backend.prefill_speed or self.usual_speed


class Store(Protocol):
    """What the scheduler and the ledger need of the checkpoint store."""

    def candidates(
        self, backend: BackendState, request: RoutingRequest, pricing: PricingContext
    ) -> list[Candidate]:
        """List the mirror's candidates, with the saves and restores that help. Change nothing."""

    def plan(
        self,
        backend: BackendState,
        request: RoutingRequest,
        winner: Candidate,
        pricing: PricingContext,
    ) -> Plan | None:
        """Return the steps that must come before the request, if any. Change nothing."""

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
        """Take in a change that concerns only files, and return how many sessions it dropped."""


class StepFailed(Exception):
    """The engine refused a step, or could not be reached. The message never quotes a prompt."""


class Postponed(StepFailed):
    """Space, memory or a lock could not be had just now. Nothing is wrong with the file."""


class Unreachable(StepFailed):
    """The engine gave no answer, so the failure says nothing about the slot or the file."""


class NeverReached(Unreachable):
    """No process was there to take the call."""


class SlotDriver(Protocol):
    """The calls that act on one engine's slots. Every method may raise StepFailed."""

    async def instance(self) -> str:
        """Return a name for the engine's present process, or an empty string if it shows none."""

    async def adapters(self) -> tuple[float, ...]:
        """Return the scale in force of each LoRA adapter that is loaded."""

    async def inspect(self) -> Sequence[int | None]:
        """Return each slot's length, with None where it is busy or not shown.

        The result is empty if the engine shows nothing.
        """

    async def busy_slots(self) -> Collection[int] | None:
        """Return the slots that are running a request, or None if the engine does not show that."""

    async def can_save(self) -> bool:
        """Tell whether the engine has a folder for slot files, without touching a slot."""

    async def save(self, slot: int, name: str) -> Transfer:
        """Have the engine write a slot to the file of this name."""

    async def restore(self, slot: int, name: str) -> Transfer:
        """Have the engine load the file of this name into a slot."""

    async def erase(self, slot: int) -> None:
        """Empty a slot. This needs `Capabilities.erases`."""

    async def scrub(self, slot: int) -> None:
        """Run a task of one token in a slot. This needs `Capabilities.erases`."""


class SlotFolder(Protocol):
    """The engines' folder of slot files, where Milepost can reach it.

    Every method may raise StepFailed.
    """

    async def size(self, name: str) -> int | None:
        """Return a file's size, or None if it is missing."""

    async def hash(self, name: str, instance: str) -> str:
        """Return a file's hash for the engine process `instance`. It is empty if unreadable."""

    async def make_private(self, name: str, like: str) -> None:
        """See that only its owner can read a file that is about to be saved.

        `like` names a file that the same engine has written.
        """

    async def unlink(self, name: str) -> None:
        """Delete a file."""

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        """Drop from a file the checkpoints that `keep` leaves out.

        Return None if the file is left whole, because it is read-only or of another layout.
        """
