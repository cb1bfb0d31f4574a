"""Follow one backend's KV events for as long as it advertises the same source."""

import asyncio
from dataclasses import dataclass

import structlog
from yarl import URL

from milepost.config import BackendSettings
from milepost.engines.kv_events.decode import BadEvents, Cleared, decode
from milepost.engines.kv_events.index import BlockIndex, Overflow
from milepost_tokenizers.steps import Steps

log = structlog.get_logger()

RETRY_SECONDS = 5.0
RECONNECT_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class EventSource:
    """ZeroMQ ports on the backend's own host, or sockets in the private folder of an engine that Milepost started."""

    port: int
    replay_port: int | None = None
    topic: str = ""
    sockets: tuple[str, str] | None = None  # for events and for replays, in place of the ports

    def addresses(self, host: str) -> tuple[str, str | None]:
        """Return where to connect for events, and where for replays."""
        if self.sockets:
            return self.sockets
        if self.replay_port is None:
            return f"tcp://{host}:{self.port}", None
        return f"tcp://{host}:{self.port}", f"tcp://{host}:{self.replay_port}"

    def of_rank(self, rank: int) -> "EventSource":
        """Give the ports of a data-parallel rank, which follow those of the first."""
        return EventSource(self.port + rank, self.replay_port and self.replay_port + rank, self.topic)


class EventLog:
    """Applies one publisher's batches in order, and knows whether any is missing."""

    def __init__(self) -> None:
        self.index = BlockIndex()
        self.next = 0  # the number of the batch that is due
        self.losses = 0  # gaps that could not be filled, and batches that could not be used
        self.complete = False  # it has had every batch since the engine's cache was last empty
        self.connected = False

    def add(self, number: int, payload: bytes) -> Steps[None]:
        if number < self.next:
            return  # it has come both live and in a replay
        if number > self.next:
            self._lose()
        self.complete |= number == 0
        self.next = number + 1
        try:
            events = []
            for event in decode(payload):
                events.append(event)
                yield
            yield from self.index.applying(events)
        except (BadEvents, Overflow):
            self._lose()
        else:
            self.complete |= Cleared() in events

    def restart(self) -> None:
        self.index, self.next, self.complete = BlockIndex(), 0, False

    def _lose(self) -> None:
        """Forget every block, since what was missed may have removed any. `BlockIndex.adopt` fills it again."""
        self.index.clear()
        self.complete = False
        self.losses += 1


class EventFeed:
    def __init__(self, settings: BackendSettings, source: EventSource) -> None:
        self.source = source
        self.log = EventLog()
        self.lacks_pyzmq = False
        self._task = asyncio.create_task(self._follow(settings))

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _follow(self, settings: BackendSettings) -> None:
        try:
            from milepost.engines.kv_events.subscriber import Subscriber
        except ImportError:
            self.lacks_pyzmq = True
            log.warning("backend publishes KV events; install milepost[events] to use them", backend=settings.name)
            return
        # Only the ports come from the server: it advertises wildcards, and Milepost dials only hosts it was given.
        host = URL(settings.url).host_subcomponent or ""
        address, replay = self.source.addresses(host)
        log.info("following KV events", backend=settings.name, address=address, replay=replay)
        while True:
            try:
                await Subscriber(settings.name, host, self.source, self.log).run()
                await asyncio.sleep(RECONNECT_SECONDS)  # or a port that hangs up at once would keep a core busy
            except Exception:
                log.exception("KV events failed", backend=settings.name)
                await asyncio.sleep(RETRY_SECONDS)
