"""Ask an engine that hides its template for a prompt's tokens.

No request that is being served waits for the answer.
"""

import asyncio
from array import array
from contextlib import suppress
from dataclasses import replace

from milepost.core.request import RoutingRequest, Usage
from milepost.engines.base import Engine
from milepost.engines.client import NETWORK_ERRORS
from milepost.engines.mirrors.alignment import aligned
from milepost.fleet.pools import Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange

MAX_CALLS = 2  # at once, on each backend; one that is slower than its traffic is asked less often
TOKENIZE_TIMEOUT = 30.0  # seconds


def answer_began(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Ask for a prompt's tokens if KV events need them.

    The prefill is over by now, and the next turn has not come.
    """
    if exchange.pool and any(backend.engine.follows_events for backend in exchange.pool.backends):
        _ask_in_background(context, exchange, attempt)


def answer_ended(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Learn from an answer's count of tokens, or ask for the tokens if it had none."""
    reply = attempt.received.reply
    engine = attempt.backend.engine
    # Some engines leave out a count of zero, so only an expected hit shows that one gives no count.
    expected_hit = bool(attempt.lease.candidate.reuse)
    if reply.cached_tokens:
        engine.counts_reuse = True
    elif reply.cached_tokens is None and reply.prompt_tokens and expected_hit:
        engine.counts_reuse = False

    identity = exchange.identity
    if exchange.pool and identity and reply.prompt_tokens:
        exchange.pool.identifier.observe(identity, reply.prompt_tokens)
    elif attempt.received.first_byte is not None:
        _ask_in_background(context, exchange, attempt)


async def with_engines_tokens(pool: Pool, request: RoutingRequest, body: bytes) -> RoutingRequest:
    """Return a request in the engine's own tokens, or as it is if they cannot be had.

    This waits for the engine, and is for explaining a request.
    """
    usable = [backend for backend in pool.backends if backend.usable]
    if not usable or not pool.identifier.learns:
        return request
    if request.exact or request.media:
        return request
    ids = await _tokenize(usable[0].engine, request, body)
    if not ids or not request.prompt.tokens:
        return request
    request, _ = aligned(request, Usage(request.prompt.tokens, counted=len(ids)), None)
    return replace(request, exact=True, token_ids=lambda: ids)


def _ask_in_background(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Start a call for a served prompt's tokens, if they are wanted and the backend has room."""
    pool = exchange.pool
    if exchange.identified is None or pool is None or attempt.received.status != 200:
        return
    request, identity = exchange.identified
    if identity is None or not identity.wants_ids:
        return
    name = attempt.backend.name
    calls = context.counting
    if list(calls.values()).count(name) >= MAX_CALLS:
        return
    engine = attempt.backend.engine
    body = attempt.outgoing.body

    async def learn() -> None:
        with context.metrics.survive("learn"):
            if ids := await _tokenize(engine, request, body):
                pool.identifier.observe_ids(identity, ids)
                await engine.note_tokens(request, ids)

    identity.wants_ids = False
    task = asyncio.create_task(learn())
    calls[task] = name
    task.add_done_callback(calls.pop)


async def _tokenize(engine: Engine, request: RoutingRequest, body: bytes) -> "array[int] | None":
    """Return the engine's token ids for a request's body, or None if it gives none in time."""
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(TOKENIZE_TIMEOUT):
            return await engine.tokenize(request.dialect, body)
    return None
