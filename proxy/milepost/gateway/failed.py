"""The latest requests that failed in this replica, for the admin API.

An error's message may quote a prompt, so only its status and its code are kept.
"""

from collections import deque
from http import HTTPStatus
from typing import NamedTuple

from milepost.gateway.clients import client_name
from milepost.gateway.exchange import CLIENT_LEFT, SAFE_METHODS, Exchange

MAX_FAILURES = 200
MAX_PATH_CHARACTERS = 100
BACKEND_ERROR = "backend_error"  # in place of a code, for an engine's own error


class Failure(NamedTuple):
    """One request that got an error, or whose answer broke off."""

    id: str
    at: float
    path: str
    status: int
    code: str
    client: str
    backend: str  # the last that it was sent to, if any


class FailedRequests:
    """Counts the failures, and keeps the latest."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: deque[Failure] = deque(maxlen=MAX_FAILURES)

    def note(self, exchange: Exchange, now: float) -> None:
        """Take in a request that has ended, if it failed.

        Reads are left out, since clients try many routes to find out what they are talking to.
        """
        code = _error_code(exchange)
        if code is None or exchange.http.method in SAFE_METHODS:
            return
        backend = ""
        if attempt := exchange.attempts.latest:
            backend = attempt.backend.name
        path = exchange.http.rel_url.raw_path[:MAX_PATH_CHARACTERS]
        client = client_name(exchange.http.headers)
        self.count += 1
        self.latest.append(
            Failure(exchange.id, now, path, exchange.answer.status, code, client, backend)
        )


def _error_code(exchange: Exchange) -> str | None:
    """Return why a request failed, or None if it did not. A client may leave when it likes."""
    answer = exchange.answer
    if answer.error:
        return answer.error
    if answer.status >= HTTPStatus.BAD_REQUEST and answer.status != CLIENT_LEFT:
        return BACKEND_ERROR
    attempt = exchange.attempts.latest
    if attempt and attempt.received.reply.failed:
        return BACKEND_ERROR
    return None
