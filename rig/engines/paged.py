"""Look-alikes of vLLM 0.32 and SGLang 1.0, started with their flags for reporting cached tokens."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from aiohttp import web

from milepost.sim.model import tokenize
from rig.engines.caches.base import Task
from rig.engines.caches.paged import Event, PagedCache
from rig.engines.model import Speed
from rig.engines.plain import INSTANT, PlainEngine, refusing_malformed
from rig.engines.wire import Json

if TYPE_CHECKING:
    from rig.engines.publisher import Publisher

ATTRIBUTION = "x-anthropic-billing-header"


class PagedEngine(PlainEngine):
    def __init__(
        self,
        cache: PagedCache,
        *,
        publisher: "Publisher | None" = None,
        other_ranks: Sequence["PagedEngine"] = (),
        speed: Speed = INSTANT,
        name: str = "sim",
    ) -> None:
        """This is data-parallel rank 0. It hands requests to the `other_ranks`, which have no port of their own."""
        super().__init__(cache, parallel=256, speed=speed, name=name)
        self.cache, self.publisher, self.ranks = cache, publisher, [self, *other_ranks]
        self.other_load = (0, 0)  # running and waiting requests of clients that connect directly
        self.calls = Counter[str]()  # by path, of the routes that describe it or tokenise
        self.tokenizer_free = asyncio.Event()  # clear it to hold up those that tokenise
        self.tokenizer_free.set()
        if publisher:
            cache.announce = lambda events: publisher.publish([self._worded(event) for event in events])

    async def __aenter__(self) -> Self:
        for publisher in self._publishers:
            await publisher.__aenter__()
        return await super().__aenter__()

    async def __aexit__(self, *error: object) -> None:
        for publisher in self._publishers:
            publisher.muted = True  # a process that ends does not announce that its cache goes
        await super().__aexit__(*error)
        for publisher in self._publishers:
            await publisher.__aexit__()
            publisher.muted = False

    @property
    def _publishers(self) -> list["Publisher"]:
        return [rank.publisher for rank in self.ranks if rank.publisher]

    @property
    def _load(self) -> tuple[int, int]:
        return self.model.running + self.other_load[0], self.model.waiting + self.other_load[1]

    def _worded(self, event: Event) -> Event:
        return event

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.post("/tokenize", self._tokenize)]

    def _cards(self) -> list[Json]:
        return [{**card, "root": self.name, "parent": None, "max_model_len": self.context} for card in super()._cards()]

    def _task(self, body: Json, chat: bool) -> Task:
        return Task(super()._task(body, chat).tokens, salt=body.get("cache_salt") or "")

    async def _named_rank(self, request: web.Request) -> int | None:
        named = request.headers.get("X-data-parallel-rank")
        return None if named is None else int(named)

    async def _rank(self, request: web.Request) -> "PagedEngine":
        """A request that names no rank goes to the one that has served the fewest, whatever each has cached."""
        with refusing_malformed():
            named = await self._named_rank(request)
            return min(self.ranks, key=lambda rank: len(rank.served)) if named is None else self.ranks[named]

    async def _complete(self, request: web.Request, chat: bool) -> web.StreamResponse:
        return await PlainEngine._complete(await self._rank(request), request, chat)

    async def _converse(self, request: web.Request) -> web.StreamResponse:
        return await PlainEngine._converse(await self._rank(request), request)

    async def _tokens(self, request: web.Request) -> Sequence[int]:
        self.calls[request.path] += 1
        await self.tokenizer_free.wait()
        with refusing_malformed():
            body = await request.json()
            return self._task(body, chat=True).tokens if "messages" in body else tokenize(body["prompt"])

    async def _tokenize(self, request: web.Request) -> web.Response:
        tokens = await self._tokens(request)
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})


class VllmEngine(PagedEngine):
    owner = "vllm"

    def __init__(self, cache: PagedCache, *, scale_out: bool = True, offloads: bool = False, **options: Any) -> None:
        """`offloads` shows the metrics of the offloading connector. The cache itself stays as it is."""
        super().__init__(cache, **options)
        self.offloads = offloads
        self.scale_out, cache.keeps_copies = scale_out, True

    def _routes(self) -> list[web.RouteDef]:
        own = web.get("/metrics", self._metrics), web.get("/kv_event_sources", self._sources)
        return [*super()._routes(), *own, web.post("/v1/chat/completions/render", self._render)]

    def _task(self, body: Json, chat: bool) -> Task:
        if chat:
            body = {**body, "messages": [*map(_unattributed, body["messages"])]}
        return super()._task(body, chat)

    async def _render(self, request: web.Request) -> web.Response:
        if not self.scale_out:
            return web.json_response({"error": {"type": "PermissionDeniedError", "code": 403}}, status=403)
        return web.json_response({"token_ids": await self._tokens(request)})

    def _worded(self, event: Event) -> Event:
        worded = {name: value for name, value in event.items() if name != "cache_salt"}
        if event["type"] == "BlockStored":
            worded = {"type": "", "lora_name": None, "group_idx": 0, "kv_cache_spec_kind": "full_attention"} | worded
            if event["cache_salt"] and event["parent_block_hash"] is None:
                worded["extra_keys"] = [[event["cache_salt"]], *[None] * (len(event["block_hashes"]) - 1)]
        return worded

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        self.calls[request.path] += 1
        size, lines = self.cache.block_size, [f"process_start_time_seconds {1.7e9 + self.starts}"]
        for number, rank in enumerate(self.ranks):
            labels = f'engine="{number}",model_name="{self.name}"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {rank._load[0]:.1f}",
                f"vllm:num_requests_waiting{{{labels}}} {rank._load[1]:.1f}",
                f'vllm:cache_config_info{{block_size="{size}",enable_prefix_caching="True",engine="{number}",'
                'kv_offloading_backend="native",kv_offloading_size="None",'
                f'num_gpu_blocks="{self.cache.capacity // size}",prefix_match_unit="None"}} 1.0',
            ]
            if self.offloads:
                lines.append(f'vllm:kv_offload_total_bytes_total{{{labels},transfer_type="CPU_to_GPU"}} 0.0')
        return web.Response(text="\n".join(lines) + "\n")

    async def _sources(self, _: web.Request) -> web.Response:
        sources = [
            {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": f"tcp://*:{publisher.port}",
                "replay_endpoint": f"tcp://*:{publisher.replay_port}" if publisher.replays else None,
                "topic": "",
            }
            for publisher in self._publishers
        ]
        return web.json_response(dict(enumerate(sources)))


def _unattributed(message: Json) -> Json:
    """vLLM drops the line with which Claude Code starts a system message."""
    content = message.get("content")
    if message["role"] == "system" and isinstance(content, str) and content.startswith(ATTRIBUTION):
        return {**message, "content": content.partition("\n")[2]}
    return message


class SglangEngine(PagedEngine):
    owner = "sglang"
    opens_early: ClassVar[Mapping[str, bool]] = {"/v1/messages": False, "/v1/responses": True}
    shows_misses = False

    def __init__(self, cache: PagedCache, *, flags: Json | None = None, key: str = "", **options: Any) -> None:
        """`flags` are launch settings, by their names in /server_info. `key` is its --api-key."""
        super().__init__(cache, **options)
        self.key = key
        self.health_checks = 0  # each makes the real server generate a token
        self.writes_snapshots = True  # of its load, even while it is idle
        self.scheduler_runs = True
        self.health_timeout = 20.0  # seconds for which /health waits for its token
        self._snapshot_time = 1.7e9
        self.flags = {
            "radix_eviction_policy": "lru",
            "enable_priority_scheduling": False,
            "abort_on_priority_when_disabled": False,
            "enable_session_radix_cache": False,
            "disable_radix_cache": False,
            **(flags or {}),
        }

    def _routes(self) -> list[web.RouteDef]:
        own = web.get("/server_info", self._info), web.get("/v1/loads", self._loads)
        return [*super()._routes(), *own, web.post("/close_session", self._close_session)]

    def _worded(self, event: Event) -> Event:
        def signed(value: int | None) -> int | None:
            return value and (value + 2**63) % 2**64 - 2**63

        worded = {name: value for name, value in event.items() if name != "cache_salt" or value}
        if "block_hashes" in event:
            worded["block_hashes"] = [signed(value) for value in event["block_hashes"]]
        if "parent_block_hash" in event:
            worded["parent_block_hash"] = signed(event["parent_block_hash"])
        return worded

    def _task(self, body: Json, chat: bool) -> Task:
        priority = body.get("priority", 0) if self.flags["radix_eviction_policy"] == "priority" else 0
        session = body.get("session_id") if self.flags["enable_session_radix_cache"] else None
        return replace(super()._task(body, chat), priority=priority, session=session)

    async def _named_rank(self, request: web.Request) -> int | None:
        """The header beats the field, which Messages lacks."""
        in_header = await super()._named_rank(request)
        if in_header is not None or request.path == "/v1/messages":
            return in_header
        named = (await request.json()).get("routed_dp_rank")
        return None if named is None else int(named)

    def _refusal(self, request: web.Request) -> web.Response | None:
        is_open = not self.key or request.path.startswith(("/health", "/ready", "/metrics"))
        if is_open or request.headers.get("Authorization") == f"Bearer {self.key}":
            return None
        return web.json_response({"error": "Unauthorized"}, status=401)

    async def _tokenize(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            streams = (await request.json()).get("stream")
        if streams:
            return web.json_response({"object": "error", "type": "NotImplementedError", "code": 501}, status=501)
        return await super()._tokenize(request)

    async def _health(self, _: web.Request) -> web.Response:
        self.health_checks += 1
        if not self.scheduler_runs:
            await asyncio.sleep(self.health_timeout)
            return web.Response(status=503)
        return web.Response()

    async def _rank(self, request: web.Request) -> PagedEngine:
        if not self.scheduler_runs:
            await asyncio.Event().wait()
        return await super()._rank(request)

    async def _info(self, _: web.Request) -> web.Response:
        events = None
        if publisher := self.publisher:
            events = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": publisher.port, "topic": ""}
            events |= {"block_size": self.cache.block_size, "dp_size": len(self.ranks)}
            events |= {"replay_endpoint_port_base": publisher.replay_port} if publisher.replays else {}
        launch = {"random_seed": self.starts, "enable_cache_report": self.reports_cached}
        sizes = {"page_size": self.cache.block_size, "max_total_num_tokens": self.cache.capacity}
        return web.json_response({"model_path": self.name, **launch, **self.flags, **sizes, "kv_events": events})

    async def _loads(self, request: web.Request) -> web.Response:
        self.calls[request.path] += 1
        worker = self.calls[request.path] % self.flags.get("tokenizer_worker_num", 1)  # each has its own start time
        if self.scheduler_runs and self.writes_snapshots:
            self._snapshot_time += 1
        loads = [
            {"dp_rank": number, "num_running_reqs": rank._load[0], "num_waiting_reqs": rank._load[1]}
            | {"timestamp": self._snapshot_time}
            for number, rank in enumerate(self.ranks)
        ]
        return web.json_response({"process_start_time": 1.7e9 + self.starts + worker / 10, "loads": loads})

    async def _close_session(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            self.cache.sessions.pop((await request.json())["session_id"], None)
        return web.Response()
