"""Ask an engine that hides its template for a prompt's tokens. No request that is being served waits for the answer."""

import asyncio
from array import array
from contextlib import suppress
from dataclasses import replace

from milepost.core.request import RoutingRequest, Usage
from milepost.engines.alignment import aligned
from milepost.engines.base import Engine
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange

MOST_AT_ONCE = 2  # for each backend; one that is slower than its traffic is asked about fewer prompts
PATIENCE = 30.0  # seconds


def answer_began(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Ask for the tokens if KV events need them. The prefill is over by now, and the next turn has not come."""
    if exchange.pool and any(backend.engine.follows_events for backend in exchange.pool.backends):
        _ask(context, exchange, attempt)


def answer_ended(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Learn from the response's usage, or ask for the tokens if it had none."""
    reply, engine = attempt.reply, attempt.backend.engine
    if reply.cached_tokens:
        engine.counts_reuse = True
    elif reply.cached_tokens is None and reply.prompt_tokens and attempt.lease.candidate.reuse:
        engine.counts_reuse = False  # some leave out a count of zero, so only an expected hit tells
    if exchange.pool and exchange.identity and reply.prompt_tokens:
        exchange.pool.identifier.observe(exchange.identity, reply.prompt_tokens)
    elif attempt.first_byte is not None:
        _ask(context, exchange, attempt)


async def with_engines_tokens(pool: Pool, request: RoutingRequest, body: bytes) -> RoutingRequest:
    """Give the request in the engine's own tokens, if they can be had. This waits, and is for explaining a request."""
    engine = next((backend.engine for backend in pool.backends if backend.usable), None)
    if engine is None or request.exact or request.media or not pool.identifier.learns:
        return request
    ids = await _tokens(engine, request, body)
    if not ids or not request.prompt.tokens:
        return request
    request, _ = aligned(request, Usage(request.prompt.tokens, counted=len(ids)), None)
    return replace(request, exact=True, token_ids=lambda: ids)


def _ask(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    identity, request, pool = exchange.identity, exchange.request, exchange.pool
    if not (identity and request and pool and identity.wants_ids and attempt.status == 200):
        return
    engine, body, name = attempt.backend.engine, attempt.body, attempt.backend.name
    if sum(asked == name for asked in context.counting.values()) >= MOST_AT_ONCE:
        return

    async def learn() -> None:
        with context.metrics.survive("learn"):
            if ids := await _tokens(engine, request, body):
                pool.identifier.observe_ids(identity, ids)
                await engine.note_tokens(request, ids)

    identity.wants_ids = False
    task = asyncio.create_task(learn())
    context.counting[task] = name
    task.add_done_callback(context.counting.pop)


async def _tokens(engine: Engine, request: RoutingRequest, body: bytes) -> "array[int] | None":
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(PATIENCE):
            return await engine.tokenize(request.dialect, body)
    return None
