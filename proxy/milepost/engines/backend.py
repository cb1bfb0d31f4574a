"""A backend as this replica sees it."""

from dataclasses import dataclass, field
from enum import StrEnum

from milepost.config import BackendSettings
from milepost.engines.engine import Description, Engine
from milepost.engines.feed import Feed
from milepost.engines.link import Link
from milepost.engines.sessions import OpenSessions


class Health(StrEnum):
    UNKNOWN = "unknown"  # not probed yet
    UP = "up"
    BUSY = "busy"  # it has our work and is slow to answer probes
    LOADING = "loading"
    DOWN = "down"


@dataclass(slots=True, eq=False, weakref_slot=True)
class Backend:
    settings: BackendSettings
    link: Link
    health: Health = Health.UNKNOWN
    engine: Engine | None = None
    description: Description | None = None  # the latest; it outlives the backend's health
    draining: bool = False  # it takes no new conversations or turns
    others: int = 0  # requests that it reported beyond Milepost's own
    unloaded: dict[str, float] = field(default_factory=dict)  # when each model was last seen out of memory
    feed: Feed | None = None
    sessions: OpenSessions = field(default_factory=OpenSessions)

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def usable(self) -> bool:
        return self.health in (Health.UP, Health.BUSY)

    @property
    def is_current_llama(self) -> bool:
        """An older llama.cpp drops `id_slot` and `cache_prompt` from Messages, and has no resumable streams."""
        engine, description = self.engine, self.description
        return bool(engine and engine.name == "llama.cpp" and description and not description.outdated)

    @property
    def salts(self) -> bool:
        """It keeps apart the caches of requests with different `cache_salt`s."""
        return self.engine is not None and self.engine.name in ("vllm", "sglang")
