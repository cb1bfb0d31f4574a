"""What has been served: the latest requests, running sums over all, and each session's last turn.

A session's last turn is what its next is compared with, to find the cause of a miss.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace

from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.core.value import value
from milepost.insight.advice import kind_of
from milepost.insight.causes import CacheKind, Diagnosis, Served, diagnose
from milepost.insight.gain import placement_gain

PERIOD_SECONDS = 10  # that each point of the timeline sums up
MAX_PERIODS = 360
RECURRING = 2  # misses of one kind that make a finding
MAX_RECORDS = 5000
MAX_TURNS = 4096
MAX_WEIGHT = 1_000_000  # the memory of all the turns, counted in blocks of their prompts
MESSAGE_WEIGHT = 8  # a message's hash and boundary take this many blocks' memory


@value()
class Record:
    """One served request, as the admin API lists it."""

    id: str
    at: float  # when it ended
    backend: str
    model: str
    dialect: str
    chain: int  # names its conversation
    tokens: int  # in its prompt
    predicted: int  # tokens that Milepost expected the engine to reuse
    cached: int | None  # tokens that the engine did reuse; None if it gave no count
    diagnosis: Diagnosis
    inferred: bool = False  # `cached` comes from timing
    first_token: float | None = None  # seconds from arrival
    steps: tuple[str, ...] = ()  # the names of its plan's steps
    tenant: str = ""
    gain: int = 0  # tokens of prefill that a direct connection would have added; may be negative


@dataclass(slots=True)
class Sums:
    """Running sums over some requests."""

    requests: int = 0
    counted: int = 0  # prompt tokens of the requests whose reuse the engine reported
    cached: int = 0  # of those tokens, the reused ones
    mispredicted: int = 0  # tokens by which predictions were off, either way
    seconds_reused: float = 0.0  # that prefilling `cached` would have taken
    gain: int = 0  # tokens
    seconds_gained: float = 0.0  # that prefilling `gain` would have taken
    first_tokens: float = 0.0  # seconds to the first token, summed over the `timed` requests
    timed: int = 0

    def add(self, record: Record, rate: float | None) -> None:
        """Count a request. `rate` is its backend's prefill rate, if that is known."""
        self.requests += 1
        self.add_gain(record.gain, rate)
        if record.cached is not None:
            self.counted += record.tokens
            self.cached += record.cached
            self.mispredicted += abs(record.predicted - record.cached)
            if rate:
                self.seconds_reused += record.cached / rate
        if record.first_token is not None:
            self.first_tokens += record.first_token
            self.timed += 1

    def add_gain(self, tokens: int, rate: float | None) -> None:
        """Count tokens of prefill that were spared, or with a negative number, added."""
        self.gain += tokens
        if rate:
            self.seconds_gained += tokens / rate


@value()
class Recurrence:
    """The misses of one kind: their number, their lost tokens, and the latest of them."""

    count: int
    lost: int
    request: str
    at: float
    backend: str = ""


@dataclass(slots=True)
class Tally:
    """The sums over all requests and over each recent period, and the counts of misses."""

    total: Sums = field(default_factory=Sums)
    periods: dict[int, Sums] = field(default_factory=dict)  # by their start
    misses: dict[str, int] = field(default_factory=dict)  # by cause
    recurrences: dict[str, Recurrence] = field(default_factory=dict)  # by `advice.kind_of`

    def add(self, record: Record, rate: float | None) -> None:
        """Count a request. `rate` is its backend's prefill rate, if that is known."""
        self.total.add(record, rate)
        self._period(record.at).add(record, rate)
        if cause := record.diagnosis.cause:
            self.misses[cause] = self.misses.get(cause, 0) + 1
            if kind := kind_of(record.diagnosis):
                self._add_recurrence(kind, record)

    def charge(self, tokens: int, rate: float | None, now: float) -> None:
        """Count a prefill of Milepost's own against its gain."""
        self.total.add_gain(-tokens, rate)
        self._period(now).add_gain(-tokens, rate)

    @property
    def findings(self) -> dict[str, Recurrence]:
        """Return the kinds of miss that have recurred, the costliest first."""
        ranked = sorted(self.recurrences.items(), key=lambda item: -item[1].lost)
        return {kind: recurrence for kind, recurrence in ranked if recurrence.count >= RECURRING}

    def _add_recurrence(self, kind: str, record: Record) -> None:
        count = 1
        lost = record.diagnosis.lost
        if earlier := self.recurrences.get(kind):
            count += earlier.count
            lost += earlier.lost
        self.recurrences[kind] = Recurrence(count, lost, record.id, record.at, record.backend)

    def _period(self, now: float) -> Sums:
        """Return the sums of the period that includes `now`. A new one may push out the oldest."""
        start = int(now // PERIOD_SECONDS * PERIOD_SECONDS)
        sums = self.periods.setdefault(start, Sums())
        if len(self.periods) > MAX_PERIODS:
            del self.periods[min(self.periods)]
        return sums


class History:
    """Judges each served request against its session's last turn, and keeps the results."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self.tally = Tally()
        # The sessions' last turns, the oldest first. A turn's key is its last message's hash.
        self.turns: OrderedDict[int, Served] = OrderedDict()
        self.cleared: dict[str, float] = {}  # when each backend last lost its cache
        self._by_first_message: dict[int, int] = {}  # the key of the latest turn that starts so
        self._weight = 0  # of all the turns

    def observe(
        self,
        request: RoutingRequest,
        chosen: Candidate,
        usage: Usage,
        *,
        state: BackendState,
        gain: int,
        now: float,
    ) -> None:
        """Record a served request with the cause of its miss, and make it its session's last turn.

        `gain` is what steering its backend gained. The gain from choosing that backend is added.
        """
        prompt = request.prompt
        hashes = request.message_hashes
        turn = Served(
            request.origin.id, chosen.backend, now, prompt, hashes, request.traits, request.dialect
        )
        parent = request.latest_hash_in(self.turns)
        if parent is None:
            last = self._branched_from(turn)
        else:
            last = self._forget(parent)
        self.remember(turn)

        cached = usage.cached
        restore_failed = usage.cached is None and usage.reported_cached is not None
        if restore_failed:
            cached = 0
        reused = chosen.reuse  # with no count, the prediction stands
        if cached is not None:
            reused = cached

        if chosen.ranking.choices > 1:
            unsteered = max(reused - gain, 0)
            gain += placement_gain(turn, last, unsteered=unsteered, choices=chosen.ranking.choices)
        diagnosis = diagnose(
            turn,
            last,
            cache=_cache_kind(state),
            cached=reused,
            predicted=chosen.reuse,
            slack=request.tolerance,
            restarted=last is not None and self.cleared.get(last.backend, 0.0) > last.at,
        )
        steps: tuple[str, ...] = ()
        if chosen.plan:
            steps = chosen.plan.step_names
        record = Record(
            id=request.origin.id,
            at=now,
            backend=chosen.backend,
            model=request.model,
            dialect=request.dialect,
            chain=prompt.chain,
            tokens=prompt.tokens,
            predicted=chosen.reuse,
            cached=cached,
            diagnosis=diagnosis,
            inferred=usage.inferred,
            first_token=usage.first_token,
            steps=steps,
            tenant=request.origin.tenant,
            gain=gain,
        )
        self.records.append(record)
        self.tally.add(record, state.prefill_rate)

    def observe_pause(
        self, step: RoutingRequest, usage: Usage, *, state: BackendState, now: float
    ) -> None:
        """Count a step of Milepost's own prefill in a user's pause against the gain.

        The session's next turn earns that back, and is compared with the step's prompt.
        """
        self.tally.charge(usage.prefilled, state.prefill_rate, now)
        turn = self.turns.get(step.last_message_hash)
        if turn and usage.finished:
            self.remember(replace(turn, prompt=step.prompt))

    def displace(self, request_id: str, lease: Lease) -> None:
        """Note which sessions a request pushes out, in case they come back."""
        for key in (*lease.displaces, *lease.evicts):
            turn = self.turns.get(key)
            if turn is None or turn.backend != lease.candidate.backend:
                continue
            if key in lease.evicts:
                turn.evicted_by = request_id
            else:
                turn.displaced_by = request_id

    def restore(
        self,
        turns: Iterable[Served],
        records: Iterable[Record],
        tally: Tally | None,
        cleared: Iterable[tuple[str, float]],
    ) -> None:
        """Add part of another replica's history. Its tally, if it has one, replaces ours."""
        for turn in turns:
            self.remember(copy(turn))
        self.records.extend(records)
        self.cleared.update(cleared)
        if tally is not None:
            self.tally = deepcopy(tally)

    def remember(self, turn: Served) -> None:
        """Keep a turn as its session's last, and forget the oldest turns if there are too many."""
        if not turn.message_hashes:
            return
        key = turn.message_hashes[-1]
        if key in self.turns:
            self._forget(key)
        self.turns[key] = turn
        self._by_first_message[turn.message_hashes[0]] = key
        self._weight += _weight(turn)
        while self._is_overfull():
            self._forget(next(iter(self.turns)))

    def _is_overfull(self) -> bool:
        """Tell whether a turn must go. The latest one stays, however much it weighs."""
        if len(self.turns) > MAX_TURNS:
            return True
        return self._weight > MAX_WEIGHT and len(self.turns) > 1

    def _branched_from(self, turn: Served) -> Served | None:
        """Find the last turn of a session whose history this turn has edited or cut short.

        Many sessions open with the same words, so the two must share their second message too.
        """
        hashes = turn.message_hashes
        if len(hashes) < 2:
            return None
        last = self.turns.get(self._by_first_message.get(hashes[0], 0))
        if last is None or len(last.message_hashes) < 2:
            return None
        if last.message_hashes[1] != hashes[1]:
            return None
        return last

    def _forget(self, key: int) -> Served:
        turn = self.turns.pop(key)
        self._weight -= _weight(turn)
        first_message = turn.message_hashes[0]
        if self._by_first_message.get(first_message) == key:
            del self._by_first_message[first_message]
        return turn


def _cache_kind(state: BackendState) -> CacheKind:
    """Return what a backend's mirror knows of its engine's cache.

    Only the mirror of a paged cache has a `block`, and some mirrors have no `memory_type`.
    """
    memory_type = getattr(state.mirror, "memory_type", None)
    rewinds = memory_type is not None and memory_type.current == ATTENTION
    return CacheKind(rewinds, getattr(state.mirror, "block", 0))


def _weight(turn: Served) -> int:
    """Return the memory that a turn takes, counted in blocks."""
    return len(turn.prompt.ends) + MESSAGE_WEIGHT * len(turn.message_hashes)
