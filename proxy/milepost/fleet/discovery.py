"""Find backends by a DNS name that has an address for each, as a scaled Compose service or a headless Service does."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import replace

import structlog
from yarl import URL

from milepost.config import BackendSettings
from milepost.config.backend_url import DNS

log = structlog.get_logger()

LOOKUP_SECONDS = 5.0
MOST_ADDRESSES = 1024


async def look_up(settings: BackendSettings) -> list[BackendSettings]:
    """Give a backend for each address of a `dns+` URL. Raises OSError.

    A server with both kinds of address would count twice, so IPv6 is used only where the name has no other.
    """
    url = URL(settings.url.removeprefix(DNS))
    async with asyncio.timeout(LOOKUP_SECONDS):
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    found = [each for each in found if each[0] == socket.AF_INET] or found
    addresses = sorted({str(each[4][0]) for each in found})[:MOST_ADDRESSES]
    return [
        replace(settings, url=str(url.with_host(address)), name=f"{settings.name}/{address}", host=url.raw_authority)
        for address in addresses
    ]


class Discovery:
    """Follows one name. `changed` is called after the first lookup, and whenever the addresses change."""

    def __init__(self, settings: BackendSettings, interval: float, changed: Callable[[], None]) -> None:
        self.backends: list[BackendSettings] | None = None  # None until the first lookup has ended
        self.settings = settings
        self.task = asyncio.create_task(self._follow(interval, changed))

    async def _follow(self, interval: float, changed: Callable[[], None]) -> None:
        failing = False
        while True:
            try:
                found, failing = await look_up(self.settings), False
            except OSError as error:
                if not failing:
                    cause = str(error) or type(error).__name__
                    log.warning("lookup failed; keeping the last addresses", backend=self.settings.name, cause=cause)
                found, failing = self.backends or [], True
            if found != self.backends:
                self.backends = found
                changed()
            await asyncio.sleep(interval)
