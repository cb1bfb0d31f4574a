"""Real Redis on loopback: one server, a Sentinel group, or a Cluster."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, RedisError

from rig.servers import LOOPBACK, Argument, Server, free_port
from rig.tools import find_program

GROUP = "primary"
SLOTS = 16_384
PATIENCE = 30


class RedisServer(Server):
    """Keeps nothing on disk."""

    def __init__(self, *flags: Argument, folder: Path, program: str = "redis-server", config: str = "") -> None:
        super().__init__([], folder, label=program)
        self.url = f"redis://{self.name}"
        (path := folder / f"redis-{self.port}.conf").write_text(config)
        own: list[Argument] = [] if "--sentinel" in flags else ["--save", "", "--dbfilename", f"{self.port}.rdb"]
        self.command = [*map(str, [find_program(program), path, "--bind", LOOPBACK, "--port", self.port, *own, *flags])]

    async def call(self, *command: str | int | bytes) -> Any:
        async with Redis.from_url(self.url, protocol=2, socket_timeout=5) as client:
            client.response_callbacks.clear()
            return await client.execute_command(*command)  # type: ignore[no-untyped-call]

    def freeze(self, frozen: bool = True) -> None:
        assert self.process is not None
        self.process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    async def _until_ready(self) -> None:
        async def answers() -> bool:
            if not self.alive:
                raise RuntimeError(f"Redis exited:\n{self.log()[-2000:]}")
            try:
                return bool(await self.call("PING"))
            except AuthenticationError:
                return True

        await until(answers)


async def until(check: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(PATIENCE):
        while True:
            with suppress(RedisError):
                if await check():
                    return
            await asyncio.sleep(0.05)


@dataclass(frozen=True, slots=True)
class Group:
    url: str
    servers: Sequence[RedisServer]
    sentinel: RedisServer

    async def primary(self) -> RedisServer:
        _, port = await self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP)
        return next(server for server in self.servers if server.port == int(port))

    async def until_safe(self) -> None:
        """The sentinel knows of a replica that could take over."""

        async def known() -> bool:
            replicas = await self.sentinel.call("SENTINEL", "REPLICAS", GROUP)
            return any({b"master-link-status": b"ok", b"flags": b"slave"}.items() <= _pairs(each) for each in replicas)

        await until(known)

    async def fail_over(self) -> None:
        """Kills the primary, and returns once the sentinel has named another."""
        await self.until_safe()
        old = await self.primary()
        await old.stop(signal.SIGKILL)

        async def replaced() -> bool:
            return await self.primary() is not old

        await until(replaced)


@asynccontextmanager
async def sentinel_group(folder: Path) -> AsyncIterator[Group]:
    prompt = ("--repl-diskless-sync-delay", 0)
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(RedisServer(*prompt, folder=folder))
        second = await stack.enter_async_context(
            RedisServer(*prompt, "--replicaof", LOOPBACK, first.port, folder=folder)
        )

        async def linked() -> bool:
            return b"master_link_status:up" in await second.call("INFO", "replication")

        await until(linked)
        config = f"sentinel monitor {GROUP} {LOOPBACK} {first.port} 1\nsentinel down-after-milliseconds {GROUP} 1000\n"
        sentinel = await stack.enter_async_context(RedisServer("--sentinel", folder=folder, config=config))
        yield Group(f"redis+sentinel://{sentinel.name}/{GROUP}", (first, second), sentinel)


@asynccontextmanager
async def cluster(folder: Path, size: int = 3) -> AsyncIterator[str]:
    """Gives its URL."""
    async with AsyncExitStack() as stack:
        nodes: list[tuple[RedisServer, int]] = []
        for number in range(size):
            bus = free_port()
            flags = ("--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"nodes-{bus}.conf")
            node = await stack.enter_async_context(RedisServer(*flags, folder=folder))
            await node.call("CLUSTER", "ADDSLOTSRANGE", number * SLOTS // size, (number + 1) * SLOTS // size - 1)
            for other, port in nodes:
                await node.call("CLUSTER", "MEET", LOOPBACK, other.port, port)
            nodes.append((node, bus))

        async def formed() -> bool:
            return all([b"cluster_state:ok" in await node.call("CLUSTER", "INFO") for node, _ in nodes])

        await until(formed)
        yield "redis+cluster://" + ",".join(node.name for node, _ in nodes)


def _pairs(flat: Sequence[bytes]) -> set[tuple[bytes, bytes]]:
    return set(zip(flat[::2], flat[1::2], strict=True))
