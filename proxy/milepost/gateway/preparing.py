"""The prepare phase: carry out the lease's plan, and add Milepost's own fields to the request."""

import asyncio
from dataclasses import replace

from milepost.dialects import add_fields
from milepost.engines.base import Fields
from milepost.fleet.store_probe import mounted_folder
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.naming import with_real_name


async def prepare(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Get the backend ready. False if the choice must be made again, as when it has lost its slots or a file fails."""
    lease, backend, was_usable = attempt.lease, attempt.backend, attempt.backend.usable
    plan, engine = lease.candidate.plan, backend.engine
    dialect = exchange.dialect.name if exchange.dialect else ""
    if hold := context.state.ledger.leases.get(lease.ticket, lease).hold:
        await asyncio.sleep(hold)
    await context.tenancy.wait_for_slot(attempt)
    if plan:
        folder = mounted_folder(context.settings, backend, context.executor)
        progress = await context.steering.run(lease, engine.driver(exchange.fields, dialect), folder)
        if plan.restore and progress.restored is False and plan.restore.file.name not in exchange.spoilt:
            exchange.spoilt += (plan.restore.file.name,)  # it has left the catalogue, and another file may serve
            return False
        if progress.emptied:
            return False
        if plan.primes and progress.complete:  # outside the plan, so that other requests need not wait for it
            context.metrics.steps.labels(backend.name, "prime").inc()
            with context.metrics.survive("prepare"):
                attempt.unprime = await engine.prime(exchange.fields, lease.candidate.hint)
    if was_usable and not backend.usable:
        return False

    if exchange.path in engine.routes.unloads:
        with context.metrics.survive("prepare"):
            await context.swaps.save_beside(backend)

    if (separating := await context.tenancy.fields(exchange, attempt)) is None:
        await context.monitor.check(backend)
        return False
    added = {**_hints(context, exchange, attempt), **separating}
    attempt.body = add_fields(with_real_name(exchange, backend), added)
    if exchange.as_written and exchange.fold is None:  # the template has not refused this very request yet
        body, fields = exchange.as_written
        attempt.folded_body = attempt.body
        attempt.body = add_fields(with_real_name(replace(exchange, body=body, fields=fields), backend), added)
    return True


def _hints(context: Context, exchange: Exchange, attempt: Attempt) -> Fields:
    lease = attempt.lease
    if lease.request and lease.request.steer:
        with context.metrics.survive("prepare"):
            return attempt.backend.engine.hint_fields(lease.request, lease.candidate, exchange.fields)
    return {}
