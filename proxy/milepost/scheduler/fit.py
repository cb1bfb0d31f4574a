"""Decide whether a request fits on a backend at all. Fit comes before price."""

import math
from collections.abc import Sequence

from milepost.core.backend_state import BackendState
from milepost.core.request import Lease, RoutingRequest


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


def has_room_in_pool(request: RoutingRequest, backend: BackendState, first: RoutingRequest | None, now: float) -> bool:
    """Tell whether a request fits in a shared KV pool beside what the running ones hold. If not, they would all fail.

    Nothing is reserved for output that may never come. `first` is the earliest request that waits for room. Others may
    pass it as long as they leave it enough, so it starts no later than it would have.
    """
    pool, needed = backend.context or math.inf, _prompt_tokens(request)
    if needed >= pool:  # the engine refuses it at once, and harms no other
        return True
    running = [(lease.request, _held_tokens(lease, backend, now)) for lease in backend.running.values()]
    if needed + sum(tokens for _, tokens in running) > pool:
        return False
    if first is None:
        return True
    passed = sum(tokens for other, tokens in running if other and other.arrived > first.arrived)
    return _prompt_tokens(first) + passed + needed <= pool


def _prompt_tokens(request: RoutingRequest) -> int:
    """Return the least that a prompt takes up, so that an estimate's error holds nobody."""
    if request.exact:
        return request.prompt.tokens
    if not request.dialect:  # it could not be read, and only its size in bytes is known
        return 0
    return max(request.prompt.tokens - request.tolerance, 0)


def _held_tokens(lease: Lease, backend: BackendState, now: float) -> float:
    """Return a running request's prompt and its output so far, which is counted in a stream and otherwise timed."""
    if lease.request is None:
        return 0
    output: float = lease.streamed_events
    if not output:
        output = max(now - lease.prefill_end, 0.0) * (backend.decode.value or 0.0)
    return _prompt_tokens(lease.request) + min(output, lease.request.max_output or math.inf)
