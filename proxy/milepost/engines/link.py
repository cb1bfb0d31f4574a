"""HTTP to the backends."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from yarl import URL

from milepost.config import BackendSettings

LONGEST_HEADER = 64 * 1024
KEEPALIVE = 2.0  # below the 5 s after which uvicorn and llama.cpp close an idle socket
LARGEST_ANSWER = 256 * 1024**2
LONGEST_TEXT = 4 * 1024**2

NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


@dataclass(frozen=True, slots=True)
class Sessions:
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession  # opens a new socket for every request


@asynccontextmanager
async def open_sessions(connect_timeout: float, idle_timeout: float) -> AsyncIterator[Sessions]:
    def session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout, sock_read=idle_timeout or None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )

    async with (
        session(aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE)) as pooled,
        session(aiohttp.TCPConnector(limit=0, force_close=True)) as fresh,
    ):
        yield Sessions(pooled, fresh)


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: Any  # None unless it was JSON
    text: str = ""  # if it was not
    server: str = ""  # the header of that name

    @property
    def fields(self) -> Mapping[str, Any]:
        """The object in a successful answer, or nothing."""
        return self.body if self.status == 200 and isinstance(self.body, dict) else {}


class Link:
    """One backend's address, key and certificates."""

    def __init__(self, settings: BackendSettings, sessions: Sessions) -> None:
        self._base = str(URL(settings.url)).rstrip("/")
        self._sessions = sessions
        self._settled: dict[str, tuple[str, Answer]] = {}
        self._tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        self.credentials = {"Authorization": f"Bearer {settings.key}"} if settings.key else {}

    async def send(
        self, method: str, raw_path: str, headers: Mapping[str, str], body: bytes | None, *, fresh: bool = False
    ) -> aiohttp.ClientResponse:
        session = self._sessions.fresh if fresh else self._sessions.pooled
        url = URL(self._base + raw_path, encoded=True)
        data = None if body is None else aiohttp.BytesPayload(body)
        return await session.request(
            method, url, headers=headers, data=data, allow_redirects=False, ssl=self._tls or True
        )

    async def call(self, path: str, body: bytes | None = None) -> Answer:
        """A request of Milepost's own: a GET, or a POST of JSON. Raises one of NETWORK_ERRORS."""
        method, headers = "GET", self.credentials
        if body is not None:
            method, headers = "POST", {**headers, "Content-Type": "application/json"}
        async with await self.send(method, path, headers, body) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > LARGEST_ANSWER:
                    raise aiohttp.ClientPayloadError("the answer is too large")
        server = response.headers.get("Server", "")
        try:
            return Answer(response.status, orjson.loads(content), server=server)
        except orjson.JSONDecodeError:
            return Answer(response.status, None, content[:LONGEST_TEXT].decode(errors="replace"), server)

    async def call_once(self, path: str, instance: str) -> Answer:
        """A GET whose answer holds for as long as the backend's process does. `instance` names that, if known."""
        known, answer = self._settled.get(path, ("", None))
        if answer is None or not instance or instance != known:
            answer = await self.call(path)
            if answer.status == 200:
                self._settled[path] = instance, answer
        return answer
