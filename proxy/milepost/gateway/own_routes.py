"""The routes that Milepost answers from what it already knows."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from aiohttp import web

from milepost.core.errors import ProxyError
from milepost.core.request import WaitReason
from milepost.fleet.pools import Health
from milepost.gateway.access import check_host, check_origin, cors_headers, has_any_key, is_own_host
from milepost.gateway.answering import error_response
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.routes import is_listing
from milepost.metrics import CONTENT_TYPE

ANY_ORIGIN = {"Access-Control-Allow-Origin": "*"}
START_POLL_SECONDS = 0.02


async def models(context: Context, exchange: Exchange) -> web.StreamResponse:
    fleet, cors = context.fleet, cors_headers(exchange.http.headers, context.settings)
    if is_listing(exchange.path):
        return _json(fleet.listing(exchange.path), headers=cors)
    cards, wanted = fleet.cards(), exchange.path.partition("/models/")[2]
    if not wanted:
        return _json({"object": "list", "data": cards}, headers=cors)
    for card in cards:
        if card["id"] == fleet.resolve(wanted, context.settings.aliases):
            return _json(card, headers=cors)
    raise fleet.unknown(wanted)


async def liveness(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    return _json({"status": "ok"}, headers=ANY_ORIGIN)


async def readiness(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    while _has_just_started(context) and not _can_serve(context):  # noqa: ASYNC110 - the probes are polls too
        await asyncio.sleep(START_POLL_SECONDS)
    status = "ok" if _can_serve(context) else "unavailable"
    if context.traffic.draining:
        status = "draining"
    code, headers, settings = 200 if status == "ok" else 503, http.headers, context.settings
    # Backends are named after their addresses, which a web page must not learn. A balancer needs only the status.
    if "Origin" in headers or not (is_own_host(headers, settings) or has_any_key(headers, settings)):
        return _json({"status": status}, code, ANY_ORIGIN)
    health = {name: str(backend.health) for name, backend in context.fleet.backends.items()}
    return _json({"status": status, "state": context.state.status, "backends": health}, code)


def _can_serve(context: Context) -> bool:
    return context.ready.is_set() and bool(context.fleet.serving(None))


def _has_just_started(context: Context) -> bool:
    """Tell whether `milepost run` is so new that the engine alone might have been ready, while Milepost is not yet.

    A caller that is told 503 may not ask again for seconds.
    """
    return any(backend.link and backend.link.is_new for backend in context.settings.backends)


async def scrape(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    metrics, ledger = context.metrics, context.state.ledger
    if not has_any_key(http.headers, context.settings):  # the labels name the backends
        try:
            check_host(http.headers, context.settings)
            check_origin(http.headers, context.settings)
        except ProxyError as error:
            return error_response(error, http.path)
    metrics.up.clear()
    metrics.in_flight.clear()
    for name, backend in context.fleet.backends.items():
        metrics.up.labels(name).set(backend.usable or backend.health is Health.UNLOADED)
        metrics.in_flight.labels(name).set(len(ledger.backends[name].running) if name in ledger.backends else 0)
    metrics.waiting.set(len(context.queue))
    reasons = Counter(each.reason for each in context.queue.waiting())
    for reason in get_args(WaitReason):
        metrics.waiting_by_reason.labels(reason).set(reasons[reason])
    metrics.shared.set(context.state.status == "shared")
    metrics.store_bytes.set(ledger.store.catalogue.size if ledger.store else 0)
    return web.Response(body=metrics.render(), headers={"Content-Type": CONTENT_TYPE})


# These need no key.
UNLOGGED = {
    "/healthz": liveness,
    "/readyz": readiness,
    "/health": readiness,
    "/v1/health": readiness,
    "/metrics": scrape,
}


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode(value), content_type="application/json", headers=headers
    )
