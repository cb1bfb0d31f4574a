"""Follows one backend's KV events for as long as it advertises the same source."""

import asyncio

import structlog
from yarl import URL

from milepost.cache.event_log import EventLog
from milepost.config import BackendSettings
from milepost.engines.engine import EventSource

log = structlog.get_logger()

RETRY_SECONDS = 5.0


class Feed:
    def __init__(self, settings: BackendSettings, source: EventSource) -> None:
        self.source = source
        self.log = EventLog()
        self._task = asyncio.create_task(self._follow(settings))

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _follow(self, settings: BackendSettings) -> None:
        try:
            from milepost.engines.subscriber import Subscriber
        except ImportError:
            log.warning("backend publishes KV events; install milepost[events] to use them", backend=settings.name)
            return
        # Only the ports come from the server: it advertises wildcards, and Milepost dials only hosts it was given.
        host = URL(settings.url).host_subcomponent or ""
        log.info("following KV events", backend=settings.name, port=self.source.port, replay=self.source.replay_port)
        while True:
            try:
                await Subscriber(settings.name, host, self.source, self.log).run()
            except Exception:
                log.exception("KV events failed", backend=settings.name)
                await asyncio.sleep(RETRY_SECONDS)
