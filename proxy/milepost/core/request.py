"""A request as decisions see it, in its four stages.

1. A `RoutingRequest` is what the client asks for, without its text.
2. A `Candidate` is one way in which a backend could serve it.
3. A `Lease` is the place that the winning candidate holds while the request runs.
4. A `Usage` is what the engine then did.
"""

from array import array
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from milepost.core.entry import Entry
from milepost.core.plan import Plan, Progress
from milepost.core.prompt import Prompt
from milepost.core.slot_files import SlotFile
from milepost.core.value import value

WaitReason = Literal[
    "slot",  # a free slot
    "kv_pool",  # room in a KV pool that the slots share
    "admission",  # room in the cache
    "probe",  # the store's test of a new process
    "model",  # the turn of a model that has to be loaded
]

SLOTS = "slots"  # the one key of `RoutingRequest.engine` that the scheduler reads
PAUSE_ID = "(pause)"  # of Milepost's own prefills in a user's pause; no client's id has brackets
TICKET_BITS = 32  # that count a replica's leases; the bits above them are the replica's number
BLOCK_TOLERANCE = 64  # tokens; prompts are compared a block at a time
TOKENS_PER_ESTIMATE_ERROR = 16  # an estimated position may be off by one token in this many


class Origin(NamedTuple):
    """Who has sent a request, and what its client says about it."""

    # Its id in logs and in the admin API.
    id: str = ""
    # The name of the tenant that sent it.
    tenant: str = ""
    # Its backends serve other tenants too, so it may resume only from its own tenant's slot.
    isolated: bool = False
    # A hash of the client's own id for the session. It is a hint, and never finds a cached prompt.
    session_label: int | None = None
    # The client has marked it as a title, a summary or the like, so no turn is likely to follow it.
    side: bool = False
    # The name of the program that sent it, as its headers give that.
    client: str = ""
    # Milepost has sent it to itself, for `/admin/warm`.
    warming: bool = False


@value()
class RoutingRequest:
    """What choosing a backend needs to know of a request. It holds no text."""

    # The prompt, as a key for each block of tokens.
    prompt: Prompt
    # A hash for each message, which covers those before it too. Its session is recognised by them.
    message_hashes: Sequence[int] = ()
    # The prompt's positions are in the engine's own tokens. Otherwise they are estimates.
    exact: bool = True
    # Milepost may add fields to the request, as to name a slot.
    steer: bool = False
    # What `Engine.read_fields` found in the body. But for `SLOTS`, only that engine understands it.
    engine: Mapping[str, Any] = field(default_factory=dict)
    # The name of the API that it came in. Empty if its body could not be read.
    dialect: str = ""
    # The model of the pool that serves it.
    model: str = ""
    # It has images or other media, whose tokens Milepost does not know.
    media: bool = False
    # The positions at which the user's messages start. Engines may take checkpoints there.
    user_starts: Sequence[int] = ()
    # The client's limit on output, in tokens.
    max_output: int | None = None
    # When it reached Milepost.
    arrived: float = 0.0
    # The length of the request when cut after its tools, if sending that first would leave a
    # checkpoint worth having. Otherwise 0.
    primer: int = 0
    # Its plan's `cuts`, in the copy that a mirror gets once the plan has begun. Never stored.
    cuts: Sequence[int] = ()
    # Who has sent it.
    origin: Origin = Origin()
    # The dialect's `Traits`: hashes of its system prompt, tools and options, which explain a miss.
    traits: Any = None
    # A function that returns the prompt's token ids, where they are known. Never stored.
    token_ids: "Callable[[], array[int]] | None" = None

    @property
    def last_message_hash(self) -> int:
        """Return the key that its session will have after this turn, or 0 if it has no messages."""
        if not self.message_hashes:
            return 0
        return self.message_hashes[-1]

    @property
    def is_in_pause(self) -> bool:
        """Tell whether it is Milepost's own prefill in a user's pause, and no client's request."""
        return self.origin.id == PAUSE_ID

    @property
    def tolerance(self) -> int:
        """Return by how many tokens an engine's count may differ from a prediction, and agree."""
        if self.exact:
            return BLOCK_TOLERANCE
        return BLOCK_TOLERANCE + self.prompt.tokens // TOKENS_PER_ESTIMATE_ERROR

    def slots_on(self, n_slots: int | None) -> int:
        """Return how many of an engine's slots it takes at once, as for several completions."""
        slots: int = self.engine.get(SLOTS, 1)
        if n_slots is None or slots > n_slots:  # an engine with too few refuses it at once
            return 1
        return slots

    def latest_hash_in(self, known: Container[int]) -> int | None:
        """Return the last of its message hashes that is `known`, or None if none is.

        Where turns are kept by their last message's hash, this finds the one that it follows.
        """
        for message_hash in reversed(self.message_hashes):
            if message_hash in known:
                return message_hash
        return None

    def continues(self, entry: Entry | None) -> bool:
        """Tell whether a cached entry is of this request's session.

        They must share the entry's whole first turn. The same system prompt is not enough.
        """
        if entry is None:
            return False
        needed = max(entry.prompt.first_turn_end, entry.prompt.system_end + 1)
        return entry.common(self.prompt) >= needed


@value()
class Loss:
    """A cached entry that a candidate would destroy."""

    entry: Entry
    tokens: int  # that its session would have to prefill again
    cached: bool = False  # the engine's prompt cache should keep it, so `tokens` prices only a risk
    inevitable: bool = False  # any next request would push it out, so it has no price


@value()
class Cost:
    """A candidate's price, in seconds."""

    wait: float = 0.0  # until its prefill can start
    prefill: float = 0.0  # of the tokens that it does not reuse
    displaced: float = 0.0  # what other sessions are expected to prefill again
    crowding: float = 0.0  # what a session that is new to a full backend costs those that are there
    files: float = 0.0  # saving, restoring and scrubbing
    queue_weight: float = 1.0  # what a second of waiting counts for

    @property
    def total(self) -> float:
        """Return the sum by which candidates are ranked."""
        weighted_wait = self.wait * self.queue_weight
        return weighted_wait + self.prefill + self.displaced + self.crowding + self.files


class Clearing(NamedTuple):
    """The slots that must be cleared before a request, on an engine that has slots."""

    erases: tuple[int, ...] = ()  # idle ones to empty, which makes room in a shared KV pool
    scrub: int | None = None  # one to overwrite, which makes the engine turn to its prompt cache


class Doubt(NamedTuple):
    """What a mirror cannot be sure of in a candidate."""

    # If it resumes from the engine's prompt cache, the chance that the entry is gone. Otherwise 0.
    risk: float = 0.0
    # The engine picks among slots that may hold more than the mirror knows.
    unknown_slots: bool = False
    # The mirror is unsure where it will run, and wants the slots' lengths once it has ended.
    read_back: bool = False
    # It takes whichever busy slot is free first, into which the engine loads its conversation
    # unaided. So it could as well wait in the engine's own queue.
    any_slot: bool = False


class FileWork(NamedTuple):
    """The saves and the restore that come before a request."""

    # The file to load into the candidate's slot. Its `reuse` and `source` are then that file's.
    restore: SlotFile | None = None
    # The slots to save first, each with the file that it would make.
    saves: tuple[tuple[int, SlotFile], ...] = ()
    # The time for those saves and that restore. It includes the price of `Doubt.risk`.
    seconds: float = 0.0


class Ranking(NamedTuple):
    """How a candidate stands among the others. The first three fields break ties in price."""

    load: int = 0  # the requests that run on the backend, or are queued for it
    moves: bool = False  # the session's last turn went to another backend, or the session is new
    sessions: int = 0  # that the backend has served lately
    choices: int = 1  # the backends that could have taken the request; set on the winner alone


@dataclass(slots=True)
class Candidate:
    """One way in which a backend could serve a request.

    Each decision makes its own candidates, and fills them in by three stages. The mirror says what
    the engine would do, the store adds saves and restores, and the scheduler sets the price.
    """

    # --- From the mirror. ---
    # The tokens of the prompt that the engine would not have to prefill.
    reuse: int = 0
    # The cached entry that it resumes from.
    source: Entry | None = None
    # The cached entries that it would destroy.
    losses: tuple[Loss, ...] = ()
    # What to tell the engine, in its own terms, such as a slot. With None the engine chooses.
    hint: int | None = None
    # The ticket of a running request that has to end first.
    after: int | None = None
    # Where it would run, named or not, on an engine whose slots can be saved.
    slot: int | None = None
    # The idle slots that would lose their contents, each with those contents.
    leaving: tuple[tuple[int, Entry], ...] = ()
    # The slots to erase or to scrub first.
    clearing: Clearing = Clearing()
    # The tokens of the system prompt that it prefills although another candidate reuses them.
    system_prefill: int = 0
    # How far all of that is a guess.
    doubt: Doubt = Doubt()

    # --- From the store. ---
    # Its saves and its restore.
    files: FileWork = FileWork()
    # Why it cannot be sent now, or None if it can. The scheduler adds its own reasons.
    waits_for: WaitReason | None = None

    # --- From the scheduler. ---
    # The backend's name.
    backend: str = ""
    # Its price.
    cost: Cost = Cost()
    # How it stands among the others.
    ranking: Ranking = Ranking()
    # The steps that come before the request, if any. It is worked out for the winner alone.
    plan: Plan | None = None

    @property
    def ready(self) -> bool:
        """Tell whether the request could be sent this way now."""
        return self.waits_for is None


@dataclass(slots=True)
class Lease:
    """A place on a backend, from the decision to the end of the response."""

    ticket: int  # names the lease, among those of all replicas
    request: RoutingRequest | None  # None for work that takes no slot and leaves nothing cached
    candidate: Candidate  # the winner
    started: float
    evicts: tuple[int, ...] = ()  # the sessions that are lost to it, by their last message's hash
    displaces: tuple[int, ...] = ()  # the sessions that leave their slot for it, lost or not
    # The rest is filled in once the lease has begun.
    progress: Progress | None = None  # what its plan did, once that has ended
    slots: int = 0  # that it takes
    prefill_end: float = 0.0  # when its prefill should end, with the wait behind earlier prompts
    arrives: float = 0.0  # when the engine should have parsed it
    hold: float = 0.0  # seconds to wait before sending it, so that it overtakes no earlier request
    streamed_events: int = 0  # relayed so far by this replica; llama.cpp sends one for each token

    @classmethod
    def of(
        cls, ticket: int, request: RoutingRequest | None, candidate: Candidate, now: float
    ) -> "Lease":
        """Make the lease for a winning candidate, with the other sessions that it pushes out."""
        lease = cls(ticket, request, candidate, now)
        if request is None or not (candidate.losses or candidate.leaving):
            return lease

        # A session loses its own last turn to the next, and that is no eviction.
        own = None
        if request.continues(candidate.source):
            own = candidate.source
        lost = [
            loss.entry
            for loss in candidate.losses
            if loss.tokens > request.tolerance and not loss.cached
        ]
        lease.evicts = tuple(entry.last_message_hash for entry in lost if entry is not own)
        lease.displaces = tuple(
            entry.last_message_hash for _, entry in candidate.leaving if entry is not own
        )
        return lease

    @property
    def replica(self) -> int:
        """Return the number of the replica that holds the lease."""
        return self.ticket >> TICKET_BITS


@value()
class Usage:
    """What the engine did with a request. Positions are in the prompt's own tokens."""

    reached: int = 0  # the position up to which it prefilled; 0 if it refused
    output: int = 0  # tokens that it generated
    cached: int | None = None  # tokens reused; None with no count that the mirror may learn from
    counted: int | None = None  # the whole prompt, in the engine's tokens
    slot_lengths: Sequence[int | None] = ()  # as read back afterwards; None for a busy slot
    reported_cached: int | None = None  # tokens reused, even where the mirror must not learn it
    inferred: bool = False  # the count of reused tokens comes from timing
    prefilled: int = 0  # tokens that it had to compute
    prefill_seconds: float | None = None
    output_seconds: float | None = None
    first_token: float | None = None  # seconds from the request's arrival; None if no answer began
    finished: bool = False  # the answer was seen to its end, so what the slot holds is known
