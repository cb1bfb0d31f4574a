"""Build every part once, wire them together and serve."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING

import structlog

from milepost.admin.key_file import ensure_key
from milepost.admin.server import Admin
from milepost.clock import now as clock
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.settings import OPTIONS, is_loopback
from milepost.engines import ENGINES
from milepost.engines.client import open_sessions
from milepost.fleet.cache_users import CacheUsers
from milepost.fleet.health import Monitor
from milepost.fleet.membership import Membership
from milepost.fleet.pools import Fleet
from milepost.fleet.swaps import Swaps
from milepost.gateway.context import Context
from milepost.gateway.failures.waiting import POLL_SECONDS, is_ready
from milepost.gateway.handler import Handler
from milepost.gateway.http.server import listening
from milepost.gateway.http.tls import Tls, load_certificate
from milepost.gateway.http.traffic import Traffic
from milepost.gateway.metering import Meter
from milepost.gateway.phases.learn import finish_learning
from milepost.gateway.recording import Recorder
from milepost.gateway.tenancy import Tenancy
from milepost.metrics import Metrics
from milepost.private_files import writing
from milepost.prompts import EngineRoutes, Identifier
from milepost.state.history_files import history_kept
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.overrides_file import overrides_kept
from milepost.state.queue import AdmissionQueue
from milepost.state.responses_file import responses_kept
from milepost.state.system_prompt_files import system_prompts_folder
from milepost.state.usage_file import usage_kept
from milepost.state.user_keys import refuse_to_open
from milepost.store.io.places import note_places
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.jobs import Job
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.catalogue_file import CatalogueFile, catalogue_kept
from milepost.store.upkeep.maintenance import StoreMaintenance, suggest_store
from milepost.store.upkeep.steering import Steering

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat

log = structlog.get_logger()

WORKERS = 4
TOKENIZER_TIMEOUT = 3.0  # seconds for which /readyz waits for the tokenizers; requests do not

# These settings are built into the port, the state or the connections to the backends.
NEED_A_RESTART = frozenset(
    {"host", "port", "tokenizer", "steer", "state-dir", "checkpoint-dir", "record", "max-chains"}
    | {"redis", "redis-prefix", "redis-timeout", "claim-period", "connect-timeout", "idle-timeout"}
    | {"otlp-endpoint"}
)


@dataclass(frozen=True, slots=True)
class Proxy:
    """A running Milepost, as the command that started it sees it."""

    url: str
    context: Context
    membership: Membership
    tls: Tls | None

    async def ready(self) -> None:
        """Wait until the backends are probed, the other replicas heard and tokenizers loaded."""
        await self.context.startup.ready.wait()

    async def backend_up(self) -> None:
        """Wait until a backend can serve."""
        await self.ready()
        # This polls, as the probes that it waits for do.
        while not is_ready(self.context.fleet):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    def note_engine_exit(self, status: int | None = None) -> None:
        """Forget the backends' caches now, since a quick restart could fall between two probes.

        `status` is the engine's exit status, negative for a signal. It tells a crash from a kill.
        """
        for backend in list(self.context.fleet.backends.values()):
            self.context.monitor.ended(backend, status)

    async def reconfigure(self, new: Settings) -> tuple[list[str], list[str]]:
        """Take new settings, and return the keys that changed and those that need a restart.

        Raises ConfigError, and then changes nothing.
        """
        old = self.context.settings
        drops_key = old.guarded and not new.guarded
        if drops_key and old.host != new.host and not is_loopback(old.host):
            message = f"clients would need no key on {old.host}, since a new host needs a restart"
            raise ConfigError(message)
        certificate = await asyncio.to_thread(load_certificate, new)
        new = await _with_admin_key(new, old.state_dir)
        fixed = NEED_A_RESTART
        if self.tls and certificate:
            self.tls.current = certificate
        else:  # TLS cannot be turned on or off while the port is open
            fixed |= {"tls-cert", "tls-key"}

        values: dict[str, object] = {}
        applied: list[str] = []
        postponed: list[str] = []
        for option in OPTIONS:
            value = getattr(new, option.field)
            if value == getattr(old, option.field):
                continue
            if option.key in fixed:
                postponed.append(option.key)
            else:
                applied.append(option.key)
                values[option.field] = value
        self.update(**values)
        return applied, postponed

    def update(self, **fields: object) -> None:
        """Change the shared settings in one step, and tell the parts that depend on them."""
        context = self.context
        settings = context.settings
        if all(getattr(settings, name) == value for name, value in fields.items()):
            return
        for name, value in fields.items():
            setattr(settings, name, value)
        context.queue.configure(settings)
        self.membership.follow()
        store = context.state.ledger.store
        if store and context.maintenance:
            store.limits = replace(store_limits(settings), owns_memory=store.limits.owns_memory)
            if store.catalogue.size > store.limits.budget:
                for backend in context.fleet.serving(None):
                    context.maintenance.soon(backend, Job.PURGE)


@asynccontextmanager
async def serving(
    settings: Settings,
    own_folder: Path | None = None,
    ram_folder: Path | None = None,
    bound: socket | None = None,
) -> AsyncIterator[Proxy]:
    """Run the proxy for the length of the block.

    - `own_folder` is one that no other Milepost uses. The state is kept there, and is found again
      under any port.
    - `ram_folder` is where the one engine saves, and has the store own that engine's memory.
    - `bound` is a socket that already listens on the settings' address.

    The parts are closed in the reverse of the order in which they are built. Raises ConfigError,
    or OSError if the port cannot be bound.
    """
    certificate = await asyncio.to_thread(load_certificate, settings)
    tls = Tls(certificate) if certificate else None
    settings = await _with_admin_key(settings, settings.state_dir)
    metrics = Metrics()
    async with AsyncExitStack() as stack:
        if settings.otlp_endpoint:
            await stack.enter_async_context(_tracing(settings.otlp_endpoint, metrics))
        executor = ThreadPoolExecutor(WORKERS, thread_name_prefix="milepost")
        stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        sessions = await stack.enter_async_context(
            open_sessions(settings.connect_timeout, settings.idle_timeout)
        )

        def make_identifier(model: str, routes: EngineRoutes | None) -> Identifier:
            return _identifier(settings, state.ledger.store, executor, model, routes)

        fleet = Fleet(make_identifier)
        stack.callback(fleet.close)
        state = await stack.enter_async_context(
            _state(settings, fleet, clock, own_folder=own_folder)
        )
        steering = await stack.enter_async_context(
            _steering(settings, state, metrics, own_folder, ram_folder)
        )
        queue = AdmissionQueue(settings, state, clock, metrics)
        maintenance = None
        if state.ledger.store:
            maintenance = StoreMaintenance(settings, fleet, steering, queue, executor, clock)

        def health_changed() -> None:
            membership.follow()
            queue.notify(everyone=True)
            if maintenance:
                maintenance.notify()

        cache_users = CacheUsers(settings, state, clock, own_engine=bool(own_folder))
        tenancy = Tenancy(settings, fleet, state, cache_users, Meter(state, clock))
        stack.callback(tenancy.meter.flush)
        monitor = Monitor(settings, fleet, state, changed=health_changed)
        monitor.answered = tenancy.note_probe
        membership = Membership(settings, fleet, state, monitor, sessions)
        stack.push_async_callback(membership.close)
        save_slots = maintenance.save_slots if maintenance else None
        swaps = Swaps(settings, fleet, state, monitor, save_slots, queue)
        stack.callback(swaps.close)
        recorder = None
        if settings.record:
            recorder = Recorder(settings.record)
            warning = "cannot write the trace of --record"
            await stack.enter_async_context(writing(recorder.due, warning))

        context = Context(
            settings=settings,
            fleet=fleet,
            state=state,
            queue=queue,
            monitor=monitor,
            steering=steering,
            maintenance=maintenance,
            swaps=swaps,
            tenancy=tenancy,
            traffic=Traffic(settings, metrics, clock),
            recorder=recorder,
            metrics=metrics,
            executor=executor,
            clock=clock,
        )

        prompts_folder = system_prompts_folder(own_folder, settings.state_dir, settings.port)
        await stack.enter_async_context(
            context.carryover.system_prompts.opened(state.ledger, prompts_folder)
        )

        tasks = await stack.enter_async_context(_background())
        work = [partial(_warm_up, context, membership), partial(tenancy.review)]
        if maintenance:
            state.watch(maintenance.notify)
            stack.push_async_callback(maintenance.retire)
            work += [partial(maintenance.probe_backends), partial(maintenance.save_when_idle)]
        elif settings.steer == "hints":
            work.append(partial(suggest_store, fleet, context.warm))
        stack.push_async_callback(finish_learning, context)

        # The port opens last, so that everything else keeps running while it drains.
        handler = Handler(context, Admin(context).handle)
        url = await stack.enter_async_context(
            listening(settings, handler, context.traffic, tls=certificate, bound=bound)
        )
        _announce(url, settings)
        await _note_places(settings, own_folder, url)
        tasks += [asyncio.create_task(job()) for job in work]
        yield Proxy(url, context, membership, tls)


def _identifier(
    settings: Settings,
    store: CheckpointStore | None,
    executor: Executor,
    model: str,
    routes: EngineRoutes | None,
) -> Identifier:
    """Return a model's identifier, which keys its prompts by the first name that the store saw.

    Replicas use the present name, since each may have seen another first.
    """
    if store and routes and not settings.redis:
        model = store.catalogue.key_name(model, routes.props)
    return Identifier(settings.tokenizer, model, routes, executor)


async def _with_admin_key(settings: Settings, folder: Path | None) -> Settings:
    """Return a copy of the settings, with an admin key if clients need a key."""
    key = settings.admin_key
    if settings.guarded and key is None:
        key = await asyncio.to_thread(ensure_key, folder)
    return replace(settings, admin_key=key)


@asynccontextmanager
async def _state(
    settings: Settings, fleet: Fleet, clock: Callable[[], float], *, own_folder: Path | None
) -> AsyncIterator[State]:
    """Open the ledger, with what was kept of it on disk and what Redis shares."""
    folder = settings.state_dir
    port = settings.port
    if own_folder:
        folder = own_folder
        port = 0  # its files are found again under any port
    async with AsyncExitStack() as stack:
        store = None
        if settings.steer == "store":
            store = CheckpointStore(store_limits(settings))
        if store and folder:
            file = CatalogueFile(folder, port, [backend.name for backend in settings.backends])
            await stack.enter_async_context(catalogue_kept(store, file, lambda: fleet.backends))
        ledger = Ledger(settings.max_chains * len(settings.backends), store)
        state = State(ledger, clock)
        # Keys and usage are the port's, whichever model is served on it.
        if settings.state_dir:
            usage = usage_kept(ledger.usage, settings.state_dir, settings.port, clock)
            await stack.enter_async_context(usage)
        if settings.redis:
            # Redis's client loads OpenTelemetry's SDK wherever that is installed.
            from milepost.state.redis.shared import shared

            state = await stack.enter_async_context(shared(settings.redis, settings, ledger, clock))
        elif folder:
            await stack.enter_async_context(history_kept(ledger, folder, port, settings, clock))
        if folder:
            await stack.enter_async_context(overrides_kept(state, folder, port, settings))
            await stack.enter_async_context(responses_kept(ledger, folder, port))
        if settings.state_dir:
            keys = overrides_kept(state, settings.state_dir, settings.port, settings, "keys")
            refuse_to_open(settings, await stack.enter_async_context(keys))
        yield state


@asynccontextmanager
async def _steering(
    settings: Settings,
    state: State,
    metrics: Metrics,
    own_folder: Path | None,
    ram_folder: Path | None,
) -> AsyncIterator[Steering]:
    """Open the tiers that the store can have: RAM and disk, the disk alone, or none."""
    store = state.ledger.store
    folder = settings.checkpoint_dir
    if store is None or folder is None:
        yield Steering(state, metrics)
        return
    # This loads NumPy, so it is imported only where it is used.
    from milepost.store.upkeep.tier_lifetime import open_folder_tiers, open_tiers

    file_format = _file_format()
    if ram_folder:
        store.limits = replace(store.limits, owns_memory=True)
        async with open_tiers(store, ram_folder, folder, file_format) as tiered:
            yield Steering(state, metrics, tiered)
        return
    shared_folder = SharedFolder(folder)
    if folder == own_folder:  # the pieces lie where a run with a folder in RAM has them
        shared_folder = SharedFolder(folder, folder)
    async with open_folder_tiers(
        state,
        shared_folder,
        file_format,
        has_replicas=bool(settings.redis),
        is_own_engine=bool(own_folder),
    ) as folder_tiers:
        yield Steering(state, metrics, folder_tiers=folder_tiers)


def _tracing(endpoint: str, metrics: Metrics) -> AbstractAsyncContextManager[None]:
    """Return the block in which spans are sent. Raises ConfigError if the SDK is absent."""
    try:
        from milepost.gateway.tracing import tracing
    except ImportError:
        message = "--otlp-endpoint needs OpenTelemetry's SDK; run pip install 'milepost[otel]'"
        raise ConfigError(message) from None
    return tracing(endpoint, metrics)


def _file_format() -> "FileFormat":
    """Return the layout that the tiers can split. A backend's marker shows whether it has that."""
    for engine in ENGINES:
        with suppress(NotImplementedError):
            return engine.file_format()
    raise AssertionError("no engine has a file format")


async def _warm_up(context: Context, membership: Membership) -> None:
    """Take the proxy through the stages of its `Startup`."""
    await context.state.sync()  # for the backends that were added at run time
    context.state.watch(membership.follow)
    membership.follow()
    await context.monitor.probed.wait()
    await context.state.sync()  # for what their new mirrors hold
    context.startup.warm.set()
    await context.fleet.tokenizers_loaded(TOKENIZER_TIMEOUT)
    context.startup.ready.set()


def store_limits(settings: Settings) -> StoreLimits:
    """Return the limits that the settings put on the store."""
    return StoreLimits(
        policy=settings.prompt_cache_policy,
        capacity=settings.prompt_cache,
        every=settings.prompt_cache_every,
        tail=settings.prompt_cache_tail,
        entries=settings.prompt_cache_entries,
        budget=settings.prompt_cache_budget,
        writes=settings.prompt_cache_writes,
        mounted=settings.checkpoint_dir is not None,
    )


async def _note_places(settings: Settings, own_folder: Path | None, url: str) -> None:
    """Record beside the catalogue where `milepost cache` finds this Milepost and its files."""
    home = own_folder or settings.state_dir
    if home is None or settings.steer != "store":
        return
    port = settings.port
    if own_folder:
        port = 0
    folder = settings.checkpoint_dir
    await asyncio.to_thread(note_places, home, port, url, settings.tls_cert, folder)


def _announce(url: str, settings: Settings) -> None:
    """Log that the port is open, with the settings that matter most."""
    shown = ["strategy", "steer", "tokenizer"]
    if settings.steer == "store":
        shown += [
            "prompt_cache_policy",
            "prompt_cache",
            "prompt_cache_entries",
            "prompt_cache_budget",
        ]
    names = [backend.name for backend in settings.backends]
    values = {name: getattr(settings, name) for name in shown}
    log.info("serving", url=url, backends=names, **values)


@asynccontextmanager
async def _background() -> AsyncIterator[list[asyncio.Task[None]]]:
    """Yield a list for tasks, which are cancelled and awaited when the block ends."""
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
