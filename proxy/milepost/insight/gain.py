"""Estimate the tokens of prefill that Milepost spared, compared with a direct connection. It may be less than none.

Steering a backend is judged by a second mirror of it, which gets the same requests with no hint and no plan. Choosing
among backends is judged against a balancer that picks at random.
"""

from collections import deque
from dataclasses import replace
from typing import Protocol

from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage

SHORT_PROMPT = 256  # tokens
MOST_DEFERRED = 8
WARMING = "warm-"  # starts the id of a request that Milepost itself makes for `/admin/warm`


class Unsteered(Protocol):
    """The part of a `Mirror` that it takes to follow requests."""

    def match(self, request: RoutingRequest) -> list[Candidate]: ...

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None: ...

    def finish(self, ticket: int, usage: Usage, now: float) -> object: ...

    def restore(self, snapshot: MirrorSnapshot) -> None: ...


class DirectMirror:
    """Follows what a backend would hold if its clients reached it directly. A steered mirror has one as `direct`.

    A short prompt has nothing to gain, and matters only for the slot that it takes from a long one. So the latest few
    are put off until a long one comes, and a stream of short chats costs next to nothing.
    """

    def __init__(self, mirror: Unsteered, primer_tail: int = 0) -> None:
        self.mirror = mirror
        self._primer_tail = primer_tail  # tokens of a primer that its request prefills a second time
        self._reuse: dict[int, int] = {}  # by the tickets of running requests
        self._deferred: deque[tuple[Lease, Usage]] = deque(maxlen=MOST_DEFERRED)

    def begin(self, lease: Lease) -> None:
        request = lease.request
        if request is None or not request.steer or request.prompt.tokens <= SHORT_PROMPT or _is_warming(request):
            return
        while self._deferred:
            earlier, usage = self._deferred.popleft()
            self.mirror.begin(earlier.ticket, _as_sent(earlier), None, earlier.started)
            self.mirror.finish(earlier.ticket, _uncounted(usage), earlier.started)
        request = _as_sent(lease)
        candidates = self.mirror.match(request)
        self._reuse[lease.ticket] = candidates[0].reuse if candidates else 0
        self.mirror.begin(lease.ticket, request, None, lease.started)

    def finish(self, lease: Lease, usage: Usage, now: float) -> int:
        """Follow a request's end, and return what steering gained for it."""
        assert lease.request is not None
        if _is_warming(lease.request):
            return -usage.prefilled  # the turn that it warms earns this back
        direct = self._reuse.pop(lease.ticket, None)
        if direct is None:
            self._deferred.append((lease, usage))
            return 0
        self.mirror.finish(lease.ticket, _uncounted(usage), now)
        chosen = lease.candidate
        side = self._primer_tail if chosen.plan and chosen.plan.primes else 0
        reused = lease.request.prompt.tokens - usage.prefilled
        return steering_gain(reused, chosen.reuse, direct=direct, slack=lease.request.tolerance) - side


def direct_of(mirror: object) -> DirectMirror | None:
    """Give a mirror's `direct`. That of an engine which takes no hints has none, and so nothing extra runs for it."""
    return getattr(mirror, "direct", None)


def steering_gain(reused: int, predicted: int, *, direct: int, slack: int) -> int:
    """Give what a request reused beyond `direct`. What neither mirror foresaw is the engine's own doing."""
    if abs(predicted - direct) <= slack:
        return 0
    return min(reused, max(predicted, direct)) - direct


def blind_pick(prompt: Prompt, offered: int, *, held: int | None, choices: int) -> tuple[int, int]:
    """Give what a turn would reuse on a backend picked at random, and what such a backend holds of it afterwards.

    `offered` is the most that any would reuse, and `held` the second figure of the session's last turn. A balancer
    leaves earlier turns on every backend, so one that it picks is only a few turns behind. Those copies are taken
    never to be evicted, and every backend to have the system prompt. Both err against Milepost.
    """
    reuse = offered if held is None else min(held, offered)
    everywhere = max(reuse, prompt.system_end)
    return reuse, everywhere + (prompt.tokens - everywhere) // choices


def _is_warming(request: RoutingRequest) -> bool:
    return request.id.startswith(WARMING)


def _as_sent(lease: Lease) -> RoutingRequest:
    assert lease.request is not None
    return replace(lease.request, steer=False, primer=0, isolated=False)


def _uncounted(usage: Usage) -> Usage:
    """Leave out what the engine said of its cache, which is not the cache that a direct connection would have."""
    return Usage(usage.reached, usage.output, counted=usage.counted, finished=usage.finished)
