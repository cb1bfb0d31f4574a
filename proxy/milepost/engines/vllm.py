"""vLLM. No field of a request affects what it keeps."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.mirror import Mirror
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, EventSource, Hinting, Load, owned_by, whole_number
from milepost.engines.link import Link
from milepost.engines.paged import event_source, paged_mirror, port, tokenizer_props
from milepost.engines.routes import SCORING, STANDARD, TOKENIZE, Routes, plain_reads

_CONFIG = re.compile(r"\nvllm:cache_config_info\{(.*)\}")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_STARTED = re.compile(r"\nprocess_start_time_seconds (\S+)")
_REQUESTS = re.compile(r"\nvllm:num_requests_(running|waiting)(?:\{.*\})? (\d{1,9})")


class Vllm:
    name = "vllm"
    routes = Routes(
        STANDARD | TOKENIZE | SCORING,
        plain_reads("/version", "/ping", "/tokenizer_info", "/docs", "/openapi.json"),
    )

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not owned_by(cards, "vllm"):
            return None
        metrics = "\n" + (await link.call("/metrics")).text
        instance = started[1] if (started := _STARTED.search(metrics)) else ""
        block, capacity = _cache(metrics)
        counts = _REQUESTS.findall(metrics)
        running, waiting = (sum(int(n) for state, n in counts if state == name) for name in ("running", "waiting"))
        sources = (await link.call_once("/kv_event_sources", instance)).fields
        return Description(
            cards,
            settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr(([card.get("root") for card in cards if not card.get("parent")], block, capacity)),
            instance=instance,
            props=tokenizer_props(self.name, cards),
            block=block,
            capacity=capacity,
            load=Load(running, waiting),
            events=event_source(settings, _advertised(sources)),
        )

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        return paged_mirror(settings, description, most_entries)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        return {}


def _cache(metrics: str) -> tuple[int | None, int | None]:
    """The unit of a hit and the capacity, in tokens."""
    labels = dict(_LABEL.findall(found[1])) if (found := _CONFIG.search(metrics)) else {}
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal() and len(value) < 19}
    block = numbers.get("block_size")
    if labels.get("enable_prefix_caching") == "False":
        return block, 0
    # Blocks times their size overstates a hybrid model's capacity, so the server's own figure comes first.
    capacity = numbers.get("kv_cache_size_tokens") or (block or 0) * numbers.get("num_gpu_blocks", 0)
    return numbers.get("prefix_match_unit") or block, capacity or None


def _advertised(sources: Mapping[str, Any]) -> EventSource | None:
    """With several data-parallel ranks the server picks one, so what any of them holds promises nothing."""
    source = next(iter(sources.values())) if len(sources) == 1 else None
    if not isinstance(source, dict) or not source.get("enable_kv_cache_events") or source.get("publisher") != "zmq":
        return None
    number = port(source.get("endpoint"))
    return EventSource(number, port(source.get("replay_endpoint")), str(source.get("topic") or "")) if number else None
