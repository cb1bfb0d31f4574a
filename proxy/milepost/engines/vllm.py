"""vLLM. No field of a request affects what it keeps."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from milepost.config.engine_link import EngineLink
from milepost.core.backend_state import Load
from milepost.core.errors import Advice
from milepost.engines.base import Activity, BackendInfo, Card, Fields, owned_by, whole_number
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import PagedEngine, Rank, port, token_ids
from milepost.engines.routes import GENERATION, SCORING, STANDARD, TOKENIZE, Routes, plain_reads, versions
from milepost.engines.vllm_launch import VllmLauncher

_CONFIG = re.compile(r"\nvllm:cache_config_info\{(.*)\}")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")
_REQUESTS = re.compile(r"\nvllm:num_requests_(running|waiting)(\{.*\})? (\d{1,9})")
# A step of the scheduler moves one of these. The HTTP server repeats them for ever once the scheduler stops.
_PROGRESS = re.compile(r"\nvllm:(?:generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc)\{.*")
_RANK_HEADER = "X-data-parallel-rank"
# These give a request's tokens just as its own route would make them. They need --enable-scale-out.
_RENDER_PATHS = {
    "chat": "/v1/chat/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
_NO_ROUTE = (403, 404, 405)


class Vllm(PagedEngine):
    name = "vllm"
    launcher = VllmLauncher
    routes = Routes(
        STANDARD | TOKENIZE | SCORING,
        plain_reads("/version", "/ping", "/tokenizer_info", "/docs", "/openapi.json"),
        salted=GENERATION | SCORING | versions("embeddings"),
    )
    events_show_states = True
    count_flag = "--enable-prompt-tokens-details"
    # With port 0 it binds only VLLM_HOST_IP, and says which port it took. Given an address it would connect, not bind.
    events_advice = (
        "Start it with VLLM_HOST_IP=127.0.0.1 and "
        """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}'. """
        "Events hold prompts' tokens, so from another host use an address that only Milepost can reach."
    )

    _closed_paths: frozenset[str] = frozenset()  # render routes that this process has refused

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "vllm")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        metrics = "\n" + (await self.client.call("/metrics")).text
        instance = started[1] if (started := _STARTED.search(metrics)) else ""
        if instance != self.info.instance:
            self._closed_paths = frozenset()
        self.block, self.capacity = _cache(metrics)
        sources = (await self.client.call_once("/kv_event_sources", instance)).fields
        progress = tuple(_PROGRESS.findall(metrics)) or None
        # The header counts the ranks behind this port from 0, whatever numbers they have in the whole deployment.
        self.ranks = {
            str(place): Rank(load, _advertised(sources.get(str(number)), self.settings.link), progress)
            for place, (number, load) in enumerate(sorted(_loads(metrics).items()))
        }
        return BackendInfo(
            cards,
            self.settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr(([card.get("root") for card in cards if not card.get("parent")], self.block, self.capacity)),
            instance=instance,
            props={"tokenize": {"drops_attribution": True}},
            load=self.load,
            parts=self.parts,
        )

    async def activity(self) -> Activity:
        counters = next((rank.progress for rank in self.ranks.values()), None)
        return replace(await super().activity(), counters=counters)

    async def examine(self) -> None:
        """Find out whether it reports reuse, which no route says. Older releases leave out a count of zero."""
        await super().examine()
        for length in (1, (self.block or 1) + 1, (self.block or 1) + 1):
            request = {"prompt": [0] * length, "max_tokens": 1}
            answer = (await self.client.call("/v1/completions", request)).fields
            if whole_number(answer, "usage", "prompt_tokens") is None:
                return
            self.counts_reuse = whole_number(answer, "usage", "prompt_tokens_details", "cached_tokens") is not None
            if self.counts_reuse:
                return

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        yield from super().advice(uncounted)
        if self.follows_events and self._closed_paths - {_RENDER_PATHS["chat"]}:
            title = "It gives no tokens for Messages or Responses, so KV events cannot be matched with them"
            yield Advice(title, "Start it with --enable-scale-out.")

    def part_headers(self) -> Mapping[str, str]:
        return {_RANK_HEADER: self.settings.part} if self.settings.part else {}

    def is_named(self, headers: Mapping[str, str], fields: Fields) -> bool:
        return bool(self.settings.part) and headers.get(_RANK_HEADER) == self.settings.part

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        path = _RENDER_PATHS.get(dialect)
        if path and path not in self._closed_paths:
            answer = await self.client.call(path, body)
            is_unknown_model = answer.status == 404 and isinstance(answer.body, dict) and "error" in answer.body
            if answer.status not in _NO_ROUTE or is_unknown_model:
                return token_ids(answer.fields.get("token_ids"))
            self._closed_paths |= {path}
        return await super().tokenize(dialect, body)


def _cache(metrics: str) -> tuple[int | None, int | None]:
    """Give the unit of a hit and the capacity, in tokens."""
    labels = dict(_LABEL.findall(found[1])) if (found := _CONFIG.search(metrics)) else {}
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal() and len(value) < 19}
    block = numbers.get("block_size")
    if labels.get("enable_prefix_caching") == "False":
        return block, 0
    # Blocks times their size overstates a hybrid model's capacity, so the server's own figure comes first.
    capacity = numbers.get("kv_cache_size_tokens") or (block or 0) * numbers.get("num_gpu_blocks", 0)
    return numbers.get("prefix_match_unit") or block, capacity or None


def _loads(metrics: str) -> dict[int, Load]:
    """Give each rank's load, by its number. A server that shows none has one rank."""
    counts: dict[int, Counter[str]] = {}
    for state, labels, requests in _REQUESTS.findall(metrics):
        rank = dict(_LABEL.findall(labels)).get("engine", "")
        counts.setdefault(int(rank) if rank.isdecimal() and len(rank) < 4 else 0, Counter())[state] += int(requests)
    return {rank: Load(each["running"], each["waiting"]) for rank, each in counts.items()} or {0: Load()}


def _advertised(source: Any, link: EngineLink | None) -> EventSource | None:
    if not isinstance(source, dict) or not source.get("enable_kv_cache_events") or source.get("publisher") != "zmq":
        return None
    live, replay = str(source.get("endpoint")), str(source.get("replay_endpoint"))
    topic = str(source.get("topic") or "")
    if link and link.folder:  # no other server may have Milepost open a socket of this machine's
        private = f"ipc://{link.folder}/"
        if live.startswith(private) and replay.startswith(private):
            return EventSource(0, topic=topic, sockets=(live, replay))
    number = port(live)
    return EventSource(number, port(replay), topic) if number else None
