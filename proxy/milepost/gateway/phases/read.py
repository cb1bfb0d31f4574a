"""The read phase: let the caller in, classify the request, and take its body within the limits."""

import asyncio
import json
import re
from collections.abc import Callable, Mapping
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
from milepost.gateway.callers import as_named, authorise
from milepost.gateway.context import Context
from milepost.gateway.exchange import Caller, Exchange
from milepost.gateway.failures.waiting import wait_for_backend
from milepost.gateway.http.access import check_site, has_any_key
from milepost.gateway.http.body_limits import MAX_UNCHECKED_BYTES, parsed_size, too_large
from milepost.gateway.http.decompression import decompressed
from milepost.gateway.http.headers import is_official_sdk
from milepost.gateway.repairing import repair
from milepost.gateway.routes import owner
from milepost.gateway.routes.classify import READS, Route, classify_socket, is_page, is_passed
from milepost.prompts.bodies import read_integer
from milepost_tokenizers.steps import sliced

BOM = b"\xef\xbb\xbf"
LONG_INTEGER = re.compile(rb"\d{19}")  # may not fit in 64 bits
MAX_DIGITS = 4300  # as for Python's own parser, and so for most backends
MAX_MODEL_NAME_BYTES = 1024
MAX_FORM_PARTS = 1024
PARSED = (Route.ROUTED, Route.INFERENCE)
PARSED_IF_PRESENT = (Route.STREAM, Route.RESPONSE)


async def read(context: Context, exchange: Exchange) -> Route:
    """Read a request's caller, body and fields, and return its route once it can be routed."""
    http = exchange.http
    settings = context.settings
    exchange.path = http.path.rstrip("/") or "/"
    exchange.caller = await _let_in(context, http, exchange.path)
    if http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket":
        exchange.route = classify_socket(http.rel_url.raw_path)
        exchange.fields = {"model": http.query.get("model")}
        await context.warm.wait()
        return exchange.route

    route = owner.classify_for_caller(context, exchange)
    may_be_passed = route is Route.READ and not exchange.caller.keyless
    if may_be_passed and is_passed(http.path, settings.passes):
        route = Route.STABLE
    exchange.route = route
    if route is Route.DIRECT:  # its body may have to be streamed
        return route

    hold = partial(context.traffic.hold, exchange)
    exchange.body = await read_body(http, settings.max_body, context.executor, hold)
    if route is Route.ROUTED and settings.repairs:
        await repair(context, exchange, ROUTED[exchange.path])
    exchange.fields = await _parse_fields(context, http, route, exchange.body)

    if route is Route.ROUTED:
        dialect = ROUTED[exchange.path]
        exchange.dialect = dialect
        if exchange.fields.get("stream"):
            sdk = is_official_sdk(http.headers)
            exchange.answer.events = expected_stream(dialect, exchange.fields, sdk, context.clock())
    await context.warm.wait()
    if settings.backend_wait:
        await wait_for_backend(context, exchange)
    if owner.is_for_unlisted_model(context, exchange):
        exchange.route = Route.DIRECT
        exchange.dialect = None
        exchange.answer.events = None
    return exchange.route


async def _let_in(context: Context, http: web.BaseRequest, path: str) -> Caller:
    """Return who is calling, or raise ProxyError if they may not use Milepost.

    A browser sends no key with a preflight, or for a page and its assets. A web UI asks for one
    once it runs.
    """
    settings = context.settings
    headers = http.headers
    client = hash((http.remote, headers.get("Authorization"), headers.get("x-api-key")))
    wants_page = http.method in READS and is_page(path)
    if not settings.guarded:
        check_site(headers, settings, page=wants_page)
        return as_named(Caller(client=client), headers, settings)

    if http.method == "OPTIONS":
        return Caller(client=client, keyless=True)
    if wants_page and not has_any_key(headers, settings):
        await context.warm.wait()
        if any(backend.engine.routes.is_page(path) for backend in context.fleet.backends.values()):
            return Caller(client=client, keyless=True)
    return await authorise(context, headers, client)


async def _parse_fields(
    context: Context, http: web.BaseRequest, route: Route, body: bytes
) -> Mapping[str, Any]:
    """Return a body's fields, or none if its route needs none or it is not a JSON object."""
    if route is Route.INFERENCE and http.content_type == "multipart/form-data":
        return {"model": await asyncio.to_thread(form_model, body, http.headers["Content-Type"])}
    is_optional_and_present = route in PARSED_IF_PRESENT and bool(body)
    if route not in PARSED and not is_optional_and_present:
        return {}

    parsed: object = None
    if route is Route.ROUTED:  # of a long conversation, only what is new is parsed
        with context.metrics.survive("identify"):
            parsed = await context.carryover.bodies.parse(body)
    if not parsed:
        parsed = parse_json(body)
    if isinstance(parsed, dict):
        return parsed
    return {}


async def read_body(
    http: web.BaseRequest, limit: int, executor: Executor, hold: Callable[[int], None]
) -> bytes:
    """Return a request's body without its content encoding, which not every backend can decode.

    `hold` is told the size as it grows, and may refuse it. For a long body that size includes what
    parsing it will take.
    """
    body = await _receive(http, limit, hold)
    encoding = http.headers.get("Content-Encoding", "").strip().lower()
    if body and encoding not in ("", "identity"):
        body = await decompressed(body, encoding, limit, executor, hold)
    if len(body) > MAX_UNCHECKED_BYTES:
        hold(len(body) + await sliced(parsed_size(body)))
    return body


async def _receive(http: web.BaseRequest, limit: int, hold: Callable[[int], None]) -> bytes:
    """Return a request's body as it was sent. Raises ProxyError past `limit` bytes."""
    if (http.content_length or 0) > limit:
        raise too_large(limit)
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks: list[bytes] = []
    size = 0
    try:
        while chunk := await http.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise too_large(limit)
            hold(size)
    except (HttpProcessingError, web.RequestPayloadError) as error:
        message = "The request body is cut short or badly framed."
        raise ProxyError(400, "invalid_body", message) from error
    return b"".join(chunks)


def parse_json(body: bytes) -> Any:
    """Parse a body as leniently as a backend might: with lone surrogates, NaN or a byte order mark.

    The fast, strict parser goes first. Raises ProxyError if the lenient one fails too.
    """
    if not LONG_INTEGER.search(body):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(body)
    try:
        return json.loads(body.removeprefix(BOM).decode(), parse_int=_parse_integer)
    except RecursionError as error:
        raise _invalid_json("is nested too deeply") from error
    except UnicodeDecodeError as error:
        raise _invalid_json(f"is not UTF-8, at byte {error.start}") from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _invalid_json(f"is not JSON: {error.msg}, at {place}") from error
    except ValueError as error:
        raise _invalid_json("has a number that is too long") from error


def _invalid_json(fault: str) -> ProxyError:
    return ProxyError(400, "invalid_json", f"The request body {fault}.")


def _parse_integer(digits: str) -> int | float:
    """Read an integer as `Bodies` does, so that a prompt has the same keys however it is parsed."""
    if len(digits) > MAX_DIGITS:
        raise ValueError("too many digits")
    return read_integer(digits)


def form_model(body: bytes, content_type: str) -> str | None:
    """Return the `model` field of a multipart form, such as an audio upload. This blocks."""
    _, options = parse_options_header(content_type)
    boundary = options.get("boundary", "")
    in_model_part = False
    model = b""
    with suppress(MultipartError):  # the backend will say what is wrong
        parser = PushMultipartParser(boundary, max_segment_count=MAX_FORM_PARTS)
        # For each part, the parser yields its headers, then chunks of its content, then None.
        for event in parser.parse(body):
            if isinstance(event, MultipartSegment):
                in_model_part = event.name == "model"
            elif in_model_part and event is None:
                return model.decode(errors="replace")
            elif in_model_part and event:
                model += event[:MAX_MODEL_NAME_BYTES]
    return None
