"""Demand the key of every request, and answer Milepost's own calls.

This is put in front of the standard library's handler, so it rests on nothing of mlx-lm's.
"""

import hmac
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Protocol

from .protocol import KEY_FIELD, MARKER_PATH, SLOTS_PATH, STATUS_PATH, Status

MAX_CALL_BYTES = 4096
_STEP = re.compile(rf"{SLOTS_PATH}/(?P<slot>\d{{1,4}})\?action=(?P<action>save|restore)")
_FILE_NAME = re.compile(r"milepost-\w+-\w+\.bin", re.ASCII)

Answer = tuple[HTTPStatus, Mapping[str, Any]]


class Refused(Exception):
    """The launcher cannot do something. The message says why, and never quotes a prompt."""


class Moved(NamedTuple):
    """A slot that has been saved or restored."""

    tokens: int
    size: int  # bytes


class Saver(Protocol):
    """The server's slots. The methods block, and may raise anything."""

    def try_out(self, port: int, key: str) -> Status:
        """Test that saving and restoring work on the server at this port."""

    def lengths(self) -> list[int]:
        """Return the tokens in each slot."""

    def write_marker(self, name: str) -> int:
        """Write a small file that shows which folder is the launcher's, and return its size."""

    def save(self, slot: int, name: str) -> Moved:
        """Write a slot to a file."""

    def restore(self, slot: int, name: str) -> Moved:
        """Load a file, for the next request that names this slot."""


class Routes:
    """What every request passes before the server's own handler gets it."""

    def __init__(self, key: str, status: Status) -> None:
        self._key = key
        self._status = status
        self._saver: Saver | None = None
        self._start_plain: Callable[[str], object] = print
        self._trial_begun = threading.Lock()  # taken once, and never released
        self._is_ready = False

    def serve(self, saver: Saver, start_plain: Callable[[str], object]) -> None:
        """Serve with slots, once the trial has passed. If it fails, call `start_plain`."""
        self._saver = saver
        self._start_plain = start_plain
        self._install()

    def serve_plain(self, reason: str) -> None:
        """Serve with the key alone."""
        self._status = replace(self._status, reason=reason)
        self._is_ready = True
        self._install()

    def _install(self) -> None:
        stock_parse = BaseHTTPRequestHandler.parse_request

        def parse_request(handler: BaseHTTPRequestHandler) -> bool:
            if not stock_parse(handler):
                return False
            answer = self._answer(handler)
            if answer is not None:
                _send(handler, *answer)
            return answer is None

        BaseHTTPRequestHandler.parse_request = parse_request  # type: ignore[method-assign,assignment]

    def _answer(self, handler: BaseHTTPRequestHandler) -> Answer | None:
        """Return the answer to a request, or None if it is the server's to answer."""
        if not _is_equal(handler.headers.get("Authorization"), f"Bearer {self._key}"):
            return HTTPStatus.UNAUTHORIZED, {"error": "This server takes calls only from Milepost."}
        if self._saver and self._trial_begun.acquire(blocking=False):
            port = handler.connection.getsockname()[1]
            threading.Thread(target=self._try_out, args=(self._saver, port), daemon=True).start()
        if handler.path == "/health" and not self._is_ready:
            return HTTPStatus.SERVICE_UNAVAILABLE, {"status": "loading"}

        is_own_path = handler.path in (STATUS_PATH, MARKER_PATH, SLOTS_PATH)
        if not is_own_path and not _STEP.fullmatch(handler.path):
            return None
        fields = _read_fields(handler)
        if not _is_equal(fields.get(KEY_FIELD), self._key):
            return HTTPStatus.NOT_FOUND, {"error": "Not Found"}
        try:
            return HTTPStatus.OK, self._call(handler.path, fields)
        except Exception as error:
            logging.warning("Milepost's launcher could not do %s: %r", handler.path, error)
            return HTTPStatus.CONFLICT, {"error": type(error).__name__}

    def _try_out(self, saver: Saver, port: int) -> None:
        try:
            self._status = replace(saver.try_out(port, self._key), instance=self._status.instance)
        except Refused as refusal:
            self._start_plain(str(refusal))
        except Exception as error:
            self._start_plain(f"this version of mlx-lm failed the launcher's trial ({error!r})")
        else:
            self._is_ready = True

    def _call(self, path: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Carry out one of Milepost's calls. Those on a slot answer as llama.cpp's do."""
        if path == STATUS_PATH:
            return asdict(self._status)
        if self._saver is None or not self._is_ready:
            raise Refused("it has no slots")
        if path == SLOTS_PATH:
            return {"lengths": self._saver.lengths()}
        name = str(fields.get("filename"))
        if not _FILE_NAME.fullmatch(name):
            raise Refused("that is not the name of a slot file")
        step = _STEP.fullmatch(path)
        if step is None:
            return {"n_written": self._saver.write_marker(name)}

        began = time.perf_counter()
        if step["action"] == "save":
            tokens, size = self._saver.save(int(step["slot"]), name)
            counts = {"n_saved": tokens, "n_written": size}
        else:
            tokens, size = self._saver.restore(int(step["slot"]), name)
            counts = {"n_restored": tokens, "n_read": size}
        milliseconds = 1000 * (time.perf_counter() - began)
        return {**counts, "timings": {f"{step['action']}_ms": milliseconds}}


def _is_equal(given: object, secret: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(secret))


def _read_fields(handler: BaseHTTPRequestHandler) -> Mapping[str, Any]:
    """Return the JSON object in a short body, or an empty one for any other."""
    try:
        length = int(handler.headers.get("Content-Length", 0))
        fields = json.loads(handler.rfile.read(max(min(length, MAX_CALL_BYTES), 0)))
    except (ValueError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    return fields


def _send(handler: BaseHTTPRequestHandler, status: HTTPStatus, fields: Mapping[str, Any]) -> None:
    """Answer a request, and keep it out of the server's log."""
    body = json.dumps(fields).encode()
    handler.close_connection = True
    handler.send_response_only(status)
    handler.send_header("Content-Type", "application/json")
    handler.send_header("Content-Length", str(len(body)))
    handler.end_headers()
    handler.wfile.write(body)
