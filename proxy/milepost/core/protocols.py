"""The seams of the proxy: `Mirror` for an engine's cache, `Store` for slot files, and `SlotDriver` for slots."""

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
WITH_STORE = "with_store"  # a key of `RoutingRequest.engine`, which tells a mirror that the store is asking

ReturnChance = Callable[[int], float]  # that a session sends another turn, by its last message's hash
Keep = Callable[[Sequence[int]], Collection[int]]  # from a file's checkpoints, ascending, to those that stay


@value()
class SnapshotEntry:
    entry: Entry
    place: int = 0  # in the engine's own terms: a slot, a kind of entry, or PROMPT_CACHE
    model: str = ""  # on an engine with a cache for each
    peak: int = 0  # the most that it and newer entries have come to, in a prompt cache of unknown size


@value()
class MirrorSnapshot:
    """A mirror's contents as plain values, from which another replica's mirror of the same backend is filled."""

    entries: tuple[SnapshotEntry, ...] = ()  # least recently used first
    memory_type: MemoryType | None = None  # None until a count has shown it
    output_reused: bool = True
    guess: str = ""  # how the server seems to have been started
    capacity: int | None = None


@value()
class Capacity:
    """What a cache holds at once, as far as is known."""

    tokens: float = math.inf
    entries: int = 0  # whole prompts, besides those tokens
    tokens_per_entry: float = 0.0  # what an entry's checkpoints take up
    shares_prefixes: bool = True
    pooled: bool = False  # the running requests share one context, and fail if they outgrow it together
    empties_idle: bool = False  # the start of a request empties every idle slot


UNBOUNDED = Capacity()


class Mirror(Protocol):
    """Milepost's copy of one backend's cache, kept by that engine's own rules."""

    @property
    def capacity(self) -> Capacity: ...

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the ways to serve a request, at least one. Changes nothing."""

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is really being sent."""

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow its end, and learn from the engine's count. A ticket from before the last `clear` is ignored."""

    def snapshot(self) -> MirrorSnapshot: ...

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add a snapshot to what the mirror holds, so that a long one can be restored in parts."""

    def clear(self) -> None: ...

    def entries(self) -> Iterable[Entry]: ...


class SlotMirror(Mirror, Protocol):
    """The mirror of an engine with slots, which can follow a plan's steps. Its candidates give `slot` and `leaving`."""

    @property
    def output_reused(self) -> bool:
        """Tell whether output comes back in the next prompt as it was generated."""

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the slots that run nothing, with their contents."""

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        """Tell whether a request would be allowed to use an entry that is put in its slot."""

    def load(self, slot: int, entry: Entry | None) -> None:
        """Note that an idle slot has been restored or erased."""

    def scrub(self, slot: int) -> None:
        """Note that an idle slot has run a task of one token."""

    def task_started(self) -> None:
        """Note that a task starts now, which affects the slots that have fallen idle since `begin`."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Take what slot files have shown of the model: whether it can rewind, and how large its state is."""


class NullMirror:
    """The mirror of a backend that only other replicas have reached. It holds nothing, and follows any plan."""

    output_reused = False
    capacity = UNBOUNDED

    def match(self, request: RoutingRequest) -> list[Candidate]:
        return [Candidate()]

    def snapshot(self) -> MirrorSnapshot:
        return MirrorSnapshot()

    def _nothing(self, *arguments: Any, **options: Any) -> Any:
        return ()

    begin = finish = restore = clear = entries = _nothing
    idle = may_resume = load = scrub = task_started = calibrate = _nothing


def has_slots(mirror: Mirror) -> TypeGuard[SlotMirror]:
    return hasattr(mirror, "idle")  # checking the whole protocol costs as much as a decision


@value()
class Outlook:
    """What the scheduler knows that the store needs for its prices."""

    now: float
    p_return: ReturnChance
    parent: int | None = None  # the session that the request continues
    usual_speed: PrefillSpeed = DEFAULT_SPEED  # for a backend that has not been measured

    def prefill_speed(self, backend: BackendState) -> PrefillSpeed:
        return backend.prefill_speed or self.usual_speed


class Store(Protocol):
    """What the scheduler and the ledger need of the checkpoint store."""

    def candidates(self, backend: BackendState, request: RoutingRequest, outlook: Outlook) -> list[Candidate]:
        """List the mirror's candidates, with the saves and restores that would improve them. Changes nothing."""

    def plan(self, backend: BackendState, request: RoutingRequest, winner: Candidate, outlook: Outlook) -> Plan | None:
        """Give the steps that must come before the request. Changes nothing."""

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
        """Take in a change that concerns only files, and return how many sessions it dropped."""


class StepFailed(Exception):
    """The engine refused a step, or could not be reached. The message never quotes a prompt."""


class Unreachable(StepFailed):
    """The engine gave no answer, so the failure says nothing about the slot or the file."""


class NeverReached(Unreachable):
    """No process was there to take the call."""


class SlotDriver(Protocol):
    """One engine's slots. Every method may raise StepFailed."""

    async def instance(self) -> str:
        """Name the engine's process at this moment, or give an empty string if it does not show that."""

    async def adapters(self) -> tuple[float, ...]:
        """Give the scale in force of each LoRA adapter that is loaded."""

    async def inspect(self) -> Sequence[int | None]:
        """Give each slot's length, with None where it is busy or not shown. Empty if the engine shows nothing."""

    async def busy_slots(self) -> Collection[int] | None:
        """Return the slots that are running a request, or None if the engine does not show that."""

    async def can_save(self) -> bool:
        """Tell whether the engine has a folder for slot files, without touching a slot."""

    async def save(self, slot: int, name: str) -> Transfer: ...

    async def restore(self, slot: int, name: str) -> Transfer: ...

    async def erase(self, slot: int) -> None:
        """Empty a slot. Needs `Capabilities.erases`."""

    async def scrub(self, slot: int) -> None:
        """Run a task of one token in a slot. Needs `Capabilities.erases`."""


class SlotFolder(Protocol):
    """The engines' folder, where Milepost can reach it. Every method may raise StepFailed."""

    async def size(self, name: str) -> int | None:
        """Give a file's size, or None if it is missing."""

    async def hash(self, name: str, instance: str) -> str:
        """Hash a file for the engine process `instance`. Empty if Milepost may not read it."""

    async def make_private(self, name: str, like: str) -> None:
        """See that only its owner can read a file that is about to be saved. The same engine wrote `like`."""

    async def unlink(self, name: str) -> None: ...

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a file. None if it is left whole, because it is read-only or of another layout."""
