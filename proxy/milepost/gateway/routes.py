"""Decide what kind of request a method and path are, and refuse those that no engine lists."""

import re
from collections.abc import Sequence
from enum import StrEnum
from urllib.parse import unquote

from milepost.core.errors import ProxyError, quoted
from milepost.dialects import ROUTED
from milepost.engines import ENGINES


class Route(StrEnum):
    ROUTED = "routed"  # by prefix
    INFERENCE = "inference"  # by model and load
    RESPONSE = "response"  # to the backend that stores that response, or runs that completion
    STREAM = "stream"  # to the backend that has that resumable stream
    SOCKET = "socket"  # a WebSocket: by the model in its query, and by load
    MODELS = "models"
    READ = "read"  # a page, a listed read or a preflight: to one backend, so that a page and its assets belong together
    STABLE = "stable"  # opened by --pass: to that same backend, unchanged


READS = ("GET", "HEAD")
HEALTH = ("/healthz", "/readyz", "/health", "/v1/health")
STORED_RESPONSE = re.compile(r"/v1/responses/(?P<id>[^/]+)(/cancel|/input_items)?")
STREAM, STREAM_LOOKUP, CONTROL = "/v1/stream", "/v1/streams/lookup", "/v1/chat/completions/control"
REALTIME, RESPONSES = "/v1/realtime", ("/v1/responses", "/responses")
STREAM_CALLS = (("GET", STREAM), ("DELETE", STREAM), ("POST", STREAM_LOOKUP))
# What is left of `%u0073`, of a second round of escapes or of bytes that are not UTF-8, and what may end a path early.
AMBIGUOUS = re.compile("[%?#\x00-\x1f\x7f\ufffd\ud800-\udfff]")


def classify(method: str, raw_path: str, passes: Sequence[str]) -> Route:
    """Classify a request by its path as it was sent, which is also how the backend will get it."""
    if method == "POST" and raw_path in ROUTED:
        return Route.ROUTED
    decoded = unquote(raw_path)
    segments = decoded.split("/")[1:]
    if not decoded.startswith("/") or "" in segments[:-1] or {".", ".."} & {*segments} or "\\" in decoded:
        raise ProxyError(400, "invalid_path", "The path has an empty or dot segment, or a backslash.")
    path = decoded.rstrip("/") or "/"
    if method in READS and _lists_models(path):  # never forwarded, and a model's name may hold any character
        return Route.MODELS
    passed = is_passed(path, passes)
    if AMBIGUOUS.search(path) or ("%2f" in raw_path.lower() and not is_passed(raw_path, passes)):
        message = f"Milepost does not forward {quoted(raw_path)}, since engines differ in how they decode it."
        raise ProxyError(403, "route_not_allowed", message)
    if method == "OPTIONS" and (passed or _is_known(path)):
        return Route.READ
    if method == "POST" and _is_post(path):
        return Route.ROUTED if path in ROUTED else Route.INFERENCE
    if STORED_RESPONSE.fullmatch(path) or (method, path) == ("POST", CONTROL):
        return Route.RESPONSE
    if (method, path) in STREAM_CALLS:
        return Route.STREAM
    if method in READS and _is_readable(path):
        return Route.READ
    if passed:
        return Route.STABLE
    raise not_allowed(method, path)


def classify_socket(raw_path: str) -> Route:
    """Classify a request to open a WebSocket."""
    if raw_path.rstrip("/") == REALTIME:
        return Route.SOCKET
    if raw_path.rstrip("/") in RESPONSES:  # on this status, and no other, Codex falls back to HTTP at once
        raise ProxyError(426, "websocket_not_supported", "Milepost routes Responses by its prompt, so POST it.")
    raise ProxyError(403, "route_not_allowed", f"Milepost forwards no WebSocket but {REALTIME}.")


def is_passed(path: str, passes: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{allowed.rstrip('/')}/") for allowed in passes)


def is_page(path: str) -> bool:
    """Say whether some kind of engine has this path among its web UI's static files."""
    return any(engine.routes.is_page(path) for engine in ENGINES)


def not_allowed(method: str, path: str) -> ProxyError:
    message = f"Milepost does not forward {method} {quoted(path)}. To allow it, start Milepost with --pass PATH."
    return ProxyError(403, "route_not_allowed", message)


def _lists_models(path: str) -> bool:
    return path == "/models" or f"{path}/".startswith("/v1/models/") or is_listing(path)


def is_listing(path: str) -> bool:
    return any(path in engine.routes.listings for engine in ENGINES)


def _is_post(path: str) -> bool:
    return any(path in engine.routes.posts for engine in ENGINES)


def _is_readable(path: str) -> bool:
    return is_page(path) or any(path in engine.routes.reads for engine in ENGINES)


def _is_known(path: str) -> bool:
    if _is_post(path) or path in (*HEALTH, STREAM, STREAM_LOOKUP, CONTROL) or STORED_RESPONSE.fullmatch(path):
        return True
    return _lists_models(path) or _is_readable(path)
