"""SGLang, whose flags may let a request steer its cache.

A request can then lower its own priority, so that its blocks leave first, or open a *session*, so
that they outlast those of requests without one.
"""

import time
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import aiohttp
from xxhash import xxh3_64_hexdigest

from milepost.config import BackendSettings
from milepost.core.backend_state import Load
from milepost.core.prompt import Prompt
from milepost.core.request import Candidate, RoutingRequest
from milepost.dialects import add_fields
from milepost.engines.base import (
    Activity,
    BackendInfo,
    Card,
    Engine,
    Fields,
    owned_by,
    whole_number,
)
from milepost.engines.client import BackendClient
from milepost.engines.kv_events.feed import EventSource
from milepost.engines.paged import RANK_HEADER, PagedEngine, Rank, context_length, port
from milepost.engines.routes import (
    GENERATION,
    OLLAMA_API,
    SCORING,
    STANDARD,
    TOKENIZE,
    Routes,
    plain_reads,
)
from milepost.engines.sglang.launch import SglangLauncher

HINTED_DIALECTS = ("chat", "completions", "responses")  # its Messages route has none of the fields
# A node keeps the highest priority that it has seen, so raising conversations would leave dead
# ones on top for good. Lowering side requests cannot: whatever they share with another request
# goes back to the default, 0.
SIDE_PRIORITY = -1
MAX_SESSIONS = 1024
SESSION_IDLE_SECONDS = 600.0  # after which a session is closed
MAX_CLOSED_AT_ONCE = 64  # idle sessions, between two probes
MAX_RANKS = 1000
RANK_FIELD = "routed_dp_rank"
OFFLOADING_FLAGS = ("enable_hierarchical_cache", "enable_lmcache")
# A scheduler writes a snapshot of its load every few batches. After this long with none, it is
# idle or has stopped.
STALE_SECONDS = 5.0


class SchedulerStopped(aiohttp.ClientError):
    """The server says that its scheduler generates nothing."""


class Sglang(PagedEngine):
    """An SGLang server, or one of its data-parallel ranks."""

    name = "sglang"
    launcher = SglangLauncher
    routes = Routes(
        STANDARD | TOKENIZE | SCORING | OLLAMA_API,
        plain_reads("/model_info", "/get_model_info", "/ping", "/docs", "/openapi.json"),
        salted=GENERATION,
    )
    events_show_states = False
    larger_cache = "Give SGLang a larger KV cache, with --mem-fraction-static."
    count_flag = "--enable-cache-report"
    events_advice = (
        """Start it with --kv-events-config '{"publisher": "zmq", "bind": true, """
        """"endpoint": "tcp://127.0.0.1:5557"}'. """
        "Events hold prompts' tokens, so from another host use an address that only Milepost "
        "can reach, behind a firewall or on a container network."
    )

    disk_advice = (
        "Start it with --enable-hierarchical-cache --hicache-storage-backend file, "
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=DIR and SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE=100G."
    )

    def __init__(self, settings: BackendSettings, client: BackendClient) -> None:
        super().__init__(settings, client)
        self._safe_fields: set[str] = set()  # the fields that its flags make safe to steer with
        self._open_sessions: dict[str, float] = {}  # when each was last used
        self._snapshot_times: Hashable = None  # of its schedulers' latest snapshots, by its clock
        self._snapshots_changed_at = 0.0  # when Milepost first saw those
        self._generated_at = 0.0  # when /health last succeeded

    # Finding and describing the server

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether a card names SGLang as its owner."""
        return owned_by(cards, "sglang")

    async def describe(self, cards: Sequence[Card]) -> BackendInfo:
        """Return what its load and its flags show. Raises SchedulerStopped."""
        report = (await self.client.call("/v1/loads?include=core")).fields
        instance = str(report.get("process_start_time") or "")
        flags = (await self.client.call_once("/server_info", instance)).fields
        workers = whole_number(flags, "tokenizer_worker_num") or 1
        if workers > 1:
            # Each worker has a start time of its own. The seed is the server's, and is drawn anew
            # at each launch.
            instance = f"seed {flags.get('random_seed')}"
        self._note_flags(flags)
        self.ranks = _ranks(report.get("loads"), flags)
        self._note_snapshots()
        await self._confirm_scheduler()
        return BackendInfo(
            cards,
            self.settings.slots,
            context_length(cards),
            model=repr((flags.get("model_path"), self.block, self.capacity, self.offloads)),
            instance=instance,
            props={"tokenize": {"drops_attribution": False}},
            load=self.load,
            parts=self.parts,
        )

    def describe_part(self, server: Engine) -> BackendInfo:
        """Describe one rank, which has the flags of its whole server."""
        assert isinstance(server, Sglang)
        self._safe_fields = server._safe_fields
        self.counts_reuse = server.counts_reuse
        info = super().describe_part(server)
        self._note_snapshots()
        return info

    def abilities(self) -> list[str]:
        """Name what it can do, with the fields by which it can be steered."""
        return [*super().abilities(), *sorted(self._safe_fields)]

    def _note_flags(self, flags: Mapping[str, Any]) -> None:
        reports_reuse = flags.get("enable_cache_report")
        if isinstance(reports_reuse, bool):
            self.counts_reuse = reports_reuse
        self.block = whole_number(flags, "page_size") or None
        if flags.get("disable_radix_cache"):
            self.capacity = 0
        else:
            self.capacity = whole_number(flags, "max_total_num_tokens") or None
        self.offloads = any(flags.get(name) for name in OFFLOADING_FLAGS)
        self._safe_fields = _safe_fields(flags)

    # Watching its scheduler

    async def check_health(self) -> None:
        """Ask nothing, since it answers /health by generating a token, which takes a second."""

    async def activity(self) -> Activity:
        """Report it as not working if the snapshot of its load is stale.

        The HTTP server repeats the last snapshot for ever once its scheduler stops.
        """
        if self._snapshots_are_stale():
            return Activity(working=False, counters=self._snapshot_times)
        return await super().activity()

    def _snapshots_are_stale(self) -> bool:
        if self._snapshot_times is None:
            return False
        return self.client.clock.now - self._snapshots_changed_at >= STALE_SECONDS

    def _note_snapshots(self) -> None:
        times = tuple(rank.progress for rank in self.ranks.values() if rank.progress) or None
        if times != self._snapshot_times:
            self._snapshot_times = times
            self._snapshots_changed_at = self.client.clock.now

    async def _confirm_scheduler(self) -> None:
        """Have a scheduler whose snapshot is stale generate a token, since it may only be idle."""
        if not self._snapshots_are_stale():
            return
        if self.client.clock.now - self._generated_at < STALE_SECONDS:
            return
        health = await self.client.call("/health")
        if health.status >= 500:
            raise SchedulerStopped
        self._generated_at = self.client.clock.now

    # Steering requests

    def is_rank_for(self, headers: Mapping[str, str], fields: Fields) -> bool:
        """Tell whether a client asks for this rank. As on the server, a header beats the field."""
        if RANK_HEADER in headers or not self.settings.part:
            return super().is_rank_for(headers, fields)
        return str(fields.get(RANK_FIELD)) == self.settings.part

    async def tokenize(self, dialect: str, body: bytes) -> "array[int] | None":
        """Return a request's tokens. Its `/tokenize` answers 501 to a body that would stream."""
        return await super().tokenize(dialect, add_fields(body, {"stream": False}))

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Return a request's priority or session. The client's own fields stay."""
        if request.dialect not in HINTED_DIALECTS:
            return {}
        hints: dict[str, object] = {}
        usable = self._safe_fields - fields.keys()
        # `session_params` is another kind of session, which rebuilds the prompt.
        may_use_session = "session_id" in usable and "session_params" not in fields
        if request.origin.side:
            if "priority" in usable:
                hints["priority"] = SIDE_PRIORITY
        elif may_use_session:
            session = self._open_session(request.prompt)
            if session:
                hints["session_id"] = session
        return hints

    def _open_session(self, prompt: Prompt) -> str | None:
        """Return the session of a conversation that is past its first turn, and note its use."""
        if prompt.is_first_turn or not prompt.first_turn_end:
            return None
        name = f"milepost-{xxh3_64_hexdigest(prompt.first_turn_keys)}"
        if name not in self._open_sessions and len(self._open_sessions) >= MAX_SESSIONS:
            return None  # a session that is not noted here would never be closed
        self._open_sessions[name] = time.monotonic()
        return name

    async def maintain(self) -> None:
        """Keep following its events, and close the sessions that have been idle for long."""
        await super().maintain()
        cutoff = time.monotonic() - SESSION_IDLE_SECONDS
        idle = [name for name, used in self._open_sessions.items() if used < cutoff]
        await self._close_sessions(idle[:MAX_CLOSED_AT_ONCE])

    async def close(self) -> None:
        """Stop following its events, and close every session that Milepost opened."""
        await super().close()
        await self._close_sessions(list(self._open_sessions))

    async def _close_sessions(self, names: Sequence[str]) -> None:
        for name in names:
            used = self._open_sessions[name]
            await self.client.call("/close_session", {"session_id": name})
            was_reopened = self._open_sessions[name] != used  # by a request, during the call
            if not was_reopened:
                del self._open_sessions[name]


def _safe_fields(flags: Mapping[str, Any]) -> set[str]:
    """Return the request fields that, under these flags, affect eviction and nothing else."""
    safe = set()
    leaves_queue_alone = flags.get("enable_priority_scheduling") is False
    refuses_priority = flags.get("abort_on_priority_when_disabled")
    evicts_by_priority = flags.get("radix_eviction_policy") == "priority"
    if evicts_by_priority and leaves_queue_alone and not refuses_priority:
        safe.add("priority")
    if flags.get("enable_session_radix_cache") is True:
        safe.add("session_id")
    return safe


def _ranks(loads: Any, flags: Mapping[str, Any]) -> dict[str, Rank]:
    """Return the ranks in the `loads` of `/v1/loads`. A server that lists none has one."""
    if not isinstance(loads, list) or not loads:
        return {"0": Rank(Load(), _source(flags, 0))}
    ranks = {}
    for snapshot in loads[:MAX_RANKS]:
        number = whole_number(snapshot, "dp_rank") or 0
        running = whole_number(snapshot, "num_running_reqs") or 0
        waiting = whole_number(snapshot, "num_waiting_reqs") or 0
        source = _source(flags, number)
        ranks[number] = Rank(Load(running, waiting), source, _timestamp(snapshot))
    return {str(number): ranks[number] for number in sorted(ranks)}


def _timestamp(snapshot: Any) -> float | None:
    """Return when a scheduler wrote a snapshot of its load, or None if that does not say."""
    if not isinstance(snapshot, dict):
        return None
    written = snapshot.get("timestamp")
    if not isinstance(written, int | float):
        return None
    return written


def _source(flags: Mapping[str, Any], rank: int) -> EventSource | None:
    """Return a rank's publisher, from the `kv_events` of `/server_info`."""
    source = flags.get("kv_events")
    if not isinstance(source, dict):
        return None
    live_port = port(source.get("endpoint_port_base"))
    if live_port is None:
        return None
    replay_port = port(source.get("replay_endpoint_port_base"))
    return EventSource(live_port, replay_port, str(source.get("topic") or "")).of_rank(rank)
