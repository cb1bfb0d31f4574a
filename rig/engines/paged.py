"""Look-alikes of vLLM 0.35 and SGLang 1.0, started with their flags for reporting cached tokens."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from aiohttp import web

from milepost.sim.model import pieces, tokenize
from rig.engines.caches.base import Task
from rig.engines.caches.paged import Event, PagedCache
from rig.engines.model import Speed
from rig.engines.plain import INSTANT, PlainEngine, refusing_malformed
from rig.engines.template import render
from rig.engines.wire import Json

if TYPE_CHECKING:
    from rig.engines.publisher import Publisher

MOST_WORDS = 100_000


class PagedEngine(PlainEngine):
    detokenized = "prompt"  # the field that holds the text

    def __init__(
        self, cache: PagedCache, *, publisher: "Publisher | None" = None, speed: Speed = INSTANT, name: str = "sim"
    ) -> None:
        super().__init__(cache, parallel=256, speed=speed, name=name)
        self.cache, self.publisher = cache, publisher
        self.other_load = (0, 0)  # running and waiting requests of clients that connect directly
        self._words: dict[int, str] = {}
        if publisher:
            cache.announce = lambda events: publisher.publish([self._worded(event) for event in events])

    async def __aenter__(self) -> Self:
        if self.publisher:
            await self.publisher.__aenter__()
        return await super().__aenter__()

    async def __aexit__(self, *error: object) -> None:
        if not self.publisher:
            return await super().__aexit__(*error)
        self.publisher.muted = True  # a process that ends does not announce that its cache goes
        await super().__aexit__(*error)
        await self.publisher.__aexit__()
        self.publisher.muted = False
        return None

    @property
    def _load(self) -> tuple[int, int]:
        return self.model.running + self.other_load[0], self.model.waiting + self.other_load[1]

    def _worded(self, event: Event) -> Event:
        return event

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.post("/tokenize", self._tokenize), web.post("/detokenize", self._detokenize)]

    def _cards(self) -> list[Json]:
        return [{**card, "root": self.name, "parent": None, "max_model_len": self.context} for card in super()._cards()]

    def _task(self, body: Json, chat: bool) -> Task:
        return Task(super()._task(body, chat).tokens, salt=body.get("cache_salt") or "")

    async def _tokenize(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            body = await request.json()
            text = render(body) if "messages" in body else body["prompt"]
            tokens = tokenize(text)
        if len(self._words) < MOST_WORDS:
            self._words.update(zip(tokens, pieces(text), strict=True))
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})

    async def _detokenize(self, request: web.Request) -> web.Response:
        """Tokens are hashes, so only words that it has tokenised can be given back."""
        with refusing_malformed():
            text = "".join(self._words.get(token, "?") for token in (await request.json())["tokens"])
        return web.json_response({self.detokenized: text})


class VllmEngine(PagedEngine):
    owner = "vllm"

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.get("/metrics", self._metrics), web.get("/kv_event_sources", self._sources)]

    def _worded(self, event: Event) -> Event:
        worded = {name: value for name, value in event.items() if name != "cache_salt"}
        if event["type"] == "BlockStored":
            worded = {"type": "", "lora_name": None, "group_idx": 0, "kv_cache_spec_kind": "full_attention"} | worded
            if event["cache_salt"] and event["parent_block_hash"] is None:
                worded["extra_keys"] = [[event["cache_salt"]], *[None] * (len(event["block_hashes"]) - 1)]
        return worded

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        size, labels = self.cache.block_size, f'engine="0",model_name="{self.name}"'
        lines = [
            f"process_start_time_seconds {1.7e9 + self.starts}",
            "# TYPE vllm:num_requests_running gauge",
            f"vllm:num_requests_running{{{labels}}} {self._load[0]:.1f}",
            f"vllm:num_requests_waiting{{{labels}}} {self._load[1]:.1f}",
            f'vllm:cache_config_info{{block_size="{size}",enable_prefix_caching="True",engine="0",'
            f'num_gpu_blocks="{self.cache.capacity // size}",prefix_match_unit="None"}} 1.0',
        ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _sources(self, _: web.Request) -> web.Response:
        if not (publisher := self.publisher):
            return web.json_response({})
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{publisher.port}",
            "replay_endpoint": f"tcp://*:{publisher.replay_port}" if publisher.replays else None,
            "topic": "",
        }
        return web.json_response({"0": source})


class SglangEngine(PagedEngine):
    owner = "sglang"
    detokenized = "text"

    def __init__(self, cache: PagedCache, *, flags: Json | None = None, **options: Any) -> None:
        """`flags` are launch settings, by their names in /server_info."""
        super().__init__(cache, **options)
        self.health_checks = 0  # each makes the real server generate a token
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

    async def _health(self, _: web.Request) -> web.Response:
        self.health_checks += 1
        return web.Response()

    async def _info(self, _: web.Request) -> web.Response:
        events = None
        if publisher := self.publisher:
            events = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": publisher.port, "topic": ""}
            events |= {"block_size": self.cache.block_size, "dp_size": 1}
            events |= {"replay_endpoint_port_base": publisher.replay_port} if publisher.replays else {}
        sizes = {"page_size": self.cache.block_size, "max_total_num_tokens": self.cache.capacity}
        return web.json_response({"model_path": self.name, **self.flags, **sizes, "kv_events": events})

    async def _loads(self, _: web.Request) -> web.Response:
        rank = {"dp_rank": 0, "num_running_reqs": self._load[0], "num_waiting_reqs": self._load[1]}
        return web.json_response({"process_start_time": 1.7e9 + self.starts, "loads": [rank]})

    async def _close_session(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            self.cache.sessions.pop((await request.json())["session_id"], None)
        return web.Response()
