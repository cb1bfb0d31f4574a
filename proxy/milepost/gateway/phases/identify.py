"""The identify phase: find which backends may serve a request, and reduce its prompt to keys."""

from array import array
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_intdigest, xxh32_digest

from milepost.core.errors import ProxyError
from milepost.core.prompt import Prompt
from milepost.core.request import Origin, RoutingRequest
from milepost.dialects import Dialect, Uninterpretable
from milepost.fleet.pools import Backend, Pool
from milepost.gateway.clients import client_name
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange, Identified
from milepost.gateway.folding import fold
from milepost.gateway.http.headers import is_side_request, session_id
from milepost.gateway.model_use import without_needless_load
from milepost.gateway.naming import ModelPending, find_pool
from milepost.gateway.repairing import remember_system_prompt
from milepost.gateway.routes.classify import STORED_RESPONSE, Route, is_passed, not_allowed

BYTES_PER_TOKEN = 4  # for the length of a prompt that cannot be read
OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
MAX_OUTPUT_LIMIT = 2**31 - 1  # any larger one counts as none
MAX_PRIMER_EXCESS = 256  # tokens of a primer that the request itself may lack


async def find_target(context: Context, exchange: Exchange) -> None:
    """Find the pool that may serve a request, and any stored response that ties it to one backend.

    Raises ModelPending if there is no pool yet, and another ProxyError if there will be none.
    """
    target = exchange.target
    target.revision = context.fleet.revision
    if exchange.route is Route.RESPONSE:
        target.response_id = _named_response(exchange)
    elif exchange.route is not Route.STABLE:
        whole_pool = without_needless_load(exchange, await find_pool(context, exchange))
        exchange.pool = _narrow_to_able(context, exchange, whole_pool)
        previous = exchange.fields.get("previous_response_id")
        if isinstance(previous, str) and "responses" in exchange.path:
            target.response_id = previous

    if context.tenancy.tells_callers_apart:
        await context.tenancy.check_owner(exchange)
    if exchange.pool and context.tenancy.applies(exchange.pool):
        tenants_pool = await context.tenancy.pool_for(exchange, exchange.pool)
        if tenants_pool is None:
            raise ModelPending(exchange.pool.model, exchange.pool.backends)
        exchange.pool = tenants_pool
    if target.response_id:
        target.owner = await _backend_storing(context, target.response_id)


def _named_response(exchange: Exchange) -> str:
    """Return the id of the response or completion that a request names in its path or its body."""
    if in_path := STORED_RESPONSE.fullmatch(exchange.path):
        return in_path["id"]
    name = exchange.fields.get("id")
    if not name or not isinstance(name, str):
        raise ProxyError(400, "missing_id", "Name the completion in the field `id`.")
    return name


def _narrow_to_able(context: Context, exchange: Exchange, pool: Pool) -> Pool:
    """Narrow a pool to the backends that take POSTs on a request's path, or refuse it with 403.

    WebSockets and the paths of `--pass` are exempt. If the client asks for a data-parallel rank
    that is in the pool, only that rank stays.
    """
    path = exchange.path
    able = [backend for backend in pool.backends if path in backend.engine.routes.posts]
    some_lack_route = len(able) < len(pool.backends) and exchange.route is not Route.SOCKET
    if some_lack_route and not is_passed(path, context.settings.passes):
        if not able:
            raise not_allowed("POST", path)
        pool = replace(pool, backends=able)

    headers = exchange.http.headers
    fields = exchange.fields
    ranks = [backend for backend in pool.backends if backend.engine.is_rank_for(headers, fields)]
    if ranks:
        return replace(pool, backends=ranks)
    return pool


async def _backend_storing(context: Context, response_id: str) -> Backend | None:
    """Return the backend that stores a response, or None if no replica knows one in the fleet."""
    if response_id not in context.state.ledger.responses:
        await context.state.sync()
    stored = context.state.ledger.responses.get(response_id)
    if not stored:
        return None
    return context.fleet.backends.get(stored.backend)


async def identify(context: Context, exchange: Exchange, *, is_opaque: bool) -> None:
    """Reduce a request's prompt to keys, as it will be sent, and set `exchange.identified`.

    With `is_opaque` the prompt is not looked into, since that may be what kills the engine.
    """
    pool = exchange.pool
    model_needs_folds = pool is not None and bool(pool.folds)
    if exchange.folding.trial or model_needs_folds:
        with context.metrics.survive("identify"):
            await fold(context, exchange)
    if exchange.dialect is None or pool is None:
        return

    exchange.identified = None
    is_mostly_on_backend = bool(exchange.target.response_id)
    if not is_mostly_on_backend and not is_opaque:
        with context.metrics.survive("identify"), suppress(Uninterpretable):
            await identify_prompt(context, exchange, exchange.dialect, pool)
    if exchange.identified is None:
        exchange.identified = Identified(_unread_request(context, exchange, pool), identity=None)
    remember_system_prompt(context, exchange)


def _unread_request(context: Context, exchange: Exchange, pool: Pool) -> RoutingRequest:
    """Return a stand-in for a prompt that was not read.

    The request still takes a slot and overwrites it, but matches only itself.
    """
    key = xxh32_digest(exchange.body, seed=2)
    tokens = len(exchange.body) // BYTES_PER_TOKEN + 1
    return RoutingRequest(
        Prompt(key, array("I", [tokens])),
        exact=False,
        arrived=exchange.arrived,
        origin=Origin(tenant=exchange.caller.tenant_name, isolated=context.tenancy.isolates(pool)),
    )


async def identify_prompt(
    context: Context, exchange: Exchange, dialect: Dialect, pool: Pool
) -> RoutingRequest:
    """Return a request as the scheduler sees it, and set `exchange.identified`.

    Raises Uninterpretable.
    """
    fields = exchange.fields
    tenant = exchange.caller.tenant_name
    identity = await pool.identifier.identify(dialect, fields, tenant)
    prompt = identity.prompt
    steer = context.settings.steer
    isolated = context.tenancy.isolates(pool)
    salt_key = context.tenancy.salt_key(exchange.caller)

    may_prime = steer == "store" and prompt.is_first_turn and not isolated
    engine_fields: dict[str, Any] = {}
    primer_tokens = 0
    engines_by_kind = {type(backend.engine): backend.engine for backend in pool.backends}
    for engine in engines_by_kind.values():
        as_sent = fields
        if salt_key:
            as_sent = {**fields, **engine.salt_fields(fields, salt_key)}
        engine_fields |= engine.read_fields(as_sent, dialect.name, prompt)
        if not may_prime:
            continue
        if primer_fields := engine.primer(fields, dialect.name):
            primer = (await pool.identifier.identify(dialect, primer_fields, tenant)).prompt
            # The excess is large if the template writes the tools further on.
            excess = primer.tokens - primer.common(prompt)
            if excess <= MAX_PRIMER_EXCESS:
                primer_tokens = primer.tokens

    headers = exchange.http.headers
    origin = Origin(
        exchange.id,
        tenant,
        isolated=isolated,
        session_label=_session_label(headers, prompt),
        side=is_side_request(headers),
        client=client_name(headers),
        warming=exchange.id in context.carryover.warming,
    )
    request = RoutingRequest(
        prompt,
        identity.message_hashes,
        exact=identity.exact,
        steer=steer != "off",
        engine=engine_fields,
        dialect=dialect.name,
        model=pool.model,
        media=identity.media,
        user_starts=identity.user_starts,
        max_output=_max_output(fields),
        arrived=exchange.arrived,
        primer=primer_tokens,
        origin=origin,
        traits=identity.traits,
        token_ids=identity.token_ids if identity.pieces else None,
    )
    exchange.identified = Identified(request, identity)
    return request


def _session_label(headers: Mapping[str, str], prompt: Prompt) -> int | None:
    """Return a hash of the client's id for its session and of the system prompt, or None."""
    session = session_id(headers)
    if not session:
        return None
    system_keys = prompt.cut(prompt.system_end).keys
    return xxh3_64_intdigest(session.encode(errors="surrogatepass") + system_keys)


def _max_output(fields: Mapping[str, Any]) -> int | None:
    """Return the largest limit that a request sets on its output, or None if it sets none."""
    given = map(fields.get, OUTPUT_LIMITS)
    limits = [limit for limit in given if type(limit) is int and 0 < limit <= MAX_OUTPUT_LIMIT]
    return max(limits, default=None)
