"""Probe each backend, and keep the fleet and the state in step with what is found."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import structlog

from milepost.config import Settings
from milepost.config.backend_url import DNS
from milepost.core.backend_state import BackendState, Load
from milepost.core.protocols import has_slots
from milepost.engines.base import Activity, BackendInfo, Engine, NotReady
from milepost.engines.client import NETWORK_ERRORS, Vanished, is_own_shortage
from milepost.engines.probe import probe
from milepost.fleet import stalls
from milepost.fleet.crashes import Process
from milepost.fleet.failures import MAX_REST_SECONDS
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.fleet.stalls import Probe, Stall, Unanswered
from milepost.state.changes import BackendSeen, CacheLost
from milepost.state.local import State

log = structlog.get_logger()

MAX_FAILED_PROBES = 3  # in a row, before an idle backend is left out
RETRY_SOON = 0.25  # seconds between probes while a backend is out


class ProbeFailure(NamedTuple):
    """How a probe failed, and the health that follows if that goes on."""

    probe: Probe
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


def _forget_process(backend: Backend) -> None:
    """Note that a backend's process has ended. Nothing that it showed counts against the next."""
    now = backend.client.clock.now
    if backend.running:
        backend.process.ended_at = now
    backend.evidence.note_exit()
    backend.standing.clear(now)
    backend.frozen.clear()


class Monitor:
    """Watches the backends' health. `changed` is called whenever that changes, or the fleet does."""

    def __init__(self, settings: Settings, fleet: Fleet, state: State, changed: Callable[[], None]) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._changed = changed
        self._seen: dict[str, BackendSeen] = {}
        self.answered: Callable[[Backend], None] = lambda _: None  # called before the ledger hears of the answer
        self.parts_revision = 0  # rises when a server's parts change
        self.probed = asyncio.Event()  # every backend has been, once
        self.complete = True  # no backend is still being looked up

    @property
    def awaits_addresses(self) -> bool:
        """Tell whether a `dns+` name has no backend behind it yet, so that its models are unknown."""
        names = [f"{table.name}/" for table in self._settings.backends if table.url.startswith(DNS)]
        return not all(any(backend.startswith(name) for backend in self._fleet.backends) for name in names)

    async def watch(self, backend: Backend) -> None:
        try:
            while True:
                backend.wanted.clear()
                if not _stays_unloaded(backend):
                    await self.check(backend)
                self._note_probed()
                backend.checked.set()
                backend.checked.clear()
                if backend.usable:
                    await self._briefly(backend.engine.maintain())
                await self._until_next_probe(backend)
        finally:
            self._seen.pop(backend.name, None)
            await self._briefly(backend.engine.close())

    async def _until_next_probe(self, backend: Backend) -> None:
        if backend.server and not backend.swappable:  # its server's probe serves it too
            await backend.server.checked.wait()
            return
        interval = self._settings.probe_interval
        if not _is_sound(backend) and not backend.standing.reason:
            interval = min(interval, RETRY_SOON)
        with suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await backend.wanted.wait()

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
            failure = await self._probe(backend)
            await self._ask_activity(backend, failure)
        except NETWORK_ERRORS as error:
            if is_own_shortage(error):
                evidence.note_probe(asked, Probe.ANSWERED)  # for all that is known
            else:
                self.unreachable(backend, error.cause if isinstance(error, Vanished) else error)
                self._free_stranded(backend, asked)
            return
        if failure:
            evidence.note_probe(asked, failure.probe)
            evidence.failures += 1
        else:
            evidence.note_probe(asked, Probe.ANSWERED)
            evidence.failures = 0
        self._judge(backend, failure)

    def _free_stranded(self, backend: Backend, asked: float) -> None:
        """Judge the requests on a backend that takes no new connection. Theirs may stay open for ever."""
        if backend.running:  # the network has broken
            backend.evidence.note_probe(asked, Probe.MUTE)
            backend.evidence.note_activity(Activity(), asked)
            self._judge(backend, ProbeFailure(Probe.MUTE, Health.DOWN, backend.reason or ""))
        elif stalls.silence(backend.evidence, self._waits(backend), asked) >= stalls.FROZEN_SECONDS:
            for request in list(backend.evidence.requests):  # it has had time to finish them before it stops
                request.escape(Stall("it has closed its port, and its requests get nothing", frozen=True))

    async def check_death(self, backend: Backend, process: Process) -> None:
        """Find out whether the process that has just dropped a request is gone, or is starting again."""
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                died = (await backend.client.call("/v1/models")).status in (502, 503)
        except aiohttp.ClientConnectorError as error:
            died = isinstance(error.os_error, ConnectionError)
        except NETWORK_ERRORS as error:
            died = not isinstance(error, TimeoutError) and not is_own_shortage(error)
        if died and backend.process is process:
            self.ended(backend)

    def ended(self, backend: Backend, status: int | None = None) -> None:
        """Leave out a backend whose process has ended. Only whoever started it knows the `status`."""
        self.unreachable(backend, ConnectionRefusedError("its process has ended"))
        if backend.process.status is None:
            backend.process.status = status

    def unreachable(self, backend: Backend, error: BaseException) -> None:
        """Leave out a backend to which no connection can be made. A timeout is left for the probes to confirm.

        A refused connection means that the process is gone, and its cache with it. A broken network does not.
        """
        if self._fleet.backends.get(backend.name) is not backend or isinstance(error, TimeoutError):
            return
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        for part in [part for part in self._fleet.backends.values() if part.server is backend]:
            self.unreachable(part, error)
        if isinstance(cause, ConnectionRefusedError):
            self._see(BackendSeen(backend.name, ""))
            _forget_process(backend)
        self._set(backend, Health.DOWN, f"{type(cause).__name__}: {cause}")

    def standing_changed(self, backend: Backend) -> None:
        """Act at once on what a backend's requests have got, where its probes have nothing against it."""
        if backend.running and not backend.evidence.failures and self._fleet.backends.get(backend.name) is backend:
            self._judge(backend, None)

    def _note_probed(self) -> None:
        if self.complete and all(backend.health != Health.UNKNOWN for backend in self._fleet.backends.values()):
            self.probed.set()

    async def _briefly(self, work: Awaitable[None]) -> None:
        with suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(self._settings.probe_timeout):  # `wait_for` can swallow a cancellation
                await work

    async def _probe(self, backend: Backend) -> ProbeFailure | None:
        """Ask a backend what it is. Raises one of NETWORK_ERRORS if no connection can be made."""
        ours = self._running(backend)
        server = None if backend.swappable else backend.server  # a router's model answers for itself
        if server and (server.evidence.failures or not server.usable):
            return ProbeFailure(server.evidence.probe, Health.DOWN, "its server does not answer")
        heard = asyncio.Event()
        try:
            async with backend.client.clock.timeout(self._settings.probe_timeout):
                engine, info, wants_key = await probe(backend.engine, server.engine if server else None, heard.set)
            if engine is not backend.engine:
                await self._briefly(backend.engine.close())
            self._answered(backend, engine, info, wants_key)
        except (aiohttp.ClientConnectorError, Vanished):
            raise
        except NotReady as error:
            return ProbeFailure(Probe.REFUSED, Health.LOADING, str(error))
        except TimeoutError:
            return ProbeFailure(Probe.SLOW if heard.is_set() else Probe.MUTE, Health.DOWN, "its probes time out")
        except NETWORK_ERRORS as error:
            return ProbeFailure(Probe.REFUSED, Health.DOWN, type(error).__name__)
        except Exception:
            log.exception("probe failed", backend=backend.name)
            return ProbeFailure(Probe.REFUSED, Health.DOWN, "probe failed")
        state = self._state.ledger.backends[backend.name]
        state.context, state.reserves_output = info.context, engine.reserves_output
        state.load, state.load_seconds = info.load or Load(), info.load_seconds
        state.others = max(state.load.running + state.load.waiting - max(ours, len(state.running)), 0)
        return None

    async def _ask_activity(self, backend: Backend, failure: ProbeFailure | None) -> None:
        """Ask an engine whose requests are silent what it is doing. Raises OSError for a shortage of Milepost's own."""
        evidence, clock, waits = backend.evidence, backend.client.clock, self._waits(backend)
        is_silent = bool(waits) and stalls.silence(evidence, waits, clock.now) >= stalls.ASK_SECONDS
        is_mute = failure is not None and failure.probe is Probe.MUTE and backend.engine.always_answers
        activity = Activity()
        if (is_silent or evidence.has_open_question) and not is_mute:
            try:
                async with clock.timeout(self._settings.probe_timeout):
                    activity = await backend.engine.activity()
            except NETWORK_ERRORS as error:
                if is_own_shortage(error):
                    raise
                activity = self._activity_when_mute(backend)
        if failure and activity.working and backend.engine.info.load:  # that load is from an earlier probe
            activity = Activity()
        evidence.note_activity(activity, clock.now)

    def _activity_when_mute(self, backend: Backend) -> Activity:
        """Say what it means that the work loop gave no answer. A save holds it, even after Milepost has hung up."""
        activity = backend.engine.activity_when_mute()
        if activity.working is not False:
            return activity
        state = self._state.ledger.backends.get(backend.name)
        is_preparing = state is not None and state.preparing is not None
        if is_preparing or backend.evidence.activity.counters is Unanswered.DURING_STEP:
            return Activity(counters=Unanswered.DURING_STEP)
        return Activity(working=False, counters=Unanswered.UNEXPLAINED)

    def _prefill_rate(self, backend: Backend) -> float | None:
        state = self._state.ledger.backends.get(backend.name)
        return state.prefill_rate if state else None

    def _waits(self, backend: Backend) -> list[stalls.Wait]:
        return backend.evidence.waits(self._prefill_rate(backend))

    def _judge(self, backend: Backend, failure: ProbeFailure | None) -> None:
        evidence = backend.evidence
        stall = stalls.find_stall(
            evidence,
            self._waits(backend),
            backend.client.clock.now,
            always_answers=backend.engine.always_answers,
            prefill_rate=self._prefill_rate(backend),
        )
        if failure is None:
            self._set(backend, *self._health_by_requests(backend, stall))
        elif stall and backend.running:
            self._set(backend, failure.health, stall.reason)
        elif backend.usable and self._running(backend):
            evidence.failures = 0
            self._set(backend, Health.BUSY, failure.reason)
        elif not backend.usable or evidence.failures >= MAX_FAILED_PROBES:
            self._set(backend, failure.health, failure.reason)
        self._rescue(backend, stall, failure)

    def _health_by_requests(self, backend: Backend, stall: Stall | None) -> tuple[Health, str | None]:
        """Return the health of a backend that answers its probes, and the reason."""
        standing, has_stand_in = backend.standing, self._fleet.has_stand_in(backend)
        if stall:
            if has_stand_in and not backend.evidence.has_open_question:  # once its requests move, it can show nothing
                standing.leave_out(stall.reason, MAX_REST_SECONDS, backend.client.clock.now)
            return Health.DOWN, stall.reason
        if backend.unloaded:
            return Health.UNLOADED, None
        if standing.reason and has_stand_in:
            return Health.DOWN, standing.reason
        return Health.UP, None

    def _rescue(self, backend: Backend, stall: Stall | None, failure: ProbeFailure | None) -> None:
        """Free whatever waits for a backend that is stuck. Heartbeats would keep its clients waiting for ever."""
        if stall or (failure and not backend.usable):
            backend.client.abandon_calls()
        if stall and stall.frozen and backend.running:  # or it is still starting
            backend.frozen.set()
        else:
            backend.frozen.clear()
        if stall:
            for request in list(backend.evidence.requests):
                request.escape(stall)

    def _running(self, backend: Backend) -> int:
        state = self._state.ledger.backends.get(backend.name)
        return len(state.running) if state else 0

    def _answered(self, backend: Backend, engine: Engine, new: BackendInfo, wants_key: bool) -> None:
        old, models = backend.engine.info, backend.models
        retemplated = old.props.get("chat_template") != new.props.get("chat_template")
        same = backend.answered and engine is backend.engine and (old.model, old.n_slots) == (new.model, new.n_slots)
        backend.engine, backend.answered, engine.info = engine, True, new
        if not backend.running or old.instance != new.instance:
            _forget_process(backend)
            backend.process = Process(answered_at=backend.client.clock.now)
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
        self.answered(backend)
        slotted = has_slots(self._state.ledger.backends[backend.name].mirror) and not new.parts
        self._see(BackendSeen(backend.name, f"{engine.name} {new.model} {new.n_slots} {new.instance}", slotted))
        if old.parts != new.parts:
            self.parts_revision += 1
            self._changed()
        if not same or models != backend.models or old.instance != new.instance or retemplated:
            self._fleet.regroup()
            self._changed()

    def _see(self, seen: BackendSeen) -> None:
        """Record only what is news to this replica, or two that see a backend differently would clear it in turn."""
        if self._seen.get(seen.backend) != seen or seen.backend not in self._state.ledger.seen:
            self._seen[seen.backend] = seen
            self._state.record(seen)

    def _set(self, backend: Backend, health: Health, reason: str | None = None) -> None:
        backend.reason = reason
        if health == backend.health:
            return
        backend.health = health
        starting = self._settings.backend_wait and not backend.answered
        say = log.info if _is_sound(backend) or starting else log.warning
        say("backend health", backend=backend.name, health=str(health), **({"reason": reason} if reason else {}))
        self._changed()
