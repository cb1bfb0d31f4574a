"""The routes that an engine lets clients use. Any other is refused, unless `--pass` opens it.

A list of what is allowed stays safe when an engine gains a route, and some engines act on a mere
GET. Under `milepost run` the engine's owner is not held to the list.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Document = Mapping[str, Any]

# OpenAI's and Anthropic's routes. Every engine lists them, so one that lacks a route answers with
# its own 404.
_STANDARD = (
    "chat/completions",
    "chat/completions/input_tokens",
    "completions",
    "embeddings",
    "moderations",
    "messages",
    "messages/count_tokens",
    "responses",
    "responses/input_tokens",
    "responses/compact",
    "audio/speech",
    "audio/transcriptions",
    "audio/translations",
    "images/generations",
    "images/edits",
    "images/variations",
)


def versions(*names: str) -> frozenset[str]:
    """Return each name as a path, bare and under `/v1` and `/v2`, since engines differ in that."""
    return frozenset(f"{version}/{name}" for name in names for version in ("", "/v1", "/v2"))


STANDARD = versions(*_STANDARD)
TOKENIZE = versions("tokenize", "detokenize")
_TOKEN_COUNTS = versions(
    "chat/completions/input_tokens",
    "messages/count_tokens",
    "responses/input_tokens",
)
# These run no model.
TOKENS_ONLY = TOKENIZE | _TOKEN_COUNTS | versions("apply-template") | {"/api/show"}
GENERATION = versions("chat/completions", "completions", "messages", "responses")
SCORING = versions("rerank", "score", "classify", "pooling")
# Ollama's own routes, which other engines copy.
OLLAMA_API = frozenset({"/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show"})

MODELS = "/v1/models"
ENDLESS = frozenset({"/models/sse"})  # streams that go on for as long as their engine does

# The choices for `Routes.pages`.
_FILE = r"[\w.@-]+\.(html|m?js|css|svg|png|jpe?g|webp|gif|ico|woff2?|ttf|wasm|webmanifest)"
_VERSION_FILES = r"/build\.json|/_app/version\.json"
ROOT_ONLY = re.compile("/")
ANY_FOLDER = re.compile(rf"/|{_VERSION_FILES}|/(?!v1/|api/)([\w.@-]+/)*{_FILE}", re.ASCII)
# For a server that may give other folders a meaning: llama-swap loads a model for any file under
# /upstream.
_ASSET_FOLDER = r"(_app|assets|static|ui)/([\w.@-]+/)*"
ASSET_FOLDERS = re.compile(rf"/|/ui|{_VERSION_FILES}|/({_ASSET_FOLDER})?{_FILE}", re.ASCII)

_CARD_STATUS = ("value", "failed", "exit_code")  # the public fields of a card's status
# The flags in a card's status that tell a client what the model takes, and hold no path or key.
_SIZE_FLAGS = ("--ctx-size", "--kv-unified-per-slot", "--parallel", "--n-predict")
_EMBEDDING_FLAGS = ("--embeddings", "--reranking")


@dataclass(frozen=True, slots=True)
class Read:
    """How a GET is forwarded. The client's query is dropped, but for `model` where that is safe."""

    # Returns the part of the answer that clients may see. None relays the answer as it is.
    public_part: Callable[[Document], Document] | None = None
    # The query to send with `model`, so that no model is loaded. None refuses `model`.
    model_query: Mapping[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Routes:
    """One engine's allow list."""

    # The POSTs. They run or tokenize for a model, and leave nothing but its cache changed.
    posts: frozenset[str] = STANDARD
    # The GETs, by path.
    reads: Mapping[str, Read] = field(default_factory=dict)
    # Its web UI's static files, which a browser loads without a key.
    pages: re.Pattern[str] = ROOT_ONLY
    # The paths that Milepost answers for all backends together, from `BackendInfo.listings`.
    listings: tuple[str, ...] = ()
    # The paths that need --pass and may unload a model, so that its slots are saved first.
    unloads: tuple[str, ...] = ()
    # The posts that the engine's source shows to obey `cache_salt`.
    salted: frozenset[str] = frozenset()
    # The posts that neither reuse a cache nor leave anything in it.
    uncached: frozenset[str] = frozenset()

    # The fields below are for the owner's direct requests, under `milepost run`.
    # The paths that change which models exist or are loaded, unless they are only read.
    manages: frozenset[str] = frozenset()
    # A query parameter with which any request does that too, and may unload a model.
    reload_parameter: str = ""
    # The paths that put what the slots hold out of date, unless they are only read.
    resets: frozenset[str] = frozenset()
    # The paths that run commands or fetch URLs. Without a key, only this machine may use them.
    tools: frozenset[str] = frozenset()
    # The reads that the engine answers while its model loads.
    while_loading: frozenset[str] = frozenset()

    def is_page(self, path: str) -> bool:
        """Tell whether a path is one of the web UI's static files."""
        return self.pages.fullmatch(path) is not None


def plain_reads(*paths: str) -> dict[str, Read]:
    """Return `Routes.reads` for paths whose answers are relayed as they are."""
    return dict.fromkeys(paths, Read())


def public_card(card: Document) -> Document:
    """Return a card without the preset, the file and most of the flags that a router adds."""
    public = {name: value for name, value in card.items() if name != "path"}
    status = card.get("status")
    if isinstance(status, dict):
        public["status"] = {name: status[name] for name in _CARD_STATUS if name in status}
        if isinstance(status.get("args"), list):
            public["status"]["args"] = _public_arguments(status["args"])
    return public


def _public_arguments(arguments: list[Any]) -> list[str]:
    kept = []
    for word, following in pairwise([*map(str, arguments), ""]):
        if word in _SIZE_FLAGS and following.removeprefix("-").isdecimal():
            kept += [word, following]
        elif word in _EMBEDDING_FLAGS:
            kept.append(word)
    return kept


def only_embeds(card: Document) -> bool:
    """Tell whether a `public_card` is that of a model which is started to embed or to rerank."""
    status = card.get("status")
    if not isinstance(status, dict):
        return False
    return any(flag in status.get("args", ()) for flag in _EMBEDDING_FLAGS)


def models_in(listing: Document) -> list[Document]:
    """Return the models in an answer on one of `Routes.listings`."""
    models = listing.get("models")
    if not isinstance(models, list):
        return []
    objects = [item for item in models if isinstance(item, dict)]
    return [model for model in objects if isinstance(model.get("name"), str)]
