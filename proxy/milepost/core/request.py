"""A request as decisions see it, in its four stages: `RoutingRequest`, `Candidate`, `Lease` and `Usage`."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from milepost.core.entry import Entry
from milepost.core.plan import Plan, Progress
from milepost.core.prompt import Prompt
from milepost.core.slot_files import SlotFile
from milepost.core.value import value

# A free slot, room in a KV pool that the slots share, room in the cache, the store's test of a new process, or the
# turn of a model that has to be loaded.
WaitReason = Literal["slot", "kv_pool", "admission", "probe", "model"]

SLOTS = "slots"  # the one key of `RoutingRequest.engine` that the scheduler reads
PAUSE_ID = "(pause)"  # of the steps that Milepost prefills in a user's pause; no client's id has brackets
TICKET_BITS = 32  # the rest of a ticket is its replica's number


@value()
class RoutingRequest:
    """What choosing a backend needs to know of a request. It holds no text."""

    prompt: Prompt
    message_hashes: Sequence[int] = ()  # one for each message, chained, by which its session is recognised
    exact: bool = True  # its positions are the engine's own
    steer: bool = False  # Milepost may add fields to it
    engine: Mapping[str, Any] = field(default_factory=dict)  # from `Engine.read_fields`; opaque to all but that engine
    dialect: str = ""
    model: str = ""
    media: bool = False
    user_starts: Sequence[int] = ()  # where the user's messages start, at which engines may take checkpoints
    side: bool = False  # marked by the client as a title, a summary or the like
    session_label: int | None = None  # a hash of the client's id for the session: a hint, never a key
    max_output: int | None = None  # the client's limit
    arrived: float = 0.0
    primer: int = 0  # the length of this request cut after its tools, if that would leave a checkpoint worth having
    cuts: Sequence[int] = ()  # its plan's, once it has begun; never stored
    isolated: bool = False  # its backends have other tenants too, so it may resume only from its own slot
    # These only explain the decision afterwards.
    id: str = ""
    tenant: str = ""
    traits: Any = None  # the dialect's hashes of its parts
    token_ids: "Callable[[], array[int]] | None" = None  # where they are known; never stored

    @property
    def last_message_hash(self) -> int:
        return self.message_hashes[-1] if self.message_hashes else 0

    @property
    def is_in_pause(self) -> bool:
        """Tell whether it is a step of Milepost's own prefill in a user's pause, and so no client's request."""
        return self.id == PAUSE_ID

    @property
    def tolerance(self) -> int:
        """Give how far a count may be from a prediction and still agree with it: a block, or the estimate's error."""
        return 64 if self.exact else 64 + self.prompt.tokens // 16

    def slots_on(self, n_slots: int | None) -> int:
        """Return how many slots it takes at once, as for several completions. An engine with too few refuses it."""
        slots: int = self.engine.get(SLOTS, 1)
        if n_slots is None or slots > n_slots:
            return 1
        return slots

    def continues(self, entry: Entry | None) -> bool:
        """Tell whether an entry is of this request's session, and does not just have the same system prompt."""
        if entry is None:
            return False
        return entry.common(self.prompt) >= max(entry.prompt.first_turn_end, entry.prompt.system_end + 1)


@value()
class Loss:
    """An entry that a candidate would destroy."""

    entry: Entry
    tokens: int  # that its session would have to prefill again
    cached: bool = False  # the engine's prompt cache should keep it, so `tokens` only prices the risk
    inevitable: bool = False  # any next request would push it out, so it has no price


@value()
class Cost:
    """A candidate's price, in seconds."""

    wait: float = 0.0
    prefill: float = 0.0
    displaced: float = 0.0  # what other sessions are expected to prefill again
    crowding: float = 0.0
    files: float = 0.0  # saving and restoring
    queue_weight: float = 1.0  # what a second of waiting counts for

    @property
    def total(self) -> float:
        return self.wait * self.queue_weight + self.prefill + self.displaced + self.crowding + self.files


@dataclass(slots=True)
class Candidate:
    """One way in which a backend could serve a request. Each decision makes its own, and fills it in by stages."""

    # From the mirror.
    reuse: int = 0
    source: Entry | None = None  # what it resumes from
    losses: tuple[Loss, ...] = ()
    hint: int | None = None  # what to tell the engine, in its own terms, such as a slot
    after: int | None = None  # the ticket of a running request that has to end first
    slot: int | None = None  # where it would run, on an engine whose slots can be saved
    leaving: tuple[tuple[int, Entry], ...] = ()  # the idle slots that would lose their contents, and those contents
    erases: tuple[int, ...] = ()  # of those, the ones that must be emptied to make room in a shared KV pool
    system_prefill: int = 0  # tokens of the system prompt that it prefills although another candidate reuses them
    scrub: int | None = None  # a slot to overwrite first, which makes the engine turn to its prompt cache
    risk: float = 0.0  # above 0 if it resumes from the engine's prompt cache: the chance that the entry is gone
    unknown_slots: bool = False  # the engine picks among slots that may hold more than the mirror knows
    read_back: bool = False  # the mirror wants the slots' lengths once the request has ended
    # From the store.
    restore: SlotFile | None = None
    saves: tuple[tuple[int, SlotFile], ...] = ()  # slots to save first
    file_seconds: float = 0.0
    waits_for: WaitReason | None = None  # None if it can be sent now
    # From the scheduler.
    backend: str = ""
    cost: Cost = Cost()
    load: int = 0  # requests on that backend, or queued for it
    sessions: int = 0  # that the backend has served lately
    choices: int = 1  # backends that could have taken the request; given for the winner alone
    moves: bool = False  # the session's last turn went elsewhere
    plan: Plan | None = None  # worked out for the winner alone; None if there is nothing to do first

    @property
    def ready(self) -> bool:
        return self.waits_for is None


@dataclass(slots=True)
class Lease:
    """A place on a backend, from the decision to the end of the response."""

    ticket: int
    request: RoutingRequest | None  # None for work that takes no slot and leaves nothing cached
    candidate: Candidate
    started: float
    evicts: tuple[int, ...] = ()  # the sessions that are lost to it, by their last message's hash
    displaces: tuple[int, ...] = ()  # and those that only leave their slot
    # The ledger fills in the rest.
    progress: Progress | None = None  # once its plan has ended
    slots: int = 0  # that it takes
    prefill_end: float = 0.0  # expected, with the wait behind earlier prompts
    arrives: float = 0.0  # when the engine should have parsed it
    hold: float = 0.0  # seconds to wait before sending it, so that it overtakes no earlier request
    streamed_events: int = 0  # relayed so far by this replica; llama.cpp sends one for each token

    @classmethod
    def of(cls, ticket: int, request: RoutingRequest | None, candidate: Candidate, now: float) -> "Lease":
        lease = cls(ticket, request, candidate, now)
        if request and (candidate.losses or candidate.leaving):
            # A session loses its own last turn to the next, and that is no eviction.
            own = candidate.source if request.continues(candidate.source) else None
            lost = [loss.entry for loss in candidate.losses if loss.tokens > request.tolerance and not loss.cached]
            lease.evicts = tuple(entry.last_message_hash for entry in lost if entry is not own)
            lease.displaces = tuple(entry.last_message_hash for _, entry in candidate.leaving if entry is not own)
        return lease

    @property
    def replica(self) -> int:
        return self.ticket >> TICKET_BITS


@value()
class Usage:
    """What the engine did with a request. Positions are in the prompt's own tokens."""

    reached: int = 0  # how far it prefilled; 0 if it refused
    output: int = 0
    cached: int | None = None  # None if there is no count, or the mirror must not learn from it
    counted: int | None = None  # the whole prompt, in the engine's tokens
    slot_lengths: Sequence[int | None] = ()  # as read back afterwards; None for a slot that was busy
    reported_cached: int | None = None  # the count, even where the mirror must not learn from it
    inferred: bool = False  # the count comes from timing
    prefilled: int = 0
    prefill_seconds: float | None = None
    output_seconds: float | None = None
    first_token: float | None = None  # seconds from the request's arrival; None if no answer began
    finished: bool = False  # the answer was seen to its end, so what the slot holds is known
