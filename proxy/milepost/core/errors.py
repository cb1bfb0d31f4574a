"""What Milepost tells people in its own voice: errors for clients, and advice for operators."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_QUOTED_CHARACTERS = 200
RETRY_AFTER = {"Retry-After": "2"}


class ProxyError(Exception):
    """An error with which Milepost itself answers a request, worded in the caller's dialect."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        *,
        close: bool = False,
        backend_error: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}
        self.close = close  # the connection is of no further use
        # The backend's own error object, for a stream whose status has already gone out.
        self.backend_error = backend_error


class Advice(NamedTuple):
    """Something that costs an operator reuse, and what to do about it."""

    title: str
    fix: str


def unavailable(code: str, message: str, *, close: bool = False) -> ProxyError:
    """Return a 503 error that tells the client to try again shortly."""
    return ProxyError(503, code, message, RETRY_AFTER, close=close)


def quoted(text: str) -> str:
    """Return a client's own word shortened and escaped, so that it is safe in a message."""
    return ascii(text[:MAX_QUOTED_CHARACTERS])
