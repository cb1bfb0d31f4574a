"""Probe each backend, and keep the fleet and the state in step with what is found."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import structlog

from milepost.config import Settings
from milepost.core.backend_state import BackendState, Load
from milepost.core.errors import ProxyError
from milepost.core.protocols import has_slots
from milepost.engines.base import Activity, BackendInfo, Engine, NotReady
from milepost.engines.client import NETWORK_ERRORS, Vanished, is_own_shortage
from milepost.engines.probe import probe
from milepost.fleet import stalls
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.state.changes import BackendSeen, CacheLost
from milepost.state.local import State

log = structlog.get_logger()

PATIENCE = 3  # failed probes in a row before an idle backend is left out
RETRY_SOON = 0.25  # seconds between probes while a backend is out


class Trouble(NamedTuple):
    """Why a probe failed, and the health that follows if that goes on."""

    health: Health
    reason: str


def _is_sound(backend: Backend) -> bool:
    return backend.usable or backend.health is Health.UNLOADED


def _stays_unloaded(backend: Backend) -> bool:
    """Tell whether its server's own probes make a model's needless. A router may list dozens that it has not loaded."""
    server = backend.server
    if server is None or backend.health is not Health.UNLOADED:
        return False
    return server.usable and backend.settings.part in server.engine.info.unloaded


class Monitor:
    """Watches the backends' health. `changed` is called whenever that changes, or the fleet does."""

    def __init__(self, settings: Settings, fleet: Fleet, state: State, changed: Callable[[], None]) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._changed = changed
        self._seen: dict[str, BackendSeen] = {}
        self.parts_revision = 0  # rises when a server's parts change
        self.probed = asyncio.Event()  # every backend has been, once
        self.complete = True  # no backend is still being looked up

    async def watch(self, backend: Backend) -> None:
        try:
            while True:
                if not _stays_unloaded(backend):
                    await self.check(backend)
                self._note_probed()
                backend.checked.set()
                backend.checked.clear()
                if backend.usable:
                    await self._briefly(backend.engine.maintain())
                interval = self._settings.probe_interval
                if backend.server and not backend.swappable:  # its server's probe serves it too
                    await backend.server.checked.wait()
                else:
                    await asyncio.sleep(interval if _is_sound(backend) else min(interval, RETRY_SOON))
        finally:
            self._seen.pop(backend.name, None)
            await self._briefly(backend.engine.close())

    def fleet_changed(self) -> None:
        self._note_probed()
        self._changed()

    async def check(self, backend: Backend) -> None:
        """Probe a backend once, and set its health by that and by what its requests show."""
        async with backend.probing:
            if self._fleet.backends.get(backend.name) is backend:
                await self._check(backend)

    async def _check(self, backend: Backend) -> None:
        evidence, asked = backend.evidence, backend.client.clock.now
        try:
            trouble = await self._probe(backend)
            await self._ask_activity(backend)
        except NETWORK_ERRORS as error:
            if is_own_shortage(error):
                evidence.note_probe(asked, answered=True)  # for all that is known
            else:
                self.unreachable(backend, error.cause if isinstance(error, Vanished) else error)
            return
        evidence.note_probe(asked, answered=trouble is None)
        evidence.failures = evidence.failures + 1 if trouble else 0
        self._judge(backend, trouble)

    async def has_died(self, backend: Backend) -> bool:
        """Tell whether the process that has just dropped a request is gone, or is starting again."""
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                return (await backend.client.call("/v1/models")).status in (502, 503)
        except TimeoutError:
            return False
        except NETWORK_ERRORS as error:
            return not is_own_shortage(error)

    def unreachable(self, backend: Backend, error: BaseException) -> None:
        """Leave out a backend to which no connection can be made. A timeout is left for the probes to confirm.

        A refused connection means that the process is gone, and its cache with it. A broken network does not.
        """
        if self._fleet.backends.get(backend.name) is not backend or isinstance(error, TimeoutError):
            return
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        for part in [each for each in self._fleet.backends.values() if each.server is backend]:
            self.unreachable(part, error)
        if isinstance(cause, ConnectionRefusedError):
            self._see(BackendSeen(backend.name, ""))
            backend.evidence.note_progress(backend.client.clock.now)  # the next process starts afresh
            backend.frozen.clear()
        self._set(backend, Health.DOWN, f"{type(cause).__name__}: {cause}")

    def _note_probed(self) -> None:
        if self.complete and all(backend.health != Health.UNKNOWN for backend in self._fleet.backends.values()):
            self.probed.set()

    async def _briefly(self, work: Awaitable[None]) -> None:
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(self._settings.probe_timeout):  # `wait_for` can swallow a cancellation
                await work

    async def _probe(self, backend: Backend) -> Trouble | None:
        """Ask a backend what it is. Raises one of NETWORK_ERRORS if no connection can be made."""
        ours = self._running(backend)
        server = None if backend.swappable else backend.server  # a router's model answers for itself
        if server and (server.evidence.failures or not server.usable):
            return Trouble(Health.DOWN, "its server does not answer")
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                engine, info, wants_key = await probe(backend.engine, server.engine if server else None)
            if engine is not backend.engine:
                await self._briefly(backend.engine.close())
            self._answered(backend, engine, info, wants_key)
        except (aiohttp.ClientConnectorError, Vanished):
            raise
        except NotReady as error:
            return Trouble(Health.LOADING, str(error))
        except NETWORK_ERRORS as error:
            return Trouble(Health.DOWN, type(error).__name__)
        except Exception:
            log.exception("probe failed", backend=backend.name)
            return Trouble(Health.DOWN, "probe failed")
        state = self._state.ledger.backends[backend.name]
        state.context, state.reserves_output = info.context, engine.reserves_output
        state.load, state.load_seconds = info.load or Load(), info.load_seconds
        state.others = max(state.load.running + state.load.waiting - max(ours, len(state.running)), 0)
        return None

    async def _ask_activity(self, backend: Backend) -> None:
        """Ask an engine whose requests are silent what it is doing. Raises OSError for a shortage of Milepost's own."""
        clock, activity, waits = backend.client.clock, Activity(), self._waits(backend)
        if waits and stalls.silence(backend.evidence, waits, clock.now) >= stalls.ASK_SECONDS:
            try:
                async with clock.timeout(self._settings.probe_timeout):
                    activity = await backend.engine.activity()
            except NETWORK_ERRORS as error:
                if is_own_shortage(error):
                    raise
                state = self._state.ledger.backends.get(backend.name)
                if state is None or state.preparing is None:  # a save holds up its answer
                    activity = backend.engine.activity_when_mute()
        backend.evidence.note_activity(activity, clock.now)

    def _waits(self, backend: Backend) -> list[stalls.Wait]:
        state = self._state.ledger.backends.get(backend.name)
        return backend.evidence.waits(state.prefill_rate if state else None)

    def _judge(self, backend: Backend, trouble: Trouble | None) -> None:
        evidence, now, waits = backend.evidence, backend.client.clock.now, self._waits(backend)
        if trouble and backend.engine.info.load:
            evidence.note_activity(Activity(), now)  # its load is that of an earlier probe
        stall = stalls.stall_reason(evidence, waits, now)
        if trouble is None:
            if evidence.is_working(now):
                evidence.resting_until = -math.inf
            if stall:
                evidence.resting_until = now + stalls.REST_SECONDS
                if not waits:  # it can show nothing more until it is tried again
                    evidence.hung, evidence.hung_since = 0, math.inf
            sound = Health.UNLOADED if backend.unloaded else Health.UP
            self._set(backend, Health.DOWN if now < evidence.resting_until else sound, stall)
        elif backend.usable and self._running(backend) and not stall:
            evidence.failures = 0
            self._set(backend, Health.BUSY, trouble.reason)
        elif stall or not backend.usable or evidence.failures >= PATIENCE:
            self._set(backend, trouble.health, stall or trouble.reason)
        if stall or (trouble and not backend.usable):
            backend.client.abandon_calls()
        backend.frozen.clear()
        if stall and backend.engine.always_answers and evidence.mute_for(now) >= stalls.GIVE_UP_SECONDS:
            backend.frozen.set()
            message = f"Backend {backend.name} has stopped answering. Send the request again."
            for request in evidence.requests:  # or heartbeats would keep their clients waiting for ever
                request.abort(ProxyError(504, "backend_stalled", message))

    def _running(self, backend: Backend) -> int:
        state = self._state.ledger.backends.get(backend.name)
        return len(state.running) if state else 0

    def _answered(self, backend: Backend, engine: Engine, new: BackendInfo, wants_key: bool) -> None:
        old, models = backend.engine.info, backend.models
        retemplated = old.props.get("chat_template") != new.props.get("chat_template")
        same = backend.answered and engine is backend.engine and (old.model, old.n_slots) == (new.model, new.n_slots)
        backend.engine, backend.answered, engine.info = engine, True, new
        if not same:
            mirror = engine.mirror(self._settings.max_chains)
            self._state.add_backend(BackendState(backend.name, mirror, new.n_slots, backend.settings.prefill_rate))
            log.info(
                "backend found", backend=backend.name, engine=engine.name, slots=new.n_slots, models=backend.models
            )
            if wants_key or new.hides_settings:
                log.warning("backend does not show its settings; if it needs a key, set `key`", backend=backend.name)
        elif old.unloaded != new.unloaded and not new.parts:
            log.info("model unloaded" if new.unloaded else "model loaded", backend=backend.name)
        elif old.instance != new.instance or new.served < old.served or (new.asleep and not old.asleep):
            log.info("backend lost its cache", backend=backend.name, reason="asleep" if new.asleep else "restarted")
            if old.instance == new.instance:
                self._state.record(CacheLost(backend.name))
        slotted = has_slots(self._state.ledger.backends[backend.name].mirror) and not new.parts
        self._see(BackendSeen(backend.name, f"{engine.name} {new.model} {new.n_slots} {new.instance}", slotted))
        if old.parts != new.parts:
            self.parts_revision += 1
            self._changed()
        if not same or models != backend.models or old.instance != new.instance or retemplated:
            self._fleet.regroup()

    def _see(self, seen: BackendSeen) -> None:
        """Record only what is news to this replica, or two that see a backend differently would clear it in turn."""
        if self._seen.get(seen.backend) != seen or seen.backend not in self._state.ledger.seen:
            self._seen[seen.backend] = seen
            self._state.record(seen)

    def _set(self, backend: Backend, health: Health, reason: str | None = None) -> None:
        if health == backend.health:
            return
        backend.health = health
        starting = self._settings.backend_wait and not backend.answered
        say = log.info if _is_sound(backend) or starting else log.warning
        say("backend health", backend=backend.name, health=str(health), **({"reason": reason} if reason else {}))
        self._changed()
