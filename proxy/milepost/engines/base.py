"""What Milepost needs from each kind of engine, with defaults that suit a plain OpenAI server."""

import dataclasses
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from milepost.config import BackendSettings
from milepost.core.backend_state import Load
from milepost.core.errors import Advice
from milepost.core.plan import Thinned
from milepost.core.prompt import Prompt
from milepost.core.protocols import Keep, Mirror, SlotDriver
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import CompatGroup, Probed
from milepost.engines.client import BackendClient
from milepost.engines.launch import Launcher
from milepost.engines.routes import TOKENS_ONLY, Routes
from milepost.engines.slots.probe import SlotProbe

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat

Card = Mapping[str, Any]  # one item of `GET /v1/models`
Fields = Mapping[str, Any]  # of a request's body


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """What the latest probe of a backend found.

    Attributes:
        cards: Its models.
        n_slots: How many requests it runs at once, if it has slots.
        context: The most tokens in a request, if known.
        model: Changes when the weights do, or the way that they are cached.
        instance: Changes when the process does, where the engine shows that.
        served: Requests since it started, where that is the only sign of a restart.
        parts: Its separate caches, if it has several. Each is then a backend, with `settings.part`.
        unloaded: The parts that are models which a request would first have to load.
        max_loaded: How many of its models it holds at once, or 0 for no limit.
        asleep: It has let go of its model until the next request.
        unused: This probe found that it has cached nothing yet. None if it cannot show that.
        hides_settings: It looks like a known engine, which may want a key.
        props: How it renders and tokenises; see `EngineRoutes`.
        paths: The routed paths that it has, if known.
        aliases: Other names for its models, besides those on the cards.
        reports_reuse: Its answers count cached tokens. Otherwise reuse is inferred from timing.
        load: Its own report of how busy it is.
        load_seconds: The time to load each model that is not in memory.
        listings: Its answers on `Routes.listings`.
    """

    cards: Sequence[Card] = ()
    n_slots: int | None = None
    context: int | None = None
    model: str = ""
    instance: str = ""
    served: int = 0
    parts: tuple[str, ...] = ()
    unloaded: frozenset[str] = frozenset()
    max_loaded: int = 0
    asleep: bool = False
    unused: bool | None = None
    hides_settings: bool = False
    props: Mapping[str, Any] = field(default_factory=dict)
    paths: frozenset[str] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    reports_reuse: bool = True
    load: Load | None = None
    load_seconds: Mapping[str, float] = field(default_factory=dict)
    listings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class BusySlot:
    """How far a slot has got with its request."""

    index: int
    cached: int  # tokens of the prompt that it reused
    position: int  # up to which the prompt is done; 0 until its prefill has begun
    generating: bool


@dataclass(frozen=True, slots=True)
class Activity:
    """What an engine says that it is doing, while the requests on it are silent."""

    working: bool | None = None  # None if it does not say, or cannot be believed when it says no
    counters: Hashable = None  # these change as the work advances, where the engine shows any
    generating: bool = False  # no request is in prefill, so the counters should move in moments
    slots: tuple[BusySlot, ...] = ()  # where the engine shows them


@dataclass(frozen=True, slots=True)
class Prefilled:
    """What an engine reports of a prefill that Milepost asked for."""

    cached: int  # tokens
    seconds: float


@dataclass(frozen=True, slots=True)
class NoOptions:
    """The options of an engine that has none."""


class CacheUse(Enum):
    """What a route does with the engine's cache, and so what it takes to keep tenants apart."""

    NONE = auto()  # it neither reuses nor leaves anything
    SALTED = auto()  # it keeps to the part that `salt_fields` name
    SHARED = auto()  # it may reuse what any other such request has left


class ModelUse(Enum):
    """What a request does with its model, on a server that loads models on demand."""

    RUNS = auto()  # it runs the model, and disturbs no other
    NONE = auto()  # it needs no process of this backend's, so a part leaves it to its server
    LOADS = auto()  # it may load the model, and so evict others
    UNLOADS = auto()


class LoadWish(NamedTuple):
    """The request for which a model is to be loaded."""

    path: str
    fields: Fields
    autoload: str | None  # its query parameter, by which it may forbid a load or insist on one


class NotReady(Exception):
    """The server answers, with a status that says that it cannot serve."""


class Engine:
    """One backend's server. A subclass needs only `name`, `recognises` and `mirror`.

    Methods that call the server may raise one of the client's NETWORK_ERRORS.

    Attributes:
        name: The engine's name in settings and reports.
        options_type: A dataclass of `setting`s, which are its keys in a [[backend]] table.
        launcher: Its command line, if `milepost run` can start it.
        routes: What clients may ask of it.
        always_answers: It serves HTTP apart from its computing, so it answers a probe even during
            a prefill.
        reserves_output: It refuses a request whose prompt and limit on output together exceed its
            context.
        salts: It keeps tenants apart by `salt_fields`, on `Routes.salted`.
        isolates_slots: Tenants can take turns in its slots. None until its process is tested.
        has_own_cache: No other backend's requests reach its cache, so a tenant can be given that.
        resumable_streams: A stream can go on after its client has left, and be read again.
        prefills_tokens: It has `prefill_tokens`, and a `driver`.
        swaps_models: It is a server whose parts are models that it loads and unloads, or one of
            those parts.
        serves_the_rest: It serves, itself, every name that is not one of its parts.
        takes_any_name: It ignores a request's `model`.
        counts_if_asked: Its streams of chat and completions have usage only with `include_usage`.
    """

    name: ClassVar[str]
    options_type: ClassVar[Any] = NoOptions
    launcher: ClassVar[type[Launcher] | None] = None
    routes = Routes()
    always_answers = False
    reserves_output = False
    salts = False
    isolates_slots: bool | None = False
    has_own_cache = True
    resumable_streams = False
    prefills_tokens = False
    swaps_models = False
    serves_the_rest = False
    takes_any_name = False
    counts_if_asked = False

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        self.settings = settings
        self.client = client
        self.info = BackendInfo()
        self.counts_reuse: bool | None = None  # as its answers have shown; None until one has
        self.options = self.options_type(**self._own_settings())

    def _own_settings(self) -> dict[str, Any]:
        """Return the options that the user has set for the backend, and that this engine has."""
        own = {option.name for option in dataclasses.fields(self.options_type)}
        return {name: value for name, value in self.settings.options.items() if name in own}

    # Finding and watching the server

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether `GET /v1/models` looks like this engine's."""
        raise NotImplementedError

    async def check_health(self) -> None:
        """Raise NotReady if the server says that it cannot serve. One without the route passes."""
        status = (await self.client.call("/health")).status
        if status >= 500 and status != 501:
            raise NotReady(f"/health gave {status}")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Ask the server about itself, or return None if it turns out to be another engine.

        This must neither disturb the server nor keep it awake.
        """
        return BackendInfo(cards, self.settings.slots)

    def describe_part(self, server: "Engine") -> BackendInfo:
        """Describe `settings.part`, from what the latest probe of its whole server found."""
        return dataclasses.replace(server.info, parts=())

    def engine_for_part(self, settings: BackendSettings, client: BackendClient) -> "Engine | None":
        """Return the engine of one of the server's parts, or None to leave that to detection."""
        return None

    async def examine(self) -> None:
        """Find out now what traffic would show in time, for `advice`. Only the doctor asks."""

    async def activity(self) -> Activity:
        """Ask whether the server is working. That may wake it, so an idle one is never asked."""
        load = self.info.load
        if load and load.running + load.waiting:
            return Activity(working=True)
        return Activity()

    def activity_when_mute(self) -> Activity:
        """Return what it means that `activity` got no answer."""
        return Activity()

    async def load_model(self, part: str, wish: LoadWish) -> None:
        """Load a model as a request would, or raise ProxyError."""
        raise NotImplementedError

    def is_loaded_for(self, wish: LoadWish) -> bool:
        """Tell whether a loaded model's process suits a request, which might have it restarted."""
        return True

    def model_use(self, path: str, fields: Fields) -> ModelUse:
        """Return what a request on this path does with its model."""
        return ModelUse.RUNS

    async def may_take(self, name: str, path: str) -> bool:
        """Tell whether to send the server a request for a model that it does not list."""
        return self.takes_any_name

    async def maintain(self) -> None:
        """Do whatever is due between probes."""

    async def close(self) -> None:
        """Let go of the server, which has left the fleet."""

    def abilities(self) -> list[str]:
        """Name what the server can do, for the admin API, besides what `BackendInfo` shows."""
        if self.salts:
            return ["cache_salt"]
        return []

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Name the flags that would help. With `uncounted`, answers have had no count of reuse."""
        yield from ()

    def miss_fixes(self, kind: str, *, has_ram_tier: bool) -> Iterator[str]:
        """Yield a sentence for each of its flags that would help against a kind of cache miss."""
        yield from ()

    def state_flags(self) -> Mapping[str, int]:
        """Return the known flags that a saved state depends on, each with a hash of its value."""
        return {}

    # Requests

    def mirror(self, max_entries: int) -> Mirror:
        """Return a new, empty mirror of the server's cache."""
        raise NotImplementedError

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return what the mirror must know of a client's own fields.

        Replicas share the result, so it must be plain values, with none of the request's text.
        """
        return {}

    @property
    def follows_events(self) -> bool:
        """Tell whether KV events are arriving, so that prompts' token ids are worth asking for."""
        return False

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        """Return a request's tokens, if the engine hides its template but has a route for this."""
        return None

    async def note_tokens(self, request: RoutingRequest, ids: "array[int]") -> None:
        """Take the tokens of a request that the server has just prefilled."""

    def streams_client(self) -> BackendClient | None:
        """Return the client by which to find the backend's resumable streams, if it has any."""
        if self.resumable_streams and not self.settings.part:
            return self.client
        return None

    def part_headers(self) -> Mapping[str, str]:
        """Return the headers that send a request to `settings.part`. A client's own ones win."""
        return {}

    def is_rank_for(self, headers: Mapping[str, str], fields: Fields) -> bool:
        """Tell whether a client has itself asked for `settings.part`."""
        return False

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Return the fields to add to a request's own `fields`. Not called with `--steer off`."""
        return {}

    def primer(self, fields: Fields, dialect: str) -> Fields | None:
        """Return a start of the request that is worth a checkpoint of its own, for the store."""
        return None

    async def prime(self, fields: Fields, slot: int | None) -> Callable[[bytes], bytes] | None:
        """Prefill the primer. Return a function that takes it out of the answer's cached tokens."""
        return None

    async def prefill_tokens(self, slot: int, ids: Sequence[int]) -> Prefilled:
        """Leave exactly these tokens in a slot, resuming from what it holds. Raises StepFailed."""
        raise NotImplementedError

    async def prefill_cuts(
        self,
        slot: int,
        ids: Sequence[int],
        lengths: Sequence[int],
    ) -> Callable[[bytes], bytes] | None:
        """Prefill these starts of a prompt, and return a correction as `prime` does."""
        return None

    # Tenants

    def cache_use(self, path: str) -> CacheUse:
        """Return what a request on this path does with the server's cache."""
        if path in TOKENS_ONLY or path in self.routes.uncached:
            return CacheUse.NONE
        if path in self.routes.salted:
            return CacheUse.SALTED
        return CacheUse.SHARED

    def salt_fields(self, fields: Fields, tenant_key: str) -> Fields:
        """Return the fields that put a request in its tenant's own part of the cache."""
        return {}

    async def may_isolate_slots(self) -> bool:
        """Tell whether `test_isolation` is worth a slot. Raises StepFailed.

        If it is not, this settles `isolates_slots`.
        """
        return False

    async def test_isolation(self, slot: int) -> None:
        """Settle `isolates_slots`, by a test that overwrites this slot. Raises StepFailed."""
        raise NotImplementedError

    def slot_fields(self, fields: Fields, slot: int, *, reuses: bool) -> Fields:
        """Return the fields that force a request into one slot. Needs `isolates_slots`."""
        raise NotImplementedError

    # Slot files

    def driver(self, fields: Fields | None = None, dialect: str = "") -> SlotDriver | None:
        """Return the way to work the server's slots, on behalf of a request if there is one.

        The mirror of an engine that has a driver is a `SlotMirror`.
        """
        return None

    def slot_probe(self) -> SlotProbe | None:
        """Return new trials of the slot files, or None if `probe_capabilities` needs none."""
        return None

    async def probe_capabilities(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Find out what the slot files can do, and their group: one of `groups`, or a new one.

        Raises StepFailed.
        """
        raise NotImplementedError

    @classmethod
    def file_format(cls) -> "FileFormat":
        """Return the layout of the slot files. It is needed if the launcher `can_lend_memory`."""
        raise NotImplementedError

    def thin_file(self, path: Path, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a slot file, or return None to leave it whole.

        It blocks, and may raise OSError.
        """
        return None


def owned_by(cards: Sequence[Card], owner: str) -> bool:
    """Tell whether any card names this owner, which is how most engines name themselves."""
    return any(card.get("owned_by") == owner for card in cards)


def whole_number(holder: Any, *path: str) -> int | None:
    """Return the count at a path of nested objects, or None. An answer may have any shape."""
    for name in path:
        if not isinstance(holder, dict):
            return None
        holder = holder.get(name)
    if type(holder) is int and 0 <= holder < 2**63:
        return holder
    return None
