"""SwiftLM. It reports no reuse and takes no hints, so Milepost times it and steers by placement."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.beliefs import Habits
from milepost.cache.mirror import Mirror
from milepost.cache.turn_mirror import TurnMirror
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, Hinting, kinds_for, owned_by, whole_number
from milepost.engines.link import Link
from milepost.engines.routes import Routes

PATHS = frozenset({"/v1/chat/completions", "/v1/completions"})


class SwiftLm:
    name = "swiftlm"
    routes = Routes()

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not owned_by(cards, "mlx-community"):
            return None
        health = (await link.call("/health")).fields
        served = whole_number(health, "stats", "requests_total")
        if settings.engine == "auto" and served is None:
            return None
        model = str(health.get("model", ""))
        return Description(cards, settings.slots or 1, model=model, paths=PATHS, silent=True, served=served or 0)

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        return TurnMirror(Habits(kinds_for(settings)), min(settings.prompt_cache_entries, most_entries))

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        return {}
