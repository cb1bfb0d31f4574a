"""Publishes a simulated engine's KV events on loopback, and replays them. Needs pyzmq."""

import asyncio
import time
from collections import deque
from typing import Any, Self

import msgpack
import zmq
from zmq.asyncio import Context, Socket

POSITIONS = {
    "BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys "
    "group_idx kv_cache_spec_kind",
    "BlockRemoved": "block_hashes medium group_idx",
    "AllBlocksCleared": "",
}


class Publisher:
    """Entering it again is a restart on the same ports."""

    def __init__(self, *, arrays: bool = False, replays: bool = True, buffer: int = 10_000) -> None:
        """`arrays` speaks as older releases do."""
        self.arrays, self.replays = arrays, replays
        self.port = self.replay_port = self.sent = 0
        self.muted = False  # batches go to the replay buffer alone, as when a subscriber falls behind
        self.unqueued = slice(0)  # the messages of each replay that are dropped, as when its socket's queue is full
        self._buffer: deque[tuple[bytes, bytes]] = deque(maxlen=buffer)

    async def __aenter__(self) -> Self:
        self._context = Context()
        self._live, self.port = self._bind(zmq.XPUB, self.port)
        replay, self.replay_port = self._bind(zmq.ROUTER, self.replay_port)
        self._replaying = asyncio.create_task(self._replay(replay))
        self.sent = 0
        self._buffer.clear()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._replaying.cancel()
        await asyncio.wait([self._replaying])
        self._context.destroy(linger=0)

    async def subscribed(self) -> None:
        await self._live.recv()

    def publish(self, events: list[dict[str, Any]]) -> None:
        batch = [self._array(event) for event in events] if self.arrays else events
        message = self.sent.to_bytes(8), msgpack.packb([time.time(), batch, 0])
        self.sent += 1
        self._buffer.append(message)
        if not self.muted:
            self._live.send_multipart([b"", *message])

    def _array(self, event: dict[str, Any]) -> list[Any]:
        return [event["type"], *(event.get(name) for name in POSITIONS[event["type"]].split())]

    def _bind(self, kind: int, port: int) -> tuple[Socket, int]:
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.bind(f"tcp://127.0.0.1:{port or '*'}")
        return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    async def _replay(self, socket: Socket) -> None:
        topic = [] if self.arrays else [b""]
        while True:
            client, _, start = await socket.recv_multipart()
            messages = [*(batch for batch in self._buffer if batch[0] >= start), (b"\xff" * 8, b"")]
            del messages[self.unqueued]
            for message in messages:
                await socket.send_multipart([client, b"", *topic, *message])
