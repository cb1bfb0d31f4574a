"""Ask a backend whether it is there and what it is, by routes that neither generate nor wake it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from milepost.config import BackendSettings
from milepost.engines import ENGINES
from milepost.engines.base import BackendInfo, Card, Engine, NotReady
from milepost.engines.client import Answer
from milepost.engines.routes import MODELS, models_in

MAX_MODELS = 1024
NOT_READY_STATUSES = (429, 502, 503, 504)
KEY_REFUSED_STATUSES = (401, 403)


class ProbeResult(NamedTuple):
    """What one probe of a backend found."""

    engine: Engine  # the same object as before, unless the kind of server has changed
    info: BackendInfo
    wants_key: bool


async def probe(
    current: Engine,
    server: Engine | None = None,
    heard: Callable[[], None] = lambda: None,
) -> ProbeResult:
    """Return what kind of engine a backend is now, and what it says of itself.

    A backend that is a part of a `server` is described from that server's probe, with no call.
    `heard` is called at the first answer, which shows that the process runs.
    Raises NotReady or one of the client's NETWORK_ERRORS.
    """
    if server:
        part = _as_kind(current, type(server))
        return ProbeResult(part, part.describe_part(server), wants_key=False)

    models = await current.client.call("/v1/models")
    heard()
    if models.status in NOT_READY_STATUSES:
        raise NotReady(f"/v1/models gave {models.status}")
    cards = _cards(models)
    is_refused = models.status in KEY_REFUSED_STATUSES
    if is_refused and current.settings.engine == "auto":
        # It cannot be told from any other, and SGLang would answer /health by generating a token.
        engine = _as_kind(current, ENGINES[-1])
        if info := await engine.describe(cards):
            return ProbeResult(engine, info, wants_key=True)
    was_made_by_its_server = type(current) not in ENGINES
    if was_made_by_its_server and (info := await current.describe(cards)):
        return ProbeResult(current, info, wants_key=False)
    for kind in ENGINES:
        if not _is_worth_trying(kind, current.settings, cards):
            continue
        engine = _as_kind(current, kind)
        await engine.check_health()
        if info := await engine.describe(cards):
            if models_in(models.fields):
                info = replace(info, listings={**info.listings, MODELS: models.fields})
            return ProbeResult(engine, info, wants_key=is_refused)
    raise AssertionError("the last engine takes any server")


def _as_kind(current: Engine, kind: type[Engine]) -> Engine:
    """Return `current` if it is of this kind, since it has learnt things, or else a new engine."""
    if type(current) is kind:
        return current
    return kind(current.settings, current.client)


def _is_worth_trying(kind: type[Engine], settings: BackendSettings, cards: Sequence[Card]) -> bool:
    """Tell whether the settings or the cards point to this kind, or it is the last resort."""
    if kind is ENGINES[-1] or settings.engine == kind.name:
        return True
    return settings.engine == "auto" and kind.recognises(cards)


def _cards(models: Answer) -> list[Card]:
    """Return the cards that have an id, in an answer from `/v1/models` of any shape."""
    listed = models.fields.get("data")
    if not isinstance(listed, list):
        return []
    objects = [item for item in listed[:MAX_MODELS] if isinstance(item, dict)]
    return [card for card in objects if isinstance(card.get("id"), str)]
