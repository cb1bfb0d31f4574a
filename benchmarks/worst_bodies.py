"""The request bodies that cost a proxy the most for their size, for `load`."""

import gzip
from collections.abc import Callable, Mapping
from typing import NamedTuple

from milepost.gateway.http.body_limits import MAX_CONTAINERS, MAX_FIELDS, MAX_VALUES

_HELLO = b'{"role":"user","content":"Hello"}'
_SLACK = 1000  # for what surrounds the repeated part


class Body(NamedTuple):
    data: bytes
    encoding: str = "identity"


def chat(messages: bytes = _HELLO, more: bytes = b'"n":1') -> bytes:
    """The `user` field orders the instant backend to answer at once."""
    return b'{"model":"tiny","messages":[%s],%s,"user":"10 0 0"}' % (messages, more)


def _repeated(item: bytes, size: int, most: int = 1 << 40) -> bytes:
    return b",".join([item] * (min(size // (len(item) + 1), most) - _SLACK // (len(item) + 1) - 20))


def _numbered(item: bytes, size: int, most: int) -> bytes:
    return b",".join(item % number for number in range(min(size // (len(item % most) + 1), most) - 100))


def _unused(items: bytes) -> Body:
    return Body(chat(more=b'"unused":[%s]' % items))


def _text(unit: bytes, size: int, start: bytes = b"") -> Body:
    return Body(chat(b'{"role":"user","content":"%s%s"}' % (start, unit * ((size - _SLACK) // len(unit)))))


def _gzipped(body: Body) -> Body:
    return Body(gzip.compress(body.data, 6), "gzip")


def _many_frames(size: int) -> Body:
    return Body(gzip.compress(b"") * 1000 + gzip.compress(_text(b"word ", size - size // 100).data, 0), "gzip")


def _padded(item: bytes, size: int, most: int) -> bytes:
    """Repeat an item as often as the limits allow at the full size, with text in it to fill that size."""
    full = 64 << 20
    text = b"word " * ((full // most - len(item)) // 5)
    return _repeated(item % text, size, most * size // full)


_TOOL = b'{"type":"function","function":{"name":"t%d","parameters":{}}}'
_CALL = b'{"role":"assistant","tool_calls":[{"id":"1","function":{"name":"t","arguments":"{}"}}]}'

# Each takes a size in bytes. Those that are "at the limit" stop just short of a limit, and so must be parsed.
BODIES: Mapping[str, Callable[[int], Body]] = {
    "tiny arrays": lambda size: _unused(_repeated(b"[[]]", size)),
    "tiny arrays, gzip": lambda size: _gzipped(_unused(_repeated(b"[[]]", size))),
    "tiny numbers": lambda size: _unused(_repeated(b"0", size)),
    "tiny messages": lambda size: Body(chat(_repeated(_HELLO, size))),
    "nesting": lambda size: _unused(b"[" * 100_000 + b" " * (size - 201_000) + b"]" * 100_000),
    "numbers at the limit": lambda size: _unused(_repeated(b"0.12345678901234567890123456789", size, MAX_VALUES)),
    "long integers": lambda size: _unused(_repeated(b"9" * 4000, size)),
    "fields at the limit": lambda size: Body(chat(more=_numbered(b'"f%d":0', size, MAX_FIELDS))),
    "messages at the limit": lambda size: Body(chat(_padded(b'{"role":"user","content":"%s"}', size, MAX_CONTAINERS))),
    "parts at the limit": lambda size: Body(
        chat(b'{"role":"user","content":[%s]}' % _padded(b'{"type":"text","text":"%s"}', size, MAX_CONTAINERS))
    ),
    "calls at the limit": lambda size: Body(chat(_repeated(_CALL, size, MAX_CONTAINERS // 4))),
    "tools at the limit": lambda size: Body(chat(more=b'"tools":[%s]' % _numbered(_TOOL, size, MAX_CONTAINERS // 3))),
    "one message": lambda size: _text(b"word ", size),
    "one word": lambda size: _text(b"a", size),
    "one message with an emoji, gzip": lambda size: _gzipped(_text(b"word ", size, "\N{GRINNING FACE}".encode())),
    "line breaks": lambda size: _text(b"\\n", size),
    "escaped quotes": lambda size: _text(b'\\"', size),
    "a thousand gzip frames": _many_frames,
}
