"""Read a request's body within its limit, decode it and parse it."""

import asyncio
import json
import sys
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, Protocol

import orjson
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from milepost.gateway.refusal import Refusal, quoted

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BOM = b"\xef\xbb\xbf"
MOST_FRAMES = 1024


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


DECOMPRESSORS: Mapping[str, Callable[[], Decompressor]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "x-gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


async def read_body(request: web.BaseRequest, limit: int, executor: Executor, hold: Callable[[int], None]) -> bytes:
    """The body without its content encoding, since not every backend can decode one.

    `hold` is told the size as it grows, and may refuse it.
    """
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while chunk := await request.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise too_large(limit)
            hold(size)
    except (HttpProcessingError, web.RequestPayloadError) as error:
        raise Refusal(400, "invalid_body", "The request body is cut short or badly framed.") from error
    body = b"".join(chunks)
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding in ("", "identity") or not body:
        return body
    if encoding not in DECOMPRESSORS:
        message = f"Content-Encoding {quoted(encoding)} is not supported; use gzip, deflate or zstd."
        raise Refusal(415, "unsupported_encoding", message)
    body = await asyncio.get_running_loop().run_in_executor(executor, decode, body, encoding, limit)
    hold(len(body))
    return body


def decode(body: bytes, encoding: str, limit: int) -> bytes:
    frames: list[bytes] = []
    room = limit
    corrupt = Refusal(400, "invalid_encoding", f"The request body is not valid {encoding}.")
    while body:
        decompressor = DECOMPRESSORS[encoding]()
        try:
            frames.append(decompressor.decompress(body, room + 1))
        except (zlib.error, zstd.ZstdError) as error:
            raise corrupt from error
        if (room := room - len(frames[-1])) < 0:
            raise too_large(limit)
        if not decompressor.eof or len(frames) > MOST_FRAMES:
            raise corrupt
        body = decompressor.unused_data
    return b"".join(frames)


def too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The request body is over {limit} bytes. Raise Milepost's --max-body.")


def parse_json(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass  # orjson also refuses lone surrogates, NaN and a BOM, and the backend may not
    try:
        return json.loads(body.removeprefix(BOM).decode())
    except RecursionError as error:
        raise Refusal(400, "invalid_json", "The request body is nested too deeply.") from error
    except UnicodeDecodeError as error:
        raise Refusal(400, "invalid_json", f"The request body is not UTF-8, at byte {error.start}.") from error
    except json.JSONDecodeError as error:
        message = f"The request body is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        raise Refusal(400, "invalid_json", message) from error
    except ValueError as error:
        raise Refusal(400, "invalid_json", "The request body has a number that is too long.") from error


def form_model(body: bytes) -> str | None:
    """The `model` field of a multipart form, such as an audio upload."""
    _, found, rest = body.partition(b'; name="model"\r\n')
    value = (b"\r\n" + rest[:1024]).partition(b"\r\n\r\n")[2].partition(b"\r\n")[0]
    return value.decode(errors="replace") if found else None
