"""The parts of a running proxy, built once and handed to each phase."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

from cachetools import TTLCache

from milepost.config import Settings
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Fleet
from milepost.fleet.swaps import Swaps
from milepost.gateway.failed import FailedRequests
from milepost.gateway.http.traffic import Traffic
from milepost.gateway.pauses import Pauses
from milepost.gateway.recording import Recorder
from milepost.gateway.tenancy import Tenancy
from milepost.metrics import Metrics
from milepost.prompts.bodies import Bodies
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue
from milepost.state.system_prompts import SystemPrompts
from milepost.store.upkeep.maintenance import StoreMaintenance
from milepost.store.upkeep.steering import Steering

MAX_AVOIDING_REQUESTS = 4096
AVOID_SECONDS = 600.0  # for which a client's retry avoids the backend that failed it


@dataclass(frozen=True, slots=True)
class Startup:
    """The two stages of starting up."""

    # Every backend has been probed once, and the other replicas have been heard.
    warm: asyncio.Event = field(default_factory=asyncio.Event)
    # The tokenizers have had their time to load, too.
    ready: asyncio.Event = field(default_factory=asyncio.Event)


class Carryover:
    """What requests leave behind: facts for later requests, and work that is still under way."""

    def __init__(self) -> None:
        # Recent long bodies, of which the next turns are extensions.
        self.bodies = Bodies()
        # The backends on which each recent request failed or hung, so that a retry goes elsewhere.
        self.avoided: TTLCache[int, tuple[str, ...]] = TTLCache(
            maxsize=MAX_AVOIDING_REQUESTS, ttl=AVOID_SECONDS
        )
        self.pauses = Pauses()
        self.system_prompts = SystemPrompts()  # for --repair system-prompt
        self.failed = FailedRequests()
        self.warming: set[str] = set()  # the ids of the requests that `/admin/warm` is sending
        # The calls that ask an engine which slot it picked.
        self.reading_back: set[asyncio.Task[None]] = set()
        # The calls that ask an engine for a prompt's tokens, each with its backend's name.
        self.counting: dict[asyncio.Task[None], str] = {}

    async def wait_for_read_backs(self) -> None:
        """Wait until the turns that have just ended have freed their slots, which can be saved."""
        if self.reading_back:
            await asyncio.wait(self.reading_back)


@dataclass(frozen=True, slots=True)
class Context:
    """The parts that all requests share."""

    settings: Settings
    fleet: Fleet
    state: State
    queue: AdmissionQueue
    monitor: Monitor
    steering: Steering
    maintenance: StoreMaintenance | None  # with --steer store
    swaps: Swaps
    tenancy: Tenancy
    traffic: Traffic
    recorder: Recorder | None  # with --record
    metrics: Metrics
    executor: Executor
    clock: Callable[[], float]
    startup: Startup = field(default_factory=Startup)
    carryover: Carryover = field(default_factory=Carryover)

    @property
    def warm(self) -> asyncio.Event:
        """Return the event that is set once requests can be routed."""
        return self.startup.warm

    @property
    def pauses(self) -> Pauses:
        """Return the turns whose next prompt may be prefilled in a user's pause."""
        return self.carryover.pauses

    @property
    def counting(self) -> dict[asyncio.Task[None], str]:
        """Return the calls for a prompt's tokens that are under way, with their backends' names."""
        return self.carryover.counting
