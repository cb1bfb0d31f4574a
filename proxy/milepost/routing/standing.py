"""What routing sees of one backend."""

from dataclasses import dataclass, field

from milepost.cache.mirror import Mirror
from milepost.core.value import value
from milepost.routing.arrival import Arrival
from milepost.routing.speed import Speed

OVERRUN = 0.5  # a request that has outlasted its estimate is expected to need this much of its age again


@value()
class Running:
    started: float
    prefill_seconds: float  # expected, with the wait behind earlier prompts
    seated: bool  # it holds a slot; counting tokens or fetching a page does not
    arrival: Arrival | None = None  # where the order of arrival decides the slot

    def prefill_left(self, now: float) -> float:
        return max(self.started + self.prefill_seconds - now, 0.0)

    def seconds_left(self, reply_seconds: float, now: float) -> float:
        age = now - self.started
        return max(self.prefill_seconds + reply_seconds - age, age * OVERRUN)


@dataclass(slots=True)
class Standing:
    name: str
    mirror: Mirror
    seats: int | None = None  # requests that it runs at once; None if it batches whatever arrives
    speed: Speed = field(default_factory=Speed)
    running: dict[int, Running] = field(default_factory=dict)  # by ticket
    seated: int = 0  # of those
    reading_until: float = 0.0  # an engine reads one prompt after another
    preparing: int | None = None  # the ticket of a plan in progress; no other request may start beside its steps
    idle_since: float | None = None  # when its last request or job ended

    def pause(self, now: float) -> float:
        """Give the seconds for which it has had nothing to do."""
        return 0.0 if self.running or self.idle_since is None else now - self.idle_since

    def backlog(self, now: float) -> float:
        return max(self.reading_until - now, 0.0)

    def start(self, ticket: int, prefill_seconds: float, seated: bool, now: float, arrival: Arrival | None) -> None:
        self.running[ticket] = Running(now, self.backlog(now) + prefill_seconds, seated, arrival)
        if seated:
            self.seated += 1
            self.reading_until = now + self.backlog(now) + prefill_seconds

    def end(self, ticket: int, now: float) -> None:
        ended = self.running.pop(ticket)
        self.seated -= ended.seated
        self.idle_since = now
        if self.preparing == ticket:
            self.preparing = None
        if ended.seated and (early := ended.prefill_left(now)):
            self.reading_until = self.reading_until - early if self.seated else 0.0

    def vacate(self) -> None:
        self.running, self.seated, self.reading_until, self.preparing = {}, 0, 0.0, None


@value()
class Queue:
    """The earlier requests that wait in Milepost for one backend."""

    count: int = 0
    seconds: float = 0.0
