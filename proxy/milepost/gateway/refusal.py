"""An answer that Milepost gives itself."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from milepost.dialects import dialect_for

QUOTED_LENGTH = 200
BUSY = (429, 503)  # statuses of a backend after which another is asked
RETRY_AFTER = {"Retry-After": "2"}


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        headers: Mapping[str, str] | None = None,
        *,
        close: bool = False,
        error: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}
        self.close = close  # the connection is of no further use
        self.error = error  # a backend's own error object, for a stream whose status has already gone out

    def body(self, path: str) -> bytes:
        return dialect_for(path.rstrip("/")).error(self.status, str(self), self.code)

    def response(self, request: web.BaseRequest) -> web.Response:
        body = self.body(request.path)
        response = web.Response(status=self.status, body=body, content_type="application/json", headers=self.headers)
        if self.close:
            response.force_close()
        return response


def unavailable(code: str, message: str, *, close: bool = False) -> Refusal:
    return Refusal(503, code, message, RETRY_AFTER, close=close)


def quoted(text: str) -> str:
    """A client's own word, safe to put in a message."""
    return ascii(text[:QUOTED_LENGTH])
