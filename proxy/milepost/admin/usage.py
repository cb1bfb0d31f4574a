"""The route /admin/usage, which sums up what all replicas have counted for each user."""

# ruff: noqa: D101

import asyncio
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Annotated

from msgspec import Meta, Struct

from milepost.admin.calls import Call, Route, page
from milepost.admin.schemas import Page, Paging
from milepost.gateway.context import Context
from milepost.state.usage import DAY_SECONDS, MAX_DAYS, NOTHING, Totals, UsageRow, day_of


# The query of /admin/usage.
class UsageFilter(Paging):
    days: Annotated[int, Meta(ge=1, le=MAX_DAYS, description="How many, with today.")] = 30
    by_day: Annotated[bool, Meta(description="If false, one item has all of a user's days.")] = True
    user: Annotated[str, Meta(description="Only the users with this name.")] = ""
    tenant: Annotated[str, Meta(description="Only this tenant's.")] = ""


class UserUsage(Struct):
    """One user's usage on one `day` in UTC, or on all of them.

    `user` is null for whoever has --api-key or a tenant's own key. The tokens of
    `estimated_requests` are Milepost's count, since the engine gave none.
    """

    day: date | None
    tenant: str | None
    user: str | None
    requests: int
    failed_requests: int
    estimated_requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    wait_seconds: float


async def list_usage(context: Context, call: Call) -> Page[UserUsage]:
    """List each user's requests, tokens and waits, over all replicas, the latest day first."""
    context.tenancy.meter.flush()
    rows = list(context.state.ledger.usage)
    usage = await asyncio.to_thread(summed, rows, call.query, day_of(context.clock()))
    return page(usage, call.query, list)


def summed(rows: Iterable[UsageRow], wanted: UsageFilter, today: int) -> list[UserUsage]:
    """Sum the wanted rows over their sources, and over their days unless those are wanted apart."""
    sums: dict[tuple[int, str, str], Totals] = {}  # by the days before today, tenant and user
    for row in rows:
        age = today - row.day
        is_named = wanted.user in ("", row.user) and wanted.tenant in ("", row.tenant)
        if age >= wanted.days or not is_named:
            continue
        if not wanted.by_day:
            age = 0
        key = (age, row.tenant, row.user)
        sums[key] = sums.get(key, NOTHING) + row.totals

    usage = []
    for (age, tenant, user), totals in sorted(sums.items()):
        day = None
        if wanted.by_day:
            day = datetime.fromtimestamp((today - age) * DAY_SECONDS, UTC).date()
        usage.append(_view(day, tenant, user, totals))
    return usage


def _view(day: date | None, tenant: str, user: str, totals: Totals) -> UserUsage:
    return UserUsage(
        day=day,
        tenant=tenant or None,
        user=user or None,
        requests=totals.requests,
        failed_requests=totals.failed_requests,
        estimated_requests=totals.estimated_requests,
        prompt_tokens=totals.prompt_tokens,
        cached_tokens=totals.cached_tokens,
        output_tokens=totals.output_tokens,
        wait_seconds=round(totals.wait_seconds, 3),
    )


ROUTES = (Route("GET", "/admin/usage", "list_usage", list_usage, UsageFilter),)
