"""What Milepost needs from each kind of engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from milepost.cache.beliefs import Habits
from milepost.cache.entry import ATTENTION, HYBRID, Rewind
from milepost.cache.mirror import Mirror, Offer
from milepost.config import BackendSettings
from milepost.engines.link import Link
from milepost.routing.choice import Demand

Card = Mapping[str, Any]  # one item of `GET /v1/models`


@dataclass(frozen=True, slots=True)
class Description:
    """What a probe found."""

    cards: Sequence[Card] = ()
    slots: int | None = None
    context: int | None = None
    model: str = ""  # changes when the weights or the way that they are cached do
    instance: str = ""  # changes when the process does, where the engine shows that
    asleep: bool = False
    props: Mapping[str, Any] = field(default_factory=dict)  # where the engine renders and tokenises


@dataclass(frozen=True, slots=True)
class Hinting:
    """A request that is about to be sent to a backend."""

    settings: BackendSettings
    description: Description
    fields: Mapping[str, Any]  # the client's own, which win
    demand: Demand
    offer: Offer


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        """None if the backend is not this engine. Must not disturb it or keep it awake."""

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror: ...

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        """Fields to add to the body. Not called with `--steer off`."""


def habits_for(settings: BackendSettings, window: Rewind) -> Habits:
    """Until a branch shows otherwise, a model is taken to rewind."""
    kinds = [ATTENTION, HYBRID, window]
    named = "window" if settings.model_kind == "auto" and settings.window else settings.model_kind
    return Habits([kind for kind in kinds if named in ("auto", kind.kind)])
