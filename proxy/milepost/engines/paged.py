"""What vLLM and SGLang have in common: a paged cache, salts, data-parallel ranks and KV events."""

import asyncio
import hmac
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from milepost.config.kinds import BOOLEAN, integer
from milepost.config.option import setting
from milepost.core.backend_state import Load
from milepost.core.errors import Advice
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import RoutingRequest
from milepost.engines.base import BackendInfo, CacheUse, Card, Engine, Fields, whole_number
from milepost.engines.client import Answer
from milepost.engines.kv_events.blocks import block_origin
from milepost.engines.kv_events.feed import EventFeed, EventLog, EventSource
from milepost.engines.kv_events.mirror import BLOCK_ORIGIN, EventMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost_tokenizers.steps import sliced

PUBLISHER_TIMEOUT = 2.0  # seconds for which the doctor waits for a publisher of KV events
POLL_SECONDS = 0.02
MAX_PORT = 65535
RANK_HEADER = "X-data-parallel-rank"
NO_ROUTE_STATUSES = (403, 404, 405, 501)
WHEN_EVENTS_PAY = (
    "Events are worth having only with --tokenizer hf:NAME_OR_PATH, where conversations also reach "
    "the engines by another router or client. Otherwise set kv-events = false in its table."
)


@dataclass(frozen=True, slots=True)
class PagedOptions:
    """The first two are needed only if the server does not say."""

    block_size: int = setting(16, integer(1), "Tokens in a block.")
    cache_tokens: int | None = setting(
        None,
        integer(1),
        "The cache's capacity in tokens.",
        unset="unknown",
    )
    offloads: bool = setting(
        False,
        BOOLEAN,
        "Whether the cache has [a tier behind it](engines.md#the-engines-own-disk-tiers) that the "
        "server does not show, as with LMCache on vLLM.",
    )
    kv_events: bool = setting(
        True,
        BOOLEAN,
        "Whether to follow KV events where the server publishes them.",
    )
    kv_events_port: int | None = setting(
        None,
        integer(1, MAX_PORT),
        "The publisher's port on the backend's host, for an older release or a mapped port.",
        unset="as it reports",
    )
    kv_events_replay_port: int | None = setting(
        None,
        integer(1, MAX_PORT),
        "The replay port that goes with it.",
    )


class Rank(NamedTuple):
    """One data-parallel rank, which has a cache and a queue of its own."""

    load: Load
    events: EventSource | None = None  # as it is advertised
    progress: Hashable = None  # changes at each step of its scheduler, if the server shows that


class PagedEngine(Engine):
    """A server with a paged cache. If it has several ranks, each is a part, and so a backend.

    A subclass's `describe` sets `block`, `capacity`, `offloads` and `ranks`.
    """

    options_type = PagedOptions
    options: PagedOptions
    always_answers = True
    reserves_output = True
    salts = True
    counts_if_asked = True
    count_flag: ClassVar[str]  # the flag that makes it report reuse
    events_advice: ClassVar[str]  # how to make it publish KV events safely
    disk_advice: ClassVar[str]  # how to give it a tier on disk
    larger_cache: ClassVar[str]  # how to give it one
    # Whether its events cover recurrent and sliding-window layers, and not only attention blocks.
    events_show_states: ClassVar[bool]

    block: int | None = None  # tokens
    capacity: int | None = None  # tokens; 0 if its prefix cache is off
    offloads = False  # it shows a tier in RAM or on disk, which keeps what its cache evicts
    ranks: Mapping[str, Rank] = {}  # by the number with which a request names each
    feed: EventFeed | None = None

    _is_examined = False  # by the doctor, whose advice may be more than a standing finding's
    _examined_feed_advice: Advice | None = None  # what the doctor found wrong with its events
    _tokenize_refusal: int | None = None  # the status, if /tokenize refused the latest call

    @property
    def has_lower_tier(self) -> bool:
        """Tell whether what its cache evicts is loaded again, and not prefilled."""
        return self.offloads or self.options.offloads

    # Ranks

    @property
    def parts(self) -> tuple[str, ...]:
        """Return the names of its ranks, or nothing if it has only one."""
        if len(self.ranks) > 1:
            return tuple(self.ranks)
        return ()

    @property
    def load(self) -> Load:
        """Return the running and waiting requests of all its ranks together."""
        running = sum(rank.load.running for rank in self.ranks.values())
        waiting = sum(rank.load.waiting for rank in self.ranks.values())
        return Load(running, waiting)

    def describe_part(self, server: Engine) -> BackendInfo:
        """Describe one rank, from what the latest probe of its whole server found."""
        assert isinstance(server, PagedEngine)
        self.block = server.block
        self.capacity = server.capacity
        self.offloads = server.offloads
        own_name = self.settings.part
        self.ranks = {name: rank for name, rank in server.ranks.items() if name == own_name}
        return replace(server.info, parts=(), load=self.load)

    def part_headers(self) -> Mapping[str, str]:
        """Return the header that sends a request to this rank."""
        if not self.settings.part:
            return {}
        return {RANK_HEADER: self.settings.part}

    def is_rank_for(self, headers: Mapping[str, str], fields: Fields) -> bool:
        """Tell whether a client's own header asks for this rank."""
        if not self.settings.part:
            return False
        return headers.get(RANK_HEADER) == self.settings.part

    # KV events

    @property
    def event_source(self) -> EventSource | None:
        """Return where it, or its first rank, publishes KV events. The options override that."""
        options = self.options
        if not options.kv_events:
            return None
        if options.kv_events_port:
            first = EventSource(options.kv_events_port, options.kv_events_replay_port)
            return first.of_rank(int(self.settings.part or 0))
        return next((rank.events for rank in self.ranks.values()), None)

    @property
    def follows_events(self) -> bool:
        """Tell whether its publisher of KV events is connected."""
        return self.feed is not None and self.feed.log.connected

    async def maintain(self) -> None:
        """Start, replace or stop the feed, so that it follows the present source of events."""
        source = None
        if not self.parts:  # otherwise each part follows its own rank
            source = self.event_source
        if self.feed and self.feed.source != source:
            await self.feed.close()
            self.feed = None
        if source and self.feed is None:
            self.feed = EventFeed(self.settings, source)

    async def close(self) -> None:
        """Stop following its KV events."""
        if self.feed:
            await self.feed.close()

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        """Return a request's tokens from `/tokenize`, which takes only chats and completions."""
        if dialect not in ("chat", "completions"):
            return None
        answer = await self.client.call("/tokenize", body)
        self._tokenize_refusal = None
        if lacks_route(answer):
            self._tokenize_refusal = answer.status
        return token_ids(answer.fields.get("tokens"))

    async def note_tokens(self, request: RoutingRequest, ids: "array[int]") -> None:
        """Use a prefilled prompt's tokens to place the events whose parents were never seen."""
        origin = request.engine.get(BLOCK_ORIGIN)
        if self.feed and origin is not None:
            await sliced(self.feed.log.adopt(ids, origin))

    def _event_log(self) -> EventLog | None:
        if self.feed is None:
            return None
        return self.feed.log

    # Advice

    async def examine(self) -> None:
        """Try its publisher of KV events for a moment, so that `advice` can say if that fails."""
        self._is_examined = True
        source = self.event_source
        if source is None:
            return
        feed = EventFeed(self.settings, source)
        try:
            for _ in range(round(PUBLISHER_TIMEOUT / POLL_SECONDS)):
                await asyncio.sleep(POLL_SECONDS)
                if feed.log.connected or feed.lacks_pyzmq:
                    break
            self._examined_feed_advice = self._feed_advice(feed)
        finally:
            await feed.close()

    def abilities(self) -> list[str]:
        """Name what it can do, with `kv_events` while those arrive."""
        if self.follows_events:
            return ["kv_events", *super().abilities()]
        return super().abilities()

    def miss_fixes(self, kind: str, *, has_ram_tier: bool) -> Iterator[str]:
        """Advise a larger cache where conversations push each other out."""
        if kind == "evicted":
            yield self.larger_cache

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Yield what to change for counts of reuse, for a tier on disk, and for its KV events.

        A server that publishes no events is not told to, since most fleets gain nothing from them.
        """
        reports_reuse = self.counts_reuse
        if reports_reuse is None:
            reports_reuse = not uncounted
        if not reports_reuse:
            yield Advice("It does not report reuse", f"Start it with {self.count_flag}.")
        feed_advice = self._examined_feed_advice
        if self.feed:
            feed_advice = self._feed_advice(self.feed)
        if feed_advice:
            yield feed_advice
        could_offload = not self.has_lower_tier and self.capacity != 0
        if self._is_examined and could_offload and not self.settings.part:
            title = "It keeps no conversation on disk, so an eviction or a restart costs a prefill"
            yield Advice(title, f"{self.disk_advice} DIR then holds prompts, so keep it private.")
        if self.follows_events and self._tokenize_refusal:
            cause = f"Its /tokenize answers {self._tokenize_refusal}"
            title = f"{cause}, so KV events cannot be matched with requests"
            yield Advice(title, WHEN_EVENTS_PAY)

    def _feed_advice(self, feed: EventFeed) -> Advice | None:
        """Return why a feed has no events and what to do about it, or None if it is connected."""
        if feed.lacks_pyzmq:
            title = "Its KV events are not followed, since pyzmq is absent"
            fix = "To follow them, run pip install 'milepost[events]'."
            return Advice(title, f"{WHEN_EVENTS_PAY} {fix}")
        if feed.log.connected:
            return None
        title = f"Its KV events are not followed, since nothing listens on port {feed.source.port}"
        fix = "If the port is mapped, set kv-events-port in its [[backend]] table."
        return Advice(title, f"{WHEN_EVENTS_PAY} {fix} {self.events_advice}")

    # Requests

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror. The options supply the sizes that the server has not given.

        With a lower tier the server gives only the size of the first. The cache then counts as one
        of unknown size, for which admission holds no request.
        """
        capacity = self.capacity
        if capacity is None or (capacity and self.has_lower_tier):
            capacity = self.options.cache_tokens
        if capacity == 0:
            max_entries = 0
        return EventMirror(
            self._event_log,
            MemoryTypeEstimator.of(self.settings),
            shows_states=self.events_show_states,
            block=self.block or self.options.block_size,
            capacity=capacity,
            max_entries=max_entries,
        )

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return the key with which a request's blocks start in the index of events, if known."""
        salt = fields.get("cache_salt") or ""
        if not isinstance(salt, str):
            return {}
        if fields.get("extra_key") or fields.get("lora_path"):
            return {}  # events do not show these other ways in which SGLang sets a request apart
        return {BLOCK_ORIGIN: block_origin(self._adapter(fields.get("model")), salt)}

    def _adapter(self, model: object) -> str:
        """Return a request's model if it is a LoRA adapter, whose card has a parent, or else ""."""
        for card in self.info.cards:
            if card["id"] == model and card.get("parent"):
                return str(model)
        return ""

    def cache_use(self, path: str) -> CacheUse:
        """Return what a route does with the cache, which is nothing if that is off."""
        if self.capacity == 0:
            return CacheUse.NONE
        return super().cache_use(path)

    def salt_fields(self, fields: Fields, tenant_key: str) -> Fields:
        """Return a salt derived from the tenant's key, since a caller could name another's salt.

        The caller's own salt goes into it too, and so still divides that tenant's cache.
        """
        own_salt = str(fields.get("cache_salt") or "").encode(errors="surrogatepass")
        salt = hmac.digest(tenant_key.encode(), b"cache_salt\0" + own_salt, "sha256")
        return {"cache_salt": salt.hex()}


def context_length(cards: Sequence[Card]) -> int | None:
    """Return the longest request that a server takes, from its first model's card."""
    if not cards:
        return None
    return whole_number(cards[0], "max_model_len")


def port(value: Any) -> int | None:
    """Return the port in a number or in an address such as `tcp://*:5557`, or None."""
    text = str(value)
    if text.startswith("tcp://"):
        _, _, text = text.rpartition(":")
    number = parse_decimal(text, max_digits=len(str(MAX_PORT)))
    if number is None or not 0 < number <= MAX_PORT:
        return None
    return number


def parse_decimal(text: str, max_digits: int) -> int | None:
    """Return the number that an engine's text spells, or None if it is none or is too long."""
    if text.isdecimal() and len(text) <= max_digits:
        return int(text)
    return None


def lacks_route(answer: Answer) -> bool:
    """Tell whether an answer refuses the route itself. An unknown model also gives a 404."""
    has_api_error = isinstance(answer.body, dict) and "error" in answer.body
    if answer.status == 404 and has_api_error:
        return False
    return answer.status in NO_ROUTE_STATUSES


def token_ids(value: Any) -> "array[int] | None":
    """Return a value from an engine's answer as token ids, or None if it has another shape."""
    if not isinstance(value, list):
        return None
    try:
        return array("I", value)
    except (TypeError, OverflowError):
        return None
