"""Resumable streams, as llama.cpp has them, which go on after their client has left.

The engine gives one to anyone with its `X-Conversation-Id`, so each tenant's ids get a prefix that only its key
yields. The backends are asked which of them has a stream. So nothing is stored, and any replica can find it.
"""

import asyncio
import hmac
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from milepost.config import Settings, Tenant
from milepost.core.errors import ProxyError, unavailable
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Backend
from milepost.gateway.access import cors_headers
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.headers import end_to_end
from milepost.gateway.reads import relay_read
from milepost.gateway.routes import STREAM, STREAM_LOOKUP

MOST_IDS = 10_000  # in one lookup, which the web UI makes for all of its conversations

Stream = Mapping[str, Any]


def prefix_for(tenant: Tenant | None, settings: Settings) -> str:
    key = tenant.key if tenant else settings.api_key if settings.tenants else None
    return hmac.digest(key.encode(), b"conversation", "sha256").hex()[:32] + "-" if key else ""


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    request, prefix = exchange.http, prefix_for(exchange.tenant, context.settings)
    cors = cors_headers(request.headers, context.settings)
    if request.path.rstrip("/") == STREAM_LOOKUP:
        ids = exchange.fields.get("conversation_ids")
        wanted = [prefix + each for each in ids if isinstance(each, str) and each] if isinstance(ids, list) else []
        newest = {each["conversation_id"]: each for _, each in await _find(context, wanted[:MOST_IDS])}
        listed = [{**each, "conversation_id": name.removeprefix(prefix)} for name, each in newest.items()]
        return web.json_response(listed, headers=cors)
    if not (name := request.query.get("conv_id")):
        raise ProxyError(400, "missing_conv_id", "Name the stream, as in ?conv_id=ID.")
    name = prefix + name
    holders = [backend for backend, each in await _find(context, [name]) if each["conversation_id"] == name]
    if not holders and (request.method == "GET" or context.settings.tenants):
        raise ProxyError(404, "stream_not_found", "No stream has that id, or it has expired.")
    query = {"conv_id": name} | ({"from": request.query["from"]} if "from" in request.query else {})
    target = f"{STREAM}?{urlencode(query, errors='surrogateescape')}"
    try:
        if request.method == "GET":
            client = holders[-1].client
            async with await client.send("GET", target, client.credentials, None) as upstream:
                headers = end_to_end(upstream.headers)
                headers.update({**cors, "x-request-id": exchange.id})
                return await relay_read(exchange, upstream, headers)
        for backend in holders:
            (await backend.client.send("DELETE", target, backend.client.credentials, None)).release()
    except NETWORK_ERRORS:
        if exchange.response is not None:
            raise
        raise unavailable("no_backend", "The backend that has this stream did not answer.") from None
    return web.Response(status=204, headers=cors)


async def _find(context: Context, ids: list[str]) -> list[tuple[Backend, Stream]]:
    """List the streams with those ids, the oldest first."""
    servers = [each for each in context.fleet.backends.values() if each.server is None]
    backends = [each for each in servers if each.usable and each.engine.resumable_streams]
    answers = await asyncio.gather(*(_ask(context, backend, ids) for backend in backends if ids))
    found = [(backend, each) for backend, listed in zip(backends, answers, strict=False) for each in listed]
    return sorted(found, key=lambda each: (each[1].get("started_at") or 0, not each[1].get("is_done")))


async def _ask(context: Context, backend: Backend, ids: list[str]) -> list[Stream]:
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(context.settings.probe_timeout):
            listed = (await backend.client.call(STREAM_LOOKUP, {"conversation_ids": ids})).body
        if isinstance(listed, list):
            return [each for each in listed if isinstance(each, dict) and "conversation_id" in each]
    return []
