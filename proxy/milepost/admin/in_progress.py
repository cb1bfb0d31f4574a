"""The routes /admin/running and /admin/queue, which show this replica's requests in progress."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from milepost.admin.calls import Call, page
from milepost.admin.chain_views import chain_id
from milepost.admin.schemas import Page, RunningView, WaitingView
from milepost.admin.trouble import is_working
from milepost.core.prefill_speed import DEFAULT_SPEED, PrefillSpeed
from milepost.core.request import RoutingRequest
from milepost.engines.base import BusySlot
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Backend
from milepost.gateway.clients import client_name
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.routes.classify import Route
from milepost.state.queue import Waiting

INFERENCE = (Route.ROUTED, Route.INFERENCE, Route.SOCKET)
PROGRESS_TIMEOUT = 1.0  # seconds for an engine to show its slots; the estimate serves otherwise


async def list_running(context: Context, call: Call) -> Page[RunningView]:
    """List the requests that backends are working on for this replica, the oldest first."""
    by_backend: dict[Backend, list[tuple[Exchange, Attempt]]] = {}
    for exchange, attempt in running_attempts(context):
        by_backend.setdefault(attempt.backend, []).append((exchange, attempt))
    described = await asyncio.gather(
        *(_describe_backend(context, backend, running) for backend, running in by_backend.items())
    )
    views = [view for of_backend in described for view in of_backend]
    views.sort(key=lambda view: view.seconds, reverse=True)
    return page(views, call.query, list)


async def list_waiting(context: Context, call: Call) -> Page[WaitingView]:
    """List the requests that wait in this replica, in the queue's order, each with its reason."""
    users = {exchange.id: exchange.caller.user for exchange in context.traffic.exchanges}
    views = [_waiting_view(context, waiting, users) for waiting in context.queue.waiting()]
    views += [_held_view(context, exchange) for exchange in held_requests(context)]
    return page(views, call.query, list)


def running_attempts(context: Context) -> list[tuple[Exchange, Attempt]]:
    """List the requests for a model that have a place on a backend, each with that attempt."""
    running = []
    for exchange in context.traffic.exchanges:
        attempt = exchange.attempts.latest
        if attempt and attempt.exchange and exchange.route in INFERENCE:
            running.append((exchange, attempt))
    return running


def held_requests(context: Context) -> list[Exchange]:
    """List the requests that stand in no queue, and wait because none of their backends works."""
    placed = {exchange for exchange, _ in running_attempts(context)}
    queued = {waiting.request.origin.id for waiting in context.queue.waiting() if waiting.request}
    held = []
    for exchange in context.traffic.exchanges:
        if exchange.route not in INFERENCE or exchange in placed or exchange.id in queued:
            continue
        backends = context.fleet.members(exchange.pool, exchange.target.owner, ())
        if not any(map(is_working, backends)):
            held.append(exchange)
    return held


def _waiting_view(context: Context, waiting: Waiting, users: Mapping[str, str]) -> WaitingView:
    """Describe a request in the queue. `users` has the user of each request's id."""
    view = WaitingView(waiting.backend, waiting.reason, waiting.seconds)
    if request := waiting.request:
        view.id = request.origin.id or None
        view.user = users.get(request.origin.id) or None
        _add_prompt(context, view, request)
    return view


def _held_view(context: Context, exchange: Exchange) -> WaitingView:
    view = WaitingView("", "backend", context.clock() - exchange.arrived, exchange.id)
    _add_caller(context, view, exchange)
    return view


def _add_caller(context: Context, view: WaitingView | RunningView, exchange: Exchange) -> None:
    """Fill in who has sent a request, and as much of its prompt as has been read."""
    if exchange.request:
        _add_prompt(context, view, exchange.request)
    view.client = client_name(exchange.http.headers) or None
    view.tenant = exchange.caller.tenant_name or None
    view.user = exchange.caller.user or None
    if exchange.pool:
        view.model = exchange.pool.model


def _add_prompt(context: Context, view: WaitingView | RunningView, request: RoutingRequest) -> None:
    view.client = request.origin.client or None
    view.chain = chain_id(context.state.ledger.history.conversations.id_of(request.prompt.chain))
    view.model = request.model
    view.tenant = request.origin.tenant or None
    view.prompt_tokens = request.prompt.tokens


async def _describe_backend(
    context: Context, backend: Backend, running: Sequence[tuple[Exchange, Attempt]]
) -> list[RunningView]:
    """Describe one backend's requests. It prefills them in turn, so their times left add up."""
    views = {attempt: _running_view(context, exchange, attempt) for exchange, attempt in running}
    prefilling = [attempt for attempt, view in views.items() if view.phase == "prefilling"]
    busy_slots: Sequence[BusySlot] = ()
    if prefilling:
        busy_slots = await _busy_slots(backend)

    seconds_ahead = 0.0
    for attempt in sorted(prefilling, key=lambda attempt: attempt.lease.started):
        view = views[attempt]
        slot = _slot_of(attempt, busy_slots, is_alone=len(running) == 1)
        if slot is None:
            _estimate_progress(context, view, attempt)
        else:
            _take_progress(context, view, attempt, slot)
        if view.measured and view.seconds_left is not None:
            seconds_ahead += view.seconds_left
            view.seconds_left = seconds_ahead
    return list(views.values())


def _running_view(context: Context, exchange: Exchange, attempt: Attempt) -> RunningView:
    """Describe a request as far as its own attempt shows it."""
    candidate = attempt.lease.candidate
    seconds = context.clock() - exchange.arrived
    view = RunningView(exchange.id, attempt.backend.name, "prefilling", seconds, steps=[])
    _add_caller(context, view, exchange)
    if candidate.plan:
        view.steps = list(candidate.plan.step_names)
    if exchange.request:
        view.reused_tokens = candidate.reuse

    if attempt.backend.frozen.is_set():
        view.phase = "stuck"
    elif attempt.sent is None:
        view.phase = "preparing"
    elif attempt.received.reply.first_output is not None:
        view.phase = "writing"
    elif attempt.lease.request is None:
        view.phase = "running"
    return view


async def _busy_slots(backend: Backend) -> Sequence[BusySlot]:
    """Ask a working engine how far its slots have got. One without slots shows none."""
    if backend.engine.info.n_slots:
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(PROGRESS_TIMEOUT):
                return (await backend.engine.activity()).slots
    return ()


def _slot_of(attempt: Attempt, busy: Sequence[BusySlot], *, is_alone: bool) -> BusySlot | None:
    """Find the slot that runs a request, although the engine may have picked an unforeseen one."""
    if is_alone and len(busy) == 1:
        return busy[0]
    return next((slot for slot in busy if slot.index == attempt.lease.candidate.slot), None)


def _take_progress(context: Context, view: RunningView, attempt: Attempt, slot: BusySlot) -> None:
    """Fill in a prefill's progress from the engine's own report."""
    if slot.generating:
        view.phase = "writing"
        return
    tokens = view.prompt_tokens or 0
    start = attempt.lease.candidate.reuse
    if slot.position:
        start = min(start, slot.cached)  # which is higher if Milepost has prefilled a part first
    position = min(max(slot.position, start), tokens)
    view.measured = True
    view.reused_tokens = start
    view.progress = max(position - start, 0) / max(tokens - start, 1)

    speed = _speed(context, attempt)
    elapsed = context.clock() - (attempt.sent or attempt.lease.started)
    if speed is None and position > start and elapsed > 0:  # this is its first prefill
        rate = DEFAULT_SPEED.rate * DEFAULT_SPEED.seconds(start, position) / elapsed
        speed = DEFAULT_SPEED._replace(rate=rate)
    if speed:
        view.seconds_left = speed.seconds(position, tokens)


def _estimate_progress(context: Context, view: RunningView, attempt: Attempt) -> None:
    """Fill in a prefill's progress from the clock, for as long as that is believable."""
    lease = context.state.ledger.leases.get(attempt.lease.ticket, attempt.lease)
    seconds_left = lease.prefill_end - context.clock()
    state = context.state.ledger.backends.get(attempt.backend.name)
    was_priced_by_its_speed = state is not None and state.prefill_speed is not None
    if was_priced_by_its_speed and seconds_left > 0 and lease.candidate.cost.prefill:
        view.seconds_left = seconds_left
        view.progress = max(1 - seconds_left / lease.candidate.cost.prefill, 0.0)
    elif attempt.exchange and not attempt.exchange.fields.get("stream"):
        view.phase = "running"  # an answer that comes whole does not show its first token


def _speed(context: Context, attempt: Attempt) -> PrefillSpeed | None:
    ledger = context.state.ledger
    state = ledger.backends.get(attempt.backend.name)
    request = attempt.lease.request
    if state is None or request is None:
        return None
    return ledger.history.prefill_speed(state, request.model)
