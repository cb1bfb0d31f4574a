"""Ask a backend whether it is there and what it is, using only routes that neither generate nor wake it."""

from dataclasses import dataclass

from milepost.config import BackendSettings
from milepost.engines import ENGINES
from milepost.engines.engine import Card, Description, Engine, owned_by
from milepost.engines.link import Link

MOST_MODELS = 1024


@dataclass(frozen=True, slots=True)
class Found:
    engine: Engine
    description: Description
    wants_key: bool


class NotReady(Exception):
    """It answers, with a status that says that it cannot serve."""


async def probe(link: Link, settings: BackendSettings) -> Found:
    """Raises NotReady or one of the link's NETWORK_ERRORS."""
    models = await link.call("/v1/models")
    if models.status in (429, 502, 503, 504):
        raise NotReady(f"/v1/models gave {models.status}")
    listed = models.fields.get("data")
    cards: list[Card] = [
        card
        for card in (listed[:MOST_MODELS] if isinstance(listed, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    ]
    # SGLang answers /health by generating a token, which takes a second. A server without it is judged by the above.
    if settings.engine != "sglang" and not owned_by(cards, "sglang"):
        health = await link.call("/health")
        if health.status >= 500 and health.status != 501:
            raise NotReady(f"/health gave {health.status}")
    for engine in ENGINES:
        if settings.engine in ("auto", engine.name) or engine is ENGINES[-1]:
            description = await engine.describe(link, settings, cards)
            if description is not None:
                return Found(engine, description, wants_key=models.status in (401, 403))
    raise AssertionError("the last engine takes any server")
