"""SGLang."""

from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from milepost.cache.mirror import Mirror
from milepost.config import BackendSettings
from milepost.engines.engine import Card, Description, EventSource, Hinting, Load, owned_by, whole_number
from milepost.engines.link import Link
from milepost.engines.paged import event_source, paged_mirror, port, tokenizer_props
from milepost.engines.routes import OLLAMA_API, SCORING, STANDARD, TOKENIZE, Routes, plain_reads

HINTED_ROUTES = ("chat", "completions", "responses")  # its Messages route has neither field
# A node keeps the highest priority that it has seen, so raising conversations would leave dead ones on top for
# good. Lowering side requests cannot: whatever they share with another request goes back to the default, 0.
SIDE_PRIORITY = -1


class Sglang:
    name = "sglang"
    routes = Routes(
        STANDARD | TOKENIZE | SCORING | OLLAMA_API,
        plain_reads("/model_info", "/get_model_info", "/ping", "/docs", "/openapi.json"),
    )

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not owned_by(cards, "sglang"):
            return None
        report = (await link.call("/v1/loads?include=core")).fields
        instance = str(report.get("process_start_time") or "")
        info = (await link.call_once("/server_info", instance)).fields
        ranks = report["loads"] if isinstance(report.get("loads"), list) else []
        running, waiting = (
            sum(whole_number(rank, name) or 0 for rank in ranks) for name in ("num_running_reqs", "num_waiting_reqs")
        )
        page = whole_number(info, "page_size") or None
        capacity = 0 if info.get("disable_radix_cache") else whole_number(info, "max_total_num_tokens") or None
        return Description(
            cards,
            settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr((info.get("model_path"), page, capacity)),
            instance=instance,
            props=tokenizer_props(self.name, cards),
            levers=_levers(info),
            block=page,
            capacity=capacity,
            load=Load(running, waiting),
            events=event_source(settings, _advertised(info.get("kv_events"))),
        )

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        return paged_mirror(settings, description, most_entries)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        ask, turn, fields = hinting.demand.ask, hinting.demand.turn, hinting.fields
        if ask is None or ask.route not in HINTED_ROUTES:
            return {}
        usable = hinting.description.levers - fields.keys()
        if turn.side:
            return {"priority": SIDE_PRIORITY} if "priority" in usable else {}
        # Only a conversation that has come back is worth a session.
        continued = 0 < ask.prompt.first_turn_end < ask.prompt.last_message_end
        if "session_id" in usable and "session_params" not in fields and continued and hinting.sessions is not None:
            name = f"milepost-{xxh3_64_hexdigest(ask.prompt.cut(ask.prompt.first_turn_end).keys)}"
            if hinting.sessions.use(name):
                return {"session_id": name}
        return {}


def _levers(info: Mapping[str, Any]) -> frozenset[str]:
    # With priority scheduling the field would reorder the queue; without it, one flag makes the field an error.
    inert = info.get("enable_priority_scheduling") is False and not info.get("abort_on_priority_when_disabled")
    usable = {
        "priority": inert and info.get("radix_eviction_policy") == "priority",
        "session_id": info.get("enable_session_radix_cache") is True,
    }
    return frozenset(name for name, safe in usable.items() if safe)


def _advertised(source: Any) -> EventSource | None:
    if not isinstance(source, dict) or source.get("dp_size", 1) != 1:
        return None
    number, replay = port(source.get("endpoint_port_base")), port(source.get("replay_endpoint_port_base"))
    return EventSource(number, replay, str(source.get("topic") or "")) if number else None
