"""Watch each backend, and keep the fleet and the state in step with what is found.

A *check* has three steps: `probing.py` asks the backend, `judging.py` decides on its health, and
the `Monitor` acts on the verdict. Requests report to the monitor too, so that a dead backend is
left out before its next check.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import structlog

from milepost.config import Settings
from milepost.config.backend_url import DNS
from milepost.core.backend_state import BackendState
from milepost.core.protocols import has_slots
from milepost.engines.base import Activity, BackendInfo
from milepost.engines.client import NETWORK_ERRORS, Vanished, is_own_shortage
from milepost.fleet import judging, stalls
from milepost.fleet.backend import Backend, Health
from milepost.fleet.crashes import Process
from milepost.fleet.judging import ProbeFailure, Verdict
from milepost.fleet.pools import Fleet
from milepost.fleet.probing import Answer, Prober
from milepost.fleet.stalls import Probe, Stall
from milepost.state.changes import BackendSeen, CacheLost
from milepost.state.local import State

log = structlog.get_logger()

RETRY_INTERVAL = 0.25  # seconds between probes while a backend is out for failing them


class Monitor:
    """Watches the backends' health. `changed` is called when that changes, or the fleet does."""

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        state: State,
        changed: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._changed = changed
        self._prober = Prober(settings, state.ledger, self._take_answer)
        self._last_seen: dict[str, BackendSeen] = {}  # what this replica last recorded of each
        # Called for each answer to a probe, before the ledger hears which process gave it.
        self.answered: Callable[[Backend], None] = lambda _: None
        self.parts_revision = 0  # rises when a server's parts change
        self.probed = asyncio.Event()  # set once every backend has been probed
        self.complete = True  # no backend is still being looked up

    @property
    def awaits_addresses(self) -> bool:
        """Tell whether a `dns+` name has no backend yet, so that its models are unknown."""
        for configured in self._settings.backends:
            if not configured.url.startswith(DNS):
                continue
            prefix = f"{configured.name}/"
            if not any(name.startswith(prefix) for name in self._fleet.backends):
                return True
        return False

    async def watch(self, backend: Backend) -> None:
        """Check a backend again and again until cancelled, and then close its engine."""
        try:
            while True:
                backend.wanted.clear()
                if not _stays_unloaded(backend):
                    await self.check(backend)
                self._note_if_all_probed()
                backend.checked.set()
                backend.checked.clear()
                if backend.usable:
                    await self._prober.try_briefly(backend.engine.maintain())
                await self._until_next_probe(backend)
        finally:
            self._last_seen.pop(backend.name, None)
            await self._prober.try_briefly(backend.engine.close())

    async def check(self, backend: Backend) -> None:
        """Probe a backend once, and set its health by that and by what its requests show."""
        async with backend.probing:
            if self._is_member(backend):
                await self._check(backend)

    async def check_death(self, backend: Backend, process: Process) -> None:
        """Leave out a backend if the process that has just dropped a request is gone."""
        died = await self._prober.has_died(backend)
        if died and backend.process is process:
            self.ended(backend)

    def ended(self, backend: Backend, status: int | None = None) -> None:
        """Leave out a backend whose process has ended. Only its parent knows the exit `status`."""
        self.unreachable(backend, ConnectionRefusedError("its process has ended"))
        if backend.process.status is None:
            backend.process.status = status

    def unreachable(self, backend: Backend, error: BaseException) -> None:
        """Leave out a backend to which no connection can be made, and its parts.

        A refused connection means that the process is gone, and its cache with it. A broken
        network does not. A timeout is left for the probes to confirm.
        """
        if not self._is_member(backend) or isinstance(error, TimeoutError):
            return
        parts = [part for part in self._fleet.backends.values() if part.server is backend]
        for part in parts:
            self.unreachable(part, error)

        cause = error
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error
        if isinstance(cause, ConnectionRefusedError):
            self._record_seen(BackendSeen(backend.name, identity=""))
            _forget_process(backend)
        self._set_health(backend, Verdict(Health.DOWN, f"{type(cause).__name__}: {cause}"))

    def standing_changed(self, backend: Backend) -> None:
        """Judge a backend at once by how its requests have ended, unless its probes are failing."""
        answers_probes = backend.running and not backend.evidence.failures
        if answers_probes and self._is_member(backend):
            self._judge(backend, failure=None)

    def fleet_changed(self) -> None:
        """Announce that backends may have been added, removed or drained."""
        self._note_if_all_probed()
        self._changed()

    def _is_member(self, backend: Backend) -> bool:
        """Tell whether a backend is still in the fleet, and has not been removed or replaced."""
        return self._fleet.backends.get(backend.name) is backend

    def _note_if_all_probed(self) -> None:
        backends = self._fleet.backends.values()
        if self.complete and all(backend.health != Health.UNKNOWN for backend in backends):
            self.probed.set()

    async def _until_next_probe(self, backend: Backend) -> None:
        if backend.server and not backend.swappable:  # its server's probe serves it too
            await backend.server.checked.wait()
            return
        interval = self._settings.probe_interval
        is_out_for_probes = not _is_sound(backend) and not backend.standing.reason
        if is_out_for_probes:
            interval = min(interval, RETRY_INTERVAL)
        with suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await backend.wanted.wait()

    async def _check(self, backend: Backend) -> None:
        """Ask a backend, add what it shows to the evidence, and judge it."""
        evidence = backend.evidence
        asked_at = backend.client.clock.now
        try:
            failure = await self._prober.probe(backend)
            activity = await self._prober.ask_activity(backend, failure)
        except NETWORK_ERRORS as error:
            self._note_no_connection(backend, error, asked_at)
            return
        evidence.note_activity(activity, backend.client.clock.now)
        if failure:
            evidence.note_probe(asked_at, failure.probe)
            evidence.failures += 1
        else:
            evidence.note_probe(asked_at, Probe.ANSWERED)
            evidence.failures = 0
        self._judge(backend, failure)

    def _note_no_connection(self, backend: Backend, error: BaseException, asked_at: float) -> None:
        """Act on a probe that could not connect.

        The connections of the backend's requests may stay open for ever, so judge those too.
        """
        evidence = backend.evidence
        if is_own_shortage(error):
            evidence.note_probe(asked_at, Probe.ANSWERED)  # nothing is known against it
            return
        if isinstance(error, Vanished):
            error = error.cause
        self.unreachable(backend, error)

        if backend.running:  # the port did not refuse, so the network has broken
            evidence.note_probe(asked_at, Probe.MUTE)
            evidence.note_activity(Activity(), asked_at)
            self._judge(backend, ProbeFailure(Probe.MUTE, Health.DOWN, backend.reason or ""))
            return
        # A server that is stopping closes its port first, and gets time to finish its requests.
        waits = judging.open_waits(backend, self._state.ledger)
        if stalls.silence(evidence, waits, asked_at) >= stalls.FROZEN_SECONDS:
            reason = "it has closed its port, and its requests get nothing"
            evidence.free_requests(Stall(reason, frozen=True))

    def _judge(self, backend: Backend, failure: ProbeFailure | None) -> None:
        """Set a backend's health, and free whatever waits for it if it is stuck."""
        stall = judging.stall_of(backend, self._state.ledger)
        verdict: Verdict | None
        if failure is None:
            has_stand_in = self._fleet.has_stand_in(backend)
            verdict = judging.judge_answering(backend, stall, has_stand_in=has_stand_in)
        else:
            has_work = judging.count_leases(backend, self._state.ledger) > 0
            verdict = judging.judge_failing(backend, stall, failure, has_work=has_work)
        if verdict is not None:
            self._set_health(backend, verdict)
        _free_if_stuck(backend, stall, failure)

    def _set_health(self, backend: Backend, verdict: Verdict) -> None:
        """Apply a verdict. If the health is new, log it and announce it."""
        backend.reason = verdict.reason
        if verdict.health == backend.health:
            return
        backend.health = verdict.health

        fields = {"backend": backend.name, "health": str(verdict.health)}
        if verdict.reason:
            fields["reason"] = verdict.reason
        is_starting = self._settings.backend_wait and not backend.answered
        if _is_sound(backend) or is_starting:
            log.info("backend health", **fields)
        else:
            log.warning("backend health", **fields)
        self._changed()

    def _take_answer(self, backend: Backend, answer: Answer) -> None:
        """Bring a backend, the ledger and the pools up to date with the answer to a probe."""
        old = backend.engine.info
        new = answer.info
        old_models = backend.models
        same_engine = backend.answered and answer.engine is backend.engine
        same_cache = old.model == new.model and old.n_slots == new.n_slots
        is_new_backend = not (same_engine and same_cache)
        restarted = old.instance != new.instance

        backend.engine = answer.engine
        backend.engine.info = new
        backend.answered = True
        if restarted or not backend.running:
            _forget_process(backend)
            backend.process = Process(answered_at=backend.client.clock.now)
        if is_new_backend:
            self._add_to_ledger(backend, wants_key=answer.wants_key)
        else:
            self._note_lost_cache(backend, old, new)
        self.answered(backend)

        mirror = self._state.ledger.backends[backend.name].mirror
        slotted = has_slots(mirror) and not new.parts
        identity = f"{answer.engine.name} {new.model} {new.n_slots} {new.instance}"
        self._record_seen(BackendSeen(backend.name, identity, slotted))

        if old.parts != new.parts:
            self.parts_revision += 1
            self._changed()
        template_changed = old.props.get("chat_template") != new.props.get("chat_template")
        serves_otherwise = template_changed or old_models != backend.models
        if is_new_backend or restarted or serves_otherwise:
            self._fleet.regroup()
            self._changed()

    def _add_to_ledger(self, backend: Backend, *, wants_key: bool) -> None:
        """Enter a backend in the ledger with an empty mirror of its cache."""
        engine = backend.engine
        n_slots = engine.info.n_slots
        mirror = engine.mirror(self._settings.max_chains)
        state = BackendState(backend.name, mirror, n_slots, backend.settings.prefill_rate)
        self._state.add_backend(state)
        log.info(
            "backend found",
            backend=backend.name,
            engine=engine.name,
            slots=n_slots,
            models=backend.models,
        )
        if wants_key or engine.info.hides_settings:
            warning = "backend does not show its settings; if it needs a key, set `key`"
            log.warning(warning, backend=backend.name)

    def _note_lost_cache(self, backend: Backend, old: BackendInfo, new: BackendInfo) -> None:
        """Report a load, unload, restart or sleep that lies between two answers of a backend."""
        if old.unloaded != new.unloaded and not new.parts:
            if new.unloaded:
                log.info("model unloaded", backend=backend.name)
            else:
                log.info("model loaded", backend=backend.name)
            return

        has_new_instance = old.instance != new.instance
        restarted = has_new_instance or new.served < old.served
        fell_asleep = new.asleep and not old.asleep
        if not (restarted or fell_asleep):
            return
        reason = "restarted"
        if new.asleep:
            reason = "asleep"
        log.info("backend lost its cache", backend=backend.name, reason=reason)
        if not has_new_instance:  # otherwise its new identity tells the ledger
            self._state.record(CacheLost(backend.name))

    def _record_seen(self, seen: BackendSeen) -> None:
        """Record a backend's identity, if it is news to this replica or missing from the ledger.

        Two replicas that see a backend differently would otherwise clear its mirror in turn.
        """
        is_news = self._last_seen.get(seen.backend) != seen
        if is_news or seen.backend not in self._state.ledger.seen:
            self._last_seen[seen.backend] = seen
            self._state.record(seen)


def _is_sound(backend: Backend) -> bool:
    """Tell whether nothing is wrong with a backend, although its model may not be loaded."""
    return backend.usable or backend.health is Health.UNLOADED


def _stays_unloaded(backend: Backend) -> bool:
    """Tell whether a model's server still lists it as unloaded, so that it needs no probe.

    A router may list dozens of models that it has not loaded.
    """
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


def _free_if_stuck(backend: Backend, stall: Stall | None, failure: ProbeFailure | None) -> None:
    """Free whatever waits for a stuck backend. Heartbeats would keep its clients there for ever."""
    is_out_for_probes = failure is not None and not backend.usable
    if stall or is_out_for_probes:
        backend.client.abandon_calls()
    is_frozen = stall is not None and stall.frozen
    if is_frozen and backend.running:  # one that does not run yet is only starting
        backend.frozen.set()
    else:
        backend.frozen.clear()
    if stall:
        backend.evidence.free_requests(stall)
