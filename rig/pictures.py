"""This module makes the images that tests send to a model with a projector."""

import base64
import random
import struct
import zlib

SIDE = 4  # pixels; the engine scales the image up, so that each becomes a patch of colour
SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH, TRUECOLOUR = 8, 2


def png_data_url(seed: int) -> str:
    """Return a PNG of random colours as a data URL. The same seed gives the same image."""
    rng = random.Random(seed)
    header = struct.pack(">IIBBxxx", SIDE, SIDE, BIT_DEPTH, TRUECOLOUR)
    # Each row starts with the number of its filter, and 0 is none.
    rows = b"".join(b"\0" + rng.randbytes(3 * SIDE) for _ in range(SIDE))
    png = SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(rows)) + _chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
