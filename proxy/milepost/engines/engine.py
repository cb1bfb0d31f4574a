"""What Milepost needs from each kind of engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from milepost.cache.beliefs import Habits
from milepost.cache.entries import sliding_window
from milepost.cache.entry import ATTENTION, HYBRID, Rewind
from milepost.cache.mirror import Mirror, Offer
from milepost.config import BackendSettings
from milepost.engines.link import Link
from milepost.engines.routes import Routes
from milepost.engines.sessions import OpenSessions
from milepost.routing.choice import Demand

Card = Mapping[str, Any]  # one item of `GET /v1/models`

USUAL_WINDOW = 1024


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0


@dataclass(frozen=True, slots=True)
class EventSource:
    """ZeroMQ ports on the backend's own host."""

    port: int
    replay_port: int | None = None
    topic: str = ""


@dataclass(frozen=True, slots=True)
class Description:
    """What a probe found."""

    cards: Sequence[Card] = ()
    slots: int | None = None
    context: int | None = None
    model: str = ""  # changes when the weights or the way that they are cached do
    instance: str = ""  # changes when the process does, where the engine shows that
    asleep: bool = False
    outdated: bool = False  # a newer build of the engine would cache better
    props: Mapping[str, Any] = field(default_factory=dict)  # where the engine renders and tokenises
    paths: frozenset[str] | None = None  # the routed paths that it has, if known
    routes: Routes | None = None  # where they are not the engine's usual ones
    levers: frozenset[str] = frozenset()  # what its settings make safe to steer with
    silent: bool = False  # it gives no count of reuse that means anything
    served: int = 0  # requests since it started, where that is the only sign of a restart
    block: int | None = None  # tokens
    capacity: int | None = None  # tokens
    load: Load | None = None
    events: EventSource | None = None
    absent: Mapping[str, float] = field(default_factory=dict)  # models not in memory, and seconds to load each
    listings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # answers to merge, by path


@dataclass(frozen=True, slots=True)
class Hinting:
    """A request that is about to be sent to a backend."""

    settings: BackendSettings
    description: Description
    fields: Mapping[str, Any]  # the client's own, which win
    demand: Demand
    offer: Offer
    sessions: OpenSessions | None = None


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def routes(self) -> Routes:
        """The routes that clients may use."""

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        """None if the backend is not this engine. Must not disturb it or keep it awake."""

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror: ...

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        """Fields to add to the body. Not called with `--steer off`."""


def habits_for(settings: BackendSettings, window: Rewind) -> Habits:
    return Habits(kinds_for(settings, window))


def kinds_for(settings: BackendSettings, window: Rewind | None = None) -> list[Rewind]:
    """Until a branch shows otherwise, a model is taken to rewind."""
    window = window or sliding_window(settings.window or USUAL_WINDOW)
    kinds = [ATTENTION, HYBRID, window]
    named = "window" if settings.model_kind == "auto" and settings.window else settings.model_kind
    return [kind for kind in kinds if named in ("auto", kind.kind)]


def owned_by(cards: Sequence[Card], owner: str) -> bool:
    return any(card.get("owned_by") == owner for card in cards)


def whole_number(holder: Any, *path: str) -> int | None:
    """A count from nested objects of an engine's answer, which may have any shape."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if type(holder) is int and 0 <= holder < 2**63 else None
