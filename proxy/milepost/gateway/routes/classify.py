"""Decide what kind of request a method and path are, and refuse those that no engine lists."""

import re
from collections.abc import Sequence
from enum import StrEnum
from urllib.parse import unquote

from milepost.core.errors import ProxyError, quoted
from milepost.dialects import ROUTED
from milepost.engines import ENGINES


class Route(StrEnum):
    """A kind of request, by how its backend is chosen."""

    ROUTED = "routed"  # by its prompt's prefix
    INFERENCE = "inference"  # by model and load
    RESPONSE = "response"  # the backend that stores that response, or runs that completion
    STREAM = "stream"  # the backend that has that resumable stream
    SOCKET = "socket"  # a WebSocket: by the model in its query, and by load
    MODELS = "models"  # none: Milepost lists the models itself
    # A page, a listed read or a preflight: always one backend, so that a page and its assets match.
    READ = "read"
    STABLE = "stable"  # opened by --pass: that same backend, with the request unchanged
    DIRECT = "direct"  # the engine that `milepost run` has started, for its owner; see `owner`


READS = ("GET", "HEAD")
HEALTH = ("/healthz", "/readyz", "/health", "/v1/health")
RESPONSES = ("/v1/responses", "/responses")
STORED_RESPONSE = re.compile(r"/v1/responses/(?P<id>[^/]+)(/cancel|/input_items)?")
CONTROL = "/v1/chat/completions/control"
REALTIME = "/v1/realtime"
STREAM = "/v1/stream"
STREAM_LOOKUP = "/v1/streams/lookup"
STREAM_CALLS = (("GET", STREAM), ("DELETE", STREAM), ("POST", STREAM_LOOKUP))
# What is left of `%u0073`, of a second round of escapes or of bytes that are not UTF-8, and what
# may end a path early.
AMBIGUOUS = re.compile("[%?#\x00-\x1f\x7f\ufffd\ud800-\udfff]")


def classify(method: str, raw_path: str, passes: Sequence[str]) -> Route:
    """Classify a request by its path as it was sent, which is also how the backend will get it.

    `passes` are the paths of --pass. Raises ProxyError for a request that is not forwarded.
    """
    if method == "POST" and raw_path in ROUTED:
        return Route.ROUTED
    path = _decode(raw_path)
    if method in READS and _lists_models(path):
        return Route.MODELS  # never forwarded, so a model's name may hold any character
    _refuse_ambiguous(raw_path, path, passes)

    passed = is_passed(path, passes)
    if method == "OPTIONS" and (passed or _is_known(path)):
        return Route.READ
    if method == "POST" and _is_post(path):
        if path in ROUTED:
            return Route.ROUTED
        return Route.INFERENCE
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
    """Classify a request to open a WebSocket. Raises ProxyError unless that is forwarded."""
    path = raw_path.rstrip("/")
    if path == REALTIME:
        return Route.SOCKET
    if path in RESPONSES:  # on this status, and no other, Codex falls back to HTTP at once
        message = "Milepost routes Responses by its prompt, so POST it."
        raise ProxyError(426, "websocket_not_supported", message)
    raise ProxyError(403, "route_not_allowed", f"Milepost forwards no WebSocket but {REALTIME}.")


def is_passed(path: str, passes: Sequence[str]) -> bool:
    """Tell whether a path is one of those of --pass, or lies under one."""
    return any(f"{path}/".startswith(f"{allowed.rstrip('/')}/") for allowed in passes)


def is_page(path: str) -> bool:
    """Tell whether some kind of engine has a path among its web UI's static files."""
    return any(engine.routes.is_page(path) for engine in ENGINES)


def is_listing(path: str) -> bool:
    """Tell whether a path is one of an engine's own listings, which Milepost merges."""
    return any(path in engine.routes.listings for engine in ENGINES)


def not_allowed(method: str, path: str) -> ProxyError:
    """Return the error for a request that Milepost does not forward without --pass."""
    message = (
        f"Milepost does not forward {method} {quoted(path)}. "
        "To allow it, start Milepost with --pass PATH."
    )
    return ProxyError(403, "route_not_allowed", message)


def _decode(raw_path: str) -> str:
    """Return a path without its escapes and trailing slash, or refuse one that could mislead."""
    decoded = unquote(raw_path)
    segments = decoded.split("/")[1:]
    has_odd_segment = "" in segments[:-1] or "." in segments or ".." in segments
    if not decoded.startswith("/") or has_odd_segment or "\\" in decoded:
        message = "The path has an empty or dot segment, or a backslash."
        raise ProxyError(400, "invalid_path", message)
    return decoded.rstrip("/") or "/"


def _refuse_ambiguous(raw_path: str, path: str, passes: Sequence[str]) -> None:
    """Refuse a path that an engine may decode to another route than Milepost does."""
    hides_slash = "%2f" in raw_path.lower() and not is_passed(raw_path, passes)
    if hides_slash or AMBIGUOUS.search(path):
        message = (
            f"Milepost does not forward {quoted(raw_path)}, "
            "since engines differ in how they decode it."
        )
        raise ProxyError(403, "route_not_allowed", message)


def _lists_models(path: str) -> bool:
    return path == "/models" or f"{path}/".startswith("/v1/models/") or is_listing(path)


def _is_post(path: str) -> bool:
    return any(path in engine.routes.posts for engine in ENGINES)


def _is_readable(path: str) -> bool:
    return is_page(path) or any(path in engine.routes.reads for engine in ENGINES)


def _is_known(path: str) -> bool:
    """Tell whether Milepost serves a path, by any method."""
    if path in (*HEALTH, STREAM, STREAM_LOOKUP, CONTROL) or STORED_RESPONSE.fullmatch(path):
        return True
    return _is_post(path) or _lists_models(path) or _is_readable(path)
