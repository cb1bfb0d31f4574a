"""Add Milepost's own events, heartbeats and errors, to a backend's server-sent events."""

import json
from dataclasses import dataclass

from milepost.dialects.dialect import Dialect
from milepost.dialects.request import Json

_COMMENT = b": waiting\n"


def named_event(document: Json) -> bytes:
    """Return a server-sent event that is named for its document's type."""
    return f"event: {document['type']}\ndata: {json.dumps(document)}\n\n".encode()


@dataclass(slots=True)
class EventStream:
    """Follows a backend's events closely enough to know when one of Milepost's may be added."""

    dialect: Dialect
    quiet_since: float
    sdk: bool = False  # the client is one of the official SDKs
    begun: bool = False  # the backend's data has reached the client
    _has_new_data: bool = False  # since `beat` was last called
    _has_ids: bool = False  # some event has had an `id:` line
    _tail: bytes = b"\n\n"  # the last bytes, since a chunk may end anywhere

    def note(self, chunk: bytes) -> None:
        """Follow a chunk that is being relayed to the client."""
        seen = self._tail + chunk
        self._tail = seen[-4:]
        if b"data:" in seen:  # a backend's own comments do not hold off every client's timer
            self.begun = True
            self._has_new_data = True
        if b"\nid:" in seen:
            self._has_ids = True

    @property
    def between_events(self) -> bool:
        """Tell whether what the client has had ends with a whole event."""
        return self._tail.endswith((b"\n\n", b"\n\r\n"))

    @property
    def untouched(self) -> bool:
        """Tell whether another backend's stream could follow what the client has had."""
        return not self.begun and self.between_events

    def beat(self, now: float, silence: float) -> bytes | None:
        """Return the heartbeat to send, if the stream has been quiet for `silence` seconds.

        New data is dated here, and not in `note`, so that relaying a chunk needs no clock.
        """
        if self._has_new_data:
            self._has_new_data = False
            self.quiet_since = now
        if now - self.quiet_since < silence or not self.between_events:
            return None
        self.quiet_since = now
        return self._heartbeat()

    def failure(self, error: Json) -> bytes:
        """Return the event that reports an error, given the `error` object of an error's body."""
        if self.dialect.error_event is None:
            return b""
        return self.dialect.error_event(error)

    def _heartbeat(self) -> bytes:
        """Return the dialect's own heartbeat if the client will accept it, or else a comment."""
        sdk_awaits_first_event = self.sdk and not self.begun
        is_too_early = sdk_awaits_first_event and not self.dialect.sdk_takes_early_heartbeat
        if self.dialect.heartbeat and not is_too_early:
            return self.dialect.heartbeat
        if self._has_ids:
            # After an `id:`, openai-python takes a comment and a blank line for an empty event.
            return _COMMENT
        return _COMMENT + b"\n"


def expected_stream(dialect: Dialect, fields: Json, sdk: bool, now: float) -> EventStream | None:
    """Return an `EventStream` if the answer to a request will be server-sent events."""
    if fields.get("stream") is True and dialect.error_event:
        return EventStream(dialect, now, sdk)
    return None
