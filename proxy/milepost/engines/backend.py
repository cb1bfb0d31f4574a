"""A backend as this replica sees it."""

from dataclasses import dataclass
from enum import StrEnum

from milepost.config import BackendSettings
from milepost.engines.engine import Description, Engine
from milepost.engines.link import Link


class Health(StrEnum):
    UNKNOWN = "unknown"  # not probed yet
    UP = "up"
    BUSY = "busy"  # it has our work and is slow to answer probes
    LOADING = "loading"
    DOWN = "down"


@dataclass(slots=True, eq=False)
class Backend:
    settings: BackendSettings
    link: Link
    health: Health = Health.UNKNOWN
    engine: Engine | None = None
    description: Description | None = None  # the latest; it outlives the backend's health

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def usable(self) -> bool:
        return self.health in (Health.UP, Health.BUSY)
