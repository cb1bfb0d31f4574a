"""The routes that Milepost answers from what it already knows: models, health and metrics."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

import msgspec
from aiohttp import web

from milepost.core.errors import ProxyError
from milepost.core.request import WaitReason
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Health
from milepost.gateway.callers import user_metrics
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.http.access import (
    check_host,
    check_origin,
    cors_headers,
    has_any_key,
    has_key,
    is_own_host,
)
from milepost.gateway.http.answering import error_response
from milepost.gateway.routes.classify import READS, is_listing
from milepost.gateway.routes.owner import own_engine
from milepost.metrics import CONTENT_TYPE

ANY_ORIGIN = {"Access-Control-Allow-Origin": "*"}
START_POLL_SECONDS = 0.02
ENGINE_METRICS_TIMEOUT = 1.0
START_TIME = "Process-Start-Time-Unix"  # a header of llama.cpp's metrics


async def models(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Answer with the whole fleet's models, or with the one that the path names."""
    fleet = context.fleet
    cors = cors_headers(exchange.http.headers, context.settings)
    if is_listing(exchange.path):
        return _json(fleet.listing(exchange.path), headers=cors)
    cards = fleet.cards()
    _, _, wanted = exchange.path.partition("/models/")
    if not wanted:
        return _json({"object": "list", "data": cards, **fleet.beside_cards()}, headers=cors)
    model = fleet.resolve(wanted, context.settings.aliases)
    for card in cards:
        if card["id"] == model:
            return _json(card, headers=cors)
    raise fleet.unknown(wanted)


async def liveness(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    """Answer that Milepost is running, whatever its backends' health."""
    return _json({"status": "ok"}, headers=ANY_ORIGIN)


async def readiness(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    """Answer 200 if a request could be served now, and 503 if not."""
    # This polls, as the probes that it waits for do.
    while _has_just_started(context) and not _can_serve(context):  # noqa: ASYNC110
        await asyncio.sleep(START_POLL_SECONDS)
    if context.traffic.draining:
        status = "draining"
    elif _can_serve(context):
        status = "ok"
    else:
        status = "unavailable"
    code = 200 if status == "ok" else 503
    if not _may_see_backends(context, http.headers):
        return _json({"status": status}, code, ANY_ORIGIN)
    health = {name: str(backend.health) for name, backend in context.fleet.backends.items()}
    return _json({"status": status, "state": context.state.status, "backends": health}, code)


def _can_serve(context: Context) -> bool:
    return context.startup.ready.is_set() and bool(context.fleet.serving(None))


def _has_just_started(context: Context) -> bool:
    """Tell whether `milepost run` is so new that the engine alone might be ready before Milepost.

    A caller that is told 503 may not ask again for seconds.
    """
    return any(backend.link and backend.link.is_new for backend in context.settings.backends)


def _may_see_backends(context: Context, headers: Mapping[str, str]) -> bool:
    """Tell whether a caller may be told the backends' names.

    They are named after their addresses, which a web page must not learn. A balancer needs only
    the status.
    """
    if "Origin" in headers:
        return False
    return is_own_host(headers, context.settings) or has_any_key(headers, context.settings)


async def scrape(context: Context, http: web.BaseRequest) -> web.StreamResponse:
    """Answer with the metrics. A foreign page is refused, since the labels name the backends."""
    if not has_any_key(http.headers, context.settings):
        try:
            check_host(http.headers, context.settings)
            check_origin(http.headers, context.settings)
        except ProxyError as error:
            return error_response(error, http.path)
    engines_series, headers = await _engines_metrics(context, http.headers)
    _update_gauges(context)
    body = context.metrics.render() + user_metrics(context, http.headers)
    headers["Content-Type"] = CONTENT_TYPE
    return web.Response(body=body + engines_series, headers=headers)


async def _engines_metrics(
    context: Context, headers: Mapping[str, str]
) -> tuple[bytes, dict[str, str]]:
    """Return the series and headers that the engine of `milepost run` would show this caller.

    An engine that has none, or is slow to give them, takes nothing from Milepost's own.
    """
    settings = context.settings
    engine = own_engine(settings)
    has_owners_key = settings.api_key is not None and has_key(headers, settings.api_key)
    if engine is None or (settings.guarded and not has_owners_key):
        return b"", {}
    server = context.fleet.backends.get(engine.name)
    if server is None or not server.usable or server.engine.swaps_models:
        return b"", {}
    client = server.client
    with suppress(*NETWORK_ERRORS):
        async with (
            asyncio.timeout(ENGINE_METRICS_TIMEOUT),
            await client.send("GET", "/metrics", client.credentials, None) as answer,
        ):
            if answer.status == 200 and answer.content_type == "text/plain":
                kept = {name: value for name, value in answer.headers.items() if name == START_TIME}
                return await answer.read(), kept
    return b"", {}


def _update_gauges(context: Context) -> None:
    """Set the gauges, which are worked out only when they are asked for."""
    metrics = context.metrics
    ledger = context.state.ledger
    metrics.up.clear()
    metrics.in_flight.clear()
    for name, backend in context.fleet.backends.items():
        metrics.up.labels(name).set(backend.usable or backend.health is Health.UNLOADED)
        in_flight = 0
        if name in ledger.backends:
            in_flight = len(ledger.backends[name].running)
        metrics.in_flight.labels(name).set(in_flight)

    metrics.waiting.set(len(context.queue))
    reasons = Counter(waiting.reason for waiting in context.queue.waiting())
    for reason in get_args(WaitReason):
        metrics.waiting_by_reason.labels(reason).set(reasons[reason])
    metrics.shared.set(context.state.status == "shared")
    store_bytes = 0
    if ledger.store:
        store_bytes = ledger.store.catalogue.size
    metrics.store_bytes.set(store_bytes)


# These need no key, and leave no line in the log.
UNLOGGED = {
    "/healthz": liveness,
    "/readyz": readiness,
    "/health": readiness,
    "/v1/health": readiness,
    "/metrics": scrape,
}


def is_unlogged(context: Context, http: web.BaseRequest) -> bool:
    """Tell whether a request is for one of `UNLOGGED`. The metrics of a router's model are not."""
    if http.path not in UNLOGGED or http.method not in READS:
        return False
    names_model = http.path == "/metrics" and "model" in http.query
    return not (names_model and own_engine(context.settings))


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)
