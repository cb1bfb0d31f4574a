"""mlx-lm's `mlx_lm.server`."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.beliefs import Habits
from milepost.cache.mirror import Mirror
from milepost.cache.typed_mirror import TypedMirror
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, Hinting, kinds_for
from milepost.engines.link import Link
from milepost.engines.routes import Routes

PATHS = frozenset({"/v1/chat/completions", "/chat/completions", "/v1/completions"})


class MlxLm:
    name = "mlx-lm"
    routes = Routes()

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto":
            # It never names itself. Its cards have no owner, and it is served by Python's standard library.
            bare = cards and all(card.keys() == {"id", "object", "created"} for card in cards)
            if not bare or not (await link.call("/health")).server.startswith("BaseHTTP/"):
                return None
        return Description(cards, settings.slots, paths=PATHS)

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        return TypedMirror(Habits(kinds_for(settings)), min(settings.prompt_cache_size, most_entries))

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        return {}
