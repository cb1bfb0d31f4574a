"""One inference server, and what this replica knows of it."""

import asyncio
import math
from dataclasses import replace
from enum import StrEnum
from urllib.parse import quote

from milepost.config import BackendSettings
from milepost.engines import ENGINES
from milepost.engines.client import BackendClient, ClientSessions
from milepost.fleet.crashes import Process
from milepost.fleet.failures import Standing
from milepost.fleet.stalls import Liveness

# The model of a backend that lists none. Its pool takes every name that no other pool does.
UNNAMED = ""
OLLAMA_PREFIX = "/api/"  # of the routes of Ollama's own API


class Health(StrEnum):
    """Whether a backend can take requests, as the admin API shows it."""

    UNKNOWN = "unknown"  # not probed yet
    UP = "up"
    BUSY = "busy"  # it has our work and is slow to answer probes
    LOADING = "loading"
    UNLOADED = "unloaded"  # a model that its server will load for the next request
    DOWN = "down"


class Backend:
    """One inference server, or one *part* of a server.

    A part has a cache of its own, as each model of llama.cpp's router does. It is routed to like
    any other backend, and its `server` is the backend that it belongs to.
    """

    def __init__(
        self,
        settings: BackendSettings,
        sessions: ClientSessions,
        server: "Backend | None" = None,
    ) -> None:
        self.server = server
        self.settings = settings
        self.name = settings.name
        self.client = BackendClient(settings, sessions)
        # The generic engine, until a probe finds the real one. Its `info` stays while it is down.
        self.engine = ENGINES[-1](settings, self.client)
        if server:
            self.engine = server.engine.engine_for_part(settings, self.client) or self.engine
        self.draining = False  # it takes no new sessions or turns
        self.can_save = False  # without the store: it was seen to have a folder for slot files

        self.answered = False  # it has answered some probe
        self.health = Health.UNKNOWN
        self.reason: str | None = None  # for its health, when that is not good
        self.evidence = Liveness()
        self.standing = Standing()
        self.process = Process(ended_at=-math.inf)  # the latest that has answered

        self.wanted = asyncio.Event()  # set to have it probed now
        self.checked = asyncio.Event()  # set for a moment after each probe
        self.probing = asyncio.Lock()  # so that an older answer never overwrites a newer one
        # Set while the engine is so surely frozen that whoever started it may kill it.
        self.frozen = asyncio.Event()

        self.swapping = asyncio.Lock()  # a server loads one model at a time
        self.last_wanted = 0.0  # when a request last came for a model that can be swapped out

    @property
    def usable(self) -> bool:
        """Tell whether the backend's health lets it take a request now."""
        return self.health in (Health.UP, Health.BUSY)

    @property
    def running(self) -> bool:
        """Tell whether the process that last answered a probe is still there, as far as known."""
        return self.process.ended_at is None

    @property
    def in_doubt(self) -> bool:
        """Tell whether the backend's latest probe was refused, or got no answer at all."""
        return self.evidence.unanswered > 0

    @property
    def is_due_for_trial(self) -> bool:
        """Tell whether the backend is left out only for failing requests, and may try another."""
        if not self.standing.is_due(self.client.clock.now):
            return False
        if self.health is not Health.DOWN or self.draining:
            return False
        answers_probes = self.running and not self.evidence.failures
        return answers_probes and not self.evidence.requests

    @property
    def swappable(self) -> bool:
        """Tell whether the backend is a model that its server loads and unloads on demand."""
        return self.server is not None and self.server.engine.swaps_models

    @property
    def unloaded(self) -> bool:
        """Tell whether the backend is a model that a request would first have to load."""
        return self.settings.part in self.engine.info.unloaded

    @property
    def parts(self) -> list[BackendSettings]:
        """List the settings for a backend of each of this server's parts."""
        parts = []
        for part in self.engine.info.parts:
            name = f"{self.name}/{quote(part, safe='')}"
            parts.append(replace(self.settings, name=name, engine=self.engine.name, part=part))
        return parts

    @property
    def models(self) -> list[str]:
        """List the models whose pools the backend belongs to."""
        info = self.engine.info
        reported = [card["id"] for card in info.cards]
        if self.engine.serves_the_rest:
            return [*(model for model in reported if model not in info.parts), UNNAMED]
        is_router = self.engine.swaps_models and not self.server
        if is_router or info.parts:
            return []  # its parts serve in its place
        if self.swappable:
            return [self.settings.part]
        listed = list(dict.fromkeys([*self.settings.models, *reported]))
        if self.answered and not listed:
            return [UNNAMED]
        return listed

    def has_route(self, path: str) -> bool:
        """Tell whether the backend may have a route. Only an engine that says so has Ollama's."""
        paths = self.engine.info.paths
        if paths is None:
            return not path.startswith(OLLAMA_PREFIX)
        return path in paths
