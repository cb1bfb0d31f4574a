"""Decide whether a request fits on a backend at all. Fit comes before price."""

import math
from collections.abc import Sequence

from milepost.core.backend_state import BackendState
from milepost.core.request import RoutingRequest

OUTPUT_SHARE = 1 / 8  # of a shared KV pool, the most that is kept free for one request's output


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


def pool_tokens(request: RoutingRequest, pool: int) -> int:
    """Give what a request may take of a KV pool that all slots share."""
    return request.prompt.tokens + min(request.max_output or pool, int(pool * OUTPUT_SHARE))


def has_room_in_pool(request: RoutingRequest, backend: BackendState, pool: int, queued_tokens: int) -> bool:
    """Tell whether a request fits beside those that run and those ahead of it. If not, one of them would fail."""
    taken = queued_tokens + sum(pool_tokens(each.request, pool) for each in backend.running.values() if each.request)
    return not taken or taken + pool_tokens(request, pool) <= pool
