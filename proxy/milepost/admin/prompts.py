"""/admin/explain and /admin/warm, which both take the body of an inference request."""

import secrets
from collections.abc import Mapping
from typing import Any

import aiohttp
import orjson
from yarl import URL

from milepost.admin.chains import chain_id, pin, save_now, unpin
from milepost.admin.desk import Call, Desk
from milepost.admin.schemas import Candidate, Explanation, Price, Warmed
from milepost.config import Tenant
from milepost.dialects import ROUTED, Uninterpretable, dialect_for
from milepost.dialects.repairs import repaired
from milepost.engines.link import NETWORK_ERRORS
from milepost.gateway.demands import identify
from milepost.gateway.fleet import Pool
from milepost.gateway.refusal import Refusal, quoted, unavailable
from milepost.prompts import Identity
from milepost.routing.choice import STRATEGIES, Bid, Demand


async def explain(desk: Desk, call: Call) -> Explanation:
    """Say where a request would go, and why. Changes nothing."""
    pool, identity, demand = await _identify(desk, call, call.fields)
    if not (backends := desk.fleet.serving(pool)):
        raise unavailable("no_backend", "No backend is available for that model.")
    decision = desk.room.weigh(demand, backends)
    ranked = sorted(decision.bids, key=STRATEGIES[desk.settings.strategy])
    best = {bid.backend: bid for bid in reversed(ranked)}
    steps = decision.bid.plan.step_names if decision.bid.plan else ()
    return Explanation(
        pool.model,
        chain_id(demand.turn.chain),
        identity.prompt.tokens,
        identity.exact,
        decision.bid.backend,
        list(steps),
        [_candidate(bid) for bid in ranked if best[bid.backend] is bid],
    )


async def warm(desk: Desk, call: Call) -> Warmed:
    """Have a backend read a prompt now. A system prompt and tools alone will do."""
    fields = dialect_for(call.query.path).warm_fields(call.fields)
    _, identity, demand = await _identify(desk, call, fields)
    chain, request = demand.turn.chain, f"warm-{secrets.token_hex(8)}"
    pinned, wanted = chain in desk.state.ledger.threads.pins, call.query.pin or call.query.ttl is not None
    if wanted:  # first, so that it is placed and saved as a pinned one
        await pin(desk, chain, call.query.ttl)
    try:
        backend = await _send(desk, call, fields, request)
    except BaseException:
        if wanted and not pinned:
            await unpin(desk, chain)
        raise
    await save_now(desk)
    return Warmed(request, chain_id(chain), backend, identity.prompt.tokens, pinned or wanted)


def _candidate(bid: Bid) -> Candidate:
    cost = bid.cost
    price = Price(cost.total, cost.wait, cost.read, cost.displaced, cost.crowding, cost.files)
    return Candidate(bid.backend, bid.offer.reuse, bid.ready, bid.load, price)


async def _identify(desk: Desk, call: Call, fields: Mapping[str, Any]) -> tuple[Pool, Identity, Demand]:
    if (dialect := ROUTED.get(call.query.path)) is None:
        raise Refusal(400, "invalid_path", f"`path` must be one of {', '.join(ROUTED)}.")
    if desk.settings.repairs:
        fields = orjson.loads(repaired(orjson.dumps(fields), desk.settings.repairs))
    pool, tenant = desk.fleet.pool(fields.get("model"), call.query.path), _tenant(desk, call)
    try:
        return pool, *await identify(pool, dialect, fields, call.request.headers, tenant, desk.settings)
    except Uninterpretable as error:
        raise Refusal(400, "invalid_request", f"This is no request for {call.query.path}: {error}.") from None


def _tenant(desk: Desk, call: Call) -> Tenant | None:
    if not call.query.tenant:
        return None
    for tenant in desk.settings.tenants:
        if tenant.name == call.query.tenant:
            return tenant
    raise Refusal(404, "tenant_not_found", f"No tenant is named {quoted(call.query.tenant)}.")


async def _send(desk: Desk, call: Call, fields: Mapping[str, Any], request: str) -> str:
    """Through Milepost's own port, so that it takes the one forwarding path. Gives the backend's name."""
    tenant = _tenant(desk, call)
    if (key := tenant.key if tenant else desk.settings.api_key) is None and desk.settings.guarded:
        raise Refusal(400, "tenant_needed", "Name the tenant to warm it for, as in ?tenant=NAME.")
    host, port, *_ = call.request.get_extra_info("sockname")
    url = URL.build(scheme="http", host=host, port=port, path=call.query.path)
    headers = {"x-request-id": request, "Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
            http.post(url, data=orjson.dumps(fields), headers=headers) as response,
        ):
            said = (await response.text(errors="replace"))[:500]
    except NETWORK_ERRORS as error:
        raise Refusal(502, "warm_failed", f"The prompt was not read ({type(error).__name__}).") from None
    if response.status != 200:
        status = 400 if response.status < 500 else 502
        raise Refusal(status, "warm_failed", f"The prompt was refused with status {response.status}: {said}")
    return response.headers["x-milepost-backend"]
