"""Decide whether a request fits on a backend at all. Fit comes before price.

A request must fit in the backend's context. Where the slots share one KV pool, it must also fit
there beside the running requests.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.request import Lease, RoutingRequest

REPLY_MARGIN = 1 / 8  # of the smaller of a prompt and all that it would share a pool with
MAX_OVERESTIMATE = 2.0  # an estimate from a prompt's bytes can be this many times its tokens


def with_room_in_context(
    request: RoutingRequest, backends: Sequence[BackendState]
) -> Sequence[BackendState]:
    """Return the backends whose context holds a request.

    If none does, return those that come nearest, so that the refusal is the engine's own.
    """
    margin = 0
    if not request.exact:
        margin = request.tolerance
    spares = [_spare_context(request, backend) for backend in backends]
    enough = min(margin, max(spares))
    return [backend for backend, spare in zip(backends, spares, strict=True) if spare >= enough]


def _spare_context(request: RoutingRequest, backend: BackendState) -> float:
    """Return the tokens of context that a request leaves over. Below 0, it does not fit."""
    if backend.context is None:
        return math.inf
    output = 1
    if backend.reserves_output and request.max_output:
        output = request.max_output
    return backend.context - request.prompt.tokens - output


class Occupant(NamedTuple):
    """What a request takes up of a shared KV pool."""

    tokens: float  # its prompt, and its output so far
    may_write: float  # the further tokens that its limit on output allows


def has_room_in_pool(
    request: RoutingRequest, backend: BackendState, first: RoutingRequest | None, now: float
) -> bool:
    """Tell whether a request fits in a shared KV pool beside the running ones. If not, all fail.

    `first` is the earliest request that waits for room. Others may pass it as long as they leave it
    enough, so it starts no later than it would have.
    """
    pool = backend.context or math.inf
    newcomer = _occupant(request)
    if newcomer.tokens >= pool:  # the engine refuses it at once, and harms no other
        return True

    running: list[Occupant] = []
    passed_first: list[Occupant] = []  # those of them that arrived after `first`
    for lease in backend.running.values():
        if lease.request is None:
            continue
        occupant = _occupant(lease.request, _output_so_far(lease, backend, now))
        running.append(occupant)
        if first is not None and lease.request.arrived > first.arrived:
            passed_first.append(occupant)

    if not _fits(newcomer, running, pool):
        return False
    if first is None:
        return True
    return _fits(_occupant(first), [*passed_first, newcomer], pool)


def _fits(newcomer: Occupant, others: Sequence[Occupant], pool: float) -> bool:
    """Tell whether a pool holds a newcomer and the others, with a margin for their replies.

    Long prompts that only just fit would fail on their first tokens. The margin goes by the smaller
    side, and not by limits that are seldom reached, so a short request neither needs nor causes a
    margin of any size.
    """
    taken = sum(other.tokens for other in others)
    may_write = newcomer.may_write + sum(other.may_write for other in others)
    margin = min(REPLY_MARGIN * min(newcomer.tokens, taken), may_write)
    return newcomer.tokens + taken + margin <= pool


def _occupant(request: RoutingRequest, output: float = 0) -> Occupant:
    """Return what a request takes up once it has written `output` tokens."""
    limit = request.max_output or math.inf
    written = min(output, limit)
    return Occupant(_min_prompt_tokens(request) + written, limit - written)


def _min_prompt_tokens(request: RoutingRequest) -> int:
    """Return the least that a prompt takes up, so that an estimate's error holds nobody."""
    if request.exact:
        return request.prompt.tokens
    if not request.dialect:  # it could not be read, and only its size in bytes is known
        return 0
    return int(request.prompt.tokens / MAX_OVERESTIMATE)


def _output_so_far(lease: Lease, backend: BackendState, now: float) -> float:
    """Return the tokens that a running request has written: counted in a stream, or else timed."""
    if lease.streamed_events:
        return lease.streamed_events
    seconds_writing = max(now - lease.prefill_end, 0.0)
    return seconds_writing * (backend.decode.value or 0.0)
