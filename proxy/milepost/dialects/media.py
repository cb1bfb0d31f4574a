"""Media is replaced by a short marker that names its digest, so it is never fetched, decoded or tokenised."""

import re
from collections.abc import Iterable
from typing import Any

import xxhash

from milepost.dialects.request import compact

MARKER = re.compile(r"(<__media_[0-9a-f]{16}__>)")
MEDIA_TOKENS = 512  # real figures run from 64 to several thousand, by model and resolution


class _Marker(str):
    """Tells a marker from a client's text that reads the same."""

    __slots__ = ()


class ToolReference(str):
    """The name of a deferred tool, as a part of a message. A template may write the tool's definition there."""

    __slots__ = ()


def _typed(part: str) -> dict[str, str]:
    if type(part) is ToolReference:
        return {"type": "tool_reference", "name": str(part)}
    return {"type": "text", "text": part}


def marker(source: Any) -> str:
    digest = xxhash.xxh3_64()
    pending = [source]
    while pending:  # leaf by leaf, since serialising megabytes of base64 would cost far more than hashing them
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(value.values())
        else:
            digest.update((value if isinstance(value, str) else compact(value)).encode(errors="surrogatepass"))
    return f"<__media_{digest.hexdigest()}__>"


class Content:
    """Collects the parts of one request's messages, and notes whether any was media."""

    def __init__(self) -> None:
        self.has_media = False

    def media(self, source: Any) -> str:
        self.has_media = True
        return _Marker(marker(source))

    def of(self, parts: Iterable[str]) -> str | list[dict[str, str]]:
        """Text parts stay apart for the template to join. Around media, llama.cpp puts no newline."""
        parts = list(parts)
        if not self.has_media or _Marker not in map(type, parts):
            return [_typed(text) for text in parts] or ""
        joined, after_text = "", False
        for text in parts:
            if type(text) is ToolReference:  # llama.cpp drops it from a message that has media
                continue
            is_text = type(text) is not _Marker
            joined += "\n" + text if is_text and after_text else text
            after_text = is_text
        return joined
