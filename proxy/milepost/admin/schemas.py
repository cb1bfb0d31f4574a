"""What the admin API takes and returns.

The docstring of a class here is published, as its description in the OpenAPI document. Notes that
are only for readers of the code are therefore comments.
"""

# ruff: noqa: D101

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from milepost.core.request import WaitReason
from milepost.core.retention import Pressure
from milepost.insight.causes import Cause, Pattern

T = TypeVar("T")

MAX_PIN_SECONDS = 100 * 365 * 86_400
SEARCH_HELP = (
    "Words that must all be found, in any case: each at the start of the chain's id, or within the "
    "name of its client, model, tenant or backend, or the id or cause of one of its recent "
    "requests."
)
Lifetime = Annotated[
    float, Meta(gt=0, le=MAX_PIN_SECONDS, description="Seconds; without it the pin does not end.")
]


# The query of a route that returns a `Page`.
class Paging(Struct):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0


# The query of /admin/requests.
class RequestFilter(Paging):
    misses: Annotated[bool, Meta(description="Leave out the hits.")] = False
    reread: Annotated[bool, Meta(description="Leave out the new conversations too.")] = False
    chain: Annotated[str, Meta(description="Only the requests of the chain with this id.")] = ""
    slowest: Annotated[bool, Meta(description="The longest time to a first token first.")] = False


# The query of /admin/chains.
class ChainFilter(Paging):
    search: Annotated[str, Meta(max_length=256, description=SEARCH_HELP)] = ""
    pinned: Annotated[bool, Meta(description="Only the pinned ones.")] = False


# The query of /admin/explain.
class PromptQuery(Struct):
    path: Annotated[str, Meta(description="The route that the body is meant for.")] = (
        "/v1/chat/completions"
    )
    tenant: str = ""


# The query of /admin/warm. A `ttl` implies `pin`.
class WarmQuery(PromptQuery):
    pin: bool = False
    ttl: Lifetime | None = None


class Page(Struct, Generic[T]):
    """`next` is the offset of the following page."""

    items: list[T]
    total: int
    next: int | None


# Why a call was refused.
class Problem(Struct):
    message: str
    code: str


# The body of every error.
class Failure(Struct):
    error: Problem


class NewBackend(Struct):
    """A `[[backend]]` table of the config file. Its other keys may be given too."""

    url: str
    name: str = ""
    engine: str = "auto"
    key: str = ""


# The body of /admin/backends/{name}/pressure.
class PressureLevel(Struct, forbid_unknown_fields=True):
    level: Pressure


# The body of /admin/chains/{id}/pin, which may be left out.
class PinRequest(Struct, forbid_unknown_fields=True):
    ttl: Lifetime | None = None


# How much a call has dropped from the store.
class Dropped(Struct):
    dropped: int


class BackendView(Struct):
    """`others` are requests that did not come through Milepost. Rates are tokens a second."""

    name: str
    url: str
    state: Literal["unknown", "up", "busy", "loading", "unloaded", "down", "draining", "drained"]
    engine: str | None
    models: list[str]
    abilities: list[str]
    slots: int | None
    context: int | None
    in_flight: int
    others: int
    conversations: int
    prefill_rate: float | None
    reply_seconds: float | None


class Holder(Struct):
    """An engine's own copy of a chain."""

    backend: str
    tokens: int
    checkpoints: list[int]


class SavedCheckpoint(Struct):
    """A file, and the backends that can restore it. A shared one serves other chains too."""

    position: int
    bytes: int
    backends: list[str]
    shared: bool


class Chain(Struct):
    """A conversation. Positions count tokens, and times are Unix seconds.

    `backend` served its last turn. `turns` counts all its requests, and `requests` those that
    `/admin/requests` still lists. `tokens` is its length as it is cached or saved, and
    `prompt_tokens` that of its latest prompt. A `side` one is a title, a summary or the like.
    """

    id: str
    tokens: int
    root: int
    checkpoints: list[int]
    holders: list[Holder]
    saved: list[SavedCheckpoint]
    bytes: int
    last_used: float
    pinned: bool
    pinned_until: float | None
    backend: str | None
    model: str | None
    tenant: str | None
    requests: int
    client: str | None = None
    started: float | None = None
    turns: int = 0
    prompt_tokens: int = 0
    side: bool = False


class RequestView(Struct):
    """A null `cause` is a hit.

    With no count from the engine, `actual_reuse` is null and the prediction is judged.
    """

    id: str
    at: float
    backend: str
    model: str
    route: str
    tenant: str | None
    chain: str
    prompt_tokens: int
    predicted_reuse: int
    actual_reuse: int | None
    inferred: bool
    first_token_seconds: float | None
    steps: list[str]
    cause: Cause | None
    part: str | None
    pattern: Pattern | None
    evicted_by: str | None
    tokens_lost: int
    tokens_saved: int
    seconds_saved: float
    client: str | None
    explanation: str | None
    fix: str | None


class WaitingView(Struct):
    """A request that waits in Milepost.

    One without a prompt, such as an embedding, has only the first three fields. The reason
    `backend` means that none can serve it now, and its `backend` is then empty.
    """

    backend: str
    reason: WaitReason | Literal["backend"]
    seconds: float
    id: str | None = None
    client: str | None = None
    chain: str | None = None
    model: str | None = None
    tenant: str | None = None
    user: str | None = None
    prompt_tokens: int | None = None


class RunningView(Struct):
    """A request that a backend is working on. `seconds` count from its arrival.

    In the phase `prefilling`, `progress` is the share of its new tokens that are done, and
    `seconds_left` the time to its first token. Either is null if it is unknown. They are `measured`
    if the engine reports its progress, and otherwise come from its usual speed. The phase is
    `running` where Milepost cannot tell prefilling from writing.
    """

    id: str
    backend: str
    phase: Literal["preparing", "prefilling", "writing", "running", "stuck"]
    seconds: float
    steps: list[str]
    client: str | None = None
    chain: str | None = None
    model: str | None = None
    tenant: str | None = None
    user: str | None = None
    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    progress: float | None = None
    seconds_left: float | None = None
    measured: bool = False


class FailureView(Struct):
    """A request that got an error, or whose answer broke off. `code` is that of the error."""

    id: str
    at: float
    path: str
    status: int
    code: str
    client: str | None
    backend: str | None
    explanation: str


# Something that costs reuse or keeps requests from being served, with what to do about it.
class FindingView(Struct):
    kind: str
    title: str
    fix: str
    backend: str | None = None
    count: int = 0
    tokens_lost: int = 0
    request: str | None = None
    client: str | None = None


# One point of the timeline in `Stats`.
class Period(Struct):
    at: int
    requests: int
    reuse: float | None
    first_token_seconds: float | None


class Spared(Struct):
    """Milepost's gain over so many `requests`, of which the first ended at `since`."""

    seconds: float
    tokens: int
    requests: int
    since: float | None


class Stats(Struct):
    """`reuse` and `prediction_error` are shares of the prompt tokens for which an engine gave a count.

    `tokens_reused` is all that the engines did not prefill. `tokens_saved` is Milepost's own gain:
    an estimate of how much more a direct connection would have prefilled. It is negative if
    Milepost did worse. `seconds_saved` is the waiting for first tokens that it spared, net of its
    own saves and restores. These count from the start, and `total` over restarts too.

    `outage` says why no backend can serve, if none can.
    """  # noqa: E501 - the first sentence is published, and does not fit

    version: str
    state: str
    replicas: int
    steer: str
    now: float
    requests: int
    running: int
    waiting: int
    failed: int
    outage: str | None
    prompt_tokens: int
    tokens_reused: int
    seconds_reused: float
    tokens_saved: int
    seconds_saved: float
    total: Spared
    reuse: float | None
    prediction_error: float | None
    store_bytes: int | None
    store_budget: int | None
    misses: dict[str, int]
    findings: list[FindingView]
    timeline: list[Period]


class Price(Struct):
    """In seconds."""

    total: float
    wait: float
    read: float
    displaced: float
    crowding: float
    files: float


# The best way to serve a request on one backend.
class Candidate(Struct):
    backend: str
    reuse: int
    ready: bool
    load: int
    cost: Price


# The answer of /admin/explain. `choice` is the backend that the request would go to.
class Explanation(Struct):
    model: str
    chain: str
    prompt_tokens: int
    exact: bool
    choice: str
    steps: list[str]
    backends: list[Candidate]


# The answer of /admin/warm.
class Warmed(Struct):
    request: str
    chain: str
    backend: str
    prompt_tokens: int
    pinned: bool
