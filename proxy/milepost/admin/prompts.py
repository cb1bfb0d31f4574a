"""/admin/explain and /admin/warm, which both take the body of an inference request."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from milepost.admin import schemas
from milepost.admin.calls import Call
from milepost.admin.chains import chain_id, pin, save_now, unpin
from milepost.admin.schemas import Explanation, Price, Warmed
from milepost.config import Tenant
from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.core.request import Candidate, RoutingRequest
from milepost.dialects import ROUTED, Uninterpretable, dialect_for
from milepost.dialects.repairs import repaired
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Pool
from milepost.gateway.context import Context
from milepost.gateway.counting import with_engines_tokens
from milepost.gateway.exchange import Exchange
from milepost.gateway.folding import fold
from milepost.gateway.identifying import identify_prompt
from milepost.gateway.naming import find_pool
from milepost.insight.gain import WARMING


async def explain(context: Context, call: Call) -> Explanation:
    """Say where a request would go, and why. Changes nothing."""
    pool, request = await _identify(context, call, call.fields)
    if not (backends := context.fleet.serving(pool)):
        raise unavailable("no_backend", "No backend is available for that model.")
    request = await with_engines_tokens(pool, request, msgspec.json.encode(call.fields))
    ranked = context.queue.rank(request, [backend.name for backend in backends])
    best = {candidate.backend: candidate for candidate in reversed(ranked)}
    return Explanation(
        model=pool.model,
        chain=chain_id(request.prompt.chain),
        prompt_tokens=request.prompt.tokens,
        exact=request.exact,
        choice=ranked[0].backend,
        steps=list(ranked[0].plan.step_names) if ranked[0].plan else [],
        backends=[_view(candidate) for candidate in ranked if best[candidate.backend] is candidate],
    )


async def warm(context: Context, call: Call) -> Warmed:
    """Have a backend read a prompt now. A system prompt and tools alone will do."""
    fields = dialect_for(call.query.path).warm_fields(call.fields)
    _, identified = await _identify(context, call, fields)
    chain, request = identified.prompt.chain, WARMING + secrets.token_hex(8)
    pinned, wanted = chain in context.state.ledger.sessions.pins, call.query.pin or call.query.ttl is not None
    if wanted:  # first, so that it is placed and saved as a pinned one
        await pin(context, chain, call.query.ttl)
    try:
        backend = await _send(context, call, fields, request)
    except BaseException:
        if wanted and not pinned:
            await unpin(context, chain)
        raise
    await save_now(context)
    return Warmed(request, chain_id(chain), backend, identified.prompt.tokens, pinned or wanted)


def _view(candidate: Candidate) -> schemas.Candidate:
    cost = candidate.cost
    price = Price(cost.total, cost.wait, cost.prefill, cost.displaced, cost.crowding, cost.files)
    return schemas.Candidate(candidate.backend, candidate.reuse, candidate.ready, candidate.load, price)


async def _identify(context: Context, call: Call, fields: Mapping[str, Any]) -> tuple[Pool, RoutingRequest]:
    if (dialect := ROUTED.get(call.query.path)) is None:
        raise ProxyError(400, "invalid_path", f"`path` must be one of {', '.join(ROUTED)}.")
    if context.settings.repairs:
        fields = msgspec.json.decode(repaired(msgspec.json.encode(fields), context.settings.repairs))
    tenant = _tenant(context, call)
    exchange = Exchange(call.request, "", 0.0, tenant=tenant, tenant_name=call.query.tenant, fields=fields)
    exchange.path, exchange.dialect = call.query.path, dialect
    pool = exchange.pool = await find_pool(context, exchange)
    await fold(context, exchange)
    if context.settings.tenants:  # a tenant that has not been given backends yet may get any
        pool = replace(pool, backends=context.tenancy.open_to(exchange, pool) or pool.backends)
    try:
        return pool, await identify_prompt(context, exchange, dialect, pool)
    except Uninterpretable as error:
        raise ProxyError(400, "invalid_request", f"This is no request for {call.query.path}: {error}.") from None


def _tenant(context: Context, call: Call) -> Tenant | None:
    if not call.query.tenant:
        return None
    for tenant in context.settings.tenants:
        if tenant.name == call.query.tenant:
            return tenant
    raise ProxyError(404, "tenant_not_found", f"No tenant is named {quoted(call.query.tenant)}.")


async def _send(context: Context, call: Call, fields: Mapping[str, Any], request: str) -> str:
    """Send it through Milepost's own port, so that it takes the one forwarding path. Give the backend's name."""
    tenant = _tenant(context, call)
    if (key := tenant.key if tenant else context.settings.api_key) is None and context.settings.guarded:
        raise ProxyError(400, "tenant_needed", "Name the tenant to warm it for, as in ?tenant=NAME.")
    host, port, *_ = call.request.get_extra_info("sockname")
    url = URL.build(scheme=call.request.scheme, host=host, port=port, path=call.query.path)
    headers = {"x-request-id": request, "Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
            # This is its own socket, which the certificate need not name.
            http.post(url, data=msgspec.json.encode(fields), headers=headers, ssl=False) as response,
        ):
            said = (await response.text(errors="replace"))[:500]
    except NETWORK_ERRORS as error:
        raise ProxyError(502, "warm_failed", f"The prompt was not read ({type(error).__name__}).") from None
    if response.status != 200:
        status = 400 if response.status < 500 else 502
        raise ProxyError(status, "warm_failed", f"The prompt was refused with status {response.status}: {said}")
    return response.headers["x-milepost-backend"]
