"""llama.cpp's resumable streams, which go on after their client has left and are named by `X-Conversation-Id`.

The engine gives a stream to anyone who has its id, so each tenant's ids get a prefix that only its key yields. The
backends are asked which of them has a stream. So nothing is stored, and any replica can find it at any time.
"""

import asyncio
import hmac
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import orjson
from aiohttp import web

from milepost.config import Settings, Tenant
from milepost.engines.backend import Backend
from milepost.engines.link import NETWORK_ERRORS
from milepost.gateway.exchange import Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.headers import end_to_end
from milepost.gateway.origins import cors_headers
from milepost.gateway.reads import relay_read
from milepost.gateway.refusal import Refusal, unavailable
from milepost.gateway.routes import STREAM, STREAM_LOOKUP

HEADER = "X-Conversation-Id"
MOST_IDS = 10_000  # in one lookup, which the web UI makes for all of its conversations

Session = Mapping[str, Any]


def prefix_for(tenant: Tenant | None, settings: Settings) -> str:
    key = tenant.key if tenant else settings.api_key if settings.tenants else None
    return hmac.digest(key.encode(), b"conversation", "sha256").hex()[:32] + "-" if key else ""


@dataclass(frozen=True, slots=True)
class Streams:
    settings: Settings
    fleet: Fleet

    async def serve(self, exchange: Exchange) -> web.StreamResponse:
        request, prefix = exchange.request, prefix_for(exchange.tenant, self.settings)
        cors = cors_headers(request.headers, self.settings)
        if request.path.rstrip("/") == STREAM_LOOKUP:
            ids = exchange.fields.get("conversation_ids")
            wanted = [prefix + each for each in ids if isinstance(each, str) and each] if isinstance(ids, list) else []
            newest = {session["conversation_id"]: session for _, session in await self._find(wanted[:MOST_IDS])}
            listed = [{**each, "conversation_id": name.removeprefix(prefix)} for name, each in newest.items()]
            return web.json_response(listed, headers=cors)
        if not (name := request.query.get("conv_id")):
            raise Refusal(400, "missing_conv_id", "Name the stream, as in ?conv_id=ID.")
        name = prefix + name
        holders = [backend for backend, each in await self._find([name]) if each["conversation_id"] == name]
        if not holders and (request.method == "GET" or self.settings.tenants):
            raise Refusal(404, "stream_not_found", "No stream has that id, or it has expired.")
        query = {"conv_id": name} | ({"from": request.query["from"]} if "from" in request.query else {})
        target = f"{STREAM}?{urlencode(query, errors='surrogateescape')}"
        try:
            if request.method == "GET":
                link = holders[-1].link
                async with await link.send("GET", target, link.credentials, None) as upstream:
                    headers = end_to_end(upstream.headers)
                    headers.update({**cors, "x-request-id": exchange.id})
                    return await relay_read(exchange, upstream, headers)
            for backend in holders:
                (await backend.link.send("DELETE", target, backend.link.credentials, None)).release()
        except NETWORK_ERRORS:
            if exchange.response is not None:
                raise
            raise unavailable("no_backend", "The backend that has this stream did not answer.") from None
        return web.Response(status=204, headers=cors)

    async def _find(self, ids: list[str]) -> list[tuple[Backend, Session]]:
        """List the streams with those ids, the oldest first."""
        backends = [each for each in self.fleet.backends.values() if each.usable and each.is_current_llama]
        answers = await asyncio.gather(*(self._ask(backend, ids) for backend in backends if ids))
        found = [(backend, each) for backend, listed in zip(backends, answers, strict=False) for each in listed]
        return sorted(found, key=lambda each: (each[1].get("started_at") or 0, not each[1].get("is_done")))

    async def _ask(self, backend: Backend, ids: list[str]) -> list[Session]:
        with suppress(*NETWORK_ERRORS, orjson.JSONEncodeError):
            async with asyncio.timeout(self.settings.probe_timeout):
                listed = (await backend.link.call(STREAM_LOOKUP, orjson.dumps({"conversation_ids": ids}))).body
            if isinstance(listed, list):
                return [each for each in listed if isinstance(each, dict) and "conversation_id" in each]
        return []
