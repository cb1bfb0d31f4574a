"""Have an engine count a stream whose client did not ask for that, and keep the count from it.

On chat and completions, a stream has usage only with `stream_options.include_usage`. It then comes
in a last event with no choices, on which a client that does not expect it may fail.
"""

import re
from typing import Any

from milepost.dialects.raw_json import parse_document
from milepost.dialects.request import Json

MAX_HELD_BYTES = 64 * 1024  # of an unfinished event; one with only usage is far shorter

_ASKING_DIALECTS = ("chat", "completions")
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_USAGE = re.compile(rb'"usage"\s*:\s*\{')


def usage_fields(dialect: str, fields: Json) -> dict[str, Any]:
    """Return the fields that make an engine count a stream, or none if it needs none.

    Beside `continuous_usage_stats` they would change every event, so that request is left alone.
    """
    if dialect not in _ASKING_DIALECTS or fields.get("stream") is not True:
        return {}
    options = fields.get("stream_options")
    if options is None:
        options = {}
    if not isinstance(options, dict):
        return {}
    if options.get("include_usage") not in (None, False) or options.get("continuous_usage_stats"):
        return {}
    return {"stream_options": {**options, "include_usage": True}}


class UsageFilter:
    """Takes the event that holds only usage out of a stream, whose chunks may be cut anywhere."""

    def __init__(self) -> None:
        self._held = b""  # the start of an event
        # An engine that puts usage beside its output has been told to, and would send it unasked.
        self._is_forced = False

    def feed(self, chunk: bytes, *, is_last: bool) -> bytes:
        """Take the next chunk, and return what the client may have now, which may be nothing."""
        data = self._held + chunk
        self._held = b""
        if data.endswith(b"\n\n") and not _USAGE.search(data):
            return data
        *events, rest = _EVENT_END.split(data)
        if is_last or len(rest) > MAX_HELD_BYTES:
            events.append(rest)
        else:
            self._held = rest
        return b"".join(event for event in events if self._is_for_client(event))

    def _is_for_client(self, event: bytes) -> bool:
        if self._is_forced or not _USAGE.search(event):
            return True
        document = parse_document(event.removeprefix(b"data:"))
        if not isinstance(document, dict) or "error" in document:
            return True
        self._is_forced = bool(document.get("choices"))
        return self._is_forced
