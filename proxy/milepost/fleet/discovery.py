"""Find backends by a DNS name that has an address for each of them.

A scaled Compose service has such a name, and so does a headless Service in Kubernetes.
"""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import replace

import structlog
from yarl import URL

from milepost.config import BackendSettings
from milepost.config.backend_url import DNS

log = structlog.get_logger()

LOOKUP_TIMEOUT = 5.0  # seconds
MAX_ADDRESSES = 1024


async def look_up(settings: BackendSettings) -> list[BackendSettings]:
    """Return a backend's settings for each address of a `dns+` URL. Raises OSError.

    A server with both kinds of address would count twice, so IPv6 is used only where the name has
    no IPv4 address.
    """
    url = URL(settings.url.removeprefix(DNS))
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(LOOKUP_TIMEOUT):
        records = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)

    addresses = set()
    ipv4_addresses = set()
    for family, *_, (address, *_) in records:
        addresses.add(str(address))
        if family == socket.AF_INET:
            ipv4_addresses.add(str(address))
    return [
        replace(
            settings,
            url=str(url.with_host(address)),
            name=f"{settings.name}/{address}",
            host=url.raw_authority,
        )
        for address in sorted(ipv4_addresses or addresses)[:MAX_ADDRESSES]
    ]


class Discovery:
    """Looks up one name every `interval` seconds, until its `task` is cancelled.

    `changed` is called after the first lookup, and whenever the addresses change.
    """

    def __init__(
        self,
        settings: BackendSettings,
        interval: float,
        changed: Callable[[], None],
    ) -> None:
        self.backends: list[BackendSettings] | None = None  # None until the first lookup has ended
        self.settings = settings
        self.task = asyncio.create_task(self._follow(interval, changed))

    async def _follow(self, interval: float, changed: Callable[[], None]) -> None:
        failing = False  # a run of failures draws one warning
        while True:
            try:
                found = await look_up(self.settings)
                failing = False
            except OSError as error:
                if not failing:
                    log.warning(
                        "lookup failed; keeping the last addresses",
                        backend=self.settings.name,
                        cause=str(error) or type(error).__name__,
                    )
                found = self.backends or []
                failing = True
            if found != self.backends:
                self.backends = found
                changed()
            await asyncio.sleep(interval)
