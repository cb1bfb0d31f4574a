"""Decode a compressed request body, within its limit and off the event loop."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Protocol

from milepost.core.errors import ProxyError, quoted
from milepost.gateway.body_limits import too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_FRAMES = 1024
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


async def decompressed(
    body: bytes, encoding: str, limit: int, executor: Executor, hold: Callable[[int], None]
) -> bytes:
    """Decode on a thread, and hold each batch as it comes, so that small uploads cannot swell past the budget."""
    if encoding not in DECOMPRESSORS:
        message = f"Content-Encoding {quoted(encoding)} is not supported; use gzip, deflate or zstd."
        raise ProxyError(415, "unsupported_encoding", message)
    loop, batches, parts, size = asyncio.get_running_loop(), decode(body, encoding, limit), [], 0
    while True:
        batch = await loop.run_in_executor(executor, next, batches)
        parts.append(batch)
        size += len(batch)
        hold(size)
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
        raise ProxyError(400, "invalid_encoding", f"The request body is not valid {encoding}.") from error
    yield b"".join(parts)


def _decompress(body: bytes, start_frame: Callable[[], Decompressor]) -> Iterator[bytes]:
    """Yield the decoded parts. Raises EOFError if the last frame that is allowed does not end with the body."""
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
