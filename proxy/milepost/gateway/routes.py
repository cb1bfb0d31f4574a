"""What kind of request a method and path are."""

import re
from collections.abc import Sequence
from enum import StrEnum

from milepost.dialects import ROUTED
from milepost.engines.ollama import LISTINGS
from milepost.gateway.refusal import Refusal, quoted


class Route(StrEnum):
    ROUTED = "routed"  # by prefix
    INFERENCE = "inference"  # by model and load
    RESPONSE = "response"  # to the backend that stores that response
    MODELS = "models"
    STABLE = "stable"  # to one backend, so that a page and its assets belong together


INFERENCE = re.compile(
    r"/(v[12]/)?(embeddings?|rerank(ing)?|score|classify|pooling|moderations|tokenize|detokenize|apply-template"
    r"|audio/(speech|transcriptions|translations)|images/(generations|edits|variations)"
    r"|messages/count_tokens|responses/(input_tokens|compact)|chat/completions/input_tokens)"
    r"|/api/(embed(dings)?|show)"
)
STORED_RESPONSE = re.compile(r"/v1/responses/(?P<id>[^/]+)(/cancel|/input_items)?")

# Reads that control an engine, show other clients' work or reach beyond the engine. Some engines act on a GET.
PRIVATE = re.compile(
    r"/(v1/|api/)?(slots|metrics|admin|cors-proxy|tools|lora-adapters|models/(un)?load|(un)?load|sleep|wake_up"
    r"|flush_cache|reset_\w+|(get_)?server_(info|args)|\w+_(profile|record|session|weights\w*|occupation)"
    r"|configure_logging|set_internal_state|get_weights_by_name|health_generate|freeze_gc|clear_\w+"
    r"|hicache|loads|kv_event_sources|settings|config|logs?)(/.*)?"
)
# A browser loads a page and its assets without a key, and a web UI then asks for one.
PAGE = re.compile(r"/|/(?!v1/|api/)[\w./-]+\.(html|js|css|svg|png|ico|woff2?|webmanifest)")


def is_public(method: str, path: str) -> bool:
    return method == "OPTIONS" or (method in ("GET", "HEAD") and PAGE.fullmatch(path) is not None)


def classify(method: str, path: str, passes: Sequence[str]) -> Route:
    """`path` is decoded, as the backend will see it."""
    segments = path.split("/")[1:]
    if not path.startswith("/") or {".", "..", ""} & {*segments[:-1]} or segments[-1] in (".", "..") or "\\" in path:
        raise Refusal(400, "invalid_path", "The path has an empty or dot segment, or a backslash.")
    plain = path.rstrip("/") or "/"
    if method == "OPTIONS":
        return Route.STABLE
    if method == "POST" and plain in ROUTED:
        return Route.ROUTED
    if method == "POST" and INFERENCE.fullmatch(plain):
        return Route.INFERENCE
    if STORED_RESPONSE.fullmatch(plain):
        return Route.RESPONSE
    read = method in ("GET", "HEAD")
    if read and (plain in ("/models", *LISTINGS) or f"{plain}/".startswith("/v1/models/")):
        return Route.MODELS
    if any(f"{plain}/".startswith(f"{allowed.rstrip('/')}/") for allowed in passes):
        return Route.STABLE
    if read and not PRIVATE.fullmatch(plain.lower()):
        return Route.STABLE
    message = f"Milepost does not forward {method} {quoted(plain)}. To allow it, start Milepost with --pass PATH."
    raise Refusal(403, "route_not_allowed", message)
