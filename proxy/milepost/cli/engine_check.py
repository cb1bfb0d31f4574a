"""Check a started engine before anything is served from it.

A start script can give the engine a key, or another port, that no flag shows. So the engine is
called, with no key and with Milepost's private one. llama.cpp accepts every key that it is given,
so there the private one can hide another. Unless the running process's own command rules that out,
the engine is started once more without the private key.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from milepost.cli.listeners import Listener, find_listeners
from milepost.cli.sidecar import Sidecar
from milepost.config.engine_link import SOCKET_NAME
from milepost.config.errors import ConfigError
from milepost.config.settings import is_loopback
from milepost.engines.launch import LOOPBACK, Keying, Launcher

ANSWER_TIMEOUT = 5.0
STRAY_TIMEOUT = 3.0  # for which the command may listen only elsewhere, as if it started a helper
REFUSAL_STATUSES = (401, 403)
NOT_READY_STATUSES = (502, 503, 504)

HIDDEN_KEY = (
    "the engine wants an API key that Milepost was not given, perhaps from a start script; "
    "take it out of there, and put --api-key before the `--` or set MILEPOST_API_KEY"
)
LOST_KEY = (
    "the engine would serve anyone on its private port, "
    "since its command does not pass on ${variable}"
)
STRAY = (
    "the engine listens on {host}:{port}, and not where Milepost told it to; "
    'a start script must pass its arguments on, last, as in: exec llama-server -m model.gguf "$@"'
)
OVERRIDDEN = (
    "the engine's command overrides {flag} where Milepost cannot keep it; "
    "take that out of the start script"
)


@dataclass(frozen=True, slots=True)
class Answers:
    """Which calls an engine has refused."""

    refuses_strangers: bool  # a call with no key
    refuses_milepost: bool  # a call with Milepost's private key


@dataclass(frozen=True, slots=True)
class Passed:
    """An engine that has passed the check."""

    socket: Path | None  # where it answered, if not on its port
    still_runs: Callable[[], bool]  # tells whether the process that was checked does


class StartAgain(Exception):
    """The engine has not failed, but must be started in another way. The message says why."""

    def __init__(self, why: str, keying: Keying) -> None:
        super().__init__(why)
        self.keying = keying


class EngineCheck:
    """The check of one start of the engine, whose command runs as process `pid`."""

    def __init__(self, sidecar: Sidecar, pid: int) -> None:
        self._sidecar = sidecar
        self._launcher = sidecar.launcher
        self._pid = pid
        self._stray_since: float | None = None

    async def attempt(self, guarded: bool) -> Passed | None:
        """Try the check once, and return None if the engine cannot say yet.

        `guarded` says that Milepost's clients need a key. Raises StartAgain, or ConfigError if the
        engine must not serve.
        """
        socket, listener = await asyncio.to_thread(self._find_server)
        answers = await self._ask(socket)
        if answers is None:
            return None
        _, listener_now = await asyncio.to_thread(self._find_server)
        if _process_of(listener) != _process_of(listener_now):  # either may have answered
            return None
        on_socket = socket is not None
        await asyncio.to_thread(
            self._judge, answers, listener, guarded=guarded, on_socket=on_socket
        )
        if listener is None:
            return Passed(socket, lambda: True)  # until the command itself ends
        return Passed(socket, listener.still_runs)

    def _judge(
        self, answers: Answers, listener: Listener | None, *, guarded: bool, on_socket: bool
    ) -> None:
        """Raise ConfigError or StartAgain, unless the engine may serve as it is. It blocks."""
        launcher = self._launcher
        if answers.refuses_milepost:
            raise ConfigError(HIDDEN_KEY)
        serves_anyone = not on_socket and not answers.refuses_strangers
        if guarded and launcher.keys and serves_anyone:
            raise ConfigError(LOST_KEY.format(variable=launcher.key_variable))
        if not guarded and answers.refuses_strangers:
            self._require_only_private_key(listener)
        if listener is None:
            self._require_own_flags(None)

    def _require_only_private_key(self, listener: Listener | None) -> None:
        """Make sure that an engine which refuses strangers has no key but Milepost's.

        Milepost, whose clients need no key, would otherwise open what the user had closed.
        """
        launcher = self._launcher
        if not launcher.keys:
            raise ConfigError(HIDDEN_KEY)
        running = None
        if listener:
            running = listener.running
        if running is None or not launcher.rules_out_other_keys(running):
            raise StartAgain("to see whether it wants a key of its own", Keying.NONE)
        if launcher.leaves_children_open(running):
            raise StartAgain("so that its models get the private key too", Keying.FULL)

    def _require_own_flags(self, running: Launcher | None) -> None:
        """Raise ConfigError if the engine's command has overridden a flag that Milepost needs."""
        if flag := self._launcher.overridden_flag(running):
            raise ConfigError(OVERRIDDEN.format(flag=flag))

    def _find_server(self) -> tuple[Path | None, Listener | None]:
        """Return the engine's private socket, and the process that listens where it should.

        Either is None if there is none to be seen. It blocks.
        """
        socket = None
        folder = self._sidecar.link.folder
        if folder and (folder / SOCKET_NAME).exists():
            socket = folder / SOCKET_NAME
        listeners = find_listeners(self._pid, type(self._launcher))
        own = [listener for listener in listeners if listener.is_at(self._sidecar.port, socket)]
        if not own:
            self._note_strays(listeners)
            return socket, None

        self._stray_since = None
        for listener in own:
            if listener.port and not is_loopback(listener.host):
                raise ConfigError(STRAY.format(host=listener.host, port=listener.port))
        running = own[0].running
        self._require_own_flags(running)
        if running and (why := self._launcher.calls_for_more_flags(running)):
            self._sidecar.seen = running
            raise StartAgain(why, Keying.CAUTIOUS)
        return socket, own[0]

    def _note_strays(self, listeners: Sequence[Listener]) -> None:
        """Raise ConfigError once the engine has listened only on wrong ports for too long."""
        strays = [listener for listener in listeners if listener.port and self._is_stray(listener)]
        if not strays:
            self._stray_since = None
        elif self._stray_since is None:
            self._stray_since = time.monotonic()
        elif time.monotonic() - self._stray_since >= STRAY_TIMEOUT:
            raise ConfigError(STRAY.format(host=strays[0].host, port=strays[0].port))

    def _is_stray(self, listener: Listener) -> bool:
        """Tell whether a port that Milepost did not choose is the one that the engine serves on.

        A process that was given the right port may open others first.
        """
        if listener.running:
            return listener.running.port() != str(self._sidecar.port)
        return not self._launcher.inner_ports

    async def _ask(self, socket: Path | None) -> Answers | None:
        """Call the engine with no key and with Milepost's. Return None if it is not ready."""
        connector: aiohttp.BaseConnector
        if socket:
            connector = aiohttp.UnixConnector(str(socket), force_close=True)
        else:
            connector = aiohttp.TCPConnector(force_close=True)
        url = f"http://{LOOPBACK}:{self._sidecar.port}"
        timeout = aiohttp.ClientTimeout(total=ANSWER_TIMEOUT)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
            if path := self._launcher.early_path:
                early = await self._ask_routes(http, "POST", [path])
                if early and early.refuses_strangers:  # otherwise it may just not know that route
                    return early
            return await self._ask_routes(http, "GET", self._launcher.guarded_paths)

    async def _ask_routes(
        self, http: aiohttp.ClientSession, method: str, paths: Sequence[str]
    ) -> Answers | None:
        refuses_strangers = await _is_refused(http, method, paths, headers={})
        if refuses_strangers is None:
            return None
        with_key = {"Authorization": f"Bearer {self._sidecar.key}"}
        refuses_milepost = await _is_refused(http, method, paths, headers=with_key)
        if refuses_milepost is None:
            return None
        return Answers(refuses_strangers, refuses_milepost)


async def _is_refused(
    http: aiohttp.ClientSession, method: str, paths: Sequence[str], headers: Mapping[str, str]
) -> bool | None:
    """Tell whether any of these routes refuses a call. Return None if the engine is not ready."""
    statuses = []
    for path in paths:
        try:
            async with http.request(method, path, headers=headers, allow_redirects=False) as answer:
                statuses.append(answer.status)
        except (aiohttp.ClientError, OSError):
            return None
    if any(status in NOT_READY_STATUSES for status in statuses):
        return None
    return any(status in REFUSAL_STATUSES for status in statuses)


def _process_of(listener: Listener | None) -> object:
    if listener is None:
        return None
    return listener.process
