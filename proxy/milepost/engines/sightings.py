"""What each backend has lately reported that bears on one request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.sighting import Sighting
from milepost.engines.backend import Backend
from milepost.engines.engine import Load
from milepost.prompts import Identity


def sightings(
    backends: Sequence[Backend], model: str, identity: Identity, fields: Mapping[str, Any]
) -> tuple[Sighting, ...]:
    salt = fields.get("cache_salt") or ""
    # Events do not show SGLang's other ways of setting a request apart.
    matchable = identity.pieces and isinstance(salt, str) and not (fields.get("extra_key") or fields.get("lora_path"))
    tokens = identity.token_ids() if matchable and any(backend.feed for backend in backends) else None
    found = []
    for backend in backends:
        description, held, whole = backend.description, 0, False
        if description is None or not (description.load or backend.unloaded or backend.feed):
            continue
        if backend.feed and tokens:
            is_adapter = any(card["id"] == model and card.get("parent") for card in description.cards)
            held, whole = backend.feed.log.index.held(tokens, model if is_adapter else "", salt), backend.feed.log.whole
        load = description.load or Load()
        loading, unloaded = description.absent.get(model, 0.0), backend.unloaded.get(model, -math.inf)
        found.append(Sighting(backend.name, held, whole, load.running, load.waiting, backend.others, loading, unloaded))
    return tuple(found)
