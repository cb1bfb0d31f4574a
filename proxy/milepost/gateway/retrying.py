"""Decide where a request may go after a failure, whether Milepost sends it again or its client does."""

from collections import OrderedDict
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from milepost.engines.backend import Backend
from milepost.gateway.exchange import Attempt, Exchange

READS = ("GET", "HEAD", "OPTIONS")
HUNG_SECONDS = 0.4  # beyond the expected prefill; a client that leaves sooner has only changed its mind
HUNG_IN_ANSWER_SECONDS = 5.0
REMEMBERED_SECONDS = 600.0
MOST_REMEMBERED = 4096


def has_effects(exchange: Exchange) -> bool:
    """Tell whether a backend may do more with the request than compute an answer, which ends with the connection."""
    if exchange.request.method in READS:
        return False
    if exchange.pool is None or (exchange.attempt and exchange.attempt.outlives_client):
        return True
    fields = exchange.fields
    return bool(fields.get("background") or fields.get("conversation"))


def has_hung(attempt: Attempt, advanced: float, now: float) -> bool:
    """Tell whether a request that was given up had hung. `advanced` is when the engine's counters last moved."""
    if attempt.heard is not None:
        return advanced < attempt.heard and now - attempt.heard >= HUNG_IN_ANSWER_SECONDS
    return advanced < attempt.begun and now - attempt.begun >= HUNG_SECONDS + attempt.claim.bid.cost.read


def preferring(backends: list[Backend], avoided: Sequence[str]) -> list[Backend]:
    """Leave out the avoided backends, unless there is no other. Then give the one that was avoided longest ago."""
    if not avoided or not backends:
        return backends
    latest = {name: place for place, name in enumerate(avoided)}
    others = [backend for backend in backends if backend.name not in latest]
    return others or [min(backends, key=lambda backend: latest[backend.name])]


class HungRequests:
    """The backends on which recent requests hung, so that a client's retry goes elsewhere."""

    def __init__(self) -> None:
        self._hung: OrderedDict[int, tuple[float, tuple[str, ...]]] = OrderedDict()

    def note(self, exchange: Exchange, backend: str, now: float) -> None:
        key = _key(exchange)
        _, earlier = self._hung.pop(key, (now, ()))
        self._hung[key] = now, (*(name for name in earlier if name != backend), backend)
        if len(self._hung) > MOST_REMEMBERED:
            self._hung.popitem(last=False)

    def backends(self, exchange: Exchange, now: float) -> tuple[str, ...]:
        while self._hung and now - next(iter(self._hung.values()))[0] > REMEMBERED_SECONDS:
            self._hung.popitem(last=False)
        if not self._hung:
            return ()
        return self._hung.get(_key(exchange), (now, ()))[1]


def _key(exchange: Exchange) -> int:
    """Name a request by its prompt where that is known, since a retry may carry a new id or seed."""
    prompt = exchange.identity.prompt.keys if exchange.identity else exchange.body
    return hash((exchange.tenant_name, exchange.request.path, xxh3_64_intdigest(prompt)))
