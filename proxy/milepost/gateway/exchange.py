"""Everything that is known about one request, filled in as it goes through the phases."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from milepost.config import Tenant
from milepost.dialects import Dialect, EventStream, Reply, ReplyWatcher
from milepost.gateway.fleet import Pool
from milepost.gateway.refusal import Refusal
from milepost.gateway.routes import Route
from milepost.insight.causes import Diagnosis
from milepost.prompts import Identity
from milepost.routing.choice import Demand
from milepost.state.claims import Claim

CLIENT_LEFT = 499


@dataclass(slots=True)
class Attempt:
    """One stay on one backend."""

    claim: Claim
    begun: float = 0.0  # this and the next are on the backends' `LoopClock`
    heard: float | None = None  # when the latest bytes of its answer came
    sent: float | None = None
    status: int | None = None
    streamed: bool = False
    first_byte: float | None = None
    watcher: ReplyWatcher | None = None
    reply: Reply = field(default_factory=Reply)
    restored: bool = False  # a saved file was put in its slot
    unprimed: int | None = None  # tokens that were cached before Milepost primed the slot
    broken: bool = False  # the backend did not see it through
    outlives_client: bool = False  # it is a resumable stream, which the engine runs to its end
    noted: bool = False  # its response's id has been recorded
    diagnosis: Diagnosis | None = None


@dataclass(slots=True, eq=False)
class Exchange:
    request: web.BaseRequest
    id: str
    arrived: float
    route: Route | None = None
    tenant: Tenant | None = None
    dialect: Dialect | None = None  # for routed requests
    body: bytes = b""
    fields: Mapping[str, Any] = field(default_factory=dict)
    pool: Pool | None = None
    identity: Identity | None = None
    demand: Demand = field(default_factory=Demand)
    response_id: str | None = None  # of a stored response that it needs
    attempt: Attempt | None = None  # the latest
    tried: list[str] = field(default_factory=list)
    avoided: tuple[str, ...] = ()  # backends that it goes to only if there is no other
    ending: Refusal | None = None  # set to have the next sweep of the traffic end it
    spoilt: tuple[str, ...] = ()  # saved files that could not be restored for it
    response: web.StreamResponse | None = None  # set once its headers have gone out
    events: EventStream | None = None  # set while Milepost may add events of its own to the answer
    early: bool = False  # Milepost sent the headers itself, with a heartbeat
    status: int = CLIENT_LEFT
    error: str | None = None

    @property
    def tenant_name(self) -> str:
        """Empty without a tenant, as for whoever uses --api-key."""
        return self.tenant.name if self.tenant else ""

    @property
    def client(self) -> Hashable:
        """Whom the queue is fair to."""
        headers = self.request.headers
        return hash((self.request.remote, headers.get("Authorization"), headers.get("x-api-key")))
