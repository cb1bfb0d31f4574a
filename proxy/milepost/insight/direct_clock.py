"""Work out when each request would have reached an engine directly, and how long it would queue.

An engine prefills one prompt after another, and writes no replies meanwhile. So where several
agents share it, one lost conversation delays them all, and their next turns come later too. The
*direct clock* follows that. It runs ahead of the real one by all the delays so far, its *lag*.

    real      A: |-|....   A: |-|....             |-| prefill    .... reply
                B: |-|....    B: |-|....
    direct    A: |-----------|....   A: |-|....
                B:           |-|....    B: |-|....

Requests keep their real order and their clients' real pauses. A request that had nothing to wait
for comes out with no delay, so the errors of this model are not claimed as a gain.
"""

from dataclasses import dataclass

from milepost.core.request import Lease, RoutingRequest, Usage

# Clients count as working side by side for this many requests after two have really overlapped.
# Otherwise each request may be waiting for the one before, as a sub-agent's is.
CONCURRENT_REQUESTS = 16


@dataclass(slots=True, eq=False)
class Task:
    """A request that the direct connection has begun, and not ended."""

    lease: Lease
    lag: float  # by which its end comes later than the real one
    ended: float | None = None  # when it really ended
    usage: Usage = Usage()

    @property
    def direct_end(self) -> float:
        """Return when it ends on the direct clock. It must really have ended."""
        assert self.ended is not None
        return self.ended + self.lag

    def is_continued_by(self, request: RoutingRequest) -> bool:
        """Tell whether a request is the next turn of this task's session."""
        assert self.lease.request is not None
        return self.lease.request.last_message_hash in request.message_hashes


class DirectClock:
    """The timeline of one engine with direct clients. Call `arrive`, then `start`, then `end`."""

    def __init__(self) -> None:
        self._tasks: dict[int, Task] = {}  # by ticket
        self._lag = 0.0  # of the latest arrival
        self._concurrent_for = 0  # further requests
        self._slot_free_at = 0.0  # for the latest arrival, on the direct clock
        # When the prefills so far end, on each clock.
        self._real_busy_until = 0.0
        self._direct_busy_until = 0.0

    def reading_at(self, real_time: float) -> float:
        """Return a recent moment as the direct clock has it."""
        return real_time + self._lag

    def arrive(self, lease: Lease, n_slots: int) -> list[Task]:
        """Move on to a request's arrival, and return the tasks that end before it gets a slot."""
        assert lease.request is not None
        ended = [task for task in self._tasks.values() if task.ended is not None]
        self._concurrent_for -= 1
        if len(ended) < len(self._tasks):
            self._concurrent_for = CONCURRENT_REQUESTS

        awaited = ended
        if self._concurrent_for > 0:
            awaited = [task for task in ended if task.is_continued_by(lease.request)]
        self._lag = max([self._lag, *(task.lag for task in awaited)])

        self._slot_free_at = lease.started + self._lag
        over = []
        for task in sorted(ended, key=lambda task: task.direct_end):
            is_full = len(self._tasks) >= n_slots
            if task.direct_end > self._slot_free_at and not is_full and task not in awaited:
                continue
            self._slot_free_at = max(self._slot_free_at, task.direct_end)
            over.append(self._tasks.pop(task.lease.ticket))
        return over

    def start(self, lease: Lease, extra_seconds: float) -> float:
        """Queue the request that has just arrived, and return how much longer it waits its turn.

        `extra_seconds` is how much longer the direct connection then works on it.
        """
        arrival = lease.started + self._lag
        real_start = max(lease.started, self._real_busy_until)
        direct_start = max(self._slot_free_at, self._direct_busy_until)
        seconds = lease.candidate.cost.prefill
        self._real_busy_until = real_start + seconds
        self._direct_busy_until = direct_start + max(seconds + extra_seconds, 0.0)

        for writing in self._tasks.values():  # their replies stand still meanwhile
            writing.lag += extra_seconds
        longer_wait = (direct_start - arrival) - (real_start - lease.started)
        self._tasks[lease.ticket] = Task(lease, self._lag + longer_wait + extra_seconds)
        return longer_wait

    def end(self, ticket: int, usage: Usage, now: float) -> None:
        """Note that a request has really ended. On the direct clock it may go on for longer."""
        task = self._tasks[ticket]
        task.ended = now
        task.usage = usage
        is_idle = all(other.ended is not None for other in self._tasks.values())
        if is_idle and self._real_busy_until > now:  # the prefills were priced too high
            self._direct_busy_until -= self._real_busy_until - now
            self._real_busy_until = now
