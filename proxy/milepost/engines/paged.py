"""What vLLM and SGLang have in common: a paged cache, a salt, data-parallel ranks, and KV events."""

import asyncio
import hmac
from array import array
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from milepost.config.kinds import BOOLEAN, integer
from milepost.config.option import setting
from milepost.core.backend_state import Load
from milepost.core.errors import Advice
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import RoutingRequest
from milepost.engines.base import BackendInfo, CacheUse, Engine, Fields
from milepost.engines.kv_events.feed import EventFeed, EventSource
from milepost.engines.kv_events.index import block_origin
from milepost.engines.kv_events.mirror import EventMirror
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost_tokenizers.steps import sliced

CONNECT_SECONDS = 2.0  # for which the doctor waits for a publisher
POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class PagedOptions:
    """The first two are needed only if the server does not say."""

    block_size: int = setting(16, integer(1), "Tokens in a block.")
    cache_tokens: int | None = setting(None, integer(1), "The cache's capacity in tokens.", unset="unknown")
    kv_events: bool = setting(True, BOOLEAN, "Whether to follow KV events where the server publishes them.")
    kv_events_port: int | None = setting(
        None,
        integer(1, 65535),
        "The publisher's port on the backend's host, for an older release or a mapped port.",
        unset="as it reports",
    )
    kv_events_replay_port: int | None = setting(None, integer(1, 65535), "The replay port that goes with it.")


class Rank(NamedTuple):
    """One data-parallel rank, which has a cache and a queue of its own."""

    load: Load
    events: EventSource | None = None  # as it is advertised
    progress: Hashable = None  # this changes at each step of its scheduler, if the server shows that


class PagedEngine(Engine):
    """A subclass's `describe` sets `block`, `capacity` and `ranks`. With several ranks, each is a part."""

    options_type = PagedOptions
    options: PagedOptions
    always_answers = reserves_output = salts = True
    count_flag: ClassVar[str]  # makes it report reuse
    events_advice: ClassVar[str]
    events_show_states: ClassVar[bool]  # of recurrent and sliding-window layers, and not only attention blocks

    block: int | None = None
    capacity: int | None = None
    ranks: Mapping[str, Rank] = {}  # by the number with which a request names each
    feed: EventFeed | None = None

    _events_trouble: Advice | None = None  # as the doctor found it

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.ranks) if len(self.ranks) > 1 else ()

    @property
    def load(self) -> Load:
        loads = [rank.load for rank in self.ranks.values()]
        return Load(sum(load.running for load in loads), sum(load.waiting for load in loads))

    @property
    def event_source(self) -> EventSource | None:
        """Give its publisher, or its first rank's."""
        options = self.options
        if not options.kv_events:
            return None
        if options.kv_events_port:
            return EventSource(options.kv_events_port, options.kv_events_replay_port).of_rank(
                int(self.settings.part or 0)
            )
        return next((rank.events for rank in self.ranks.values()), None)

    def describe_part(self, server: Engine) -> BackendInfo:
        assert isinstance(server, PagedEngine)
        self.block, self.capacity = server.block, server.capacity
        self.ranks = {name: rank for name, rank in server.ranks.items() if name == self.settings.part}
        return replace(server.info, parts=(), load=self.load)

    @property
    def follows_events(self) -> bool:
        return self.feed is not None and self.feed.log.connected

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        if dialect not in ("chat", "completions"):
            return None
        return token_ids((await self.client.call("/tokenize", body)).fields.get("tokens"))

    async def maintain(self) -> None:
        source = None if self.parts else self.event_source
        if self.feed and self.feed.source != source:
            await self.feed.close()
            self.feed = None
        if source and self.feed is None:
            self.feed = EventFeed(self.settings, source)

    async def examine(self) -> None:
        if source := self.event_source:
            feed = EventFeed(self.settings, source)
            try:
                for _ in range(round(CONNECT_SECONDS / POLL_SECONDS)):
                    await asyncio.sleep(POLL_SECONDS)
                    if feed.log.connected or feed.lacks_pyzmq:
                        break
                self._events_trouble = self._trouble_with(feed)
            finally:
                await feed.close()

    async def close(self) -> None:
        if self.feed:
            await self.feed.close()

    def abilities(self) -> list[str]:
        return ["kv_events"] * self.follows_events + super().abilities()

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        if self.counts_reuse is False or (uncounted and not self.counts_reuse):
            yield Advice("It does not report reuse", f"Start it with {self.count_flag}.")
        if self.options.kv_events and self.event_source is None:
            yield Advice("It publishes no KV events, so its cache is estimated", self.events_advice)
        if trouble := self._trouble_with(self.feed) if self.feed else self._events_trouble:
            yield trouble

    def _trouble_with(self, feed: EventFeed) -> Advice | None:
        if feed.lacks_pyzmq:
            return Advice(
                "Its KV events are not followed, since pyzmq is absent", "Run pip install 'milepost[events]'."
            )
        if feed.log.connected:
            return None
        fix = f"If the port is mapped, set kv-events-port in its [[backend]] table. {self.events_advice}"
        return Advice(f"Its KV events are not followed, since nothing listens on port {feed.source.port}", fix)

    def mirror(self, max_entries: int) -> Mirror:
        capacity = self.options.cache_tokens if self.capacity is None else self.capacity
        return EventMirror(
            lambda: self.feed.log if self.feed else None,
            MemoryTypeEstimator.of(self.settings),
            shows_states=self.events_show_states,
            block=self.block or self.options.block_size,
            capacity=capacity,
            max_entries=0 if capacity == 0 else max_entries,
        )

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Give the checksum with which the request's blocks start in the event index."""
        salt, model = fields.get("cache_salt") or "", fields.get("model")
        if not isinstance(salt, str) or fields.get("extra_key") or fields.get("lora_path"):
            return {}  # events do not show SGLang's other ways of setting a request apart
        is_adapter = any(card["id"] == model and card.get("parent") for card in self.info.cards)
        return {"block_origin": block_origin(str(model) if is_adapter else "", salt)}

    def cache_use(self, path: str) -> CacheUse:
        return CacheUse.NONE if self.capacity == 0 else super().cache_use(path)

    def salt_fields(self, fields: Fields, tenant_key: str) -> Fields:
        """Derive the salt from the key, since a caller could name another's. Its own still divides its cache."""
        own = str(fields.get("cache_salt") or "").encode(errors="surrogatepass")
        return {"cache_salt": hmac.digest(tenant_key.encode(), b"cache_salt\0" + own, "sha256").hex()}

    async def note_tokens(self, request: RoutingRequest, ids: "array[int]") -> None:
        origin = request.engine.get("block_origin")
        if self.feed and origin is not None:
            await sliced(self.feed.log.index.adopt(ids, origin))


def port(value: Any) -> int | None:
    """Read a port from a number, or from an address such as `tcp://*:5557`."""
    text = value.rpartition(":")[2] if isinstance(value, str) and value.startswith("tcp://") else str(value)
    return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16 else None


def token_ids(value: Any) -> "array[int] | None":
    """Read a list of token ids from an answer, which may have any shape."""
    try:
        return array("I", value) if isinstance(value, list) else None
    except (TypeError, OverflowError):
        return None
