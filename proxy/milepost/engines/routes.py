"""The routes that an engine lets clients use. Whatever is not listed is refused, unless `--pass` opens it.

A list of what is allowed stays safe when an engine gains a route, and some engines act on a mere GET.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Document = Mapping[str, Any]

# OpenAI's and Anthropic's routes. Every engine lists them, so one that lacks a route answers with its own 404.
_STANDARD = (
    *("chat/completions", "chat/completions/input_tokens", "completions", "embeddings", "moderations"),
    *("messages", "messages/count_tokens", "responses", "responses/input_tokens", "responses/compact"),
    *("audio/speech", "audio/transcriptions", "audio/translations"),
    *("images/generations", "images/edits", "images/variations"),
)


def versions(*names: str) -> frozenset[str]:
    """Return each name as a path, bare and under `/v1` and `/v2`, since engines differ in which they serve."""
    return frozenset(f"{version}/{name}" for name in names for version in ("", "/v1", "/v2"))


STANDARD = versions(*_STANDARD)
TOKENIZE = versions("tokenize", "detokenize")
TOKENS_ONLY = (
    TOKENIZE
    | versions("apply-template", "chat/completions/input_tokens", "messages/count_tokens", "responses/input_tokens")
    | {"/api/show"}
)  # these run no model
GENERATION = versions("chat/completions", "completions", "messages", "responses")
SCORING = versions("rerank", "score", "classify", "pooling")
OLLAMA_API = frozenset(f"/api/{name}" for name in ("chat", "generate", "embed", "embeddings", "show"))  # others copy it

_FILE = r"[\w.@-]+\.(html|m?js|css|svg|png|jpe?g|webp|gif|ico|woff2?|ttf|wasm|webmanifest)"
_VERSION_FILES = r"/build\.json|/_app/version\.json"
ROOT_ONLY = re.compile("/")
ANY_FOLDER = re.compile(rf"/|{_VERSION_FILES}|/(?!v1/|api/)([\w.@-]+/)*{_FILE}", re.ASCII)
# For a server that may give other folders a meaning: llama-swap loads a model for any file under /upstream.
ASSET_FOLDERS = re.compile(rf"/|/ui|{_VERSION_FILES}|/((_app|assets|static|ui)/([\w.@-]+/)*)?{_FILE}", re.ASCII)

_CARD_STATUS = ("value", "failed", "exit_code")


@dataclass(frozen=True, slots=True)
class Read:
    """How a GET is forwarded. The client's query is dropped, except for a model's name where that is safe."""

    public_part: Callable[[Document], Document] | None = None  # None relays the answer as it is
    model_query: Mapping[str, str] | None = None  # sent with `model`, so that none is loaded; None refuses `model`


@dataclass(frozen=True, slots=True)
class Routes:
    """One engine's allow list."""

    posts: frozenset[str] = STANDARD  # they run or tokenize for a model, and leave nothing but its cache changed
    reads: Mapping[str, Read] = field(default_factory=dict)
    pages: re.Pattern[str] = ROOT_ONLY  # its web UI's static files, which a browser loads without a key
    listings: tuple[str, ...] = ()  # Milepost answers these for all backends together, from `BackendInfo.listings`
    unloads: tuple[str, ...] = ()  # these need --pass, and may unload a model, so its slots are saved first
    salted: frozenset[str] = frozenset()  # of the posts, those that the engine's source shows to obey `cache_salt`
    uncached: frozenset[str] = frozenset()  # and those that neither reuse a cache nor leave anything in it

    def is_page(self, path: str) -> bool:
        return self.pages.fullmatch(path) is not None


def plain_reads(*paths: str) -> dict[str, Read]:
    return dict.fromkeys(paths, Read())


def public_card(card: Document) -> Document:
    """Return a model's card without the command line, preset and file that llama.cpp's router puts in it."""
    public = {name: value for name, value in card.items() if name != "path"}
    if isinstance(status := card.get("status"), dict):
        public["status"] = {name: status[name] for name in _CARD_STATUS if name in status}
    return public


def models_in(listing: Document) -> list[Document]:
    """Return the models in an answer on one of `Routes.listings`."""
    models = listing.get("models")
    if not isinstance(models, list):
        return []
    return [model for model in models if isinstance(model, dict) and isinstance(model.get("name"), str)]
