"""Ollama. It loads models on demand, and a model's cache goes when it is unloaded."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.mirror import Mirror
from milepost.cache.model_mirrors import ModelMirrors
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, Hinting, kinds_for, whole_number
from milepost.engines.link import Link
from milepost.engines.routes import OLLAMA_API, STANDARD, Routes

PATHS = frozenset(
    {"/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"}
    | {"/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show"}
)
LISTINGS = ("/api/version", "/api/tags", "/api/ps")
START_SECONDS = 1.0  # of the process that runs a model
BYTES_PER_SECOND = 1e9


class Ollama:
    name = "ollama"
    routes = Routes(STANDARD | OLLAMA_API)

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not (cards and all(":" in card["id"] for card in cards)):
            return None
        listings = {path: (await link.call(path)).fields for path in LISTINGS}
        if settings.engine == "auto" and not all(listings.values()):
            return None
        loaded = {model["name"] for model in models_in(listings["/api/ps"])}
        absent = {
            model["name"]: START_SECONDS + (whole_number(model, "size") or 0) / BYTES_PER_SECOND
            for model in models_in(listings["/api/tags"])
            if model["name"] not in loaded and not model.get("remote_host")
        }
        # Its limit on parallel requests is for each model, so with several the queueing is left to it.
        slots = settings.slots if len(cards) == 1 else None
        return Description(cards, slots, asleep=not loaded, paths=PATHS, silent=True, absent=absent, listings=listings)

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        return ModelMirrors(settings.name, kinds_for(settings), settings.slots or 1)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        return {}


def models_in(listing: Mapping[str, Any]) -> list[Card]:
    models = listing.get("models")
    if not isinstance(models, list):
        return []
    return [model for model in models if isinstance(model, dict) and isinstance(model.get("name"), str)]
