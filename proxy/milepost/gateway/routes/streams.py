"""Resumable streams, as llama.cpp has them, which go on after their client has left.

The engine gives one to anyone with its `X-Conversation-Id`, so each tenant's and each user's ids
get a prefix of their own. The backends are asked which of them has a stream. So nothing is stored,
and any replica can find it.
"""

import asyncio
import hmac
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode

from aiohttp import web

from milepost.core.errors import ProxyError, unavailable
from milepost.engines.base import whole_number
from milepost.engines.client import NETWORK_ERRORS, BackendClient
from milepost.gateway.context import Context
from milepost.gateway.exchange import Caller, Exchange
from milepost.gateway.http.access import cors_headers
from milepost.gateway.http.headers import end_to_end
from milepost.gateway.routes.classify import STREAM, STREAM_LOOKUP
from milepost.gateway.routes.reads import relay_read
from milepost.gateway.tenancy import tenant_secret

MAX_IDS = 10_000  # in one lookup, which the web UI makes for all of its conversations
PREFIX_LENGTH = 32  # hexadecimal digits


class Stream(NamedTuple):
    """A resumable stream that a backend has."""

    client: BackendClient
    name: str  # its conversation's id, with the caller's prefix
    details: Mapping[str, Any]  # as the engine lists them


def prefix_for(context: Context, caller: Caller) -> str:
    """Return what is put before a caller's ids for streams. It is empty if all callers are one.

    All prefixes have one length, so no id that a caller chooses can name another's stream.
    """
    if not context.tenancy.tells_callers_apart:
        return ""
    secret = tenant_secret(caller.tenant, context.settings) or ""
    digest = hmac.digest(secret.encode(), b"conversation" + caller.user.encode(), "sha256")
    return digest.hex()[:PREFIX_LENGTH] + "-"


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Look up, replay or stop the streams that a request names."""
    http = exchange.http
    prefix = prefix_for(context, exchange.caller)
    cors = cors_headers(http.headers, context.settings)
    if exchange.path == STREAM_LOOKUP:
        listed = await _look_up(context, exchange.fields.get("conversation_ids"), prefix)
        return web.json_response(listed, headers=cors)

    given = http.query.get("conv_id")
    if not given:
        raise ProxyError(400, "missing_conv_id", "Name the stream, as in ?conv_id=ID.")
    name = prefix + given
    holders = [stream.client for stream in await _find(context, [name]) if stream.name == name]
    must_exist = http.method == "GET" or context.tenancy.tells_callers_apart
    if must_exist and not holders:
        raise ProxyError(404, "stream_not_found", "No stream has that id, or it has expired.")

    query = {"conv_id": name}
    if "from" in http.query:
        query["from"] = http.query["from"]
    target = f"{STREAM}?{urlencode(query, errors='surrogateescape')}"
    try:
        if http.method == "GET":
            return await _replay(context, exchange, holders[-1], target, cors)
        for client in holders:
            stopped = await client.send("DELETE", target, client.credentials, None)
            stopped.release()
    except NETWORK_ERRORS:
        if exchange.answer.response is not None:
            raise
        message = "The backend that has this stream did not answer."
        raise unavailable("no_backend", message) from None
    return web.Response(status=204, headers=cors)


async def _look_up(context: Context, ids: object, prefix: str) -> list[dict[str, Any]]:
    """List the newest stream with each of a client's ids, under the id that the client gave."""
    wanted: list[str] = []
    if isinstance(ids, list):
        wanted = [prefix + name for name in ids if isinstance(name, str) and name]
    newest = {stream.name: stream.details for stream in await _find(context, wanted[:MAX_IDS])}
    return [
        {**details, "conversation_id": name.removeprefix(prefix)}
        for name, details in newest.items()
    ]


async def _replay(
    context: Context,
    exchange: Exchange,
    client: BackendClient,
    target: str,
    cors: Mapping[str, str],
) -> web.StreamResponse:
    """Pass on a stream from the backend that has it."""
    async with await client.send("GET", target, client.credentials, None) as upstream:
        headers = end_to_end(upstream.headers)
        headers.update({**cors, "x-request-id": exchange.id})
        return await relay_read(context, exchange, upstream, headers)


async def _find(context: Context, ids: list[str]) -> list[Stream]:
    """List the streams with these ids on all servers, the oldest first."""
    if not ids:
        return []
    usable = [backend for backend in context.fleet.backends.values() if backend.usable]
    clients = [backend.engine.streams_client() for backend in usable]
    answers = await asyncio.gather(*(_ask(context, client, ids) for client in clients if client))
    found = [stream for answer in answers for stream in answer]
    return sorted(found, key=_recency)


def _recency(stream: Stream) -> tuple[int, bool]:
    """Return a key that sorts streams by their start, and then a running one after a done one."""
    started_at = whole_number(stream.details, "started_at") or 0
    is_running = not stream.details.get("is_done")
    return started_at, is_running


async def _ask(context: Context, client: BackendClient, ids: list[str]) -> list[Stream]:
    """List the streams with these ids on one server, or none if it does not answer."""
    with suppress(*NETWORK_ERRORS):
        async with asyncio.timeout(context.settings.probe_timeout):
            listed = (await client.call(STREAM_LOOKUP, {"conversation_ids": ids})).body
        if isinstance(listed, list):
            return [
                Stream(client, details["conversation_id"], details)
                for details in listed
                if isinstance(details, dict) and isinstance(details.get("conversation_id"), str)
            ]
    return []
