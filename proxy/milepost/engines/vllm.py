"""vLLM. No field of a request affects what it keeps."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.core.backend_state import Load
from milepost.engines.base import BackendInfo, Card, owned_by, whole_number
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import PagedEngine, port, tokenizer_props
from milepost.engines.routes import SCORING, STANDARD, TOKENIZE, Routes, plain_reads
from milepost.engines.vllm_launch import VllmLauncher

_CONFIG = re.compile(r"\nvllm:cache_config_info\{(.*)\}")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")
_REQUESTS = re.compile(r"\nvllm:num_requests_(running|waiting)(?:\{.*\})? (\d{1,9})")


class Vllm(PagedEngine):
    name = "vllm"
    launcher = VllmLauncher
    routes = Routes(
        STANDARD | TOKENIZE | SCORING,
        plain_reads("/version", "/ping", "/tokenizer_info", "/docs", "/openapi.json"),
    )
    count_flag = "--enable-prompt-tokens-details"
    # With port 0 it binds only VLLM_HOST_IP, and says which port it took. Given an address it would connect, not bind.
    events_advice = (
        "Start it with VLLM_HOST_IP=127.0.0.1 and "
        """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}'. """
        "Events hold prompts' tokens, so from another host use an address that only Milepost can reach."
    )

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "vllm")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        metrics = "\n" + (await self.client.call("/metrics")).text
        instance = started[1] if (started := _STARTED.search(metrics)) else ""
        counts = _REQUESTS.findall(metrics)
        running, waiting = (sum(int(n) for state, n in counts if state == name) for name in ("running", "waiting"))
        self.block, self.capacity = _cache(metrics)
        self.advertised = _advertised((await self.client.call_once("/kv_event_sources", instance)).fields)
        return BackendInfo(
            cards,
            self.settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr(([card.get("root") for card in cards if not card.get("parent")], self.block, self.capacity)),
            instance=instance,
            props=tokenizer_props(cards, "prompt"),
            load=Load(running, waiting),
        )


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


def _advertised(sources: Mapping[str, Any]) -> EventSource | None:
    """Give its one publisher. With several data-parallel ranks, what any of them holds promises nothing."""
    source = next(iter(sources.values())) if len(sources) == 1 else None
    if not isinstance(source, dict) or not source.get("enable_kv_cache_events") or source.get("publisher") != "zmq":
        return None
    number = port(source.get("endpoint"))
    return EventSource(number, port(source.get("replay_endpoint")), str(source.get("topic") or "")) if number else None
