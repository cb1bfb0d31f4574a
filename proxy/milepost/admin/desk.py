"""The parts of a running proxy that the admin API works with, and what its handlers share."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from milepost.admin.schemas import Page, Paging
from milepost.config import Settings
from milepost.gateway.fleet import Fleet
from milepost.gateway.maintenance import StoreMaintenance
from milepost.gateway.waiting import WaitingRoom
from milepost.state.interface import State
from milepost.state.orders import Kind, Order

T = TypeVar("T")
View = TypeVar("View")


@dataclass(frozen=True, slots=True)
class Desk:
    settings: Settings
    fleet: Fleet
    state: State
    room: WaitingRoom
    maintenance: StoreMaintenance | None
    warm: asyncio.Event
    clock: Callable[[], float]

    async def order(self, kind: Kind, subject: str, value: str | float | None) -> None:
        """It outranks the one before, even if that came from a replica whose clock is ahead."""
        before = self.state.ledger.orders.of(kind).get(subject)
        at = max(self.clock(), math.nextafter(before.at, math.inf) if before else 0.0)
        self.state.record(Order(kind, subject, value, at))
        await self.state.sync()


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
