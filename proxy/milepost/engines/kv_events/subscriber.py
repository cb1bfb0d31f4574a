"""One connection to a publisher of KV events. The only module that needs pyzmq."""

import asyncio

import structlog
import zmq
from zmq.asyncio import Context, Poller, Socket
from zmq.utils.monitor import parse_monitor_message

from milepost.engines.kv_events.feed import EventLog, EventSource
from milepost_tokenizers.steps import sliced

log = structlog.get_logger()

QUIET_MS = 1000  # after this much silence the replay is asked whether the last batch went missing
REPLAY_MS = 2000
PING_MS = 5000
LARGEST_BATCH = 64 * 1024**2
WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
END_OF_REPLAY = b"\xff" * 8


class Subscriber:
    def __init__(self, backend: str, host: str, source: EventSource, events: EventLog) -> None:
        self._backend, self._host, self._source, self._events = backend, host, source, events
        self._address, self._replay_address = source.addresses(host)

    async def run(self) -> None:
        """Returns when the publisher has gone or started again, and leaves the log empty."""
        with self._socket(zmq.SUB) as live, live.get_monitor_socket(WATCHED) as monitor:
            live.subscribe(self._source.topic.encode())
            live.connect(self._address)
            try:
                await self._listen(live, monitor)
            finally:
                live.disable_monitor()
                self._events.connected = False
                self._events.restart()

    async def _listen(self, live: Socket, monitor: Socket) -> None:
        poller, latest = Poller(), -1
        for socket in (live, monitor):
            poller.register(socket, zmq.POLLIN)
        while True:
            ready = dict(await poller.poll(QUIET_MS))
            if monitor in ready:
                if parse_monitor_message(await monitor.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED:
                    return
                self._events.connected = True
            if live not in ready:
                await self._catch_up()
                continue
            frames = await live.recv_multipart()
            if len(frames) != 3:
                continue
            number = int.from_bytes(frames[1])
            if number <= latest:  # a relay in between has hidden a restart
                self._events.restart()
            latest = number
            if number > self._events.next:
                await self._catch_up()
            await self._add(number, frames[2])

    async def _catch_up(self) -> None:
        if self._replay_address is None or not self._events.connected:
            return
        # A socket of its own each time, so that a late answer to one request cannot pass for the next.
        with self._socket(zmq.DEALER) as replay:
            replay.connect(self._replay_address)
            await replay.send_multipart([b"", self._events.next.to_bytes(8)])
            while await replay.poll(REPLAY_MS):
                frames = await replay.recv_multipart()  # older releases leave out the topic before these two
                if len(frames) < 3 or frames[-2] == END_OF_REPLAY:
                    return
                await self._add(int.from_bytes(frames[-2]), frames[-1])

    async def _add(self, number: int, payload: bytes) -> None:
        losses = self._events.losses
        await sliced(self._events.add(number, payload))
        if self._events.losses > losses and self._events.losses.bit_count() == 1:  # ever more rarely
            log.warning("KV events are incomplete; estimating the rest", backend=self._backend, n=self._events.losses)
        await asyncio.sleep(0)  # a socket with a backlog never yields by itself

    def _socket(self, kind: int) -> Socket:
        socket = Context.instance().socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, self._host.startswith("["))
        socket.setsockopt(zmq.MAXMSGSIZE, LARGEST_BATCH)
        socket.setsockopt(zmq.HEARTBEAT_IVL, PING_MS)
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 3 * PING_MS)
        return socket
