"""The routes under /admin/backends, which show, add, remove and drain backends."""

import asyncio
import json
from typing import Any

import structlog

from milepost.admin.calls import Call, override, page
from milepost.admin.schemas import BackendView, Dropped, Page
from milepost.clock import wait_until
from milepost.config import BackendSettings
from milepost.config.errors import ConfigError
from milepost.core.backend_state import BackendState
from milepost.core.errors import ProxyError, quoted
from milepost.core.protocols import NullMirror
from milepost.engines.settings import backend_from
from milepost.fleet.pools import Backend, Health
from milepost.gateway.context import Context
from milepost.state.backend_keys import load_keyring
from milepost.store.jobs import Job
from milepost.store.upkeep.leaving import is_handing_over

log = structlog.get_logger()

MAX_BACKENDS = 1024
SAVE_SECONDS = 30.0  # after which a drain is answered, although saving goes on
JOIN_TIMEOUT = 10.0  # for an added backend's key to be opened


async def list_backends(context: Context, call: Call) -> Page[BackendView]:
    """List the backends with their state, abilities, load and speed."""
    backends = list(context.fleet.backends.values())
    return page(backends, call.query, lambda shown: [_view(context, backend) for backend in shown])


async def show_backend(context: Context, call: Call) -> BackendView:
    """Show one backend."""
    return _view(context, _find_backend(context, call.subject))


async def add_backend(context: Context, call: Call) -> BackendView:
    """Add a backend. It is probed before the answer."""
    table = {key.replace("_", "-"): value for key, value in call.fields.items() if value != ""}
    try:
        settings = await asyncio.to_thread(backend_from, table)
    except ConfigError as mistake:
        raise ProxyError(400, "invalid_backend", str(mistake)) from None
    _check_can_join(context, settings)
    if settings.key:
        keyring = await asyncio.to_thread(
            load_keyring, context.settings.state_dir, context.settings.admin_key
        )
        table = keyring.sealed(table)

    await override(context, "member", settings.name, json.dumps(table))
    await _undrain(context, settings.name)
    await wait_until(lambda: settings.name in context.fleet.backends, JOIN_TIMEOUT)
    backend = _find_backend(context, settings.name)
    await wait_until(lambda: backend.health is not Health.UNKNOWN, context.settings.probe_timeout)
    return _view(context, backend)


async def remove_backend(context: Context, call: Call) -> BackendView:
    """Remove a backend. Its requests in progress go on. Drain it first to save what is warm."""
    backend = _find_backend(context, call.subject)
    _check_can_leave(context, backend)
    last_view = _view(context, backend)
    await override(context, "member", backend.name, None)
    return last_view


async def drain(context: Context, call: Call) -> BackendView:
    """Send a backend no more requests, and save what its slots hold.

    It is `drained` once both are done.
    """
    backend = _find_backend(context, call.subject)
    _check_can_leave(context, backend)
    await override(context, "drain", backend.name, 1.0)
    if context.maintenance:
        saving = context.maintenance.soon(backend, Job.LEAVING)

        def is_saved() -> bool:
            return saving.done() and not _has_store_work(context, backend)

        await wait_until(is_saved, SAVE_SECONDS)
    return _view(context, backend)


async def resume(context: Context, call: Call) -> BackendView:
    """Bring a drained backend back."""
    backend = _find_backend(context, call.subject)
    await _undrain(context, backend.name)
    return _view(context, backend)


async def relieve_pressure(context: Context, call: Call) -> Dropped:
    """Drop the saved conversations that a backend can restore.

    A warning spares the latest and the pinned.
    """
    backend = _find_backend(context, call.subject)
    dropped = 0
    if context.maintenance:
        dropped = await context.maintenance.relieve(call.body.level, backend.name)
    await context.state.sync()
    return Dropped(dropped)


def _view(context: Context, backend: Backend) -> BackendView:
    """Describe a backend as the API shows it."""
    ledger = context.state.ledger
    info = backend.engine.info
    known = ledger.backends.get(backend.name) or BackendState(backend.name, NullMirror())
    state: Any = _state_name(context, backend, known)  # one of the words that the schema lists
    engine_name = None
    abilities = []
    if backend.answered:
        engine_name = backend.engine.name
        abilities = _abilities(context, backend)
    return BackendView(
        name=backend.name,
        url=backend.settings.url,
        state=state,
        engine=engine_name,
        models=[model for model in backend.models if model],
        abilities=abilities,
        slots=info.n_slots,
        context=info.context,
        in_flight=len(known.running),
        others=known.others,
        conversations=ledger.sessions.count(backend.name),
        prefill_rate=known.prefill_rate,
        reply_seconds=known.output_seconds or None,
    )


def _state_name(context: Context, backend: Backend, known: BackendState) -> str:
    """Return a backend's health or, if it is being drained, whether that has finished."""
    if not backend.draining:
        return str(backend.health)
    ledger = context.state.ledger
    if backend.usable and ledger.job(backend.name, Job.LEAVING, context.clock()).saves:
        return "draining"
    if known.running:
        return "draining"
    return "drained"


def _abilities(context: Context, backend: Backend) -> list[str]:
    """List what a backend can do, by the API's names."""
    engine = backend.engine
    reports_reuse = engine.counts_reuse
    if reports_reuse is None:
        reports_reuse = engine.info.reports_reuse

    abilities = []
    if reports_reuse:
        abilities.append("reports_reuse")
    if engine.info.props:
        abilities.append("tokenize")
    store = context.state.ledger.store
    if store and backend.name in store.backends:
        known = store.backends[backend.name]
        if known.capabilities.erases:
            abilities.append("prime")
        if known.group(context.clock()) is not None:
            abilities.append("save_restore")
    return [*abilities, *engine.abilities()]


def _has_store_work(context: Context, backend: Backend) -> bool:
    """Tell whether a drained backend is saving, or is being probed to hand over its files."""
    ledger = context.state.ledger
    known = ledger.backends.get(backend.name)
    if ledger.store is None or known is None:
        return False
    leases = known.running.values()
    has_job = any(lease.request is None and lease.candidate.plan for lease in leases)
    return has_job or is_handing_over(ledger.store, backend)


def _check_can_join(context: Context, new: BackendSettings) -> None:
    """Refuse a new backend if its name or URL is taken, or the fleet is full."""
    for other in context.fleet.backends.values():
        if other.name == new.name or other.settings.url == new.url:
            message = f"Backend {quoted(other.name)} has that name or URL already."
            raise ProxyError(409, "backend_exists", message)
    if len(context.fleet.backends) >= MAX_BACKENDS:
        raise ProxyError(409, "fleet_full", f"There are {MAX_BACKENDS} backends already.")


def _check_can_leave(context: Context, leaving: Backend) -> None:
    """Refuse to leave `milepost run` with nothing to serve from.

    The fleet of `milepost serve` may be emptied, as for maintenance. That only draws a warning.
    """
    for other in context.fleet.backends.values():
        stays = leaving not in (other, other.server)
        if stays and can_serve(other):
            return
    runs_its_engine = any(backend.link for backend in context.settings.backends)
    if runs_its_engine:
        message = (
            f"{quoted(leaving.name)} is the last backend that can serve. "
            "To save and stop it, stop Milepost."
        )
        raise ProxyError(409, "last_backend", message)
    log.warning("no other backend can serve, so requests will be refused", backend=leaving.name)


def can_serve(backend: Backend) -> bool:
    """Tell whether a backend could take a request, if need be after loading its model."""
    if backend.draining or not backend.models:
        return False
    return backend.usable or backend.health is Health.UNLOADED


async def _undrain(context: Context, name: str) -> None:
    if context.state.ledger.overrides.value("drain", name):
        await override(context, "drain", name, None)


def _find_backend(context: Context, name: str) -> Backend:
    backend = context.fleet.backends.get(name)
    if backend is None:
        raise ProxyError(404, "backend_not_found", f"No backend is named {quoted(name)}.")
    return backend
