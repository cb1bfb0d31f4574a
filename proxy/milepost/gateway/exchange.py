"""Everything that is known about one request, filled in as it goes through the phases."""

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
from milepost.fleet.pools import Backend, Pool
from milepost.gateway.routes import Route
from milepost.insight.causes import Diagnosis
from milepost.prompts import Identity

CLIENT_LEFT = 499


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
    # Identify
    dialect: Dialect | None = None  # for routed requests
    pool: Pool | None = None
    alias_of: str | None = None  # the model that its own name for one stands for, by --alias
    fold: Fold | None = None  # of its system messages, tried since the template refused it
    identity: Identity | None = None
    request: RoutingRequest | None = None
    response_id: str | None = None  # of a stored response that it needs
    owner: Backend | None = None  # of that response
    # Choose
    attempt: "Attempt | None" = None  # the latest
    tried: list[str] = field(default_factory=list)
    avoided: tuple[str, ...] = ()  # backends that it goes to only if there is no other
    failure: "NotServed | None" = None  # the latest
    lost: int = 0  # backends that it was sent to and vanished on
    short_since: float | None = None  # when Milepost first had no file descriptor for it
    spoilt: tuple[str, ...] = ()  # saved files that could not be restored for it
    # Relay
    response: web.StreamResponse | None = None  # set once its headers have gone out
    events: EventStream | None = None  # set while Milepost may add events of its own to the answer
    early: bool = False  # Milepost sent the headers itself, with a heartbeat
    ending: ProxyError | None = None  # set to have the next sweep of the traffic end it
    status: int = CLIENT_LEFT
    error: str | None = None


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay on one backend. It is the `Watched` by which that backend's health is judged."""

    lease: Lease
    backend: Backend
    exchange: Exchange | None  # until it ends, so that no cycle keeps the body in memory
    begun: float = 0.0  # this and the next are on the backends' `LoopClock`
    heard: float | None = None
    body: bytes = b""  # as it is sent
    sent: float | None = None
    status: int | None = None
    streamed: bool = False
    first_byte: float | None = None
    watcher: ReplyWatcher | None = None
    reply: Reply = field(default_factory=Reply)
    unprime: Callable[[bytes], bytes] | None = None  # takes what Milepost primed out of the answer's cached tokens
    broken: bool = False  # the backend did not see it through
    outlives_client: bool = False  # it is a resumable stream, which the engine runs to its end
    response_stored: bool = False
    diagnosis: Diagnosis | None = None

    def allowance(self, prefill_rate: float | None) -> float | None:
        """Give the silence that it can explain. Nothing bounds the time for media, or for loading a model."""
        exchange, info = self.exchange, self.backend.engine.info
        if exchange is None or (transport := exchange.http.transport) is None or transport.get_write_buffer_size():
            return None
        loading = info.asleep or (exchange.pool and exchange.pool.model in info.load_seconds)
        if exchange.identity is None or exchange.request is None or exchange.request.media or loading:
            return math.inf
        steps = stalls.LONGEST_STEP if self.lease.candidate.plan else 0.0
        return steps + stalls.allowance(exchange.fields, exchange.request, prefill_rate)

    def abort(self, error: ProxyError) -> None:
        """End the request, if its client could get an answer from another backend."""
        if self.exchange and self.exchange.pool and any(each.usable for each in self.exchange.pool.backends):
            self.exchange.ending = error


class NotServed(Exception):
    """An attempt has failed, and nothing of this backend's has reached the client."""

    def __init__(
        self, reason: str, *, unreachable: BaseException | None = None, lost: bool = False, untouched: bool = False
    ) -> None:
        super().__init__(reason)
        self.unreachable = unreachable
        self.lost = lost  # it was sent, and may be what broke the backend
        self.untouched = untouched  # it was lost before the backend could have worked on it
