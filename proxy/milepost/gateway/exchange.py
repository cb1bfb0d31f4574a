"""The records of one request: its `Exchange` with the client, and each `Attempt` on a backend.

Fields that change together have a small record of their own:

| Record | Held in | Written while |
|---|---|---|
| `Caller` | `Exchange.caller` | reading |
| `Target`, `Folding`, `Identified` | `Exchange.target`, `.folding`, `.identified` | identifying |
| `Attempts` | `Exchange.attempts` | choosing, and after each failure |
| `Outgoing` | `Attempt.outgoing` | preparing |
| `Received`, `Answer` | `Attempt.received`, `Exchange.answer` | relaying |
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiohttp import web

from milepost.config import Tenant
from milepost.core.errors import ProxyError
from milepost.core.request import Lease, RoutingRequest
from milepost.dialects import Dialect, EventStream, Reply, ReplyWatcher
from milepost.dialects.folding import Fold
from milepost.dialects.stream_usage import UsageFilter
from milepost.dialects.system_prompt import Conversation
from milepost.fleet import stalls
from milepost.fleet.crashes import Process
from milepost.fleet.pools import Backend, Fleet, Pool
from milepost.gateway.routes.classify import READS, Route
from milepost.insight.causes import Diagnosis
from milepost.prompts import Identity

CLIENT_LEFT = 499  # the status that is logged for a request whose client did not wait
SAFE_METHODS = (*READS, "OPTIONS")
MAX_FAILED_BACKENDS = 3  # for one request, which may itself be what is wrong

# Takes the tokens that Milepost primed out of the count of cached tokens, in a chunk of an answer.
Unprime = Callable[[bytes], bytes]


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
        self.unreachable = unreachable  # why no connection could be made
        self.lost = lost  # it was sent and got no answer, and may be what broke the backend
        self.answer = answer  # for the client, if no other backend takes the request


@dataclass(slots=True)
class Caller:
    """Who has sent a request."""

    tenant: Tenant | None = None
    tenant_name: str = ""  # empty without a tenant, as for whoever uses --api-key
    client: Hashable = None  # whom the queue and the buffer are fair to
    keyless: bool = False  # it was let in without the key that clients need
    user: str = ""  # empty unless a user's key, or a gateway, has named one
    by_header: bool = False  # a gateway has named the user

    @property
    def is_owner(self) -> bool:
        """Tell whether the caller has --api-key or needs no key, and acts for nobody else."""
        return not (self.tenant_name or self.user or self.keyless)

    @property
    def account(self) -> tuple[str, str]:
        """Return the tenant's name and the user's, which together say whose a request is."""
        return self.tenant_name, self.user


class Content(NamedTuple):
    """A request's body, and the fields that were parsed from it."""

    body: bytes
    fields: Mapping[str, Any]


@dataclass(slots=True)
class Target:
    """What a request asks for, besides its pool. It is found again for each attempt."""

    revision: int = 0  # the fleet's, when the pool was found
    alias_of: str | None = None  # the model that the request's name for one stands for, by --alias
    response_id: str | None = None  # of a stored response that the request needs
    owner: Backend | None = None  # the backend that stores that response


@dataclass(slots=True)
class Folding:
    """How far a request's system messages have been folded in, for its template or by a repair."""

    trial: Fold | None = None  # the fold that is being tried, since this very request was refused
    as_written: Content | None = None  # what the client sent, once any fold has been made
    # With --repair system-prompt: what to remember of the request, once its chain is known.
    conversation: Conversation | None = None


class Identified(NamedTuple):
    """A request's prompt, reduced to keys."""

    request: RoutingRequest
    identity: Identity | None  # None if the prompt could not be read, and so matches only itself


@dataclass(slots=True)
class Attempts:
    """What a request's attempts have shown so far, which decides where the next may go."""

    latest: "Attempt | None" = None
    failure: NotServed | None = None  # the latest
    # Backends, by name.
    tried: list[str] = field(default_factory=list)  # it goes back to these only after a wait
    avoided: tuple[str, ...] = ()  # it goes to these only if there is no other
    failed_on: tuple[str, ...] = ()  # it was sent to these, and got an error or no answer
    # Engines' processes.
    outlived: tuple[Process, ...] = ()  # these ended or froze while they had it
    dropped_by: tuple[Process, ...] = ()  # these broke off a call while it was being identified
    # Waits and second tries, each of which has a limit.
    failed_files: tuple[str, ...] = ()  # saved files that could not be restored for it
    orphaned_at: float | None = None  # when it found that its backends had been removed
    has_rechecked: bool = False  # it has had the backends that were down probed again
    short_since: float | None = None  # when Milepost first had no file descriptor for it


@dataclass(slots=True)
class Answer:
    """What the client has been sent."""

    response: web.StreamResponse | None = None  # set once its headers have gone out
    events: EventStream | None = None  # set while Milepost may add events of its own
    early: bool = False  # the headers went out before this backend's answer, as with a heartbeat
    status: int = CLIENT_LEFT  # for the log
    error: str | None = None  # the code of Milepost's own error, for the log

    @property
    def is_untouched(self) -> bool:
        """Tell whether another backend's answer could follow what the client has had."""
        if self.response is None:
            return True
        return self.events is not None and self.events.untouched


class Exchange:
    """One request, from its arrival to its line in the log.

    The keywords are for a request that skips the read phase, as one that is only explained does.
    """

    def __init__(
        self,
        http: web.BaseRequest,
        id: str,  # noqa: A002
        arrived: float,
        *,
        tenant: Tenant | None = None,
        tenant_name: str = "",
        path: str = "",
        dialect: Dialect | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        self.http = http
        self.id = id
        self.arrived = arrived

        # What was read.
        self.caller = Caller(tenant, tenant_name)
        self.route: Route | None = None  # None if it was refused before it had one
        self.path = path  # decoded, with no trailing slash
        self.dialect = dialect  # None unless it is routed by its prompt
        self.body = b""
        self.fields: Mapping[str, Any] = fields or {}
        self.digest = 0  # of its tenant, path and body as they came

        # What it was identified as.
        self.pool: Pool | None = None  # None if it names no model
        self.target = Target()
        self.folding = Folding()
        self.identified: Identified | None = None  # None unless it is routed by its prompt

        # How it has fared.
        self.attempts = Attempts()
        self.answer = Answer()

    @property
    def request(self) -> RoutingRequest | None:
        """Return the request as the scheduler sees it, or None if it has no prompt."""
        if self.identified is None:
            return None
        return self.identified.request

    @property
    def identity(self) -> Identity | None:
        """Return the keys of the request's prompt, or None if that has not been read."""
        if self.identified is None:
            return None
        return self.identified.identity

    @property
    def outlives_client(self) -> bool:
        """Tell whether the request was last sent as a stream that the engine runs to its end."""
        attempt = self.attempts.latest
        return attempt is not None and attempt.outlives_client

    @property
    def has_effects(self) -> bool:
        """Tell whether a backend may do more with the request than compute an answer.

        Computing ends with the connection, so only a request without effects can be sent twice.
        """
        if self.http.method in SAFE_METHODS:
            return False
        if self.pool is None or self.outlives_client:
            return True
        return bool(self.fields.get("background") or self.fields.get("conversation"))


class Outgoing(NamedTuple):
    """A request as it is sent to one backend."""

    body: bytes
    folded_body: bytes | None = None  # to be sent in its place, if the template refuses it
    unprime: Unprime | None = None  # set if Milepost has prefilled a part of the prompt first
    hides_usage: bool = False  # Milepost has asked for a stream's usage, and its client has not


UNPREPARED = Outgoing(b"")


@dataclass(slots=True)
class Received:
    """What one backend has answered so far."""

    status: int | None = None  # None until its headers have come
    streamed: bool = False
    first_byte: float | None = None  # when the first byte of its body came
    watcher: ReplyWatcher | None = None  # reads `reply` from the body, if that is in a dialect
    usage_filter: UsageFilter | None = None  # set if `Outgoing.hides_usage`
    reply: Reply = field(default_factory=Reply)
    copy: bytearray | None = None  # of the body, if it may end a tool loop; see `prefilling`
    id_is_recorded: bool = False  # the ledger knows that this backend stores the response
    broken: bool = False  # the backend did not see the request through
    failure: str | None = None  # the status in words, if that may be the backend's fault

    @property
    def ended_badly(self) -> bool:
        """Tell whether the answer broke off, or had an error inside it."""
        return self.broken or self.reply.failed


@dataclass(slots=True, eq=False)
class Attempt:
    """One stay on one backend. It is the `Watched` by which that backend's health is judged."""

    lease: Lease
    backend: Backend
    exchange: Exchange | None  # until it ends, so that no cycle keeps the body in memory
    fleet: Fleet
    process: Process
    limit: asyncio.Timeout  # brought forward to take it off a stalled backend
    begun: float  # on the backends' `LoopClock`
    heard: float | None = None  # when the latest bytes came, on the same clock
    place: int | None = None  # among its process's requests, if no other was running when it began
    stall: stalls.Stall | None = None  # for which it has left the backend
    outgoing: Outgoing = UNPREPARED
    sent: float | None = None  # None while nothing of it has reached the backend
    outlives_client: bool = False  # it is a resumable stream, which the engine runs to its end
    received: Received = field(default_factory=Received)
    diagnosis: Diagnosis | None = None  # of its hit or miss, once its lease has ended

    @property
    def elapsed(self) -> float:
        """Return the seconds since the attempt began, less Milepost's own lag."""
        return self.backend.client.clock.now - self.begun

    @property
    def max_prefill_seconds(self) -> float:
        """Return the longest that the attempt's prefill should take on a sound backend."""
        return stalls.SLOWDOWN * self.lease.candidate.cost.prefill

    @property
    def can_move(self) -> bool:
        """Tell whether the request would be sent to another backend, if this one failed it."""
        exchange = self.exchange
        if exchange is None or exchange.pool is None or exchange.has_effects:
            return False
        failed_on = {*exchange.attempts.failed_on, self.backend.name}
        if len(failed_on) >= MAX_FAILED_BACKENDS:
            return False
        tried = [*exchange.attempts.tried, self.backend.name]
        return bool(self.fleet.serving(exchange.pool, exchange.target.owner, tried))

    def wait(self, prefill_rate: float | None) -> stalls.Wait | None:
        """Return the silence that the request can explain, or None while it waits for its client.

        Nothing bounds the time for media, for an unread prompt, or for loading a model.
        """
        exchange = self.exchange
        if exchange is None:
            return None
        transport = exchange.http.transport
        if transport is None or transport.get_write_buffer_size():
            return None

        unbounded = stalls.Wait(self.begun, math.inf, plain=False)
        request = exchange.request
        if request is None or exchange.identity is None:
            return unbounded
        if request.media or self._may_be_loading(exchange.pool):
            return unbounded
        seconds = stalls.allowance(exchange.fields, request, prefill_rate)
        if self.lease.candidate.plan:
            seconds += stalls.MAX_STEP_SECONDS
        return stalls.Wait(self.begun, seconds)

    def escape(self, stall: stalls.Stall) -> None:
        """Leave a backend that is frozen, or one that is stalled if another can take over."""
        exchange = self.exchange
        if exchange is None or self.stall:
            return
        if not stall.frozen:
            is_overdue = stall.certain or self.elapsed >= self.max_prefill_seconds
            if not (is_overdue and exchange.answer.is_untouched and self.can_move):
                return
        self.stall = stall
        self.limit.reschedule(0)

    def _may_be_loading(self, pool: Pool | None) -> bool:
        """Tell whether the engine may have to wake up, or to load the pool's model."""
        info = self.backend.engine.info
        if info.asleep:
            return True
        return pool is not None and pool.model in info.load_seconds
