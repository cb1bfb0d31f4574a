"""SGLang. Depending on its flags, a request can lower its own priority, or open a session that shields its cache."""

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import aiohttp
from xxhash import xxh3_64_hexdigest

from milepost.config import BackendSettings
from milepost.core.backend_state import Load
from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.base import Activity, BackendInfo, Card, Engine, Fields, owned_by, whole_number
from milepost.engines.client import BackendClient
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import PagedEngine, Rank, port
from milepost.engines.routes import GENERATION, OLLAMA_API, SCORING, STANDARD, TOKENIZE, Routes, plain_reads

HINTED_DIALECTS = ("chat", "completions", "responses")  # its Messages route has none of the fields
# A node keeps the highest priority that it has seen, so raising conversations would leave dead ones on top for
# good. Lowering side requests cannot: whatever they share with another request goes back to the default, 0.
SIDE_PRIORITY = -1
MOST_SESSIONS = 1024
SESSION_IDLE_SECONDS = 600.0
CLOSED_AT_ONCE = 64
MOST_RANKS = 1000
RANK_FIELD = "routed_dp_rank"
STALE_SECONDS = 5.0  # for which a scheduler has written no snapshot of its load; it writes one every few batches


class SchedulerStopped(aiohttp.ClientError):
    """The server says that its scheduler generates nothing."""


class Sglang(PagedEngine):
    name = "sglang"
    routes = Routes(
        STANDARD | TOKENIZE | SCORING | OLLAMA_API,
        plain_reads("/model_info", "/get_model_info", "/ping", "/docs", "/openapi.json"),
        salted=GENERATION,
    )
    events_show_states = False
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
        self._snapshots: Hashable = None  # the times of its schedulers' latest ones
        self._snapshots_seen = 0.0  # when those were first seen
        self._generated = 0.0  # when /health last succeeded

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "sglang")

    async def check_health(self) -> None:
        """Ask nothing, since it answers /health by generating a token, which takes a second."""

    async def activity(self) -> Activity:
        """Go by the age of the load's snapshot, which the HTTP server repeats for ever once its scheduler stops."""
        if self._is_stale:
            return Activity(working=False, counters=self._snapshots)
        return await super().activity()

    @property
    def _is_stale(self) -> bool:
        return self._snapshots is not None and self.client.clock.now - self._snapshots_seen >= STALE_SECONDS

    def _note_snapshots(self) -> None:
        times = tuple(rank.progress for rank in self.ranks.values() if rank.progress) or None
        if times != self._snapshots:
            self._snapshots = times
            self._snapshots_seen = self.client.clock.now

    async def _confirm_scheduler(self) -> None:
        """Have a scheduler whose snapshot is stale generate a token, since it may only be idle."""
        if not self._is_stale or self.client.clock.now - self._generated < STALE_SECONDS:
            return
        if (await self.client.call("/health")).status >= 500:
            raise SchedulerStopped
        self._generated = self.client.clock.now

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        report = (await self.client.call("/v1/loads?include=core")).fields
        instance = str(report.get("process_start_time") or "")
        flags = (await self.client.call_once("/server_info", instance)).fields
        if (whole_number(flags, "tokenizer_worker_num") or 1) > 1:
            # Each worker has a start time of its own. The seed is the server's, and is drawn anew at each launch.
            instance = f"seed {flags.get('random_seed')}"
        if isinstance(reports := flags.get("enable_cache_report"), bool):
            self.counts_reuse = reports
        self.block = whole_number(flags, "page_size") or None
        self.capacity = 0 if flags.get("disable_radix_cache") else whole_number(flags, "max_total_num_tokens") or None
        self.ranks = _ranks(report.get("loads"), _advertised(flags.get("kv_events")))
        self._safe_fields = _safe_fields(flags)
        self._note_snapshots()
        await self._confirm_scheduler()
        return BackendInfo(
            cards,
            self.settings.slots,
            whole_number(cards[0], "max_model_len") if cards else None,
            model=repr((flags.get("model_path"), self.block, self.capacity)),
            instance=instance,
            props={"tokenize": {"drops_attribution": False}},
            load=self.load,
            parts=self.parts,
        )

    def describe_part(self, server: Engine) -> BackendInfo:
        assert isinstance(server, Sglang)
        self._safe_fields, self.counts_reuse = server._safe_fields, server.counts_reuse
        info = super().describe_part(server)
        self._note_snapshots()
        return info

    async def maintain(self) -> None:
        await super().maintain()
        since = time.monotonic() - SESSION_IDLE_SECONDS
        await self._close_sessions(
            [name for name, used in self._open_sessions.items() if used < since][:CLOSED_AT_ONCE]
        )

    async def close(self) -> None:
        await super().close()
        await self._close_sessions(list(self._open_sessions))

    def abilities(self) -> list[str]:
        return [*super().abilities(), *sorted(self._safe_fields)]

    def is_named(self, headers: Mapping[str, str], fields: Fields) -> bool:
        return bool(self.settings.part) and str(fields.get(RANK_FIELD)) == self.settings.part

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        if request.dialect not in HINTED_DIALECTS:
            return {}
        hints = dict(self._cache_hints(request, fields))
        if self.settings.part and fields.get(RANK_FIELD) is None:
            hints[RANK_FIELD] = int(self.settings.part)
        return hints

    def _cache_hints(self, request: RoutingRequest, fields: Fields) -> Fields:
        usable, prompt = self._safe_fields - fields.keys(), request.prompt
        if request.side:
            return {"priority": SIDE_PRIORITY} if "priority" in usable else {}
        has_returned = 0 < prompt.first_turn_end < prompt.last_message_end
        if "session_id" in usable and "session_params" not in fields and has_returned:
            name = f"milepost-{xxh3_64_hexdigest(prompt.cut(prompt.first_turn_end).keys)}"
            if name in self._open_sessions or len(self._open_sessions) < MOST_SESSIONS:  # or it would never be closed
                self._open_sessions[name] = time.monotonic()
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


def _ranks(loads: Any, first: EventSource | None) -> dict[str, Rank]:
    ranks = {}
    for snapshot in loads[:MOST_RANKS] if isinstance(loads, list) else ():
        number = whole_number(snapshot, "dp_rank") or 0
        load = Load(whole_number(snapshot, "num_running_reqs") or 0, whole_number(snapshot, "num_waiting_reqs") or 0)
        written = snapshot.get("timestamp") if isinstance(snapshot, dict) else None
        progress = written if isinstance(written, int | float) else None
        ranks[number] = Rank(load, first.of_rank(number) if first else None, progress)
    return {str(number): ranks[number] for number in sorted(ranks)} or {"0": Rank(Load(), first)}


def _advertised(source: Any) -> EventSource | None:
    if not isinstance(source, dict):
        return None
    number, replay = port(source.get("endpoint_port_base")), port(source.get("replay_endpoint_port_base"))
    return EventSource(number, replay, str(source.get("topic") or "")) if number else None
