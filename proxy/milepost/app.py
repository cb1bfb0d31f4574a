"""Build every part once, wire them together and serve."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

import structlog
from aiohttp import web

from milepost.admin.desk import Desk
from milepost.admin.key_file import ensure_key
from milepost.admin.server import Admin, is_admin
from milepost.config import Settings
from milepost.engines.folder import MountedFolder
from milepost.engines.link import open_sessions
from milepost.gateway.fleet import Fleet
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.handler import Gateway
from milepost.gateway.listening import listening
from milepost.gateway.maintenance import StoreMaintenance
from milepost.gateway.membership import Membership
from milepost.gateway.monitor import Monitor
from milepost.gateway.own_routes import OwnRoutes
from milepost.gateway.preparing import Preparer
from milepost.gateway.reads import Reader
from milepost.gateway.recording import recording
from milepost.gateway.relay import Relay
from milepost.gateway.streams import Streams
from milepost.gateway.suggesting import suggest_store
from milepost.gateway.tenancy import Tenancy
from milepost.gateway.traffic import Traffic
from milepost.gateway.waiting import WaitingRoom
from milepost.metrics import Metrics
from milepost.prompts import Identifier
from milepost.state.catalogue_file import CatalogueFile
from milepost.state.interface import State
from milepost.state.keeping import kept
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState
from milepost.state.orders_file import orders_kept
from milepost.state.responses_file import responses_kept
from milepost.state.shared import shared
from milepost.store.rules import Rules
from milepost.store.store import Store

log = structlog.get_logger()

WORKERS = 4


@dataclass(frozen=True, slots=True)
class Proxy:
    url: str
    fleet: Fleet
    state: State
    monitor: Monitor
    maintenance: StoreMaintenance | None  # with --steer store
    warm: asyncio.Event
    admin_key: str | None = field(repr=False)  # the one in force, whether it was set or made

    async def ready(self) -> None:
        """Wait until every backend has been probed once, and the other replicas have been heard."""
        await self.warm.wait()


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Proxy]:
    """Raises OSError if the port cannot be bound."""
    if settings.guarded and settings.admin_key is None:
        settings = replace(settings, admin_key=await asyncio.to_thread(ensure_key, settings.state_dir))
    clock, metrics, warm = time.time, Metrics(), asyncio.Event()
    async with AsyncExitStack() as stack:
        executor = ThreadPoolExecutor(WORKERS, thread_name_prefix="milepost")
        stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        sessions = await stack.enter_async_context(open_sessions(settings.connect_timeout, settings.idle_timeout))
        fleet = Fleet(lambda model, routes: Identifier(settings.tokenizer, model, routes, executor))
        stack.callback(fleet.close)
        state = await stack.enter_async_context(_state(settings, fleet, clock))

        room = WaitingRoom(settings, state, clock)
        state.watch(room.stir)
        folder = settings.checkpoint_dir
        preparer = Preparer(state, MountedFolder(folder, executor) if folder else None, metrics)
        maintenance = StoreMaintenance(fleet, state, preparer, settings, clock) if state.ledger.store else None

        def health_changed() -> None:
            room.stir(everyone=True)
            if maintenance:
                maintenance.notify()

        monitor = Monitor(settings, fleet, state, changed=health_changed)
        membership = Membership(settings, fleet, state, monitor, sessions)
        stack.push_async_callback(membership.close)
        recorder = await stack.enter_async_context(recording(settings.record))
        relay = Relay(clock, state.record)
        tenancy = Tenancy(settings, state, clock)
        forwarder = Forwarder(settings, fleet, state, room, monitor, preparer, tenancy, relay, metrics, clock)
        traffic = Traffic(settings, metrics, clock)
        own = OwnRoutes(settings, fleet, state, room, traffic, metrics, warm)
        reader = Reader(settings, fleet)
        streams = Streams(settings, fleet)
        gateway = Gateway(
            settings, fleet, warm, own, traffic, forwarder, reader, streams, metrics, executor, clock, recorder
        )
        admin = Admin(Desk(settings, fleet, state, room, maintenance, warm, clock), executor)
        tasks = await stack.enter_async_context(_background())
        if maintenance:
            state.watch(maintenance.notify)
            stack.push_async_callback(maintenance.retire)

        def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            return admin.handle(request) if is_admin(request.path) else gateway.handle(request)

        # Last in, so that everything else keeps running while it drains.
        url = await stack.enter_async_context(listening(settings, handle, traffic))
        _announce(url, settings)
        work = [_warm_up(state, membership, monitor, warm)]
        work += [maintenance.probe_backends(), maintenance.keep_house()] if maintenance else []
        work += [suggest_store(fleet, warm)] if settings.steer == "hints" else []
        tasks += map(asyncio.create_task, work)
        yield Proxy(url, fleet, state, monitor, maintenance, warm, settings.admin_key)


@asynccontextmanager
async def _state(settings: Settings, fleet: Fleet, clock: Callable[[], float]) -> AsyncIterator[State]:
    async with AsyncExitStack() as stack:
        store = Store(rules_of(settings)) if settings.steer == "store" else None
        if store and settings.state_dir:
            file = CatalogueFile(settings.state_dir, settings.port, [each.name for each in settings.backends])
            await stack.enter_async_context(kept(store, file, lambda: fleet.backends))
        ledger = Ledger(settings.max_chains * len(settings.backends), store)
        state: State = LocalState(ledger, clock)
        if settings.redis:
            state = await stack.enter_async_context(shared(settings.redis, settings, ledger, clock))
        if settings.state_dir:
            await stack.enter_async_context(orders_kept(state, settings.state_dir, settings.port))
            await stack.enter_async_context(responses_kept(ledger, settings.state_dir, settings.port))
        yield state


async def _warm_up(state: State, membership: Membership, monitor: Monitor, warm: asyncio.Event) -> None:
    await state.sync()  # for the backends that were added at run time
    state.watch(membership.follow)
    membership.follow()
    await monitor.probed.wait()
    await state.sync()  # for what their new mirrors hold
    warm.set()


def rules_of(settings: Settings) -> Rules:
    return Rules(
        settings.prompt_cache_policy,
        settings.prompt_cache,
        settings.prompt_cache_every,
        settings.prompt_cache_tail,
        settings.prompt_cache_entries,
        settings.prompt_cache_budget,
        settings.prompt_cache_writes,
        mounted=settings.checkpoint_dir is not None,
    )


def _announce(url: str, settings: Settings) -> None:
    shown = ["strategy", "steer", "tokenizer"]
    if settings.steer == "store":
        shown += ["prompt_cache_policy", "prompt_cache", "prompt_cache_entries", "prompt_cache_budget"]
    names = [backend.name for backend in settings.backends]
    log.info("serving", url=url, backends=names, **{name: getattr(settings, name) for name in shown})


@asynccontextmanager
async def _background() -> AsyncIterator[list[asyncio.Task[None]]]:
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
