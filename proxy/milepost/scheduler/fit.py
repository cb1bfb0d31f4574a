"""Decide whether a request fits on a backend at all. Fit comes before price."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.request import Lease, RoutingRequest

REPLY_MARGIN = 1 / 8  # of the smaller of a prompt and all that it would share a pool with
MAX_OVERESTIMATE = 2.0  # an estimate from a prompt's bytes can be this many times its tokens


def with_room_in_context(request: RoutingRequest, backends: Sequence[BackendState]) -> Sequence[BackendState]:
    """Keep the backends whose context holds the request. If none does, keep the largest, and let the engine say so."""

    def spare(backend: BackendState) -> float:
        if backend.context is None:
            return math.inf
        output = request.max_output or 1 if backend.reserves_output else 1
        return backend.context - request.prompt.tokens - output

    margin = 0 if request.exact else request.tolerance
    spares = [spare(backend) for backend in backends]
    enough = min(margin, max(spares))
    return [backend for backend, tokens in zip(backends, spares, strict=True) if tokens >= enough]


class Occupant(NamedTuple):
    """What a request takes up of a shared KV pool."""

    tokens: float
    may_write: float  # more, by its limit on output


def has_room_in_pool(request: RoutingRequest, backend: BackendState, first: RoutingRequest | None, now: float) -> bool:
    """Tell whether a request fits in a shared KV pool beside what the running ones hold. If not, they would all fail.

    `first` is the earliest request that waits for room. Others may pass it as long as they leave it enough, so it
    starts no later than it would have.
    """
    pool, own = backend.context or math.inf, _occupant(request)
    if own.tokens >= pool:  # the engine refuses it at once, and harms no other
        return True
    running = [
        (lease.request, _occupant(lease.request, _output_so_far(lease, backend, now)))
        for lease in backend.running.values()
        if lease.request
    ]
    if not _fits(own, [occupant for _, occupant in running], pool):
        return False
    if first is None:
        return True
    passed = [occupant for other, occupant in running if other.arrived > first.arrived]
    return _fits(_occupant(first), [*passed, own], pool)


def _fits(newcomer: Occupant, others: Sequence[Occupant], pool: float) -> bool:
    """Tell whether a pool holds them all, with a margin for their replies.

    Long prompts that only just fit would fail on their first tokens. The margin goes by the smaller side, and not by
    limits that are seldom reached, so a short request neither needs nor causes one of any size.
    """
    taken = sum(other.tokens for other in others)
    may_write = newcomer.may_write + sum(other.may_write for other in others)
    margin = min(REPLY_MARGIN * min(newcomer.tokens, taken), may_write)
    return newcomer.tokens + taken + margin <= pool


def _occupant(request: RoutingRequest, output: float = 0) -> Occupant:
    limit = request.max_output or math.inf
    written = min(output, limit)
    return Occupant(_prompt_tokens(request) + written, limit - written)


def _prompt_tokens(request: RoutingRequest) -> int:
    """Return the least that a prompt takes up, so that an estimate's error holds nobody."""
    if request.exact:
        return request.prompt.tokens
    if not request.dialect:  # it could not be read, and only its size in bytes is known
        return 0
    return int(request.prompt.tokens / MAX_OVERESTIMATE)


def _output_so_far(lease: Lease, backend: BackendState, now: float) -> float:
    """Return the tokens that a running request has written, which are counted in a stream and otherwise timed."""
    if lease.streamed_events:
        return lease.streamed_events
    return max(now - lease.prefill_end, 0.0) * (backend.decode.value or 0.0)
