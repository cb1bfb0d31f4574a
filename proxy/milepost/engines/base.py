"""What Milepost needs from each kind of engine, with the answers that suit a plain OpenAI server."""

import dataclasses
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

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
from milepost.engines.slot_probe import SlotProbe

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat

Card = Mapping[str, Any]  # one item of `GET /v1/models`
Fields = Mapping[str, Any]  # of a request's body


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """What the latest probe found."""

    cards: Sequence[Card] = ()
    n_slots: int | None = None
    context: int | None = None
    model: str = ""  # changes when the weights or the way that they are cached do
    instance: str = ""  # changes when the process does, where the engine shows that
    served: int = 0  # requests since it started, where that is the only sign of a restart
    parts: tuple[str, ...] = ()  # its separate caches, if it has several. Each is then a backend, with `settings.part`
    unloaded: frozenset[str] = frozenset()  # the parts that are models which a request would first have to load
    max_loaded: int = 0  # of those models, how many it holds at once; 0 for no limit
    asleep: bool = False
    unused: bool | None = None  # this probe found that it has cached nothing yet; None if the engine cannot show that
    hides_settings: bool = False  # it looks like a known engine, which may want a key
    props: Mapping[str, Any] = field(default_factory=dict)  # how it renders and tokenises; see `EngineRoutes`
    paths: frozenset[str] | None = None  # the routed paths that it has, if known
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names for its models, besides those on the cards
    reports_reuse: bool = True  # otherwise reuse is inferred from timing
    load: Load | None = None
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # to load each model that is not in memory
    listings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # its answers on `Routes.listings`


@dataclass(frozen=True, slots=True)
class Activity:
    """What an engine says that it is doing, while the requests on it are silent."""

    working: bool | None = None  # None if it does not say, or cannot be believed when it says no
    counters: Hashable = None  # these change as the work advances, where the engine shows any
    generating: bool = False  # none of its requests is in prefill, so the counters should move within moments


@dataclass(frozen=True, slots=True)
class Prefilled:
    """What an engine reports of a prefill that Milepost asked for."""

    cached: int  # tokens
    seconds: float


@dataclass(frozen=True, slots=True)
class NoOptions:
    """The options of an engine that has none."""


class CacheUse(Enum):
    """What a route does with the engine's cache, and so what it takes to keep tenants apart on it."""

    NONE = auto()  # it neither reuses nor leaves anything
    SALTED = auto()  # it keeps to the part that `salt_fields` name
    SHARED = auto()  # it may reuse what any other such request has left


class NotReady(Exception):
    """The server answers, with a status that says that it cannot serve."""


class Engine:
    """One backend's server. A subclass needs `name`, `recognises` and `mirror`; the rest is optional.

    Methods that call the server may raise one of the client's NETWORK_ERRORS.
    """

    name: ClassVar[str]
    options_type: ClassVar[Any] = NoOptions  # a dataclass of `setting`s: its keys in a [[backend]] table
    launcher: ClassVar[type[Launcher] | None] = None  # its command line, if `milepost run` can start it
    routes = Routes()
    always_answers = False  # it serves HTTP apart from its computing, so no prefill keeps it from answering a probe
    reserves_output = False  # it refuses a request whose prompt and limit on output together exceed its context
    salts = False  # it keeps tenants apart by `salt_fields`, on `Routes.salted`
    isolates_slots: bool | None = False  # tenants can take turns in its slots; None until its process is tested
    resumable_streams = False
    prefills_tokens = False  # it has `prefill_tokens`, and a `driver`
    swaps_models = False  # it is a server whose parts are models that it loads and unloads, or one of those parts
    takes_any_name = False  # it ignores a request's `model`

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        self.settings = settings
        self.client = client
        self.info = BackendInfo()
        self.counts_reuse: bool | None = None  # as its answers have shown; None until one has
        own = {each.name for each in dataclasses.fields(self.options_type)}
        self.options = self.options_type(**{name: given for name, given in settings.options.items() if name in own})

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
        """Ask the server about itself, without disturbing it or keeping it awake. None if it is another engine."""
        return BackendInfo(cards, self.settings.slots)

    def describe_part(self, server: "Engine") -> BackendInfo:
        """Describe `settings.part`, from what the latest probe of its whole server found."""
        return dataclasses.replace(server.info, parts=())

    async def examine(self) -> None:
        """Find out now what traffic would show in time, so that `advice` can say it. Only the doctor asks."""

    async def activity(self) -> Activity:
        """Ask whether it is working. That may wake it, so only one that has a request is asked."""
        load = self.info.load
        return Activity(working=True) if load and load.running + load.waiting else Activity()

    def activity_when_mute(self) -> Activity:
        """Say what it means that `activity` got no answer."""
        return Activity()

    async def load_model(self, part: str, *, insist: bool) -> None:
        """Load a model as a request would, or raise ProxyError. `insist` overrides a setting against loading."""
        raise NotImplementedError

    async def may_take(self, name: str, path: str) -> bool:
        """Tell whether a request for a model that it does not list is worth sending to it."""
        return self.takes_any_name

    async def maintain(self) -> None:
        """Do whatever is due between probes."""

    async def close(self) -> None:
        """Let go of the server, which has left the fleet."""

    def abilities(self) -> list[str]:
        """Name what the admin API should say that it can do, besides what `BackendInfo` shows."""
        return ["cache_salt"] if self.salts else []

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Name the flags that would help. `uncounted` says that its answers have lacked a count of reuse."""
        yield from ()

    # Requests

    def mirror(self, max_entries: int) -> Mirror:
        raise NotImplementedError

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Give what its mirror must know of a client's own fields, as plain values with no text. They are shared."""
        return {}

    @property
    def follows_events(self) -> bool:
        """Tell whether its KV events are arriving, so that prompts' token ids are worth asking for."""
        return False

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        """Give the tokens of a request as the client sent it, if the engine hides its template but has a route."""
        return None

    async def note_tokens(self, request: RoutingRequest, ids: "array[int]") -> None:
        """Take the tokens of a request that it has just prefilled."""

    def part_headers(self) -> Mapping[str, str]:
        """Give the headers that send a request to `settings.part`, unless the client has sent its own."""
        return {}

    def is_named(self, headers: Mapping[str, str], fields: Fields) -> bool:
        """Tell whether a client has itself asked for `settings.part`."""
        return False

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Give the fields to add to a request, whose own are `fields`. Not called with `--steer off`."""
        return {}

    def cache_use(self, path: str) -> CacheUse:
        if path in TOKENS_ONLY or path in self.routes.uncached:
            return CacheUse.NONE
        return CacheUse.SALTED if path in self.routes.salted else CacheUse.SHARED

    def salt_fields(self, fields: Fields, tenant_key: str) -> Fields:
        """Give the fields that put a request in its tenant's own part of the cache."""
        return {}

    async def may_isolate_slots(self) -> bool:
        """Tell whether `test_isolation` is worth a slot. If not, `isolates_slots` is settled. Raises StepFailed."""
        return False

    async def test_isolation(self, slot: int) -> None:
        """Settle `isolates_slots`, by a test that overwrites this slot. Raises StepFailed."""
        raise NotImplementedError

    def slot_fields(self, fields: Fields, slot: int, *, reuses: bool) -> Fields:
        """Return the fields that send a request to one slot, whatever its own say. Needs `isolates_slots`."""
        raise NotImplementedError

    def primer(self, fields: Fields, dialect: str) -> Fields | None:
        """Give a start of the request that is worth a checkpoint of its own, for the store."""
        return None

    async def prime(self, fields: Fields, slot: int | None) -> Callable[[bytes], bytes] | None:
        """Prefill the primer, and give a function that takes it out of the answer's cached tokens again."""
        return None

    async def prefill_tokens(self, slot: int, ids: Sequence[int]) -> Prefilled:
        """Leave exactly these tokens in a slot, resuming from what it holds. Raises StepFailed."""
        raise NotImplementedError

    async def prefill_cuts(
        self, slot: int, ids: Sequence[int], lengths: Sequence[int]
    ) -> Callable[[bytes], bytes] | None:
        """Prefill these starts of a prompt, and return a function that takes them out of the answer's cached tokens."""
        return None

    # Slot files

    def driver(self, fields: Fields | None = None, dialect: str = "") -> SlotDriver | None:
        """Give the way to work its slots, on behalf of a request if there is one. Its mirror is then a `SlotMirror`."""
        return None

    def slot_probe(self) -> SlotProbe | None:
        """Return new trials of its slot files. An engine that needs none has `probe_capabilities` instead."""
        return None

    async def probe_capabilities(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Find out what its files can do, and which of `groups` it belongs to, if not a new one. Raises StepFailed."""
        raise NotImplementedError

    @classmethod
    def file_format(cls) -> "FileFormat":
        """Return the layout of its slot files. An engine whose launcher `can_lend_memory` needs this."""
        raise NotImplementedError

    def thin_file(self, path: Path, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a slot file, or give None to leave it whole. It blocks, and may raise OSError."""
        return None


def owned_by(cards: Sequence[Card], owner: str) -> bool:
    return any(card.get("owned_by") == owner for card in cards)


def whole_number(holder: Any, *path: str) -> int | None:
    """Read a count from nested objects of an engine's answer, which may have any shape."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if type(holder) is int and 0 <= holder < 2**63 else None
