"""What vLLM and SGLang have in common: a paged cache, a salt, and KV events."""

import hmac
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import structlog

from milepost.config.kinds import BOOLEAN, integer
from milepost.config.option import setting
from milepost.core.errors import Advice
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import RoutingRequest
from milepost.engines.base import Card, Engine, Fields
from milepost.engines.kv_events.feed import EventFeed, EventSource
from milepost.engines.kv_events.index import block_origin
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.paged_mirror import PagedMirror

log = structlog.get_logger()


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


class PagedEngine(Engine):
    """A subclass's `describe` sets `block`, `capacity` and `advertised`."""

    options_type = PagedOptions
    options: PagedOptions
    always_answers = reserves_output = salts = True
    count_flag: ClassVar[str]  # makes it report reuse
    events_advice: ClassVar[str]

    block: int | None = None
    capacity: int | None = None
    advertised: EventSource | None = None
    feed: EventFeed | None = None

    @property
    def event_source(self) -> EventSource | None:
        if not self.options.kv_events:
            return None
        if self.options.kv_events_port:
            return EventSource(self.options.kv_events_port, self.options.kv_events_replay_port)
        return self.advertised

    async def maintain(self) -> None:
        source = self.event_source
        if self.feed and self.feed.source != source:
            await self.feed.close()
            self.feed = None
        if source and self.feed is None:
            self.feed = EventFeed(self.settings, source)

    async def close(self) -> None:
        if self.feed:
            await self.feed.close()

    def abilities(self) -> list[str]:
        return ["kv_events"] * (self.feed is not None) + super().abilities()

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        if uncounted:
            yield Advice("It does not report reuse", f"Start it with {self.count_flag}.")
        if self.options.kv_events and self.event_source is None:
            yield Advice("It publishes no KV events, so its cache is estimated", self.events_advice)

    def mirror(self, max_entries: int) -> Mirror:
        capacity = self.options.cache_tokens if self.capacity is None else self.capacity
        return PagedMirror(
            MemoryTypeEstimator.of(self.settings),
            block=self.block or self.options.block_size,
            capacity=capacity,
            max_entries=0 if capacity == 0 else max_entries,
            observed=self._observed,
        )

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Give the checksum with which the request's blocks start in the event index."""
        salt, model = fields.get("cache_salt") or "", fields.get("model")
        if not isinstance(salt, str) or fields.get("extra_key") or fields.get("lora_path"):
            return {}  # events do not show SGLang's other ways of setting a request apart
        is_adapter = any(card["id"] == model and card.get("parent") for card in self.info.cards)
        return {"block_origin": block_origin(str(model) if is_adapter else "", salt)}

    def salt_fields(self, fields: Fields, tenant_key: str) -> Fields:
        """Derive the salt from the key, since a caller could name another's. Its own still divides its cache."""
        own = str(fields.get("cache_salt") or "").encode(errors="surrogatepass")
        return {"cache_salt": hmac.digest(tenant_key.encode(), b"cache_salt\0" + own, "sha256").hex()}

    def _observed(self, request: RoutingRequest) -> tuple[int, bool]:
        origin = request.engine.get("block_origin")
        if self.feed is None or request.token_ids is None or origin is None:
            return 0, False
        return self.feed.log.index.held(request.token_ids(), origin), self.feed.log.complete


def port(value: Any) -> int | None:
    """Read a port from a number, or from an address such as `tcp://*:5557`."""
    text = value.rpartition(":")[2] if isinstance(value, str) and value.startswith("tcp://") else str(value)
    return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16 else None


def tokenizer_props(cards: Sequence[Card], text_field: str, **detokenize_options: object) -> Mapping[str, Any]:
    """Describe the /tokenize route. Adapters are listed beside their base model, which has no parent."""
    base = next((card["id"] for card in cards if not card.get("parent")), None)
    route = {"text_field": text_field, "detokenize_options": detokenize_options}
    return {"tokenize": route, "model": base} if base else {}
