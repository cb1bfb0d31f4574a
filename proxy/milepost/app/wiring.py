"""Build every part once, wire them together and serve."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from socket import socket

import structlog

from milepost.admin.server import Admin
from milepost.app.proxy import Proxy, with_admin_key
from milepost.app.storage import open_state, open_steering, publish_places
from milepost.clock import now as clock
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.engines.client import open_sessions
from milepost.fleet.cache_users import CacheUsers
from milepost.fleet.health import Monitor
from milepost.fleet.membership import Membership
from milepost.fleet.pools import Fleet
from milepost.fleet.swaps import Swaps
from milepost.gateway.context import Context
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
from milepost.state.queue import AdmissionQueue
from milepost.state.system_prompt_files import system_prompts_folder
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.maintenance import StoreMaintenance, suggest_store

log = structlog.get_logger()

WORKERS = 4
TOKENIZER_TIMEOUT = 3.0  # seconds for which /readyz waits for the tokenizers; requests do not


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
    settings = await with_admin_key(settings, settings.state_dir)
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
        state = await stack.enter_async_context(open_state(settings, fleet, own_folder=own_folder))
        steering = await stack.enter_async_context(
            open_steering(settings, state, metrics, own_folder, ram_folder)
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
        await publish_places(settings, own_folder, url)
        tasks += [asyncio.create_task(_run_job(job, metrics)) for job in work]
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


def _tracing(endpoint: str, metrics: Metrics) -> AbstractAsyncContextManager[None]:
    """Return the block in which spans are sent. Raises ConfigError if the SDK is absent."""
    try:
        from milepost.gateway.tracing import tracing
    except ImportError:
        message = "--otlp-endpoint needs OpenTelemetry's SDK; run pip install 'milepost[otel]'"
        raise ConfigError(message) from None
    return tracing(endpoint, metrics)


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


async def _run_job(job: Callable[[], Awaitable[None]], metrics: Metrics) -> None:
    """Run a background job, and log a fault that ends it, since nothing awaits its result."""
    with metrics.survive("background"):
        await job()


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
