"""vLLM, which describes itself in its Prometheus metrics. No request can affect what it keeps."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from milepost.core.backend_state import Load
from milepost.core.errors import Advice
from milepost.engines.base import Activity, BackendInfo, Card, owned_by, whole_number
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import (
    WHEN_EVENTS_PAY,
    PagedEngine,
    Rank,
    context_length,
    lacks_route,
    parse_decimal,
    port,
    token_ids,
)
from milepost.engines.routes import (
    GENERATION,
    SCORING,
    STANDARD,
    TOKENIZE,
    Routes,
    plain_reads,
    versions,
)
from milepost.engines.vllm.launch import VllmLauncher

MAX_SIZE_DIGITS = 18
MAX_RANK_DIGITS = 3

# Lines of /metrics, each with the newline before it.
_CACHE_CONFIG = re.compile(r"\nvllm:cache_config_info\{(.*)\}")
_START_TIME = re.compile(r"\nprocess_start_time_seconds (\S+)")
_REQUESTS = re.compile(r"\nvllm:num_requests_(running|waiting)(\{.*\})? (\d{1,9})")
# A step of the scheduler moves one of these. The HTTP server repeats them for ever once the
# scheduler stops.
_PROGRESS_METRICS = "generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc"
_PROGRESS = re.compile(rf"\nvllm:(?:{_PROGRESS_METRICS})\{{.*")
# Its offloading connector has metrics of its own. The other backends of that flag show only it.
_OFFLOADING = re.compile(r'\nvllm:kv_offload_|[{,]kv_offloading_size="\d')
_LABEL = re.compile(r'(\w+)="([^"]*)"')

# These give a request's tokens just as its own route would make them. They need --enable-scale-out.
_RENDER_PATHS = {
    "chat": "/v1/chat/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}


class Vllm(PagedEngine):
    """A vLLM server, or one of its data-parallel ranks."""

    name = "vllm"
    launcher = VllmLauncher
    routes = Routes(
        STANDARD | TOKENIZE | SCORING,
        plain_reads("/version", "/ping", "/tokenizer_info", "/docs", "/openapi.json"),
        salted=GENERATION | SCORING | versions("embeddings"),
    )
    events_show_states = True
    larger_cache = (
        "Give vLLM a larger KV cache, with --gpu-memory-utilization or --kv-cache-memory-bytes."
    )
    count_flag = "--enable-prompt-tokens-details"
    # With port 0 it binds only VLLM_HOST_IP, and says which port it took. Given an address it
    # would connect, not bind.
    events_advice = (
        "Start it with VLLM_HOST_IP=127.0.0.1 and "
        """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}'. """
        "Events hold prompts' tokens, so from another host use an address that only Milepost "
        "can reach."
    )
    disk_advice = (
        """Start it with --kv-transfer-config '{"kv_connector": "OffloadingConnector", """
        """"kv_role": "kv_both", "kv_connector_extra_config": """
        """{"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 10000000000, """
        """"secondary_tiers": [{"type": "fs", "root_dir": "DIR"}]}}'."""
    )

    _refused_paths: frozenset[str] = frozenset()  # the render routes that this process lacks

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether a card names vLLM as its owner."""
        return owned_by(cards, "vllm")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        """Return what `/metrics` shows, and note the cache's sizes and the ranks."""
        metrics = "\n" + (await self.client.call("/metrics")).text
        instance = _first_group(_START_TIME, metrics)
        if instance != self.info.instance:
            self._refused_paths = frozenset()
        self.block, self.capacity = _block_and_capacity(metrics)
        self.offloads = _OFFLOADING.search(metrics) is not None
        sources = (await self.client.call_once("/kv_event_sources", instance)).fields
        self.ranks = _ranks(metrics, sources)
        weights = [card.get("root") for card in cards if not card.get("parent")]  # no adapters
        return BackendInfo(
            cards,
            self.settings.slots,
            context_length(cards),
            model=repr((weights, self.block, self.capacity, self.offloads)),
            instance=instance,
            props={"tokenize": {"drops_attribution": True}},
            load=self.load,
            parts=self.parts,
        )

    async def activity(self) -> Activity:
        """Return its activity, with the metrics that move at each step of its scheduler."""
        counters = next((rank.progress for rank in self.ranks.values()), None)
        return replace(await super().activity(), counters=counters)

    async def examine(self) -> None:
        """Find out by trial prompts whether it reports reuse, which no route says.

        Older releases leave out a count of zero. So if one token gets no count, a prompt with a
        whole block is sent twice, to make a hit.
        """
        await super().examine()
        past_one_block = (self.block or 1) + 1
        for length in (1, past_one_block, past_one_block):
            request = {"prompt": [0] * length, "max_tokens": 1}
            usage = (await self.client.call("/v1/completions", request)).fields.get("usage")
            if whole_number(usage, "prompt_tokens") is None:
                return
            cached = whole_number(usage, "prompt_tokens_details", "cached_tokens")
            self.counts_reuse = cached is not None
            if self.counts_reuse:
                return

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Yield what to change, with the flag that opens the render routes if they are missed."""
        yield from super().advice(uncounted)
        missed_paths = self._refused_paths - {_RENDER_PATHS["chat"]}  # /tokenize takes a chat
        if self.follows_events and missed_paths:
            cause = "It gives no tokens for Messages or Responses"
            title = f"{cause}, so KV events cannot be matched with them"
            fix = "With the default tokenizer they need --enable-scale-out."
            yield Advice(title, f"{WHEN_EVENTS_PAY} {fix}")

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        """Return a request's tokens from its render route, or from `/tokenize` if that is shut."""
        path = _RENDER_PATHS.get(dialect)
        if path and path not in self._refused_paths:
            answer = await self.client.call(path, body)
            if not lacks_route(answer):
                return token_ids(answer.fields.get("token_ids"))
            self._refused_paths |= {path}
        return await super().tokenize(dialect, body)


def _first_group(pattern: re.Pattern[str], metrics: str) -> str:
    """Return what a pattern first captures in the metrics, or an empty string."""
    if found := pattern.search(metrics):
        return found[1]
    return ""


def _block_and_capacity(metrics: str) -> tuple[int | None, int | None]:
    """Return the unit of a hit and the cache's capacity, in tokens. Each is None if unknown."""
    labels = dict(_LABEL.findall(_first_group(_CACHE_CONFIG, metrics)))

    def size(label: str) -> int | None:
        return parse_decimal(labels.get(label, ""), MAX_SIZE_DIGITS)

    block = size("block_size")
    if labels.get("enable_prefix_caching") == "False":
        return block, 0
    unit = size("prefix_match_unit") or block
    # Blocks times their size overstates a hybrid model's capacity, so the server's own figure
    # comes first.
    if capacity := size("kv_cache_size_tokens"):
        return unit, capacity
    blocks = size("num_gpu_blocks")
    if block and blocks:
        return unit, block * blocks
    return unit, None


def _ranks(metrics: str, sources: Mapping[str, Any]) -> dict[str, Rank]:
    """Return the ranks behind this port, by the numbers that the rank header takes.

    The header counts them from 0. The metrics and `sources` number them in the whole deployment.
    """
    progress = tuple(_PROGRESS.findall(metrics)) or None
    ranks = {}
    for local_number, (number, load) in enumerate(sorted(_loads(metrics).items())):
        events = _advertised_source(sources.get(str(number)))
        ranks[str(local_number)] = Rank(load, events, progress)
    return ranks


def _loads(metrics: str) -> dict[int, Load]:
    """Return each rank's load, by its number. A server that shows none has one rank."""
    counts_by_rank = defaultdict[int, Counter[str]](Counter)
    for state, label_text, requests in _REQUESTS.findall(metrics):
        labels = dict(_LABEL.findall(label_text))
        rank = parse_decimal(labels.get("engine", ""), MAX_RANK_DIGITS) or 0
        counts_by_rank[rank][state] += int(requests)
    if not counts_by_rank:
        return {0: Load()}
    loads = {}
    for rank, counts in counts_by_rank.items():
        loads[rank] = Load(counts["running"], counts["waiting"])
    return loads


def _advertised_source(source: Any) -> EventSource | None:
    """Return the publisher in one item of `/kv_event_sources`, if it has a port."""
    if not isinstance(source, dict):
        return None
    if not source.get("enable_kv_cache_events") or source.get("publisher") != "zmq":
        return None
    live_port = port(source.get("endpoint"))
    if live_port is None:
        return None
    replay_port = port(source.get("replay_endpoint"))
    return EventSource(live_port, replay_port, str(source.get("topic") or ""))
