"""What the handlers of the admin API share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from milepost.admin.schemas import Page, Paging
from milepost.gateway.context import Context
from milepost.state.overrides import Kind, Override

T = TypeVar("T")
View = TypeVar("View")


@dataclass(frozen=True, slots=True)
class Call:
    request: web.BaseRequest
    subject: str  # the name or id in the path
    query: Any  # of the route's own types
    body: Any
    fields: Mapping[str, Any]  # the body as it came


def page(items: Sequence[T], paging: Paging, view: Callable[[Sequence[T]], list[View]]) -> Page[View]:
    end = paging.offset + paging.limit
    return Page(view(items[paging.offset : end]), len(items), end if end < len(items) else None)


async def override(context: Context, kind: Kind, subject: str, value: str | float | None) -> None:
    """Record an override that outranks the one before, even if that came from a replica whose clock is ahead."""
    before = context.state.ledger.overrides.of(kind).get(subject)
    at = max(context.clock(), math.nextafter(before.at, math.inf) if before else 0.0)
    context.state.record(Override(kind, subject, value, at))
    await context.state.sync()
