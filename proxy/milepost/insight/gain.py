"""Estimate what Milepost spared a request, compared with a direct connection.

This *gain* has two parts, and either may be negative:

- Steering one backend is judged by a second mirror of it, which gets the same requests with no hint
  and no plan.
- Choosing among backends is judged against a balancer that picks at random.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple, Protocol

from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.insight.causes import Served
from milepost.insight.queueing import Queueing
from milepost.insight.timings import seconds_between

SHORT_PROMPT = 256  # tokens, up to which a prompt has nothing to gain
MAX_DEFERRED = 8  # short requests that wait to be followed; older ones are dropped


class Gain(NamedTuple):
    """What steering one backend spared a request."""

    tokens: int = 0  # of prefill
    # The waiting besides that prefill's own time: for the engine to copy conversations to its
    # prompt cache, and of other clients behind this request.
    queue_seconds: float = 0.0


NO_GAIN = Gain()


class Pace(Protocol):
    """How fast a backend works, as far as it has been measured."""

    def prefill_speed(self, model: str) -> PrefillSpeed | None:
        """Return how fast it prefills a model."""

    def copy_seconds(self, tokens: int) -> float:
        """Return how long a copy to the prompt cache takes, if Milepost spares the engine those."""


class Unsteered(Protocol):
    """The part of a `Mirror` that it takes to follow requests."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the ways to serve a request, the engine's own choice first."""

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow the start of a request."""

    def finish(self, ticket: int, usage: Usage, now: float) -> object:
        """Follow the end of a request."""

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add a snapshot to what the mirror holds."""


class DirectMirror:
    """Follows what a backend would hold if its clients reached it directly.

    The mirror of a backend that can be steered has one of these as its `direct`.

    A short prompt has nothing to gain, and matters only for the slot that it takes from a long one.
    So the latest few are put off until a long one comes, and a stream of short chats costs next to
    nothing.
    """

    def __init__(self, mirror: Unsteered, primer_tail: int = 0) -> None:
        self.mirror = mirror
        self._primer_tail = primer_tail  # tokens of a primer that its request prefills again
        self._queueing = Queueing()
        # By ticket, what each running request would reuse, and its `Gain.queue_seconds`.
        self._running: dict[int, tuple[int, float]] = {}
        self._deferred: deque[tuple[Lease, Usage]] = deque(maxlen=MAX_DEFERRED)

    def begin(self, lease: Lease, pace: Pace) -> None:
        """Follow a request's start, and note how it would have fared on a direct connection."""
        request = lease.request
        if request is None or not request.steer:
            return
        if request.prompt.tokens <= SHORT_PROMPT or request.origin.warming:
            return
        self._follow_deferred()
        unsteered = _unsteered_request(lease)
        direct = next(iter(self.mirror.match(unsteered)), Candidate())
        self.mirror.begin(lease.ticket, unsteered, None, lease.started)

        copied = [loss.entry for loss in direct.losses if loss.cached]
        copy_seconds = sum(pace.copy_seconds(entry.length) for entry in copied)
        prefill_seconds = 0.0
        predicted = lease.candidate.reuse
        if abs(predicted - direct.reuse) > request.tolerance:
            speed = pace.prefill_speed(request.model)
            prefill_seconds = seconds_between(speed, direct.reuse, predicted)
        extra_seconds = copy_seconds + prefill_seconds
        delay = self._queueing.delay_to_others(lease, extra_seconds, overlaps=bool(self._running))
        self._running[lease.ticket] = (direct.reuse, copy_seconds + delay)

    def finish(self, lease: Lease, usage: Usage, now: float) -> Gain:
        """Follow a request's end, and return what steering gained for it."""
        request = lease.request
        assert request is not None
        if request.origin.warming:
            return Gain(-usage.prefilled)  # the turn that it warms earns this back
        if lease.ticket not in self._running:  # `begin` passed it over
            self._deferred.append((lease, usage))
            return NO_GAIN
        direct_reuse, queue_seconds = self._running.pop(lease.ticket)
        self.mirror.finish(lease.ticket, _without_cache_counts(usage), now)

        chosen = lease.candidate
        reused = request.prompt.tokens - usage.prefilled
        tokens = steering_gain(reused, chosen.reuse, direct=direct_reuse, slack=request.tolerance)
        if chosen.plan and chosen.plan.primes:
            tokens -= self._primer_tail
        return Gain(tokens, queue_seconds)

    def _follow_deferred(self) -> None:
        """Follow the requests that were put off, each from its start to its end."""
        while self._deferred:
            lease, usage = self._deferred.popleft()
            self.mirror.begin(lease.ticket, _unsteered_request(lease), None, lease.started)
            self.mirror.finish(lease.ticket, _without_cache_counts(usage), lease.started)


class Steerable:
    """The base of a mirror whose engine may take hints. If it does, the mirror sets `direct`."""

    direct: DirectMirror | None = None


def direct_of(mirror: object) -> DirectMirror | None:
    """Return a mirror's `direct`. For an engine that takes no hints there is none to run."""
    if isinstance(mirror, Steerable):
        return mirror.direct
    return None


def steering_gain(reused: int, predicted: int, *, direct: int, slack: int) -> int:
    """Return the tokens that a request reused beyond what a `direct` connection would have.

    Reuse that neither mirror foresaw is the engine's own doing, and does not count. Nor does any
    difference where the two mirrors agree within `slack`.
    """
    if abs(predicted - direct) <= slack:
        return 0
    foreseen = max(predicted, direct)
    return min(reused, foreseen) - direct


def placement_gain(turn: Served, last: Served | None, *, unsteered: int, choices: int) -> int:
    """Return the tokens that a turn reuses beyond what it would on a backend picked at random.

    `unsteered` is what it would reuse on the chosen backend without steering, and `choices` the
    number of backends. This also sets the turn's `held_blindly`, by which the next is judged.

    A random balancer leaves earlier turns on every backend, so the one that it picks is only a few
    turns behind. Those copies are taken never to be evicted, which errs against Milepost.
    """
    random_reuse = unsteered
    if last is not None:
        was_pushed_out = last.evicted_by or last.displaced_by
        left_cache_behind = last.backend != turn.backend and not was_pushed_out
        if left_cache_behind:
            random_reuse = max(random_reuse, turn.prompt.common(last.prompt))
        if last.held_blindly is not None:
            random_reuse = min(last.held_blindly, random_reuse)
    turn.held_blindly = _held_by_random_backend(turn.prompt, random_reuse, choices)
    return unsteered - random_reuse


def _held_by_random_backend(prompt: Prompt, reuse: int, choices: int) -> int:
    """Return the mean tokens of a prompt that a backend holds, once one of `choices` has served it.

    Every backend is taken to have the system prompt, which errs against Milepost.
    """
    everywhere = max(reuse, prompt.system_end)
    return everywhere + (prompt.tokens - everywhere) // choices


def _unsteered_request(lease: Lease) -> RoutingRequest:
    """Return a lease's request as its client sent it, with nothing that Milepost adds."""
    assert lease.request is not None
    origin = lease.request.origin._replace(isolated=False)
    return replace(lease.request, steer=False, primer=0, origin=origin)


def _without_cache_counts(usage: Usage) -> Usage:
    """Leave out what the engine said of its cache, since a direct connection's would differ."""
    return Usage(usage.reached, usage.output, counted=usage.counted, finished=usage.finished)
