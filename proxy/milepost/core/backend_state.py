"""What decisions see of one backend: its mirror, its running requests and its measured speed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from milepost.core.prefill_speed import RATE_MEMORY, PrefillDepths, PrefillSpeed
from milepost.core.request import Lease, Usage
from milepost.core.value import value

if TYPE_CHECKING:
    from milepost.core.protocols import Mirror

FEWEST_TIMED_TOKENS = 64  # a shorter prefill is mostly overhead
PEAK_MEMORY = 0.99


@dataclass(slots=True)
class Rate:
    """An amount for each second, in which long samples weigh more and old ones fade."""

    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        if seconds > 0:
            self.amount = self.amount * RATE_MEMORY + amount
            self.seconds = self.seconds * RATE_MEMORY + seconds

    @property
    def value(self) -> float | None:
        return self.amount / self.seconds if self.amount else None


@value()
class Load:
    """The requests that an engine reports."""

    running: int = 0
    waiting: int = 0


@dataclass(slots=True)
class BackendState:
    name: str
    mirror: "Mirror"
    n_slots: int | None = None  # requests that it runs at once; None if it batches whatever arrives
    given_prefill_rate: float | None = None  # until it has been measured
    context: int | None = None  # the longest request that it takes
    reserves_output: bool = False  # and that includes the limit on its output
    prefill: Rate = field(default_factory=Rate)  # of tokens
    prefill_depths: PrefillDepths = field(default_factory=PrefillDepths)  # a new replica learns them afresh
    outputs: Rate = field(default_factory=Rate)  # of whole answers
    decode: Rate = field(default_factory=Rate)  # of one request's output tokens
    peak_prefill_rate: float = 0.0  # a prefill that is timed beside others seems slower than the engine is
    running: dict[int, Lease] = field(default_factory=dict)  # by ticket
    busy_slots: int = 0  # taken by those that have a prompt
    prefill_until: float = 0.0  # an engine prefills one prompt after another
    preparing: int | None = None  # the ticket of a plan in progress; no other request may start beside its steps
    idle_since: float | None = None  # when its last request or job ended
    served_at: float | None = None  # when its last request ended
    # Each replica probes for itself, so these are never shared.
    load: Load = Load()
    others: int = 0  # of that load, the requests that did not come through Milepost
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # to load each model that is not in memory

    def unnamed_leases(self) -> list[Lease]:
        """List the running requests that named no slot, so that the engine may have put them in any."""
        return [lease for lease in self.running.values() if lease.request and lease.candidate.hint is None]

    @property
    def prefill_rate(self) -> float | None:
        """Return the mean rate of its latest prefills, whatever their depth. Prices use `prefill_speed`."""
        return self.prefill.value or self.given_prefill_rate

    @property
    def prefill_speed(self) -> PrefillSpeed | None:
        """Return how fast it prefills at each depth, or None if it has no rate yet."""
        if mean_rate := self.prefill_rate:
            return self.prefill_depths.speed(mean_rate)
        return None

    @property
    def output_seconds(self) -> float:
        """Give how long a request stays after its prefill."""
        return self.outputs.seconds / self.outputs.amount if self.outputs.amount else 0.0

    def pause(self, now: float) -> float:
        """Give the seconds for which it has had nothing to do."""
        return 0.0 if self.running or self.idle_since is None else now - self.idle_since

    def since_last_request(self, now: float) -> float:
        """Return the seconds for which it has had no request. Unlike `pause`, this goes on through the store's jobs."""
        if self.running or self.served_at is None:
            return self.pause(now)
        return now - self.served_at

    def start(self, lease: Lease) -> None:
        cost = lease.candidate.cost
        lease.prefill_end = max(self.prefill_until, lease.started) + cost.prefill + cost.files
        self.running[lease.ticket] = lease
        if lease.request:
            lease.slots = lease.request.slots_on(self.n_slots)
            self.busy_slots += lease.slots
            self.prefill_until = lease.prefill_end

    def end(self, ticket: int, usage: Usage, now: float) -> None:
        lease = self.running.pop(ticket)
        self.idle_since = now
        if lease.request:
            self.served_at = now
        if self.preparing == ticket:
            self.preparing = None
        if lease.request:
            self.busy_slots -= lease.slots
            if lease.prefill_end > now:  # it took less than was expected
                self.prefill_until = self.prefill_until - (lease.prefill_end - now) if self.busy_slots else 0.0
        if usage.prefill_seconds is not None and usage.prefilled >= FEWEST_TIMED_TOKENS:
            self._time_prefill(usage.prefilled, usage.reached, usage.prefill_seconds)
        if usage.output_seconds is not None:
            self.outputs.add(1, usage.output_seconds)
            if usage.output >= FEWEST_TIMED_TOKENS:
                self.decode.add(usage.output, usage.output_seconds)

    def _time_prefill(self, tokens: int, end: int, seconds: float) -> None:
        self.prefill.add(tokens, seconds)
        if seconds > 0:
            start = max(end - tokens, 0)
            self.prefill_depths.add(start, start + tokens, seconds)
            self.peak_prefill_rate = max(self.peak_prefill_rate * PEAK_MEMORY, tokens / seconds)

    def clear(self) -> None:
        self.mirror.clear()
        self.running, self.busy_slots, self.prefill_until, self.preparing = {}, 0, 0.0, None
