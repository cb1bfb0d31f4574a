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
from milepost.gateway.pauses import Pauses
from milepost.gateway.recording import Recorder
from milepost.gateway.tenancy import Tenancy
from milepost.gateway.traffic import Traffic
from milepost.metrics import Metrics
from milepost.prompts.bodies import Bodies
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue
from milepost.store.upkeep.maintenance import StoreMaintenance
from milepost.store.upkeep.steering import Steering


@dataclass(frozen=True, slots=True)
class Context:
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
    recorder: Recorder | None
    metrics: Metrics
    executor: Executor
    clock: Callable[[], float]
    warm: asyncio.Event  # every backend has been probed once, and the other replicas have been heard
    ready: asyncio.Event = field(default_factory=asyncio.Event)  # and the tokenizers have had their time to load
    bodies: Bodies = field(default_factory=Bodies)  # recent long bodies, of which the next turns are extensions
    # The backends on which recent requests failed or hung, so that a client's retry goes elsewhere.
    hung: TTLCache[int, tuple[str, ...]] = field(default_factory=lambda: TTLCache(maxsize=4096, ttl=600))
    pauses: Pauses = field(default_factory=Pauses)
    reading_back: set[asyncio.Task[None]] = field(default_factory=set)
    counting: dict[asyncio.Task[None], str] = field(default_factory=dict)  # calls for tokens, with their backends
