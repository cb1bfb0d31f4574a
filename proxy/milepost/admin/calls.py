"""What the handlers of the admin API share: their call and route, paging, and overrides."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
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
    """A request to the admin API, read and checked against its route."""

    request: web.BaseRequest
    subject: str  # the name or id in the path
    query: Any  # of the type that the route names, or None
    body: Any  # likewise
    fields: Mapping[str, Any]  # the body as it came


@dataclass(frozen=True, slots=True)
class Route:
    """One route of the admin API."""

    method: str
    path: str  # with at most one {parameter}
    operation: str  # its id in the OpenAPI document and the log
    handler: Callable[[Context, Call], Awaitable[Any]]  # docstring and return type are published
    query: type | None = None  # what the query string is converted to
    body: Any = None  # the type of the JSON body, if it takes one
    status: int = 200  # of a success
    is_logged: bool = True  # with its subject, unless its method is GET


def page(
    items: Sequence[T], paging: Paging, view: Callable[[Sequence[T]], list[View]]
) -> Page[View]:
    """Return the page of `items` that was asked for. `view` describes only those on it."""
    end = paging.offset + paging.limit
    next_offset = None
    if end < len(items):
        next_offset = end
    return Page(view(items[paging.offset : end]), len(items), next_offset)


async def override(context: Context, kind: Kind, subject: str, value: str | float | None) -> None:
    """Record an override that outranks the one before, and share it with the other replicas."""
    at = context.state.ledger.overrides.time_to_outrank(kind, subject, context.clock())
    context.state.record(Override(kind, subject, value, at))
    await context.state.sync()
