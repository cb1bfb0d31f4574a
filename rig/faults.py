"""Three replicas on one Redis and two llama-servers, whose parts are broken in turn under the load of `same_answers`.

A failed request is excused only if it was in progress on the replica or backend that was killed.
"""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from rig.agents import play
from rig.redis_servers import Group, sentinel_group, until
from rig.same_answers import REFERENCE_FLAGS, Run
from rig.servers import Argument, LlamaServer, MilepostServer, Server

REPLICAS = 3
CLAIM_PERIOD = 2
NOTICE_SECONDS = 1.0  # within which a request on a killed process fails


@dataclass
class Stage:
    group: Group
    engines: Sequence[LlamaServer]
    replicas: Sequence[MilepostServer]
    urls: list[str]  # those that a balancer would use
    seconds: float
    kills: list[tuple[float, Server]] = field(default_factory=list)

    async def kill_redis(self) -> None:
        """Both of its servers, so that there is nothing to fail over to."""
        primary = await self.group.primary()
        running = sorted((each for each in self.group.servers if each.alive), key=lambda each: each is not primary)
        for server in reversed(running):
            await server.stop(signal.SIGKILL)
        await asyncio.sleep(self.seconds)
        for server in running:
            await server.start()
        await primary.call("REPLICAOF", "NO", "ONE")  # it may have been started as a replica

    async def freeze_redis(self) -> None:
        running = [server for server in (self.group.sentinel, *self.group.servers) if server.alive]
        for server in running:
            server.freeze()
        try:
            await asyncio.sleep(self.seconds)
        finally:
            for server in reversed(running):
                server.freeze(False)

    async def flush_redis(self) -> None:
        await (await self.group.primary()).call("FLUSHALL")

    async def fail_over(self) -> None:
        await self.group.fail_over()

    async def kill_replica(self) -> None:
        """While it holds a slot, which a request that would run for minutes makes sure of."""
        victim = self.replicas[0]
        body = {"messages": [{"role": "user", "content": "Go on."}], "stream": True, "ignore_eos": True}
        async with aiohttp.ClientSession() as http, http.post(f"{victim.url}/v1/chat/completions", json=body) as held:
            await held.content.readany()
            self.urls.remove(victim.url)
            await self._kill(victim)
        await victim.start()
        self.urls.append(victim.url)

    async def kill_backend(self) -> None:
        await self._kill(self.engines[0])
        await asyncio.sleep(self.seconds / 2)
        await self.engines[0].start()

    async def healed(self) -> bool:
        return all([(await _admin(each, "stats"))["state"] == "shared" for each in self.replicas])

    async def in_flight(self) -> int:
        """Count the leases, as every replica sees them."""
        return sum([b["in_flight"] for each in self.replicas for b in (await _admin(each, "backends"))["items"]])

    def excuses(self, url: str, started: float, ended: float) -> bool:
        return any(
            started <= at <= ended <= at + NOTICE_SECONDS and (server in self.engines or server.url == url)
            for at, server in self.kills
        )

    async def _kill(self, server: Server) -> None:
        self.kills.append((time.monotonic(), server))
        await server.stop(signal.SIGKILL)


FAULTS: dict[str, Callable[[Stage], Awaitable[None]]] = {
    "fail-over": Stage.fail_over,
    "kill-redis": Stage.kill_redis,
    "freeze-redis": Stage.freeze_redis,
    "flush-redis": Stage.flush_redis,
    "kill-replica": Stage.kill_replica,
    "kill-backend": Stage.kill_backend,
}


async def fault_run(kind: str, faults: Sequence[str], seconds: float, turns: int, folder: Path) -> dict[str, Any]:
    (slots := folder / "slots").mkdir()
    async with AsyncExitStack() as stack:
        group = await stack.enter_async_context(sentinel_group(folder))
        engines = [
            LlamaServer(kind, "-np", 2, "--cache-ram", 4, "--slot-save-path", slots, folder=folder) for _ in "ab"
        ]
        flags: list[Argument] = ["--steer", "store", "--redis", group.url, "--claim-period", CLAIM_PERIOD]
        replicas = [MilepostServer([each.url for each in engines], *flags, folder=folder) for _ in range(REPLICAS)]
        reference = LlamaServer(kind, *REFERENCE_FLAGS, folder=folder)
        for server in (*engines, *replicas, reference):
            await stack.enter_async_context(server)
        stage = Stage(group, engines, replicas, [each.url for each in replicas], seconds)

        async def reuse(seed: int) -> float:
            played = await play(stage.urls, [each.url for each in engines], turns=turns, seed=seed)
            return round(1 - played["read"] / played["prompt"], 3)

        before = await reuse(1)
        run, stop = Run(stage.urls), asyncio.Event()
        load = asyncio.create_task(run.play(10**9, stop))
        try:
            for name in faults:
                await asyncio.sleep(seconds / 2)
                await FAULTS[name](stage)
                await until(stage.healed)
            await asyncio.sleep(max(seconds / 2, 2 * CLAIM_PERIOD))
        finally:
            stop.set()
            await load
        after, left = await reuse(2), await stage.in_flight()
        aborted = sum(not engine.alive for engine in engines)
        verdict = await run.judge(reference.url, always_measure_noise=False)
    unexcused = sum(not stage.excuses(*failure) for failure in run.failures)
    found = {"replies": verdict.replies, "errors": verdict.errors, "unexcused": unexcused, "aborted": aborted}
    return found | {
        "worst": round(verdict.worst, 4),
        "same": verdict.same,
        "leases": left,
        "before": before,
        "after": after,
    }


async def _admin(replica: Server, path: str) -> Any:
    async with aiohttp.ClientSession() as http, http.get(f"{replica.url}/admin/{path}") as response:
        return await response.json()
