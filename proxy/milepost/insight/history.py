"""What has been served: the latest requests, running sums over all, and the conversations."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.core.value import value
from milepost.insight.advice import kind_of
from milepost.insight.causes import Diagnosis, Events, Served, diagnose, diagnose_first
from milepost.insight.conversations import Conversation, Conversations
from milepost.insight.findings import RECURRING, Recurrence
from milepost.insight.gain import Gain, placement_gain
from milepost.insight.timings import LongPrefills, StoreWork, seconds_between
from milepost.insight.turns import Turns

PERIOD_SECONDS = 10  # that each point of the timeline sums up
MAX_PERIODS = 360
MAX_RECORDS = 5000


class NetGain(NamedTuple):
    """What one request has gained over a direct connection. Either figure may be negative."""

    tokens: int = 0  # of prefill
    seconds: float = 0.0  # of waiting, its own and that of the requests behind it


@value()
class Record:
    """One served request, as the admin API lists it."""

    id: str
    at: float  # when it ended
    backend: str
    model: str
    dialect: str
    chain: int  # the id of its conversation
    tokens: int  # in its prompt
    predicted: int  # tokens that Milepost expected the engine to reuse
    cached: int | None  # tokens that the engine did reuse; None if it gave no count
    diagnosis: Diagnosis
    inferred: bool = False  # `cached` comes from timing
    first_token: float | None = None  # seconds from arrival
    steps: tuple[str, ...] = ()  # the names of its plan's steps
    tenant: str = ""
    gain: NetGain = NetGain()
    client: str = ""


@dataclass(slots=True)
class Sums:
    """Running sums over some requests."""

    requests: int = 0
    counted: int = 0  # prompt tokens of the requests whose reuse the engine reported
    cached: int = 0  # of those tokens, the reused ones
    mispredicted: int = 0  # tokens by which predictions were off, either way
    seconds_reused: float = 0.0  # that prefilling `cached` would have taken
    gain: int = 0  # tokens
    seconds_gained: float = 0.0  # of waiting for first tokens, net of Milepost's own work
    first_tokens: float = 0.0  # seconds to the first token, summed over the `timed` requests
    timed: int = 0

    def add(self, record: Record, rate: float | None) -> None:
        """Count a request. `rate` is its backend's prefill rate, if that is known."""
        self.requests += 1
        self.gain += record.gain.tokens
        self.seconds_gained += record.gain.seconds
        if record.cached is not None:
            self.counted += record.tokens
            self.cached += record.cached
            self.mispredicted += abs(record.predicted - record.cached)
            if rate:
                self.seconds_reused += record.cached / rate
        if record.first_token is not None:
            self.first_tokens += record.first_token
            self.timed += 1


@value()
class Total:
    """What Milepost has spared since some moment, over any number of restarts."""

    seconds: float = 0.0
    tokens: int = 0
    requests: int = 0
    since: float | None = None  # when the first of them ended


@dataclass(slots=True)
class Tally:
    """The sums over all requests and over each recent period, and the counts of misses."""

    total: Sums = field(default_factory=Sums)
    periods: dict[int, Sums] = field(default_factory=dict)  # by their start
    misses: dict[str, int] = field(default_factory=dict)  # by cause
    recurrences: dict[str, Recurrence] = field(default_factory=dict)  # by `advice.kind_of`
    since: float | None = None  # when the first request ended

    def add(self, record: Record, rate: float | None) -> None:
        """Count a request. `rate` is its backend's prefill rate, if that is known."""
        if self.since is None:
            self.since = record.at
        self.total.add(record, rate)
        self._period(record.at).add(record, rate)
        if cause := record.diagnosis.cause:
            self.misses[cause] = self.misses.get(cause, 0) + 1
        if kind := kind_of(record.diagnosis):
            self._add_recurrence(kind, record)
        elif self.recurrences and not record.diagnosis.lost:
            self._add_hit(record)

    def charge(self, tokens: int, now: float) -> None:
        """Count a prefill of Milepost's own against its gain. Nobody waits for it."""
        self.total.gain -= tokens
        self._period(now).gain -= tokens

    def findings(self, now: float) -> dict[str, Recurrence]:
        """Return the kinds of miss that keep recurring, the costliest first."""
        ranked = sorted(self.recurrences.items(), key=lambda item: -item[1].lost)
        return {
            kind: recurrence
            for kind, recurrence in ranked
            if recurrence.count >= RECURRING and not recurrence.is_over(now)
        }

    def _add_recurrence(self, kind: str, record: Record) -> None:
        diagnosis = record.diagnosis
        latest = Recurrence(
            1, diagnosis.lost, record.id, record.at, record.backend, record.client, diagnosis.detail
        )
        earlier = self.recurrences.get(kind)
        if earlier and not earlier.is_over(record.at):
            latest.follow(earlier)
        self.recurrences[kind] = latest

    def _add_hit(self, record: Record) -> None:
        """Count a request that lost nothing, as a sign that its client has been mended."""
        for recurrence in self.recurrences.values():
            if recurrence.client == record.client:
                recurrence.hits += 1

    def _period(self, now: float) -> Sums:
        """Return the sums of the period that includes `now`. A new one may push out the oldest."""
        start = int(now // PERIOD_SECONDS * PERIOD_SECONDS)
        sums = self.periods.setdefault(start, Sums())
        if len(self.periods) > MAX_PERIODS:
            del self.periods[min(self.periods)]
        return sums


class History:
    """Judges each served request against its session's last turn, and keeps the results.

    `is_drained` tells whether an operator has taken a backend out of service.
    """

    def __init__(self, is_drained: Callable[[str], bool]) -> None:
        self.records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self.tally = Tally()
        self.earlier = Total()  # what was spared before this start
        self.turns = Turns()
        self.conversations = Conversations()
        self.forgotten = 0  # how often an operator has deleted a conversation
        self.prefills = LongPrefills()
        self.store_work = StoreWork()
        self.cleared: dict[str, float] = {}  # when each backend last lost its cache
        self._is_drained = is_drained

    @property
    def total(self) -> Total:
        """Return what has been spared, before this start and since."""
        earlier = self.earlier
        sums = self.tally.total
        return Total(
            earlier.seconds + sums.seconds_gained,
            earlier.tokens + sums.gain,
            earlier.requests + sums.requests,
            earlier.since or self.tally.since,
        )

    def prefill_speed(self, state: BackendState, model: str) -> PrefillSpeed | None:
        """Return how fast a backend prefills a long prompt, as timed before a restart too."""
        return self.prefills.speed(state, model) or state.prefill_speed

    def observe(
        self,
        request: RoutingRequest,
        chosen: Candidate,
        usage: Usage,
        *,
        state: BackendState,
        gain: Gain,
        now: float,
    ) -> None:
        """Record a served request with the cause of its miss, and make it its session's last turn.

        `gain` is what steering its backend gained. The gain from choosing that backend is added.
        """
        cached = usage.cached
        restore_failed = usage.cached is None and usage.reported_cached is not None
        if restore_failed:
            cached = 0
        reused = chosen.reuse  # with no count, the prediction stands
        if cached is not None:
            reused = cached
        turn = _served(request, state, reused, now)
        last = self.turns.take_last(turn)
        diagnosis = self._diagnose(turn, last, chosen, state, slack=request.tolerance)
        self.turns.add(turn)

        tokens = gain.tokens
        choices = chosen.ranking.choices
        if choices > 1:
            tokens += placement_gain(turn, last, unsteered=max(reused - tokens, 0), choices=choices)
        self.prefills.note(state.name, request.model, usage)
        seconds = self._seconds_gained(request, usage, state, gain._replace(tokens=tokens), reused)

        follows = None
        if last:
            follows = last.prompt.chain
        steps: tuple[str, ...] = ()
        if chosen.plan:
            steps = chosen.plan.step_names
        record = Record(
            id=request.origin.id,
            at=now,
            backend=chosen.backend,
            model=request.model,
            dialect=request.dialect,
            chain=self.conversations.note(request, request.prompt.chain, follows, now),
            tokens=request.prompt.tokens,
            predicted=chosen.reuse,
            cached=cached,
            diagnosis=diagnosis,
            inferred=usage.inferred,
            first_token=usage.first_token,
            steps=steps,
            tenant=request.origin.tenant,
            gain=NetGain(tokens, seconds),
            client=request.origin.client,
        )
        self.records.append(record)
        self.tally.add(record, state.prefill_rate)

    def observe_pause(self, step: RoutingRequest, usage: Usage, now: float) -> None:
        """Count a step of Milepost's own prefill in a user's pause against the gain in tokens.

        The session's next turn earns that back, and is compared with the step's prompt.
        """
        self.tally.charge(usage.prefilled, now)
        turn = self.turns.get(step.last_message_hash)
        if turn and usage.finished:
            self.turns.add(replace(turn, prompt=step.prompt))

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

    def forget(self, chain: int) -> None:
        """Forget the conversation that a chain belongs to, and its requests. The sums stay."""
        chains = self.conversations.chains_of(chain)
        self.conversations.forget(chain)
        self.turns.forget_chains(chains)
        kept = [record for record in self.records if record.chain not in chains]
        self.records.clear()
        self.records.extend(kept)
        self.forgotten += 1

    def restore(
        self,
        turns: Iterable[Served],
        records: Iterable[Record],
        tally: Tally | None,
        cleared: Iterable[tuple[str, float]],
        conversations: Iterable[Conversation],
    ) -> None:
        """Add part of another replica's history, or an earlier run's. A tally replaces ours."""
        for turn in turns:
            self.turns.add(copy(turn))
        for conversation in conversations:
            self.conversations.add(copy(conversation))
        self.records.extend(records)
        self.cleared.update(cleared)
        if tally is not None:
            self.tally = deepcopy(tally)

    def _diagnose(
        self, turn: Served, last: Served | None, chosen: Candidate, state: BackendState, slack: int
    ) -> Diagnosis:
        cache = state.mirror.cache_kind
        if last is None:
            was_restored = chosen.plan is not None and chosen.plan.restore is not None
            if was_restored and turn.reused > turn.prompt.first_turn_end + slack:
                return Diagnosis()  # the file was its own, from a turn that has been forgotten
            return diagnose_first(turn, self.turns.similar_to(turn), slack=slack + cache.block)
        restarted = self.cleared.get(last.backend, 0.0) > last.at
        drained = last.backend != turn.backend and self._is_drained(last.backend)
        events = Events(restarted, drained)
        return diagnose(turn, last, events, cache=cache, predicted=chosen.reuse, slack=slack)

    def _seconds_gained(
        self, request: RoutingRequest, usage: Usage, state: BackendState, gain: Gain, reused: int
    ) -> float:
        """Return the waiting that a request was spared, less its wait for Milepost's own work."""
        if request.origin.warming:  # nobody waits for it
            return 0.0
        first_token = request.arrived + (usage.first_token or 0.0)
        own_work = self.store_work.seconds_within(state.name, request.arrived, first_token)
        seconds = gain.queue_seconds - own_work
        if gain.tokens:
            speed = self.prefill_speed(state, request.model)
            seconds += seconds_between(speed, max(reused - gain.tokens, 0), reused)
        return seconds


def _served(request: RoutingRequest, state: BackendState, reused: int, now: float) -> Served:
    return Served(
        request.origin.id,
        state.name,
        now,
        request.prompt,
        request.message_hashes,
        request.traits,
        request.dialect,
        client=request.origin.client,
        reused=reused,
        flags=state.flags,
    )
