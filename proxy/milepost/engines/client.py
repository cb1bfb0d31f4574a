"""The HTTP client with which Milepost forwards requests to backends, and makes calls of its own."""

import asyncio
import copy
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
from typing import Any, NamedTuple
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

MAX_HEADER_BYTES = 64 * 1024
KEEPALIVE = 2.0  # below the 5 s after which uvicorn and llama.cpp close an idle socket
MAX_ANSWER_BYTES = 256 * 1024**2
MAX_TEXT_BYTES = 4 * 1024**2  # that are kept of an answer which is not JSON
CLOSING_SECONDS = 0.2  # a socket that closes this soon after a request was closing already

BUSY = (429, 503)  # statuses after which another backend is asked
NETWORK_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)
NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_CLOSED = (
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientOSError,
    aiohttp.ClientConnectionResetError,
)
_NOT_LOADED = re.compile(r"model .*is not (loaded|running)")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)

# Whether this task opened a socket. aiohttp does not say if a failed request had used a pooled one.
_connected: ContextVar[bool] = ContextVar("connected", default=False)
# The link of the backend that this task is calling. aiohttp tells its connector nothing of callers.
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
    """Tell whether this machine lacked a file descriptor, a port or memory, and not the backend."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


class _Connector(aiohttp.TCPConnector):
    """A connector that follows an engine's link, and times each new connection on a `LoopClock`.

    aiohttp's own timeout would count Milepost's lag against the backend.
    """

    def __init__(self, clock: LoopClock, connect_timeout: float, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._clock = clock
        self._connect_timeout = connect_timeout

    async def _create_connection(
        self,
        req: aiohttp.ClientRequest,
        *arguments: Any,
        **options: Any,
    ) -> ResponseHandler:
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

    async def _connect_to_socket(
        self,
        request: aiohttp.ClientRequest,
        path: Path,
    ) -> ResponseHandler:
        try:
            _, protocol = await self._loop.create_unix_connection(self._factory, str(path))
        except OSError as error:
            raise aiohttp.ClientConnectorError(request.connection_key, error) from error
        return protocol


@dataclass(frozen=True, slots=True)
class ClientSessions:
    """The aiohttp sessions that all backends share, and the clock of their timeouts."""

    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession  # opens a new socket for every request
    clock: LoopClock


@asynccontextmanager
async def open_sessions(
    connect_timeout: float,
    idle_timeout: float,
) -> AsyncIterator[ClientSessions]:
    """Open the sessions that all backends share. They add no header and decode no body."""

    def session(**pooling: Any) -> aiohttp.ClientSession:
        made = aiohttp.ClientSession(
            connector=_Connector(clock, connect_timeout, **pooling),
            timeout=aiohttp.ClientTimeout(total=None, sock_read=idle_timeout or None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        # Otherwise aiohttp repeats a PUT or DELETE that the backend has worked on.
        made._retry_connection = False
        return made

    clock = LoopClock()
    try:
        async with (
            session(keepalive_timeout=KEEPALIVE) as pooled,
            session(force_close=True) as fresh,
        ):
            yield ClientSessions(pooled, fresh, clock)
    finally:
        clock.stop()


@dataclass(frozen=True, slots=True)
class Answer:
    """A backend's whole answer to a call of Milepost's own."""

    status: int
    body: Any  # None unless it was JSON
    text: str = ""  # if it was not
    server: str = ""  # the header of that name

    @property
    def fields(self) -> Mapping[str, Any]:
        """Return the JSON object of a successful answer, and an empty one for any other."""
        if self.status == 200 and isinstance(self.body, dict):
            return self.body
        return {}


class _Remembered(NamedTuple):
    """An answer that holds for as long as the process that gave it."""

    instance: str
    answer: Answer


class BackendClient:
    """The client of one backend, which has its address, its key and its certificates."""

    def __init__(self, settings: BackendSettings, sessions: ClientSessions) -> None:
        self._base = str(URL(settings.url)).rstrip("/")
        self._sessions = sessions
        self.clock = sessions.clock
        self._calls: set[asyncio.Timeout] = set()  # one for each `call` in progress
        self._remembered: dict[str, _Remembered] = {}  # by path
        self._host = settings.host
        self._link = settings.link
        # On llama.cpp's router, the model that each `call` is for, and which none may load.
        self.model = ""

        self.credentials: dict[str, str] = {}
        if settings.key:
            self.credentials["Authorization"] = f"Bearer {settings.key}"
        self._tls: ssl.SSLContext | bool = True  # verify by the system's certificates
        if settings.ca_file:
            self._tls = ssl.create_default_context(cafile=settings.ca_file)
        self._tls_name: str | None = None
        if settings.host and "https:" in self._base:
            self._tls_name = URL(f"//{settings.host}").raw_host

    def beside(self, settings: BackendSettings) -> "BackendClient":
        """Return a client of another server, which shares this one's sessions."""
        return BackendClient(settings, self._sessions)

    def at(self, host: str, port: int) -> "BackendClient":
        """Return a client with the same key, for a process that the backend has started."""
        other = copy.copy(self)
        other._base = str(URL.build(scheme="http", host=host, port=port))
        other.model = ""
        return other

    async def send(
        self,
        method: str,
        raw_path: str,
        headers: Mapping[str, str],
        body: bytes | aiohttp.StreamReader | None,
        *,
        fresh: bool = False,
    ) -> aiohttp.ClientResponse:
        """Send a request, on a new socket if `fresh`, and return once its headers have come.

        If the backend closed a pooled socket just as it was reused, the request is sent once more
        on a new one. So a body that is a stream needs `fresh`. Raises one of NETWORK_ERRORS.
        """
        session = self._sessions.pooled
        if fresh:
            session = self._sessions.fresh
        url = _url(self._base + raw_path)
        headers = self._addressed(headers)
        data: object = body
        if isinstance(body, bytes):
            data = aiohttp.BytesPayload(body)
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
                ssl=self._tls,
                server_hostname=self._tls_name,
            )
        except _CLOSED as error:
            was_pooled = not _connected.get() and not isinstance(error, NEVER_CONNECTED)
            closed_at_once = self.clock.now - started <= CLOSING_SECONDS
            if not (was_pooled and closed_at_once):
                raise
        try:
            return await self.send(method, raw_path, headers, body, fresh=True)
        except NEVER_CONNECTED as error:
            if is_own_shortage(error):
                raise
            raise Vanished(error) from error

    async def open_socket(
        self,
        raw_path: str,
        headers: Mapping[str, str],
        protocols: Sequence[str],
        *,
        largest: int,
    ) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket for messages of up to `largest` bytes. Raises one of NETWORK_ERRORS."""
        _link.set(self._link)
        return await self._sessions.fresh.ws_connect(
            _url(self._base + raw_path),
            headers=self._addressed(headers),
            protocols=protocols,
            max_msg_size=largest,
            ssl=self._tls,
            server_hostname=self._tls_name,
        )

    def _addressed(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Return the headers with the backend's host name, if its URL has only an address of it."""
        if not self._host:
            return headers
        named = CIMultiDict(headers)
        named["Host"] = self._host
        return named

    async def call(self, path: str, body: object = None) -> Answer:
        """Make a request of Milepost's own, and return its whole answer.

        It is a GET, or a POST of `body` as JSON. Bytes are taken to be JSON already.
        Raises one of NETWORK_ERRORS.
        """
        encoded = None
        if isinstance(body, bytes):
            encoded = body
        elif body is not None:
            encoded = json.dumps(body).encode()
        async with asyncio.timeout(None) as limit:
            self._calls.add(limit)
            try:
                if self.model:
                    return await self._call_model(path, encoded)
                return await self._call(path, encoded)
            finally:
                self._calls.discard(limit)

    def abandon_calls(self) -> None:
        """Make every `call` in progress raise TimeoutError, for a backend that is stuck."""
        while self._calls:
            self._calls.pop().reschedule(0)

    async def _call_model(self, path: str, body: bytes | None) -> Answer:
        """Call one of a router's models without loading it, or raise NotLoaded.

        The router reads the model's name from the query of a GET, and from the body of a POST.
        """
        query = urlencode({"model": self.model, "autoload": "false"})
        separator = "?"
        if "?" in path:
            separator = "&"
        if body:
            body = add_fields(body, {"model": self.model})
        answer = await self._call(f"{path}{separator}{query}", body)
        if answer.status == 400 and _NOT_LOADED.search(str(answer.body)):
            raise NotLoaded(self.model)
        return answer

    async def _call(self, path: str, body: bytes | None) -> Answer:
        method = "GET"
        headers = self.credentials
        if body is not None:
            method = "POST"
            headers = {**headers, "Content-Type": "application/json"}
        async with await self.send(method, path, headers, body) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MAX_ANSWER_BYTES:
                    raise aiohttp.ClientPayloadError("the answer is too large")
        server = response.headers.get("Server", "")
        try:
            return Answer(response.status, msgspec.json.decode(content), server=server)
        except (ValueError, RecursionError):
            text = content[:MAX_TEXT_BYTES].decode(errors="replace")
            return Answer(response.status, None, text, server)

    async def call_once(self, path: str, instance: str) -> Answer:
        """Make a GET whose answer holds for as long as the backend's process does.

        `instance` names that process. If it is empty, the backend is asked every time.
        """
        remembered = self._remembered.get(path)
        if instance and remembered and remembered.instance == instance:
            return remembered.answer
        answer = await self.call(path)
        if answer.status == 200:
            self._remembered[path] = _Remembered(instance, answer)
        return answer
