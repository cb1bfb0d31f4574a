"""/admin/backends."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from milepost.admin.desk import Call, Desk, page
from milepost.admin.schemas import BackendView, Dropped, Page
from milepost.config.backends import backend_from
from milepost.config.mistakes import ConfigError
from milepost.engines.backend import Backend, Health
from milepost.gateway.refusal import Refusal, quoted
from milepost.store.jobs import Occasion

MOST_BACKENDS = 1024
SAVE_SECONDS = 30.0  # after which the answer goes out, and saving goes on
POLL = 0.02


async def list_backends(desk: Desk, call: Call) -> Page[BackendView]:
    """List the backends with their state, abilities, load and speed."""
    return page(list(desk.fleet.backends.values()), call.query, lambda shown: [view(desk, each) for each in shown])


async def show_backend(desk: Desk, call: Call) -> BackendView:
    """Show one backend."""
    return view(desk, _named(desk, call.subject))


async def add_backend(desk: Desk, call: Call) -> BackendView:
    """Add a backend. It is probed before the answer."""
    table = {key.replace("_", "-"): value for key, value in call.fields.items() if value != ""}
    try:
        settings = await asyncio.to_thread(backend_from, table)
    except ConfigError as mistake:
        raise Refusal(400, "invalid_backend", str(mistake)) from None
    for other in desk.fleet.backends.values():
        if other.name == settings.name or other.settings.url == settings.url:
            raise Refusal(409, "backend_exists", f"Backend {quoted(other.name)} has that name or URL already.")
    if len(desk.fleet.backends) >= MOST_BACKENDS:
        raise Refusal(409, "fleet_full", f"There are {MOST_BACKENDS} backends already.")
    await desk.order("member", settings.name, json.dumps(table))
    await _undrain(desk, settings.name)
    backend = _named(desk, settings.name)
    with suppress(TimeoutError):
        async with asyncio.timeout(desk.settings.probe_timeout):
            while backend.health is Health.UNKNOWN:  # noqa: ASYNC110 - the monitor has no signal for one backend
                await asyncio.sleep(POLL)
    return view(desk, backend)


async def remove_backend(desk: Desk, call: Call) -> BackendView:
    """Remove a backend. Its requests in progress go on. Drain it first to save what is warm."""
    shown = view(desk, _named(desk, call.subject))
    await desk.order("member", shown.name, None)
    return shown


async def drain(desk: Desk, call: Call) -> BackendView:
    """Send a backend no more requests, and save what its slots hold. It is `drained` once both are done."""
    backend = _named(desk, call.subject)
    await desk.order("drain", backend.name, 1.0)
    if desk.maintenance:
        await asyncio.wait([desk.maintenance.soon(backend, Occasion.LEAVING)], timeout=SAVE_SECONDS)
    return view(desk, backend)


async def resume(desk: Desk, call: Call) -> BackendView:
    """Bring a drained backend back."""
    backend = _named(desk, call.subject)
    await _undrain(desk, backend.name)
    return view(desk, backend)


async def press(desk: Desk, call: Call) -> Dropped:
    """Drop the saved conversations that a backend can restore. A warning spares the latest and the pinned."""
    backend = _named(desk, call.subject)
    dropped = await desk.maintenance.relieve(call.body.level, backend.name) if desk.maintenance else 0
    await desk.state.sync()
    return Dropped(dropped)


def view(desk: Desk, backend: Backend) -> BackendView:
    ledger, description = desk.state.ledger, backend.description
    standing = ledger.standings.get(backend.name)
    running = len(standing.running) if standing else 0
    state: Any = str(backend.health)
    if backend.draining:
        unsaved = standing and backend.usable and ledger.job(backend.name, Occasion.LEAVING, desk.clock()).saves
        state = "draining" if running or unsaved else "drained"
    return BackendView(
        backend.name,
        backend.settings.url,
        state,
        backend.engine.name if backend.engine else None,
        [pool.model for pool in desk.fleet.pools if pool.model and backend in pool.backends],
        _abilities(desk, backend),
        description.slots if description else None,
        description.context if description else None,
        running,
        backend.others,
        ledger.threads.residents(backend.name),
        standing.speed.prefill_rate if standing else None,
        standing.speed.reply_seconds or None if standing else None,
    )


def _abilities(desk: Desk, backend: Backend) -> list[str]:
    if (description := backend.description) is None:
        return []
    store = desk.state.ledger.store
    known = store.backends.get(backend.name) if store else None
    able = {
        "reports_reuse": not description.silent,
        "tokenize": bool(description.props),
        "kv_events": backend.feed is not None,
        "cache_salt": backend.salts,
        "prime": known is not None and known.capabilities.erases,
        "save_restore": known is not None and known.group(desk.clock()) is not None,
    }
    return [*(name for name, has in able.items() if has), *sorted(description.levers)]


async def _undrain(desk: Desk, name: str) -> None:
    if desk.state.ledger.orders.value("drain", name):
        await desk.order("drain", name, None)


def _named(desk: Desk, name: str) -> Backend:
    if (backend := desk.fleet.backends.get(name)) is None:
        raise Refusal(404, "backend_not_found", f"No backend is named {quoted(name)}.")
    return backend
