"""/admin/backends."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import structlog

from milepost.admin.calls import Call, override, page
from milepost.admin.schemas import BackendView, Dropped, Page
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

MOST_BACKENDS = 1024
SAVE_SECONDS = 30.0  # after which the answer goes out, and saving goes on
JOIN_TIMEOUT = 10.0  # for an added backend's key to be opened
POLL = 0.02


async def list_backends(context: Context, call: Call) -> Page[BackendView]:
    """List the backends with their state, abilities, load and speed."""
    return page(
        list(context.fleet.backends.values()), call.query, lambda shown: [view(context, each) for each in shown]
    )


async def show_backend(context: Context, call: Call) -> BackendView:
    """Show one backend."""
    return view(context, _named(context, call.subject))


async def add_backend(context: Context, call: Call) -> BackendView:
    """Add a backend. It is probed before the answer."""
    table = {key.replace("_", "-"): value for key, value in call.fields.items() if value != ""}
    try:
        settings = await asyncio.to_thread(backend_from, table)
    except ConfigError as mistake:
        raise ProxyError(400, "invalid_backend", str(mistake)) from None
    for other in context.fleet.backends.values():
        if other.name == settings.name or other.settings.url == settings.url:
            raise ProxyError(409, "backend_exists", f"Backend {quoted(other.name)} has that name or URL already.")
    if len(context.fleet.backends) >= MOST_BACKENDS:
        raise ProxyError(409, "fleet_full", f"There are {MOST_BACKENDS} backends already.")
    if settings.key:
        keyring = await asyncio.to_thread(load_keyring, context.settings.state_dir, context.settings.admin_key)
        table = keyring.sealed(table)
    await override(context, "member", settings.name, json.dumps(table))
    await _undrain(context, settings.name)
    await _wait_until(lambda: settings.name in context.fleet.backends, JOIN_TIMEOUT)
    backend = _named(context, settings.name)
    await _wait_until(lambda: backend.health is not Health.UNKNOWN, context.settings.probe_timeout)
    return view(context, backend)


async def remove_backend(context: Context, call: Call) -> BackendView:
    """Remove a backend. Its requests in progress go on. Drain it first to save what is warm."""
    backend = _named(context, call.subject)
    _check_another_serves(context, backend)
    shown = view(context, backend)
    await override(context, "member", shown.name, None)
    return shown


async def drain(context: Context, call: Call) -> BackendView:
    """Send a backend no more requests, and save what its slots hold. It is `drained` once both are done."""
    backend = _named(context, call.subject)
    _check_another_serves(context, backend)
    await override(context, "drain", backend.name, 1.0)
    if context.maintenance:
        saving = context.maintenance.soon(backend, Job.LEAVING)
        await _wait_until(lambda: saving.done() and not _has_store_work(context, backend), SAVE_SECONDS)
    return view(context, backend)


async def resume(context: Context, call: Call) -> BackendView:
    """Bring a drained backend back."""
    backend = _named(context, call.subject)
    await _undrain(context, backend.name)
    return view(context, backend)


async def press(context: Context, call: Call) -> Dropped:
    """Drop the saved conversations that a backend can restore. A warning spares the latest and the pinned."""
    backend = _named(context, call.subject)
    dropped = await context.maintenance.relieve(call.body.level, backend.name) if context.maintenance else 0
    await context.state.sync()
    return Dropped(dropped)


def view(context: Context, backend: Backend) -> BackendView:
    ledger, info = context.state.ledger, backend.engine.info
    known = ledger.backends.get(backend.name) or BackendState(backend.name, NullMirror())
    state: Any = str(backend.health)
    if backend.draining:
        unsaved = backend.usable and ledger.job(backend.name, Job.LEAVING, context.clock()).saves
        state = "draining" if known.running or unsaved else "drained"
    return BackendView(
        name=backend.name,
        url=backend.settings.url,
        state=state,
        engine=backend.engine.name if backend.answered else None,
        models=[model for model in backend.models if model],
        abilities=_abilities(context, backend) if backend.answered else [],
        slots=info.n_slots,
        context=info.context,
        in_flight=len(known.running),
        others=known.others,
        conversations=ledger.sessions.count(backend.name),
        prefill_rate=known.prefill_rate,
        reply_seconds=known.output_seconds or None,
    )


def _abilities(context: Context, backend: Backend) -> list[str]:
    store, info = context.state.ledger.store, backend.engine.info
    known = store.backends.get(backend.name) if store else None
    able = {
        "reports_reuse": info.reports_reuse if backend.engine.counts_reuse is None else backend.engine.counts_reuse,
        "tokenize": bool(info.props),
        "prime": known is not None and known.capabilities.erases,
        "save_restore": known is not None and known.group(context.clock()) is not None,
    }
    return [*(name for name, has in able.items() if has), *backend.engine.abilities()]


def _has_store_work(context: Context, backend: Backend) -> bool:
    """Tell whether a drained backend is saving, or being probed so that another can take over its files."""
    ledger = context.state.ledger
    if ledger.store is None or (known := ledger.backends.get(backend.name)) is None:
        return False
    has_job = any(lease.request is None and lease.candidate.plan for lease in known.running.values())
    return has_job or is_handing_over(ledger.store, backend)


def _check_another_serves(context: Context, leaving: Backend) -> None:
    """Refuse to leave `milepost run` with nothing to serve from. A fleet may be emptied, as for maintenance."""
    staying = [other for other in context.fleet.backends.values() if leaving not in (other, other.server)]
    sound = [other for other in staying if other.usable or other.health is Health.UNLOADED]
    if any(other.models and not other.draining for other in sound):
        return
    if any(backend.link for backend in context.settings.backends):
        message = f"{quoted(leaving.name)} is the last backend that can serve. To save and stop it, stop Milepost."
        raise ProxyError(409, "last_backend", message)
    log.warning("no other backend can serve, so requests will be refused", backend=leaving.name)


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110 - the fleet has no signal for one backend
                await asyncio.sleep(POLL)


async def _undrain(context: Context, name: str) -> None:
    if context.state.ledger.overrides.value("drain", name):
        await override(context, "drain", name, None)


def _named(context: Context, name: str) -> Backend:
    if (backend := context.fleet.backends.get(name)) is None:
        raise ProxyError(404, "backend_not_found", f"No backend is named {quoted(name)}.")
    return backend
