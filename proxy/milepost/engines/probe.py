"""Ask a backend whether it is there and what it is, using only routes that neither generate nor wake it."""

from collections.abc import Callable

from milepost.engines import ENGINES
from milepost.engines.base import BackendInfo, Card, Engine, NotReady

MOST_MODELS = 1024


async def probe(
    current: Engine, server: Engine | None = None, heard: Callable[[], None] = lambda: None
) -> tuple[Engine, BackendInfo, bool]:
    """Return the backend's engine, which is `current` unless it has changed, what it says, and if it wants a key.

    A part of a `server` asks nothing. `heard` is called at the first answer, which shows that the process runs.
    Raises NotReady or one of the client's NETWORK_ERRORS.
    """
    settings, client = current.settings, current.client
    if server:
        part = current if type(current) is type(server) else type(server)(settings, client)
        return part, part.describe_part(server), False
    models = await client.call("/v1/models")
    heard()
    if models.status in (429, 502, 503, 504):
        raise NotReady(f"/v1/models gave {models.status}")
    listed = models.fields.get("data")
    cards: list[Card] = [
        card
        for card in (listed[:MOST_MODELS] if isinstance(listed, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    ]
    for kind in ENGINES:
        if (
            settings.engine == kind.name
            or kind is ENGINES[-1]
            or (settings.engine == "auto" and kind.recognises(cards))
        ):
            engine = current if type(current) is kind else kind(settings, client)
            await engine.check_health()
            if info := await engine.describe(cards):
                return engine, info, models.status in (401, 403)
    raise AssertionError("the last engine takes any server")
