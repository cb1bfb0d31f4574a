"""Recent requests, running sums over all of them, and each session's last turn, against which the next is judged."""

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
from milepost.insight.gain import blind_pick

PERIOD = 10  # seconds
MOST_PERIODS = 360
RECURRING = 2
MOST_RECORDS = 5000
MOST_TURNS = 4096
MOST_WEIGHT = 1_000_000  # blocks and messages, over all the turns
MESSAGE_WEIGHT = 8  # a message's hash and boundary take this many blocks' memory


@value()
class Record:
    id: str
    at: float
    backend: str
    model: str
    dialect: str
    chain: int
    tokens: int
    predicted: int
    cached: int | None  # None if the engine gave no count
    diagnosis: Diagnosis
    inferred: bool = False  # `cached` comes from timing
    first_token: float | None = None  # seconds from arrival
    steps: tuple[str, ...] = ()
    tenant: str = ""
    gain: int = 0  # tokens of prefill that a direct connection would have needed besides; negative if fewer


@dataclass(slots=True)
class Sums:
    requests: int = 0
    counted: int = 0  # prompt tokens of the requests whose reuse the engine reported
    cached: int = 0
    mispredicted: int = 0
    seconds_reused: float = 0.0
    gain: int = 0
    seconds_gained: float = 0.0
    first_tokens: float = 0.0  # seconds, over `timed` requests
    timed: int = 0

    def add(self, record: Record, rate: float | None) -> None:
        self.requests += 1
        self.add_gain(record.gain, rate)
        if record.cached is not None:
            self.counted += record.tokens
            self.cached += record.cached
            self.mispredicted += abs(record.predicted - record.cached)
            self.seconds_reused += record.cached / rate if rate else 0.0
        if record.first_token is not None:
            self.first_tokens += record.first_token
            self.timed += 1

    def add_gain(self, tokens: int, rate: float | None) -> None:
        self.gain += tokens
        if rate:
            self.seconds_gained += tokens / rate


@value()
class Recurrence:
    count: int
    lost: int
    request: str  # the latest
    at: float
    backend: str = ""


@dataclass(slots=True)
class Tally:
    total: Sums = field(default_factory=Sums)
    periods: dict[int, Sums] = field(default_factory=dict)  # by their start
    misses: dict[str, int] = field(default_factory=dict)  # by cause
    recurrences: dict[str, Recurrence] = field(default_factory=dict)  # by the keys of `advice.TITLES`

    def add(self, record: Record, rate: float | None) -> None:
        self.total.add(record, rate)
        self._period(record.at).add(record, rate)
        if cause := record.diagnosis.cause:
            self.misses[cause] = self.misses.get(cause, 0) + 1
            if kind := kind_of(record.diagnosis):
                old = self.recurrences.get(kind, Recurrence(0, 0, "", 0.0))
                self.recurrences[kind] = Recurrence(
                    old.count + 1, old.lost + record.diagnosis.lost, record.id, record.at, record.backend
                )

    def charge(self, tokens: int, rate: float | None, now: float) -> None:
        """Count a prefill of Milepost's own against its gain."""
        self.total.add_gain(-tokens, rate)
        self._period(now).add_gain(-tokens, rate)

    def _period(self, now: float) -> Sums:
        sums = self.periods.setdefault(int(now // PERIOD * PERIOD), Sums())
        if len(self.periods) > MOST_PERIODS:
            del self.periods[min(self.periods)]
        return sums

    @property
    def findings(self) -> dict[str, Recurrence]:
        """Give what has recurred, the costliest first."""
        ranked = sorted(self.recurrences.items(), key=lambda item: -item[1].lost)
        return {kind: recurrence for kind, recurrence in ranked if recurrence.count >= RECURRING}


class History:
    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=MOST_RECORDS)
        self.tally = Tally()
        self.turns: OrderedDict[int, Served] = OrderedDict()  # by their last message's hash
        self.cleared: dict[str, float] = {}  # when each backend last lost its cache
        self._by_first_message: dict[int, int] = {}  # the key of the latest turn that starts so
        self._weight = 0

    def observe(
        self, request: RoutingRequest, chosen: Candidate, usage: Usage, *, state: BackendState, gain: int, now: float
    ) -> None:
        """Find the cause of a request's miss, and make it its session's last turn. `gain` is from steering."""
        prompt, backend, hashes = request.prompt, chosen.backend, request.message_hashes
        failed_restore = usage.cached is None and usage.reported_cached is not None
        cached = 0 if failed_restore else usage.cached

        turn = Served(request.id, backend, now, prompt, hashes, request.traits, request.dialect)
        key = next((key for key in reversed(hashes) if key in self.turns), None)
        last = self._branched_from(turn) if key is None else self._forget(key)
        self.remember(turn)
        reused = chosen.reuse if cached is None else cached
        if chosen.choices > 1:
            gain += _placement_gain(turn, last, unsteered=max(reused - gain, 0), choices=chosen.choices)
        diagnosis = diagnose(
            turn,
            last,
            cache=_cache_kind(state),
            cached=reused,
            predicted=chosen.reuse,
            slack=request.tolerance,
            restarted=last is not None and self.cleared.get(last.backend, 0.0) > last.at,
        )
        record = Record(
            id=request.id,
            at=now,
            backend=backend,
            model=request.model,
            dialect=request.dialect,
            chain=prompt.chain,
            tokens=prompt.tokens,
            predicted=chosen.reuse,
            cached=cached,
            diagnosis=diagnosis,
            inferred=usage.inferred,
            first_token=usage.first_token,
            steps=chosen.plan.step_names if chosen.plan else (),
            tenant=request.tenant,
            gain=gain,
        )
        self.records.append(record)
        self.tally.add(record, state.prefill_rate)

    def observe_pause(self, step: RoutingRequest, usage: Usage, *, state: BackendState, now: float) -> None:
        """Charge a step of the prefill in a user's pause. The next turn earns that back, and is judged against it."""
        self.tally.charge(usage.prefilled, state.prefill_rate, now)
        turn = self.turns.get(step.last_message_hash)
        if turn and usage.finished:
            self.remember(replace(turn, prompt=step.prompt))

    def displace(self, request_id: str, lease: Lease) -> None:
        """Note which sessions a request pushes out, in case they come back."""
        for key in (*lease.displaces, *lease.evicts):
            turn = self.turns.get(key)
            if turn and turn.backend == lease.candidate.backend:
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
        for turn in turns:
            self.remember(copy(turn))
        self.records.extend(records)
        self.cleared.update(cleared)
        self.tally = deepcopy(tally) or self.tally

    def remember(self, turn: Served) -> None:
        if not turn.message_hashes:
            return
        key = turn.message_hashes[-1]
        if key in self.turns:
            self._forget(key)
        self.turns[key], self._by_first_message[turn.message_hashes[0]] = turn, key
        self._weight += _weight(turn)
        while len(self.turns) > MOST_TURNS or (self._weight > MOST_WEIGHT and len(self.turns) > 1):
            self._forget(next(iter(self.turns)))

    def _branched_from(self, turn: Served) -> Served | None:
        """Find the turn that this one branches from. Many open with the same words, so it must share more."""
        last = (
            self.turns.get(self._by_first_message.get(turn.message_hashes[0], 0))
            if len(turn.message_hashes) > 1
            else None
        )
        return last if last and last.message_hashes[1:2] and last.message_hashes[1] == turn.message_hashes[1] else None

    def _forget(self, key: int) -> Served:
        turn = self.turns.pop(key)
        self._weight -= _weight(turn)
        if self._by_first_message.get(turn.message_hashes[0]) == key:
            del self._by_first_message[turn.message_hashes[0]]
        return turn


def _placement_gain(turn: Served, last: Served | None, *, unsteered: int, choices: int) -> int:
    """Give what the chosen backend reuses beyond one picked at random, and note on the turn what that one holds."""
    offered, held = unsteered, last.held_blindly if last else None
    if last and last.backend != turn.backend and not (last.evicted_by or last.displaced_by):  # it left its cache behind
        offered = max(offered, turn.prompt.common(last.prompt))
    blind, turn.held_blindly = blind_pick(turn.prompt, offered, held=held, choices=choices)
    return unsteered - blind


def _cache_kind(state: BackendState) -> CacheKind:
    """Read what a mirror knows of its engine's cache. Only a paged one has a `block`, and some have no model."""
    memory_type = getattr(state.mirror, "memory_type", None)
    rewinds = memory_type is not None and memory_type.current == ATTENTION
    return CacheKind(rewinds, getattr(state.mirror, "block", 0))


def _weight(turn: Served) -> int:
    return len(turn.prompt.ends) + MESSAGE_WEIGHT * len(turn.message_hashes)
