"""The read phase: let the caller in, classify the request, and take its body within the limits."""

import asyncio
import json
import re
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from milepost.core.errors import ProxyError
from milepost.dialects import ROUTED, expected_stream
from milepost.dialects.repairs import repaired
from milepost.gateway.access import authorise, check_site, has_any_key
from milepost.gateway.body_limits import SHORTEST_CHECKED, parsed_size, too_large
from milepost.gateway.context import Context
from milepost.gateway.decompression import decompressed
from milepost.gateway.exchange import Exchange
from milepost.gateway.headers import is_official_sdk
from milepost.gateway.routes import READS, Route, classify, classify_socket, is_page, is_passed
from milepost.gateway.waiting import wait_for_backend
from milepost.prompts.bodies import read_integer
from milepost_tokenizers.steps import sliced

BOM = b"\xef\xbb\xbf"
LONG_INTEGER = re.compile(rb"\d{19}")
LONGEST_NUMBER = 4300  # as for Python's own parser, and so for most backends
LONGEST_MODEL_NAME = 1024
MOST_FORM_PARTS = 1024
PARSED = (Route.ROUTED, Route.INFERENCE)
PARSED_IF_PRESENT = (Route.STREAM, Route.RESPONSE)


async def read(context: Context, exchange: Exchange) -> Route:
    http, settings = exchange.http, context.settings
    exchange.path = http.path.rstrip("/") or "/"
    exchange.client = hash((http.remote, http.headers.get("Authorization"), http.headers.get("x-api-key")))
    await _let_in(context, exchange)
    if http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket":
        exchange.route = classify_socket(http.rel_url.raw_path)
        exchange.fields = {"model": http.query.get("model")}
        await context.warm.wait()
        return exchange.route
    route = classify(http.method, http.rel_url.raw_path, settings.passes)
    if route is Route.READ and not exchange.keyless and is_passed(http.path, settings.passes):
        route = Route.STABLE
    exchange.route = route

    exchange.body = await read_body(http, settings.max_body, context.executor, partial(context.traffic.hold, exchange))
    if route is Route.INFERENCE and http.content_type == "multipart/form-data":
        model = await asyncio.to_thread(form_model, exchange.body, http.headers["Content-Type"])
        exchange.fields = {"model": model}
    elif route in PARSED or (exchange.body and route in PARSED_IF_PRESENT):
        parsed = await _parse_routed(context, exchange) if route is Route.ROUTED else None
        parsed = parsed or parse_json(exchange.body)
        exchange.fields = parsed if isinstance(parsed, dict) else {}
    if route is Route.ROUTED:
        exchange.dialect = ROUTED[exchange.path]
        if exchange.fields.get("stream"):
            sdk = is_official_sdk(http.headers)
            exchange.events = expected_stream(exchange.dialect, exchange.fields, sdk, context.clock())
    await context.warm.wait()
    if settings.backend_wait:
        await wait_for_backend(context, exchange)
    return route


async def _let_in(context: Context, exchange: Exchange) -> None:
    """Refuse a caller that may not use Milepost.

    A browser sends no key with a preflight, or for a page and its assets. A web UI asks for one once it runs.
    """
    http, settings = exchange.http, context.settings
    page = http.method in READS and is_page(exchange.path)
    if not settings.guarded:
        check_site(http.headers, settings, page=page)
        return
    if page and not has_any_key(http.headers, settings):
        await context.warm.wait()
        exchange.keyless = any(each.engine.routes.is_page(exchange.path) for each in context.fleet.backends.values())
    exchange.keyless |= http.method == "OPTIONS"
    if not exchange.keyless:
        exchange.tenant = authorise(http.headers, settings)
        exchange.tenant_name = exchange.tenant.name if exchange.tenant else ""
        exchange.client = exchange.tenant_name or exchange.client


async def _parse_routed(context: Context, exchange: Exchange) -> object:
    """Repair a prompt's body if the settings ask for that, and parse what is new in it. None if that is not done."""
    if context.settings.repairs:
        with context.metrics.survive("repair"):
            exchange.body = repaired(exchange.body, context.settings.repairs)
    with context.metrics.survive("identify"):
        return await context.bodies.parse(exchange.body)
    return None


async def read_body(http: web.BaseRequest, limit: int, executor: Executor, hold: Callable[[int], None]) -> bytes:
    """Give the body without its content encoding, since not every backend can decode one.

    `hold` is told the size as it grows, and may refuse it. For a long body that includes what parsing it will take.
    """
    body = await _receive(http, limit, hold)
    encoding = http.headers.get("Content-Encoding", "").strip().lower()
    if body and encoding not in ("", "identity"):
        body = await decompressed(body, encoding, limit, executor, hold)
    if len(body) > SHORTEST_CHECKED:
        hold(len(body) + await sliced(parsed_size(body)))
    return body


async def _receive(http: web.BaseRequest, limit: int, hold: Callable[[int], None]) -> bytes:
    if (http.content_length or 0) > limit:
        raise too_large(limit)
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while chunk := await http.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise too_large(limit)
            hold(size)
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise ProxyError(400, "invalid_body", "The request body is cut short or badly framed.") from error
    return b"".join(chunks)


def parse_json(body: bytes) -> Any:
    """Parse a body, as leniently as a backend might: with lone surrogates, NaN or a byte order mark."""
    if not LONG_INTEGER.search(body):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(body)
    try:
        return json.loads(body.removeprefix(BOM).decode(), parse_int=_integer)
    except RecursionError as error:
        raise ProxyError(400, "invalid_json", "The request body is nested too deeply.") from error
    except UnicodeDecodeError as error:
        raise ProxyError(400, "invalid_json", f"The request body is not UTF-8, at byte {error.start}.") from error
    except json.JSONDecodeError as error:
        message = f"The request body is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        raise ProxyError(400, "invalid_json", message) from error
    except ValueError as error:
        raise ProxyError(400, "invalid_json", "The request body has a number that is too long.") from error


def _integer(digits: str) -> int | float:
    """Read an integer as `Bodies` does, so that a prompt has the same keys however it was parsed."""
    if len(digits) > LONGEST_NUMBER:
        raise ValueError("too many digits")
    return read_integer(digits)


def form_model(body: bytes, content_type: str) -> str | None:
    """Find the `model` field of a multipart form, such as an audio upload. It blocks."""
    boundary = parse_options_header(content_type)[1].get("boundary", "")
    name, model = None, b""
    with suppress(MultipartError):  # the backend will say what is wrong
        for event in PushMultipartParser(boundary, max_segment_count=MOST_FORM_PARTS).parse(body):
            if isinstance(event, MultipartSegment):
                name = event.name
            elif name == "model" and event is None:
                return model.decode(errors="replace")
            elif name == "model" and event:
                model += event[:LONGEST_MODEL_NAME]
    return None
