"""Any other server with OpenAI's API. It tells nothing about its cache, so the settings say what kind it is."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.beliefs import Habits
from milepost.cache.chain_mirror import ChainMirror
from milepost.cache.entry_mirror import EntryMirror
from milepost.cache.mirror import Mirror
from milepost.cache.paged_mirror import PagedMirror
from milepost.config import BackendSettings
from milepost.core.retention import Retention
from milepost.engines.engine import Card, Description, Hinting, kinds_for, owned_by
from milepost.engines.link import Link
from milepost.engines.llamacpp.routes import ROUTES as LLAMA_ROUTES
from milepost.engines.llamacpp.routes import public_props
from milepost.engines.routes import ASSET_FOLDERS, OLLAMA_API, SCORING, Read, Routes


class Generic:
    name = "openai"
    routes = Routes(  # it may be a gateway in front of any engine
        posts=LLAMA_ROUTES.posts | SCORING | OLLAMA_API,
        reads={"/props": Read(public_props), "/version": Read()},
        pages=ASSET_FOLDERS,
    )

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description:
        slots = settings.slots or (None if settings.cache == "paged" else 1)
        routes = LLAMA_ROUTES if owned_by(cards, "llamacpp") else None  # as in its router mode
        return Description(cards, slots, routes=routes)

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        if settings.cache == "chain":
            retention = Retention(settings.prompt_cache_policy, settings.prompt_cache, settings.prompt_cache_every)
            return ChainMirror(retention, settings.prompt_cache_tail)
        habits = Habits(kinds_for(settings))
        if settings.cache == "entries":
            return EntryMirror(habits, min(settings.prompt_cache_entries, most_entries))
        return PagedMirror(habits, settings.block_size, settings.cache_tokens, most_entries)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        return {}
