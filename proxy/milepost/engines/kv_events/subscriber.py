"""One connection to a publisher of KV events. This is the only module that needs pyzmq.

A live message has three frames: the topic, the batch's number in 8 bytes, and its payload. A
publisher drops batches for a slow subscriber, so it may also have a *replay* socket, which sends
again every batch from a given number on.
"""

import asyncio

import structlog
import zmq
from zmq.asyncio import Context, Poller, Socket
from zmq.utils.monitor import parse_monitor_message

from milepost.engines.kv_events.feed import EventLog, EventSource
from milepost_tokenizers.steps import sliced

log = structlog.get_logger()

QUIET_MS = 1000  # after this much silence the replay is asked whether the last batch went missing
REPLAY_TIMEOUT_MS = 2000
# A publisher sends a replay all at once, and its socket drops what does not fit its queue of 1,000.
# So after this many batches, the rest is asked for again.
LONG_REPLAY_BATCHES = 100
HEARTBEAT_INTERVAL_MS = 5000
HEARTBEAT_TIMEOUT_MS = 3 * HEARTBEAT_INTERVAL_MS
MAX_BATCH_BYTES = 64 * 1024**2
CONNECTION_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
NUMBER_BYTES = 8
END_OF_REPLAY = b"\xff" * NUMBER_BYTES  # in place of a batch's number


class Subscriber:
    """A subscriber passes one publisher's batches to an `EventLog`, while the connection lasts."""

    def __init__(self, backend: str, host: str, source: EventSource, events: EventLog) -> None:
        self._backend = backend
        self._is_ipv6 = host.startswith("[")
        self._topic = source.topic
        self._addresses = source.addresses(host)
        self._events = events

    async def run(self) -> None:
        """Follow the publisher until it disconnects, and then leave the log empty."""
        with self._socket(zmq.SUB) as live, live.get_monitor_socket(CONNECTION_EVENTS) as monitor:
            live.subscribe(self._topic.encode())
            live.connect(self._addresses.live)
            try:
                await self._listen(live, monitor)
            finally:
                live.disable_monitor()
                self._events.connected = False
                self._events.restart()

    async def _listen(self, live: Socket, monitor: Socket) -> None:
        """Take batches from `live`, until `monitor` reports that it has been disconnected."""
        poller = Poller()
        poller.register(live, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        latest_number = -1
        while True:
            ready = dict(await poller.poll(QUIET_MS))
            if monitor in ready:
                report = parse_monitor_message(await monitor.recv_multipart())
                if report["event"] == zmq.EVENT_DISCONNECTED:
                    return
                self._events.connected = True
            if live not in ready:
                await self._catch_up()
                continue

            frames = await live.recv_multipart()
            if len(frames) != 3:
                continue
            _topic, number_frame, payload = frames
            number = int.from_bytes(number_frame)
            if number <= latest_number:  # a relay in between has hidden a restart
                self._events.restart()
            latest_number = number
            if number > self._events.next:
                await self._catch_up()
            await self._add(number, payload)

    async def _catch_up(self) -> None:
        """Have the publisher replay every batch from the one that is due, if it can."""
        if self._addresses.replay is None or not self._events.connected:
            return
        was_long = True
        while was_long:
            was_long = await self._replay(self._addresses.replay) >= LONG_REPLAY_BATCHES

    async def _replay(self, address: str) -> int:
        """Ask for one replay, and apply it up to its end or its first hole. Count its batches."""
        count = 0
        # A new socket each time, so that a late answer to one request cannot pass for the next.
        with self._socket(zmq.DEALER) as replay:
            replay.connect(address)
            await replay.send_multipart([b"", self._events.next.to_bytes(NUMBER_BYTES)])
            while await replay.poll(REPLAY_TIMEOUT_MS):
                frames = await replay.recv_multipart()
                if len(frames) < 3:
                    break
                # Before these come an empty frame and the topic, which older releases leave out.
                *_, number_frame, payload = frames
                number = int.from_bytes(number_frame)
                follows_hole = count > 0 and number > self._events.next
                if number_frame == END_OF_REPLAY or follows_hole:
                    break
                await self._add(number, payload)
                count += 1
        return count

    async def _add(self, number: int, payload: bytes) -> None:
        """Apply a batch in slices. Warn of the 1st, 2nd, 4th, 8th loss and so on."""
        losses_before = self._events.losses
        await sliced(self._events.add(number, payload))
        losses = self._events.losses
        is_power_of_two = losses.bit_count() == 1
        if losses > losses_before and is_power_of_two:
            warning = "KV events are incomplete; estimating the rest"
            log.warning(warning, backend=self._backend, n=losses)
        await asyncio.sleep(0)  # a socket with a backlog never yields by itself

    def _socket(self, kind: int) -> Socket:
        socket = Context.instance().socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, self._is_ipv6)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_BATCH_BYTES)
        socket.setsockopt(zmq.HEARTBEAT_IVL, HEARTBEAT_INTERVAL_MS)
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, HEARTBEAT_TIMEOUT_MS)
        return socket
