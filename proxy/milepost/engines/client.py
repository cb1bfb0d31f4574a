"""HTTP to the backends."""

import asyncio
import errno
import json
import re
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import aiohttp
import msgspec
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from milepost.config import BackendSettings
from milepost.config.engine_link import EngineLink
from milepost.dialects import add_fields
from milepost.engines.clock import LoopClock

LONGEST_HEADER = 64 * 1024
KEEPALIVE = 2.0  # below the 5 s after which uvicorn and llama.cpp close an idle socket
LARGEST_ANSWER = 256 * 1024**2
LONGEST_TEXT = 4 * 1024**2
AT_ONCE = 0.2  # seconds; a socket that closes this soon after a request was closing already

BUSY = (429, 503)  # statuses after which another backend is asked
NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)
_NOT_LOADED = re.compile(r"model .*is not (loaded|running)")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)

# Whether this task opened a socket. aiohttp does not say whether a request that failed had used a pooled one.
_connected: ContextVar[bool] = ContextVar("connected", default=False)
# The link of the backend that this task is calling. aiohttp passes its connector nothing of the caller's.
_link: ContextVar[EngineLink | None] = ContextVar("link", default=None)


class Vanished(aiohttp.ClientConnectionError):
    """The backend closed a pooled socket at once, and no new one could be opened."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.cause = cause


class NotLoaded(aiohttp.ClientConnectionError):
    """A router has no process for the model, so a call did not reach one."""


@lru_cache(maxsize=1024)
def _url(text: str) -> URL:
    """Parse a URL once, since aiohttp then finds its host and port worked out already."""
    return URL(text, encoded=True)


def is_own_shortage(error: BaseException) -> bool:
    """Tell whether this machine lacked a file descriptor, a port or memory, which says nothing of the backend."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


class _Connector(aiohttp.TCPConnector):
    """Times each new connection on the loop's clock, where aiohttp would count Milepost's own lag."""

    def __init__(self, clock: LoopClock, connect_timeout: float, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._clock, self._connect_timeout = clock, connect_timeout

    async def _create_connection(self, req: aiohttp.ClientRequest, *arguments: Any, **options: Any) -> ResponseHandler:
        link = _link.get()
        if link and not link.is_open:
            refusal = ConnectionRefusedError(errno.ECONNREFUSED, "the engine is starting")
            raise aiohttp.ClientConnectorError(req.connection_key, refusal)
        async with self._clock.timeout(self._connect_timeout):
            if link and link.socket:
                protocol = await self._connect_to_socket(req, link.socket)
            else:
                protocol = await super()._create_connection(req, *arguments, **options)
        _connected.set(True)
        return protocol

    async def _connect_to_socket(self, request: aiohttp.ClientRequest, path: Path) -> ResponseHandler:
        try:
            _, protocol = await self._loop.create_unix_connection(self._factory, str(path))
        except OSError as error:
            raise aiohttp.ClientConnectorError(request.connection_key, error) from error
        return protocol


@dataclass(frozen=True, slots=True)
class ClientSessions:
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession  # opens a new socket for every request
    clock: LoopClock


@asynccontextmanager
async def open_sessions(connect_timeout: float, idle_timeout: float) -> AsyncIterator[ClientSessions]:
    def session(**pooling: Any) -> aiohttp.ClientSession:
        made = aiohttp.ClientSession(
            connector=_Connector(clock, connect_timeout, **pooling),
            timeout=aiohttp.ClientTimeout(total=None, sock_read=idle_timeout or None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        made._retry_connection = False  # or aiohttp repeats a PUT or DELETE that the backend has worked on
        return made

    clock = LoopClock()
    try:
        async with session(keepalive_timeout=KEEPALIVE) as pooled, session(force_close=True) as fresh:
            yield ClientSessions(pooled, fresh, clock)
    finally:
        clock.stop()


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    body: Any  # None unless it was JSON
    text: str = ""  # if it was not
    server: str = ""  # the header of that name

    @property
    def fields(self) -> Mapping[str, Any]:
        """Give the object in a successful answer, or nothing."""
        return self.body if self.status == 200 and isinstance(self.body, dict) else {}


class BackendClient:
    """Sends requests to one backend, with its key and its certificates."""

    def __init__(self, settings: BackendSettings, sessions: ClientSessions) -> None:
        self._base = str(URL(settings.url)).rstrip("/")
        self._sessions = sessions
        self.clock = sessions.clock
        self._calls: set[asyncio.Timeout] = set()
        self._remembered: dict[str, tuple[str, Answer]] = {}
        self._tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        self.credentials = {"Authorization": f"Bearer {settings.key}"} if settings.key else {}
        self._host = settings.host
        self._link = settings.link
        self._tls_name = URL(f"//{settings.host}").raw_host if settings.host and "https:" in self._base else None
        self.model = ""  # on llama.cpp's router, the model that each `call` is for, and which none may load

    async def send(
        self, method: str, raw_path: str, headers: Mapping[str, str], body: bytes | None, *, fresh: bool = False
    ) -> aiohttp.ClientResponse:
        """Send a request, and once more on a new socket if a pooled one was closed just as it was reused."""
        session = self._sessions.fresh if fresh else self._sessions.pooled
        url = _url(self._base + raw_path)
        headers = self._addressed(headers)
        data = None if body is None else aiohttp.BytesPayload(body)
        started = self.clock.now
        _connected.set(False)
        _link.set(self._link)
        try:
            return await session.request(
                method,
                url,
                headers=headers,
                data=data,
                allow_redirects=False,
                ssl=self._tls or True,
                server_hostname=self._tls_name,
            )
        except _CLOSED as error:
            was_pooled = not _connected.get()
            if isinstance(error, NEVER_CONNECTED) or not was_pooled or self.clock.now - started > AT_ONCE:
                raise
        try:
            return await self.send(method, raw_path, headers, body, fresh=True)
        except NEVER_CONNECTED as error:
            if is_own_shortage(error):
                raise
            raise Vanished(error) from error

    async def open_socket(
        self, raw_path: str, headers: Mapping[str, str], protocols: Sequence[str], *, largest: int
    ) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket that takes messages of up to `largest` bytes. Raises one of NETWORK_ERRORS."""
        _link.set(self._link)
        return await self._sessions.fresh.ws_connect(
            _url(self._base + raw_path),
            headers=self._addressed(headers),
            protocols=protocols,
            max_msg_size=largest,
            ssl=self._tls or True,
            server_hostname=self._tls_name,
        )

    def _addressed(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Name the host that was looked up, where the URL has only one of its addresses."""
        if not self._host:
            return headers
        named = CIMultiDict(headers)
        named["Host"] = self._host
        return named

    async def call(self, path: str, body: object = None) -> Answer:
        """Make a request of Milepost's own: a GET, or a POST of JSON or its bytes. Raises one of NETWORK_ERRORS."""
        async with asyncio.timeout(None) as limit:
            self._calls.add(limit)
            try:
                encoded = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
                return await (self._call_model if self.model else self._call)(path, encoded)
            finally:
                self._calls.discard(limit)

    def abandon_calls(self) -> None:
        """Make every `call` in progress raise TimeoutError, so that nothing waits for a backend that is stuck."""
        while self._calls:
            self._calls.pop().reschedule(0)

    async def _call_model(self, path: str, body: bytes | None) -> Answer:
        """Call one of a router's models. It reads the name from the query of a GET, and from the body of a POST."""
        query = urlencode({"model": self.model, "autoload": "false"})
        named = body and add_fields(body, {"model": self.model})
        answer = await self._call(f"{path}{'&' if '?' in path else '?'}{query}", named)
        if answer.status == 400 and _NOT_LOADED.search(str(answer.body)):
            raise NotLoaded(self.model)
        return answer

    async def _call(self, path: str, body: bytes | None) -> Answer:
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
            return Answer(response.status, msgspec.json.decode(content), server=server)
        except (ValueError, RecursionError):
            return Answer(response.status, None, content[:LONGEST_TEXT].decode(errors="replace"), server)

    async def call_once(self, path: str, instance: str) -> Answer:
        """Make a GET whose answer holds for as long as the backend's process does. `instance` names that, if known."""
        known, answer = self._remembered.get(path, ("", None))
        if answer is None or not instance or instance != known:
            answer = await self.call(path)
            if answer.status == 200:
                self._remembered[path] = instance, answer
        return answer
