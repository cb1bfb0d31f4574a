"""What vLLM and SGLang have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.cache.beliefs import Habits
from milepost.cache.mirror import Mirror
from milepost.cache.paged_mirror import PagedMirror
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, EventSource, kinds_for

DETOKENIZE = {
    "vllm": {"text_field": "prompt", "detokenize_options": {}},
    "sglang": {"text_field": "text", "detokenize_options": {"skip_special_tokens": False}},
}


def paged_mirror(settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
    capacity = settings.cache_tokens if description.capacity is None else description.capacity
    block = description.block or settings.block_size
    return PagedMirror(
        Habits(kinds_for(settings)), block, capacity, 0 if capacity == 0 else most_entries, settings.name
    )


def event_source(settings: BackendSettings, advertised: EventSource | None) -> EventSource | None:
    if not settings.kv_events:
        return None
    if settings.kv_events_port:
        return EventSource(settings.kv_events_port, settings.kv_events_replay_port)
    return advertised


def port(value: Any) -> int | None:
    """From a number, or from an address such as `tcp://*:5557`."""
    text = value.rpartition(":")[2] if isinstance(value, str) and value.startswith("tcp://") else str(value)
    return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16 else None


def tokenizer_props(engine: str, cards: Sequence[Card]) -> Mapping[str, Any]:
    """Adapters are listed beside their base model, which has no parent."""
    base = next((card["id"] for card in cards if not card.get("parent")), None)
    return {"tokenize": DETOKENIZE[engine], "model": base} if base else {}
