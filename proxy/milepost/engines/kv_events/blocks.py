"""Blocks of tokens, in the form in which the index of KV events keeps them.

An engine's hashes are opaque, so each block is also given a *key*: a checksum of all the tokens up
to its end. A key can be continued from its parent's, and does not depend on how the tokens were
cut into blocks. So the keys of a new prompt can be worked out from its tokens alone.

SGLang's default block, which it calls a *page*, is one token, and an object for each would take
280 bytes. Such pages are packed into *spans*, which take about 13 bytes a token and otherwise pass
for blocks. A span goes by the hash of its last page.
"""

import math
from array import array
from collections.abc import Iterator
from typing import NamedTuple
from zlib import adler32, crc32

from milepost.engines.kv_events.decode import Hash, Stored

SPAN = 128  # the pages in a full span
_LOW_32_BITS = 0xFFFFFFFF


class Pages(NamedTuple):
    """The pages of a span, kept so that a prompt can branch off it, or the engine evict its end."""

    start_key: int  # the key of the tokens before the span
    hashes: bytes  # each page's `short_hash`, as 32 bits
    tokens: bytes  # each page's token, as 32 bits


class Block(NamedTuple):
    """One block of an engine's cache, or one span of its pages."""

    key: int
    parent: Hash | None
    size: int  # in tokens
    end: int  # its position in the prompt
    pages: Pages | None = None  # only a span has them


class Prefix(NamedTuple):
    """The start of a prompt, from which further blocks continue."""

    key: int
    length: int  # in tokens


def continue_key(key: int, tokens: bytes | memoryview) -> int:
    """Return the key of a prefix after these further tokens. It is two 32-bit checksums in one."""
    return crc32(tokens, key >> 32) << 32 | adler32(tokens, key & _LOW_32_BITS)


def block_origin(adapter: str = "", salt: str = "") -> int:
    """Return the key from which a prompt's first block continues.

    Equal prompts under different adapters or salts share no blocks, so they start from other keys.
    """
    return continue_key(1, f"{adapter}\0{salt}".encode(errors="surrogatepass"))


PLAIN_ORIGIN = block_origin()


def short_hash(block_hash: Hash) -> int:
    """Return the 32 bits that name a page inside a span, and a span once it has been cut."""
    return hash(block_hash) & _LOW_32_BITS


def is_in_pages(event: Stored) -> bool:
    """Tell whether an event's blocks are pages of one token, which are kept as spans."""
    return event.block_size == 1


def has_tokens(event: Stored) -> bool:
    """Tell whether an event gives the tokens of exactly the blocks that it lists."""
    return 0 < len(event.tokens) == event.block_size * len(event.hashes)


def unit_of(event: Stored) -> int:
    """Return the tokens in one of an event's blocks, or in a full span of its pages."""
    if is_in_pages(event):
        return SPAN
    return event.block_size


def count_blocks(event: Stored, prefix: Prefix) -> int:
    """Count what `blocks_of` yields. Pages may start and end within a span."""
    if not is_in_pages(event):
        return len(event.hashes)
    return math.ceil((prefix.length % SPAN + len(event.hashes)) / SPAN)


def blocks_of(event: Stored, prefix: Prefix) -> Iterator[tuple[Hash, Block]]:
    """Yield the blocks of an event that follows `prefix`, each after its hash.

    A span ends at a multiple of SPAN, where a look-up will check, or at the event's end.
    """
    tokens = memoryview(event.tokens)
    in_pages = is_in_pages(event)
    parent = event.parent
    key = prefix.key
    start = 0
    while start < len(tokens):
        if in_pages:
            room_in_span = SPAN - (prefix.length + start) % SPAN
            end = min(start + room_in_span, len(tokens))
            page_hashes = array("I", map(short_hash, event.hashes[start:end]))
            pages = Pages(key, page_hashes.tobytes(), tokens[start:end].tobytes())
        else:
            end = start + event.block_size
            pages = None
        key = continue_key(key, tokens[start:end])
        block_hash = event.hashes[end // event.block_size - 1]
        yield block_hash, Block(key, parent, end - start, prefix.length + end, pages)
        parent = block_hash
        start = end


def cut_span(span: Block, count: int) -> Block:
    """Return the first `count` pages of a span, as a span."""
    pages = span.pages
    assert pages is not None
    bytes_per_page = len(pages.hashes) // span.size
    length = count * bytes_per_page
    kept = Pages(pages.start_key, pages.hashes[:length], pages.tokens[:length])
    key = continue_key(kept.start_key, kept.tokens)
    start = span.end - span.size
    return Block(key, span.parent, count, start + count, kept)


def find_aligned(data: bytes, wanted: bytes, alignment: int) -> int:
    """Return the first offset of `wanted` in `data` that is a multiple of `alignment`, or -1."""
    offset = data.find(wanted)
    while offset > 0 and offset % alignment:
        next_aligned = offset - offset % alignment + alignment
        offset = data.find(wanted, next_aligned)
    return offset
