"""An answer that Milepost gives itself."""

from collections.abc import Mapping

from aiohttp import web

from milepost.dialects import dialect_for

QUOTED_LENGTH = 200


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}

    def response(self, request: web.BaseRequest) -> web.Response:
        body = dialect_for(request.path).error(self.status, str(self), self.code)
        response = web.Response(status=self.status, body=body, content_type="application/json", headers=self.headers)
        if "Origin" in request.headers:
            response.headers["Access-Control-Allow-Origin"] = "*"  # or a page would see a network error, not the cause
        return response


def unavailable(code: str, message: str) -> Refusal:
    return Refusal(503, code, message, {"Retry-After": "2"})


def quoted(text: str) -> str:
    """A client's own word, safe to put in a message."""
    return ascii(text[:QUOTED_LENGTH])
