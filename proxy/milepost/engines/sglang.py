"""SGLang. Depending on its flags, a request can lower its own priority, or open a session that shields its cache."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from milepost.config import BackendSettings
from milepost.core.backend_state import Load
from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.base import BackendInfo, Card, Fields, owned_by, whole_number
from milepost.engines.client import BackendClient
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import PagedEngine, port
from milepost.engines.routes import OLLAMA_API, SCORING, STANDARD, TOKENIZE, Routes, plain_reads

HINTED_DIALECTS = ("chat", "completions", "responses")  # its Messages route has neither field
# A node keeps the highest priority that it has seen, so raising conversations would leave dead ones on top for
# good. Lowering side requests cannot: whatever they share with another request goes back to the default, 0.
SIDE_PRIORITY = -1
MOST_SESSIONS = 1024
SESSION_IDLE_SECONDS = 600.0
CLOSED_AT_ONCE = 64


class Sglang(PagedEngine):
    name = "sglang"
    routes = Routes(
        STANDARD | TOKENIZE | SCORING | OLLAMA_API,
        plain_reads("/model_info", "/get_model_info", "/ping", "/docs", "/openapi.json"),
    )
    count_flag = "--enable-cache-report"
    events_advice = (
        "Its events hold prompts' tokens and go out on every interface. First close port 5557 to all but "
        """Milepost, with a firewall or a container network; then add --kv-events-config '{"publisher": "zmq"}'. """
        "Otherwise set kv-events = false in its [[backend]] table."
    )

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._safe_fields: set[str] = set()  # that its flags make safe to steer with
        self._open_sessions: dict[str, float] = {}  # when each was last used

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "sglang")

    async def check_health(self) -> None:
        """Ask nothing, since it answers /health by generating a token, which takes a second."""

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        report = (await self.client.call("/v1/loads?include=core")).fields
        instance = str(report.get("process_start_time") or "")
        flags = (await self.client.call_once("/server_info", instance)).fields
        ranks = report["loads"] if isinstance(report.get("loads"), list) else []
        running, waiting = (
            sum(whole_number(rank, name) or 0 for rank in ranks) for name in ("num_running_reqs", "num_waiting_reqs")
        )
        self.block = whole_number(flags, "page_size") or None
        self.capacity = 0 if flags.get("disable_radix_cache") else whole_number(flags, "max_total_num_tokens") or None
        self.advertised = _advertised(flags.get("kv_events"))
        self._safe_fields = _safe_fields(flags)
        return BackendInfo(
            cards,
            self.settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr((flags.get("model_path"), self.block, self.capacity)),
            instance=instance,
            props={"tokenize": {"drops_attribution": False}},
            load=Load(running, waiting),
        )

    async def maintain(self) -> None:
        await super().maintain()
        since = time.time() - SESSION_IDLE_SECONDS
        await self._close_sessions(
            [name for name, used in self._open_sessions.items() if used < since][:CLOSED_AT_ONCE]
        )

    async def close(self) -> None:
        await super().close()
        await self._close_sessions(list(self._open_sessions))

    def abilities(self) -> list[str]:
        return [*super().abilities(), *sorted(self._safe_fields)]

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        if request.dialect not in HINTED_DIALECTS:
            return {}
        usable, prompt = self._safe_fields - fields.keys(), request.prompt
        if request.side:
            return {"priority": SIDE_PRIORITY} if "priority" in usable else {}
        has_returned = 0 < prompt.first_turn_end < prompt.last_message_end
        if "session_id" in usable and "session_params" not in fields and has_returned:
            name = f"milepost-{xxh3_64_hexdigest(prompt.cut(prompt.first_turn_end).keys)}"
            if name in self._open_sessions or len(self._open_sessions) < MOST_SESSIONS:  # or it would never be closed
                self._open_sessions[name] = time.time()
                return {"session_id": name}
        return {}

    async def _close_sessions(self, names: Sequence[str]) -> None:
        for name in names:
            used = self._open_sessions[name]
            await self.client.call("/close_session", {"session_id": name})
            if self._open_sessions[name] == used:  # or a request has opened it again meanwhile
                del self._open_sessions[name]


def _safe_fields(flags: Mapping[str, Any]) -> set[str]:
    # With priority scheduling the field would reorder the queue; without it, one flag makes the field an error.
    inert = flags.get("enable_priority_scheduling") is False and not flags.get("abort_on_priority_when_disabled")
    usable = {
        "priority": inert and flags.get("radix_eviction_policy") == "priority",
        "session_id": flags.get("enable_session_radix_cache") is True,
    }
    return {name for name, safe in usable.items() if safe}


def _advertised(source: Any) -> EventSource | None:
    if not isinstance(source, dict) or source.get("dp_size", 1) != 1:
        return None
    number, replay = port(source.get("endpoint_port_base")), port(source.get("replay_endpoint_port_base"))
    return EventSource(number, replay, str(source.get("topic") or "")) if number else None
