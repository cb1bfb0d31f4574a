"""The routes /admin/explain and /admin/warm, which both take the body of an inference request."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from milepost.admin import schemas
from milepost.admin.calls import Call
from milepost.admin.chain_views import chain_id, pin_ends
from milepost.admin.chains import pin, save_idle_slots, unpin
from milepost.admin.schemas import Explanation, Price, Warmed
from milepost.clock import wait_until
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
from milepost.gateway.failures.waiting import is_changing
from milepost.gateway.folding import fold
from milepost.gateway.naming import ModelPending, find_pool
from milepost.gateway.phases.identify import identify_prompt

MAX_QUOTED_CHARACTERS = 500  # of the answer to a prompt that was refused
FIRST_PROBE_TIMEOUT = 30.0  # seconds


async def explain(context: Context, call: Call) -> Explanation:
    """Say where a request would go, and why. Changes nothing."""
    pool, request = await _identify(context, call, call.fields)
    backends = context.fleet.serving(pool)
    if not backends:
        raise unavailable("no_backend", "No backend is available for that model.")
    request = await with_engines_tokens(pool, request, msgspec.json.encode(call.fields))
    ranked = context.queue.rank(request, [backend.name for backend in backends])

    best_by_backend: dict[str, Candidate] = {}
    for candidate in ranked:
        best_by_backend.setdefault(candidate.backend, candidate)
    chosen = ranked[0]
    steps: list[str] = []
    if chosen.plan:
        steps = list(chosen.plan.step_names)
    return Explanation(
        model=pool.model,
        chain=chain_id(context.state.ledger.history.conversations.id_of(request.prompt.chain)),
        prompt_tokens=request.prompt.tokens,
        exact=request.exact,
        choice=chosen.backend,
        steps=steps,
        backends=[_candidate_view(candidate) for candidate in best_by_backend.values()],
    )


async def warm(context: Context, call: Call) -> Warmed:
    """Have a backend read a prompt now. A system prompt and tools alone will do."""
    fields = dialect_for(call.query.path).warm_fields(call.fields)
    _, request = await _identify(context, call, fields)
    chain = context.state.ledger.history.conversations.id_of(request.prompt.chain)
    request_id = f"warm-{secrets.token_hex(8)}"
    was_pinned = chain in pin_ends(context.state.ledger, context.clock())
    wants_pin = call.query.pin or call.query.ttl is not None

    if wants_pin:  # before it is sent, so that it is placed and saved as a pinned one
        await pin(context, chain, call.query.ttl)
    context.carryover.warming.add(request_id)
    try:
        backend = await _send_to_self(context, call, fields, request_id)
    except BaseException:
        if wants_pin and not was_pinned:
            await unpin(context, chain)
        raise
    finally:
        context.carryover.warming.discard(request_id)
    await save_idle_slots(context)
    is_pinned = was_pinned or wants_pin
    return Warmed(request_id, chain_id(chain), backend, request.prompt.tokens, is_pinned)


def _candidate_view(candidate: Candidate) -> schemas.Candidate:
    cost = candidate.cost
    price = Price(cost.total, cost.wait, cost.prefill, cost.displaced, cost.crowding, cost.files)
    return schemas.Candidate(
        candidate.backend, candidate.reuse, candidate.ready, candidate.ranking.load, price
    )


async def _identify(
    context: Context, call: Call, fields: Mapping[str, Any]
) -> tuple[Pool, RoutingRequest]:
    """Find the pool of an inference request and identify its prompt, as the gateway would."""
    path = call.query.path
    dialect = ROUTED.get(path)
    if dialect is None:
        raise ProxyError(400, "invalid_path", f"`path` must be one of {', '.join(ROUTED)}.")
    if context.settings.repairs:
        body = repaired(msgspec.json.encode(fields), context.settings.repairs)
        if "system-prompt" in context.settings.repairs:
            sender = (call.query.tenant, "")
            body, _ = await context.carryover.system_prompts.repair(dialect, body, sender)
        fields = msgspec.json.decode(body)

    tenant = _find_tenant(context, call.query.tenant)
    exchange = Exchange(
        call.request,
        id="",
        arrived=0.0,
        tenant=tenant,
        tenant_name=call.query.tenant,
        path=path,
        dialect=dialect,
        fields=fields,
    )
    pool = await _find_pool(context, exchange)
    exchange.pool = pool
    await fold(context, exchange)
    if context.settings.tenants:  # a tenant that has not been given backends yet may get any
        pool = replace(pool, backends=context.tenancy.open_to(exchange, pool) or pool.backends)
    try:
        return pool, await identify_prompt(context, exchange, dialect, pool)
    except Uninterpretable as error:
        message = f"This is no request for {path}: {error}."
        raise ProxyError(400, "invalid_request", message) from None


async def _find_pool(context: Context, exchange: Exchange) -> Pool:
    """Return a request's pool. As for a client, a backend that has just been added is awaited."""
    with suppress(ModelPending):
        return await find_pool(context, exchange)
    await wait_until(lambda: not is_changing(context.fleet), FIRST_PROBE_TIMEOUT)
    return await find_pool(context, exchange)


def _find_tenant(context: Context, name: str) -> Tenant | None:
    """Return the tenant of that name, or None if the name is empty."""
    if not name:
        return None
    for tenant in context.settings.tenants:
        if tenant.name == name:
            return tenant
    raise ProxyError(404, "tenant_not_found", f"No tenant is named {quoted(name)}.")


def _client_key(context: Context, tenant_name: str) -> str | None:
    """Return the key to send as the named tenant or as a plain client, if one is needed."""
    if tenant := _find_tenant(context, tenant_name):
        return tenant.key
    if context.tenancy.has_only_tenants:
        message = "Name the tenant to warm it for, as in ?tenant=NAME."
        raise ProxyError(400, "tenant_needed", message)
    if context.settings.guarded:
        return context.tenancy.own_key
    return None


async def _send_to_self(
    context: Context, call: Call, fields: Mapping[str, Any], request_id: str
) -> str:
    """Send a request to Milepost's own port, so that it takes the one forwarding path.

    Return the name of the backend that served it.
    """
    headers = {"x-request-id": request_id, "Content-Type": "application/json"}
    if key := _client_key(context, call.query.tenant):
        headers["Authorization"] = f"Bearer {key}"
    host, port, *_ = call.request.get_extra_info("sockname")
    url = URL.build(scheme=call.request.scheme, host=host, port=port, path=call.query.path)
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
            # This is its own socket, which the certificate need not name.
            http.post(
                url, data=msgspec.json.encode(fields), headers=headers, ssl=False
            ) as response,
        ):
            answer = await response.text(errors="replace")
    except NETWORK_ERRORS as error:
        message = f"The prompt was not read ({type(error).__name__})."
        raise ProxyError(502, "warm_failed", message) from None

    if response.status == 200:
        return response.headers["x-milepost-backend"]
    excerpt = answer[:MAX_QUOTED_CHARACTERS]
    message = f"The prompt was refused with status {response.status}: {excerpt}"
    if response.status < 500:
        raise ProxyError(400, "warm_failed", message)
    raise ProxyError(502, "warm_failed", message)
