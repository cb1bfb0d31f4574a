"""Read a request's body within its limit, decode it and parse it."""

import asyncio
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, Protocol

import orjson
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from milepost.gateway.body_limits import SHORTEST_CHECKED, parsed_size
from milepost.gateway.refusal import Refusal, quoted
from milepost_tokenizers.steps import sliced

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BOM = b"\xef\xbb\xbf"
LONGEST_FOR_ORJSON = 8 << 20  # bytes; it reserves twelve times the length of what it parses
MOST_FRAMES = 1024
LONGEST_INTEGER = 20  # digits
LONGEST_NUMBER = 4300  # as for Python's own parser, and so for most backends
BATCH = 4 << 20  # of a decoded body, after each of which the buffer's budget is asked for room
PIECE = 64 * 1024  # of a compressed body; the end of each frame copies what is left of its piece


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
    """Give the body without its content encoding, since not every backend can decode one.

    `hold` is told the size as it grows, and may refuse it. For a long body that includes what parsing it will take.
    """
    body = await _receive(request, limit, hold)
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if body and encoding not in ("", "identity"):
        if encoding not in DECOMPRESSORS:
            message = f"Content-Encoding {quoted(encoding)} is not supported; use gzip, deflate or zstd."
            raise Refusal(415, "unsupported_encoding", message)
        body = await _gather(decode(body, encoding, limit), executor, hold)
    if len(body) > SHORTEST_CHECKED:
        hold(len(body) + await sliced(parsed_size(body)))
    return body


async def _receive(request: web.BaseRequest, limit: int, hold: Callable[[int], None]) -> bytes:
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
    return b"".join(chunks)


async def _gather(batches: Iterator[bytes], executor: Executor, hold: Callable[[int], None]) -> bytes:
    """Decode on a thread, and hold each batch as it comes, so that small uploads cannot swell past the budget."""
    loop, parts, size = asyncio.get_running_loop(), [], 0
    while True:
        parts.append(batch := await loop.run_in_executor(executor, next, batches))
        hold(size := size + len(batch))
        if len(batch) < BATCH:
            return b"".join(parts)


def decode(body: bytes, encoding: str, limit: int) -> Iterator[bytes]:
    """Give the decoded body in batches. Only the last is shorter than BATCH."""
    parts: list[bytes] = []
    size = given = 0
    try:
        for part in _decompress(body, DECOMPRESSORS[encoding]):
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise too_large(limit)
            if size - given >= BATCH:
                yield b"".join(parts)
                parts, given = [], size
    except (zlib.error, zstd.ZstdError, EOFError) as error:
        raise Refusal(400, "invalid_encoding", f"The request body is not valid {encoding}.") from error
    yield b"".join(parts)


def _decompress(body: bytes, start_frame: Callable[[], Decompressor]) -> Iterator[bytes]:
    """Raises EOFError if the last frame has not ended with the body, or with the last frame that is allowed."""
    at = 0
    for _ in range(MOST_FRAMES):
        frame = start_frame()
        while not frame.eof:
            if not (piece := body[at : at + PIECE]):
                raise EOFError
            at += len(piece)
            yield (part := frame.decompress(piece, BATCH))
            while len(part) == BATCH and not frame.eof:  # zstd keeps the rest of its input, and zlib hands it back
                yield (part := frame.decompress(getattr(frame, "unconsumed_tail", b""), BATCH))
        at -= len(frame.unused_data)
        if at == len(body):
            return
    raise EOFError


def too_large(limit: int) -> Refusal:
    return Refusal(413, "request_too_large", f"The request body is over {limit} bytes. Raise Milepost's --max-body.")


def parse_json(body: bytes) -> Any:
    if len(body) <= LONGEST_FOR_ORJSON:
        with suppress(orjson.JSONDecodeError):  # it also refuses lone surrogates, NaN and a BOM; the backend may not
            return orjson.loads(body)
    try:
        return json.loads(body.removeprefix(BOM).decode(), parse_int=_integer)
    except RecursionError as error:
        raise Refusal(400, "invalid_json", "The request body is nested too deeply.") from error
    except UnicodeDecodeError as error:
        raise Refusal(400, "invalid_json", f"The request body is not UTF-8, at byte {error.start}.") from error
    except json.JSONDecodeError as error:
        message = f"The request body is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        raise Refusal(400, "invalid_json", message) from error
    except ValueError as error:
        raise Refusal(400, "invalid_json", "The request body has a number that is too long.") from error


def _integer(digits: str) -> int | float:
    """Read a huge integer as a float, as orjson does, since `int` takes quadratic time."""
    if len(digits) > LONGEST_NUMBER:
        raise ValueError("too many digits")
    return int(digits) if len(digits) <= LONGEST_INTEGER else float(digits)


def form_model(body: bytes) -> str | None:
    """The `model` field of a multipart form, such as an audio upload."""
    _, found, rest = body.partition(b'; name="model"\r\n')
    value = (b"\r\n" + rest[:1024]).partition(b"\r\n\r\n")[2].partition(b"\r\n")[0]
    return value.decode(errors="replace") if found else None
