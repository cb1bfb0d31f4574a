"""What the handlers of the admin API share."""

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
    """Record an override that outranks the one before, and share it."""
    at = context.state.ledger.overrides.time_to_outrank(kind, subject, context.clock())
    context.state.record(Override(kind, subject, value, at))
    await context.state.sync()
