"""Everything that is known about one request, filled in as it goes through the phases."""

import asyncio
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from milepost.config import Tenant
from milepost.core.errors import ProxyError
from milepost.core.request import Lease, RoutingRequest
from milepost.dialects import Dialect, EventStream, Reply, ReplyWatcher
from milepost.dialects.folding import Fold
from milepost.fleet import stalls
from milepost.fleet.crashes import Process
from milepost.fleet.pools import Backend, Fleet, Pool
from milepost.gateway.routes import READS, Route
from milepost.insight.causes import Diagnosis
from milepost.prompts import Identity

CLIENT_LEFT = 499
SAFE_METHODS = (*READS, "OPTIONS")
MAX_FAILED_BACKENDS = 3  # for one request, which may itself be what is wrong


@dataclass(slots=True, eq=False)
class Exchange:
    http: web.BaseRequest
    id: str
    arrived: float
    # Read
    route: Route | None = None
    path: str = ""  # decoded, with no trailing slash
    tenant: Tenant | None = None
    tenant_name: str = ""  # empty without a tenant, as for whoever uses --api-key
    client: Hashable = None  # whom the queue and the buffer are fair to
    keyless: bool = False  # it was let in without the key that clients need
    body: bytes = b""
    fields: Mapping[str, Any] = field(default_factory=dict)
    digest: int = 0  # of its tenant, path and body as they came
    # Identify
    revision: int = 0  # the fleet's, when its pool was found
    dialect: Dialect | None = None  # for routed requests
    pool: Pool | None = None
    alias_of: str | None = None  # the model that its own name for one stands for, by --alias
    fold: Fold | None = None  # of its system messages, tried since the template refused it
    dropped_by: tuple[Process, ...] = ()  # the engines that broke off a call while it was being identified
    is_opaque: bool = False  # its prompt is not looked into, since that may be what kills the engine
    as_written: tuple[bytes, Mapping[str, Any]] | None = None  # its body and fields, if they have been folded
    identity: Identity | None = None
    request: RoutingRequest | None = None
    response_id: str | None = None  # of a stored response that it needs
    owner: Backend | None = None  # of that response
    # Choose
    attempt: "Attempt | None" = None  # the latest
    tried: list[str] = field(default_factory=list)
    avoided: tuple[str, ...] = ()  # backends that it goes to only if there is no other
    failure: "NotServed | None" = None  # the latest
    failed_on: tuple[str, ...] = ()  # the backends that it was sent to, and that gave it an error or no answer
    outlived: tuple[Process, ...] = ()  # the processes that ended or froze while they had it
    orphaned_at: float | None = None  # when it found that its backends had been removed
    has_rechecked: bool = False  # it has had the backends that were down probed again
    short_since: float | None = None  # when Milepost first had no file descriptor for it
    spoilt: tuple[str, ...] = ()  # saved files that could not be restored for it
    # Relay
    response: web.StreamResponse | None = None  # set once its headers have gone out
    events: EventStream | None = None  # set while Milepost may add events of its own to the answer
    early: bool = False  # Milepost sent the headers itself, with a heartbeat
    status: int = CLIENT_LEFT
    error: str | None = None

    @property
    def is_untouched(self) -> bool:
        """Tell whether another backend's answer could follow what the client has had."""
        return self.response is None or (self.events is not None and self.events.untouched)


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay on one backend. It is the `Watched` by which that backend's health is judged."""

    lease: Lease
    backend: Backend
    exchange: Exchange | None  # until it ends, so that no cycle keeps the body in memory
    fleet: Fleet
    process: Process
    limit: asyncio.Timeout  # brought forward to take it off a stalled backend
    place: int | None = None  # among its process's requests, if no other was running when it began
    stall: stalls.Stall | None = None  # which it has left
    begun: float = 0.0  # this and the next are on the backends' `LoopClock`
    heard: float | None = None
    body: bytes = b""  # as it is sent
    folded_body: bytes | None = None  # to be sent in its place, if the template refuses it
    sent: float | None = None
    status: int | None = None
    streamed: bool = False
    first_byte: float | None = None
    watcher: ReplyWatcher | None = None
    reply: Reply = field(default_factory=Reply)
    unprime: Callable[[bytes], bytes] | None = None  # takes what Milepost primed out of the answer's cached tokens
    response: bytearray | None = None  # a copy, if it may end a tool loop; see `prefilling`
    broken: bool = False  # the backend did not see it through
    outlives_client: bool = False  # it is a resumable stream, which the engine runs to its end
    failure: str | None = None  # what the backend did, if it failed the request
    response_stored: bool = False
    diagnosis: Diagnosis | None = None

    def wait(self, prefill_rate: float | None) -> stalls.Wait | None:
        """Return the silence that it can explain. Nothing bounds the time for media, or for loading a model."""
        exchange, info = self.exchange, self.backend.engine.info
        if exchange is None or (transport := exchange.http.transport) is None or transport.get_write_buffer_size():
            return None
        loading = info.asleep or (exchange.pool and exchange.pool.model in info.load_seconds)
        if exchange.identity is None or exchange.request is None or exchange.request.media or loading:
            return stalls.Wait(self.begun, math.inf, plain=False)
        seconds = stalls.allowance(exchange.fields, exchange.request, prefill_rate)
        if self.lease.candidate.plan:
            seconds += stalls.MAX_STEP_SECONDS
        return stalls.Wait(self.begun, seconds)

    def escape(self, stall: stalls.Stall) -> None:
        """Leave a backend that is frozen, or one that is stalled if another can take the request instead."""
        exchange = self.exchange
        if exchange is None or self.stall:
            return
        silence = self.backend.client.clock.now - self.begun
        is_overdue = stall.certain or silence >= stalls.SLOWDOWN * self.lease.candidate.cost.prefill
        if stall.frozen or (is_overdue and exchange.is_untouched and self.can_move):
            self.stall = stall
            self.limit.reschedule(0)

    @property
    def can_move(self) -> bool:
        """Tell whether the request would be sent to another backend, if this one failed it."""
        exchange = self.exchange
        if exchange is None or exchange.pool is None or has_effects(exchange):
            return False
        if len({*exchange.failed_on, self.backend.name}) >= MAX_FAILED_BACKENDS:
            return False
        return bool(self.fleet.serving(exchange.pool, exchange.owner, [*exchange.tried, self.backend.name]))


def has_effects(exchange: Exchange) -> bool:
    """Tell whether a backend may do more with the request than compute an answer, which ends with the connection."""
    if exchange.http.method in SAFE_METHODS:
        return False
    if exchange.pool is None or (exchange.attempt and exchange.attempt.outlives_client):
        return True
    return bool(exchange.fields.get("background") or exchange.fields.get("conversation"))


class NotServed(Exception):
    """An attempt has failed, and nothing of this backend's has reached the client."""

    def __init__(
        self,
        reason: str,
        *,
        unreachable: BaseException | None = None,
        lost: bool = False,
        answer: ProxyError | None = None,
    ) -> None:
        super().__init__(reason)
        self.unreachable = unreachable
        self.lost = lost  # it was sent and got no answer, and may be what broke the backend
        self.answer = answer  # for the client, if no other backend takes the request
