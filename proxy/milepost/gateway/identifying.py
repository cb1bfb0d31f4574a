"""The identify phase: find which backends may serve a request, and reduce its prompt to keys."""

from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.core.errors import ProxyError
from milepost.core.prompt import Prompt
from milepost.core.request import RoutingRequest
from milepost.dialects import Dialect, Uninterpretable
from milepost.fleet.pools import Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.folding import fold
from milepost.gateway.headers import is_side_request, session_id
from milepost.gateway.naming import ModelPending, find_pool
from milepost.gateway.routes import STORED_RESPONSE, Route, is_passed, not_allowed

BYTES_PER_TOKEN = 4
OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
PRIMER_SLACK = 256  # tokens of a primer that the request itself may lack


async def address(context: Context, exchange: Exchange) -> None:
    """Find which backends may serve a request."""
    await _find_target(context, exchange)
    if context.settings.tenants:
        await context.tenancy.check_owner(exchange)
    if exchange.pool and context.tenancy.applies(exchange.pool):
        if (own := await context.tenancy.pool_for(exchange, exchange.pool)) is None:
            raise ModelPending(exchange.pool.model, exchange.pool.backends)
        exchange.pool = own
    if exchange.response_id:
        if exchange.response_id not in context.state.ledger.responses:
            await context.state.sync()
        stored = context.state.ledger.responses.get(exchange.response_id)
        exchange.owner = context.fleet.backends.get(stored.backend) if stored else None


async def identify(context: Context, exchange: Exchange) -> None:
    """Reduce a request's prompt to keys, as it will be sent."""
    if exchange.fold or (exchange.pool and exchange.pool.folds):
        with context.metrics.survive("identify"):
            await fold(context, exchange)
    if exchange.dialect and exchange.pool:
        exchange.identity = exchange.request = None
        if not exchange.response_id and not exchange.is_opaque:  # with an id, most of the prompt is on the backend
            with context.metrics.survive("identify"), suppress(Uninterpretable):
                await identify_prompt(context, exchange, exchange.dialect, exchange.pool)
        if exchange.request is None:  # it still takes a slot and overwrites it, but matches only itself
            ends = array("I", [len(exchange.body) // BYTES_PER_TOKEN + 1])
            exchange.request = RoutingRequest(
                Prompt(xxh32_digest(exchange.body, seed=2), ends),
                exact=False,
                arrived=exchange.arrived,
                isolated=context.tenancy.isolates(exchange.pool),
                tenant=exchange.tenant_name,
            )


async def _find_target(context: Context, exchange: Exchange) -> None:
    """Find the request's pool, or the stored response that ties it to one backend."""
    path, fields = exchange.path, exchange.fields
    if exchange.route is Route.RESPONSE:
        stored = STORED_RESPONSE.fullmatch(path)
        name = stored["id"] if stored else fields.get("id")
        if not name or not isinstance(name, str):
            raise ProxyError(400, "missing_id", "Name the completion in the field `id`.")
        exchange.response_id = name
    elif exchange.route is not Route.STABLE:
        pool = await find_pool(context, exchange)
        able = [backend for backend in pool.backends if path in backend.engine.routes.posts]
        if (
            len(able) < len(pool.backends)
            and exchange.route is not Route.SOCKET
            and not is_passed(path, context.settings.passes)
        ):
            if not able:
                raise not_allowed("POST", path)
            pool = replace(pool, backends=able)
        if named := [each for each in pool.backends if each.engine.is_named(exchange.http.headers, fields)]:
            pool = replace(pool, backends=named)
        exchange.pool = pool
        if "responses" in path and isinstance(previous := fields.get("previous_response_id"), str):
            exchange.response_id = previous


async def identify_prompt(context: Context, exchange: Exchange, dialect: Dialect, pool: Pool) -> RoutingRequest:
    """Fill in the exchange's `identity` and `request`. Raises Uninterpretable."""
    fields, headers = exchange.fields, exchange.http.headers
    identity = await pool.identifier.identify(dialect, fields, exchange.tenant_name)
    prompt, steer = identity.prompt, context.settings.steer
    isolated, salt_key = context.tenancy.isolates(pool), context.tenancy.salt_key(exchange)

    engine_part: dict[str, Any] = {}
    primer = 0
    for engine in {type(backend.engine): backend.engine for backend in pool.backends}.values():
        as_sent = {**fields, **engine.salt_fields(fields, salt_key)} if salt_key else fields
        engine_part |= engine.read_fields(as_sent, dialect.name, prompt)
        first_turn = prompt.first_turn_end >= prompt.last_message_end
        if steer == "store" and first_turn and not isolated and (cut := engine.primer(fields, dialect.name)):
            start = (await pool.identifier.identify(dialect, cut, exchange.tenant_name)).prompt
            if start.tokens - start.common(prompt) <= PRIMER_SLACK:  # or the template writes the tools further on
                primer = start.tokens

    label = None
    if session := session_id(headers):
        label = xxh3_64_intdigest(session.encode(errors="surrogatepass") + prompt.cut(prompt.system_end).keys)
    limits = [limit for limit in map(fields.get, OUTPUT_LIMITS) if type(limit) is int and 0 < limit < 2**31]
    exchange.identity = identity
    exchange.request = RoutingRequest(
        prompt,
        identity.message_hashes,
        exact=identity.exact,
        steer=steer != "off",
        engine=engine_part,
        dialect=dialect.name,
        model=pool.model,
        media=identity.media,
        user_starts=identity.user_starts,
        side=is_side_request(headers),
        session_label=label,
        max_output=max(limits, default=None),
        arrived=exchange.arrived,
        primer=primer,
        isolated=isolated,
        id=exchange.id,
        tenant=exchange.tenant_name,
        traits=identity.traits,
        token_ids=identity.token_ids if identity.pieces else None,
    )
    return exchange.request
