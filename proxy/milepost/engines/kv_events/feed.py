"""Follow one backend's KV events for as long as it advertises the same source."""

import asyncio
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import structlog
from yarl import URL

from milepost.config import BackendSettings
from milepost.engines.kv_events.decode import BadEvents, Cleared, decode
from milepost.engines.kv_events.index import BlockIndex, Overflow
from milepost_tokenizers.steps import Steps

log = structlog.get_logger()

RETRY_SECONDS = 5.0  # the pause after a subscriber has failed
RECONNECT_SECONDS = 0.1  # without a pause, a port that hangs up at once would keep a core busy


class Addresses(NamedTuple):
    """The ZeroMQ addresses of a publisher of KV events."""

    live: str
    replay: str | None  # where it sends past batches again, if it does


@dataclass(frozen=True, slots=True)
class EventSource:
    """The ports on a backend's own host at which its engine publishes KV events."""

    port: int
    replay_port: int | None = None
    topic: str = ""

    def addresses(self, host: str) -> Addresses:
        """Return where to connect for events and for replays, given the backend's host."""
        live = f"tcp://{host}:{self.port}"
        if self.replay_port is None:
            return Addresses(live, None)
        return Addresses(live, f"tcp://{host}:{self.replay_port}")

    def of_rank(self, rank: int) -> "EventSource":
        """Return the source of a data-parallel rank, whose ports follow those of the first."""
        replay_port = self.replay_port
        if replay_port:
            replay_port += rank
        return EventSource(self.port + rank, replay_port, self.topic)


class EventLog:
    """The log of one publisher applies its batches in order, and knows whether any is missing."""

    def __init__(self) -> None:
        self.index = BlockIndex()
        self.next = 0  # the number of the batch that is due
        self.losses = 0  # gaps that could not be filled, and batches that could not be used
        self.complete = False  # it has had every batch since the engine's cache was last empty
        self.connected = False

    def add(self, number: int, payload: bytes) -> Steps[None]:
        """Apply the batch of this number to the index. A gap or a bad batch counts as a loss."""
        if number < self.next:
            return  # it has come both live and in a replay
        if number > self.next:
            self._note_loss()
        if number == 0:
            self.complete = True
        self.next = number + 1
        events = []
        try:
            for event in decode(payload):
                events.append(event)
                yield
            yield from self.index.applying(events)
        except (BadEvents, Overflow):
            self._note_loss()
            return
        if Cleared() in events:
            self.complete = True

    def adopt(self, tokens: "array[int]", origin: int) -> Steps[None]:
        """Place the orphans of a prefilled prompt. If they do not fit, that counts as a loss."""
        try:
            yield from self.index.adopt(tokens, origin)
        except Overflow:
            self._note_loss()

    def restart(self) -> None:
        """Start again with an empty index, for a publisher that will count from 0."""
        self.index = BlockIndex()
        self.next = 0
        self.complete = False

    def _note_loss(self) -> None:
        """Forget every block, since what was missed may have removed any of them.

        `BlockIndex.adopt` fills the index again as requests come.
        """
        self.index.clear()
        self.complete = False
        self.losses += 1


class EventFeed:
    """A feed is a background task that fills an `EventLog` from a source, until it is closed."""

    def __init__(self, settings: BackendSettings, source: EventSource) -> None:
        self.source = source
        self.log = EventLog()
        self.lacks_pyzmq = False
        self._task = asyncio.create_task(self._follow(settings))

    async def close(self) -> None:
        """Stop following the source, and wait until the sockets are closed."""
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _follow(self, settings: BackendSettings) -> None:
        backend = settings.name
        try:
            from milepost.engines.kv_events.subscriber import Subscriber
        except ImportError:
            self.lacks_pyzmq = True
            warning = "backend publishes KV events; install milepost[events] to use them"
            log.warning(warning, backend=backend)
            return
        # Only the ports come from the server. It advertises wildcards, and Milepost dials only
        # hosts that it was given.
        host = URL(settings.url).host_subcomponent or ""
        address, replay = self.source.addresses(host)
        log.info("following KV events", backend=backend, address=address, replay=replay)
        while True:
            try:
                await Subscriber(backend, host, self.source, self.log).run()
                await asyncio.sleep(RECONNECT_SECONDS)
            except Exception:
                log.exception("KV events failed", backend=backend)
                await asyncio.sleep(RETRY_SECONDS)
