"""The events that Milepost itself may put in a server-sent stream: heartbeats and errors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

COMMENT = b": waiting\n"
# By dialect; None means a comment. Ollama's are not listed: nothing can be added to their NDJSON.
BEATS: Mapping[str, bytes | None] = {
    "chat": None,
    "completions": None,
    "native": None,
    "infill": None,
    "messages": b'event: ping\ndata: {"type": "ping"}\n\n',
    "responses": b'event: keepalive\ndata: {"type": "keepalive"}\n\n',  # Codex's idle timer ignores comments
}
EVENT_ENDS = (b"\n\n", b"\n\r\n")


@dataclass(slots=True)
class EventStream:
    """Follows the backend's bytes closely enough to know when an event may be added, and of what form."""

    dialect: str
    quiet_since: float
    sdk: bool = False  # the client is one of the official SDKs
    begun: bool = False  # the backend's data has reached the client
    _spoke: bool = False
    _has_ids: bool = False
    _tail: bytes = b"\n\n"

    def note(self, chunk: bytes) -> None:
        seen = self._tail + chunk
        self._tail = seen[-4:]
        if b"data:" in seen:  # a backend's own comments do not hold off every client's timer
            self.begun = self._spoke = True
        if b"\nid:" in seen:
            self._has_ids = True

    @property
    def between_events(self) -> bool:
        return self._tail.endswith(EVENT_ENDS)

    @property
    def untouched(self) -> bool:
        """Another backend's stream could follow what the client has had."""
        return not self.begun and self.between_events

    def beat(self, now: float, silence: float) -> bytes | None:
        """The heartbeat to send now, if one is due. The clock is read here, so that a chunk need not."""
        if self._spoke:
            self._spoke, self.quiet_since = False, now
        if now - self.quiet_since < silence or not self.between_events:
            return None
        self.quiet_since = now
        # The SDKs' `responses.stream()` raises on any event before `response.created`. Their timers count bytes.
        too_soon = self.dialect == "responses" and self.sdk and not self.begun
        if (event := BEATS[self.dialect]) and not too_soon:
            return event
        # After an `id:`, openai-python takes a comment and a blank line for an event with empty JSON.
        return COMMENT if self._has_ids else COMMENT + b"\n"

    def failure(self, error: Mapping[str, Any]) -> bytes:
        """`error` is the object under that key in an error body."""
        if self.dialect == "messages":
            return _event("error", {"type": "error", "error": error})
        if self.dialect == "responses":  # Codex reads the inner error; the SDKs raise on the outer
            code = error.get("code")
            inner = {"code": code if isinstance(code, str) else error.get("type"), "message": error.get("message")}
            response = {"object": "response", "status": "failed", "output": [], "error": inner}
            return _event("response.failed", {"type": "response.failed", "response": response, "error": error})
        return f"data: {json.dumps({'error': error})}\n\n".encode()


def expected_stream(dialect: str, fields: Mapping[str, Any], sdk: bool, now: float) -> EventStream | None:
    """None unless the answer will be server-sent events."""
    if fields.get("stream") is True and dialect in BEATS:
        return EventStream(dialect, now, sdk)
    return None


def _event(name: str, document: Mapping[str, Any]) -> bytes:
    return f"event: {name}\ndata: {json.dumps(document)}\n\n".encode()
