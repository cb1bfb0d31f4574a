"""What decisions see of one backend: its mirror, its running requests and its measured speed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from milepost.core.prefill_speed import RATE_MEMORY, PrefillDepths, PrefillSpeed
from milepost.core.request import Lease, Usage
from milepost.core.value import value

if TYPE_CHECKING:
    from milepost.core.protocols import Mirror

MIN_TIMED_TOKENS = 64  # a shorter prefill or answer is mostly overhead
PEAK_MEMORY = 0.99  # what is left of the peak rate after each slower prefill


@dataclass(slots=True)
class Rate:
    """A running mean of an amount a second, in which long samples weigh more and old ones fade."""

    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        """Take in a sample, unless it took no time."""
        if seconds > 0:
            self.amount = self.amount * RATE_MEMORY + amount
            self.seconds = self.seconds * RATE_MEMORY + seconds

    @property
    def value(self) -> float | None:
        """Return the amount a second, or None before the first sample."""
        if not self.amount:
            return None
        return self.amount / self.seconds


@value()
class Load:
    """The numbers of requests that an engine reports, whoever sent them."""

    running: int = 0
    waiting: int = 0


@dataclass(slots=True)
class BackendState:
    """One backend, as the ledger knows it."""

    name: str
    mirror: "Mirror"

    # What it can do.
    n_slots: int | None = None  # requests that it runs at once; None if it batches whatever arrives
    given_prefill_rate: float | None = None  # tokens a second, until that has been measured
    context: int | None = None  # the longest request that it takes, in tokens
    reserves_output: bool = False  # a request's limit on output counts towards `context`

    # How fast it has been.
    prefill: Rate = field(default_factory=Rate)  # of prompt tokens
    prefill_depths: PrefillDepths = field(default_factory=PrefillDepths)  # new replicas relearn it
    outputs: Rate = field(default_factory=Rate)  # of whole answers
    decode: Rate = field(default_factory=Rate)  # of one request's output tokens
    peak_prefill_rate: float = 0.0  # prefills that are timed beside others understate its speed

    # What it is doing.
    running: dict[int, Lease] = field(default_factory=dict)  # by ticket
    busy_slots: int = 0  # taken by the leases that have a request
    prefill_until: float = 0.0  # when its prefills should end; it does one prompt after another
    preparing: int | None = None  # the ticket of a plan in progress, beside which nothing may start
    idle_since: float | None = None  # when its last request or job ended
    served_at: float | None = None  # when its last request ended
    last_pause: float = 0.0  # the seconds without a request that came before its latest one

    # What its last probe showed. Each replica probes for itself, so these are never shared.
    load: Load = Load()
    others: int = 0  # of that load, the requests that did not come through Milepost
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # for each unloaded model
    flags: Mapping[str, int] = field(default_factory=dict)  # see `Engine.state_flags`

    def unnamed_leases(self) -> list[Lease]:
        """List the running requests that named no slot, so that they may be in any."""
        leases = self.running.values()
        return [lease for lease in leases if lease.request and lease.candidate.hint is None]

    @property
    def prefill_rate(self) -> float | None:
        """Return the mean rate of its latest prefills, at any depth. Prices use `prefill_speed`."""
        return self.prefill.value or self.given_prefill_rate

    @property
    def prefill_speed(self) -> PrefillSpeed | None:
        """Return how fast it prefills at each depth, or None if it has no rate yet."""
        if mean_rate := self.prefill_rate:
            return self.prefill_depths.speed(mean_rate)
        return None

    @property
    def output_seconds(self) -> float:
        """Return how long a request usually runs after its prefill, or 0 if none has been timed."""
        if not self.outputs.amount:
            return 0.0
        return self.outputs.seconds / self.outputs.amount

    def pause(self, now: float) -> float:
        """Return the seconds for which the backend has had nothing to do."""
        if self.running or self.idle_since is None:
            return 0.0
        return now - self.idle_since

    def since_last_request(self, now: float) -> float:
        """Return the seconds for which the backend has had no request.

        Unlike `pause`, this does not start again after one of the store's jobs.
        """
        if self.running or self.served_at is None:
            return self.pause(now)
        return now - self.served_at

    def start(self, lease: Lease) -> None:
        """Count a lease as running, and fill in its `slots` and when its prefill should end."""
        cost = lease.candidate.cost
        prefill_start = max(self.prefill_until, lease.started)
        if lease.request and self.busy_slots == self.n_slots:  # it waits in the engine's queue
            first_end = min(other.prefill_end for other in self.running.values() if other.request)
            prefill_start = max(prefill_start, first_end + self.output_seconds)
        lease.prefill_end = prefill_start + cost.prefill + cost.files
        if lease.request and self.served_at is not None and not self.busy_slots:
            self.last_pause = lease.started - self.served_at
        self.running[lease.ticket] = lease
        if lease.request:
            lease.slots = lease.request.slots_on(self.n_slots)
            self.busy_slots += lease.slots
            self.prefill_until = lease.prefill_end

    def end(self, ticket: int, usage: Usage, now: float) -> None:
        """Free a lease's place, and learn the backend's speed from its timings."""
        lease = self.running.pop(ticket)
        self.idle_since = now
        if self.preparing == ticket:
            self.preparing = None
        if lease.request:
            self.served_at = now
            self.busy_slots -= lease.slots
            if lease.prefill_end > now:
                self._bring_prefills_forward(lease.prefill_end - now)

        if usage.prefill_seconds is not None and usage.prefilled >= MIN_TIMED_TOKENS:
            self._time_prefill(usage.prefilled, usage.reached, usage.prefill_seconds)
        if usage.output_seconds is not None:
            self.outputs.add(1, usage.output_seconds)
            if usage.output >= MIN_TIMED_TOKENS:
                self.decode.add(usage.output, usage.output_seconds)

    def clear(self) -> None:
        """Forget the backend's cache and its running requests. Its speed stays."""
        self.mirror.clear()
        self.running = {}
        self.busy_slots = 0
        self.prefill_until = 0.0
        self.preparing = None

    def _bring_prefills_forward(self, seconds: float) -> None:
        """Expect the other prefills to end sooner, since one took less time than was expected."""
        if self.busy_slots:
            self.prefill_until -= seconds
        else:
            self.prefill_until = 0.0

    def _time_prefill(self, tokens: int, end: int, seconds: float) -> None:
        """Learn from a prefill of `tokens` that stopped at position `end`."""
        self.prefill.add(tokens, seconds)
        if seconds > 0:
            start = max(end - tokens, 0)
            self.prefill_depths.add(start, start + tokens, seconds)
            self.peak_prefill_rate = max(self.peak_prefill_rate * PEAK_MEMORY, tokens / seconds)
