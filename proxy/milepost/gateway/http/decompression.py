"""Decode a compressed request body, within its limit and off the event loop."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Protocol

from milepost.core.errors import ProxyError, quoted
from milepost.gateway.http.body_limits import too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_FRAMES = 1024
BATCH = 4 << 20  # bytes of a decoded body, after each of which the buffer is asked for room
PIECE = 64 * 1024  # bytes of a compressed body; a frame's end copies what is left of its piece
GZIP_WINDOW = zlib.MAX_WBITS | 16  # has zlib expect gzip's header


class Decompressor(Protocol):
    """What zlib's and zstd's decoders of one frame have in common."""

    @property
    def eof(self) -> bool:
        """Tell whether the frame has ended."""

    @property
    def unused_data(self) -> bytes:
        """Return the input that followed the frame's end."""

    def decompress(self, data: bytes, /, max_length: int) -> bytes:
        """Take more input, and return at most `max_length` decoded bytes."""


DECOMPRESSORS: Mapping[str, Callable[[], Decompressor]] = {
    "gzip": lambda: zlib.decompressobj(GZIP_WINDOW),
    "x-gzip": lambda: zlib.decompressobj(GZIP_WINDOW),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


async def decompressed(
    body: bytes, encoding: str, limit: int, executor: Executor, hold: Callable[[int], None]
) -> bytes:
    """Return a body decoded, on a thread.

    `hold` is told the size after each batch, so that small uploads cannot swell past the budget.
    """
    if encoding not in DECOMPRESSORS:
        name = quoted(encoding)
        message = f"Content-Encoding {name} is not supported; use gzip, deflate or zstd."
        raise ProxyError(415, "unsupported_encoding", message)
    loop = asyncio.get_running_loop()
    batches = decode(body, encoding, limit)
    parts: list[bytes] = []
    size = 0
    while True:
        batch = await loop.run_in_executor(executor, next, batches)
        parts.append(batch)
        size += len(batch)
        hold(size)
        if len(batch) < BATCH:
            return b"".join(parts)


def decode(body: bytes, encoding: str, limit: int) -> Iterator[bytes]:
    """Yield the decoded body in batches. Only the last is shorter than BATCH."""
    parts: list[bytes] = []
    decoded_size = 0
    yielded_size = 0
    try:
        for part in _decompress(body, DECOMPRESSORS[encoding]):
            parts.append(part)
            decoded_size += len(part)
            if decoded_size > limit:
                raise too_large(limit)
            if decoded_size - yielded_size >= BATCH:
                yield b"".join(parts)
                parts = []
                yielded_size = decoded_size
    except (zlib.error, zstd.ZstdError, EOFError) as error:
        message = f"The request body is not valid {encoding}."
        raise ProxyError(400, "invalid_encoding", message) from error
    yield b"".join(parts)


def _decompress(body: bytes, start_frame: Callable[[], Decompressor]) -> Iterator[bytes]:
    """Yield the decoded parts of each frame in turn.

    Raises EOFError if a frame is cut short, or the body goes on after `MAX_FRAMES`.
    """
    position = 0
    for _ in range(MAX_FRAMES):
        frame = start_frame()
        while not frame.eof:
            piece = body[position : position + PIECE]
            if not piece:
                raise EOFError
            position += len(piece)
            yield from _decompress_piece(frame, piece)
        position -= len(frame.unused_data)
        if position == len(body):
            return
    raise EOFError


def _decompress_piece(frame: Decompressor, piece: bytes) -> Iterator[bytes]:
    """Yield all that one piece of input decodes to, at most BATCH bytes at a time."""
    part = frame.decompress(piece, BATCH)
    yield part
    while len(part) == BATCH and not frame.eof:
        # zstd keeps the rest of its input. zlib hands it back, and alone has this attribute.
        rest = getattr(frame, "unconsumed_tail", b"")
        part = frame.decompress(rest, BATCH)
        yield part
