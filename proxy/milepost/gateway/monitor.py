"""Probe each backend, and keep the fleet and the state in step with what is found."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import aiohttp
import structlog

from milepost.config import Settings
from milepost.core.slot_mirror import has_slots
from milepost.engines.activity import ALWAYS_ANSWER, Activity, read_activity, shows_slots_while_computing
from milepost.engines.backend import Backend, Health
from milepost.engines.engine import Description
from milepost.engines.feed import Feed
from milepost.engines.link import NETWORK_ERRORS, Vanished, is_own_shortage
from milepost.engines.probe import Found, NotReady, probe
from milepost.engines.sessions import IDLE_SECONDS
from milepost.gateway import stalls
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.refusal import Refusal
from milepost.gateway.retrying import has_hung
from milepost.gateway.stalls import Evidence, Wait
from milepost.routing.speed import Speed
from milepost.routing.standing import Standing
from milepost.state.changes import Cleared, Sighted
from milepost.state.interface import State

log = structlog.get_logger()

PATIENCE = 3  # failed probes in a row before an idle backend is left out
RETRY_SOON = 0.25  # seconds between probes while a backend is out


class Trouble(NamedTuple):
    """Why a probe failed, and the health that follows if that goes on."""

    health: Health
    reason: str


class Monitor:
    def __init__(self, settings: Settings, fleet: Fleet, state: State, changed: Callable[[], None]) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._changed = changed
        self._failures: Counter[str] = Counter()
        self._sighted: dict[str, Sighted] = {}
        self._evidence: WeakKeyDictionary[Backend, Evidence] = WeakKeyDictionary()
        self.probed = asyncio.Event()

    async def watch(self, backend: Backend) -> None:
        try:
            while True:
                await self.check(backend)
                if self._fleet.probed:
                    self.probed.set()
                await self._follow_events(backend)
                await self._close_sessions(backend, IDLE_SECONDS)
                interval = self._settings.probe_interval
                await asyncio.sleep(interval if backend.usable else min(interval, RETRY_SOON))
        finally:
            self._failures.pop(backend.name, None)
            self._sighted.pop(backend.name, None)
            if backend.feed:
                await backend.feed.close()
            await self._close_sessions(backend, idle=0)

    def fleet_changed(self) -> None:
        if self._fleet.probed:
            self.probed.set()
        self._changed()

    async def _follow_events(self, backend: Backend) -> None:
        source = backend.description.events if backend.description else None
        if backend.feed and backend.feed.source != source:
            await backend.feed.close()
            backend.feed = None
        if source and backend.feed is None:
            backend.feed = Feed(backend.settings, source)

    async def _close_sessions(self, backend: Backend, idle: float) -> None:
        if backend.sessions and backend.usable:
            with suppress(*NETWORK_ERRORS):
                async with asyncio.timeout(self._settings.probe_timeout):
                    await backend.sessions.close_idle(backend.link, time.time(), idle)

    async def check(self, backend: Backend) -> None:
        """Probe a backend once, and set its health by that and by what its requests show."""
        evidence, asked = self._evidence_of(backend), backend.link.clock.now
        try:
            trouble = await self._probe(backend)
            await self._ask_activity(backend, evidence)
        except NETWORK_ERRORS as error:
            if is_own_shortage(error):
                evidence.note_probe(asked, answered=True)  # for all that is known
            else:
                self.unreachable(backend, error.cause if isinstance(error, Vanished) else error)
            return
        evidence.note_probe(asked, answered=trouble is None)
        self._failures[backend.name] = self._failures[backend.name] + 1 if trouble else 0
        self._judge(backend, evidence, trouble)

    def begin(self, backend: Backend, exchange: Exchange, attempt: Attempt) -> None:
        """Watch a request for a model. Other routes, such as a page's, say nothing of the engine's progress."""
        if exchange.pool:
            self._evidence_of(backend).attempts[exchange] = attempt

    def end(self, backend: Backend, exchange: Exchange) -> bool:
        """Stop watching a request, and tell whether it had hung."""
        evidence = self._evidence_of(backend)
        if (attempt := evidence.attempts.pop(exchange, None)) is None:
            return False
        if attempt.heard is not None:
            evidence.note_progress(attempt.heard)
        task = asyncio.current_task()
        if not (task and task.cancelling()) or exchange.error:  # it ended by itself, or its client stopped reading
            return False
        if not has_hung(attempt, evidence.advanced, backend.link.clock.now):
            return False
        if evidence.heard < attempt.begun:
            evidence.hung += 1
            evidence.hung_since = min(evidence.hung_since, attempt.begun)
        return True

    async def has_died(self, backend: Backend) -> bool:
        """Tell whether the process that has just dropped a request is gone, or is starting again."""
        try:
            async with backend.link.clock.timeout(self._settings.probe_timeout):
                return (await backend.link.call("/v1/models")).status in (502, 503)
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
        if isinstance(cause, ConnectionRefusedError):
            self._sight(Sighted(backend.name, ""))
            self._evidence_of(backend).note_progress(backend.link.clock.now)  # the next process starts afresh
        self._set(backend, Health.DOWN, f"{type(cause).__name__}: {cause}")

    def _evidence_of(self, backend: Backend) -> Evidence:
        if (evidence := self._evidence.get(backend)) is None:
            evidence = self._evidence[backend] = Evidence()
        return evidence

    async def _probe(self, backend: Backend) -> Trouble | None:
        """Raises one of NETWORK_ERRORS if no connection can be made."""
        asked, ours = time.time(), self._running(backend)
        try:
            async with backend.link.clock.timeout(self._settings.probe_timeout):
                found = await probe(backend.link, backend.settings)
            _note_reports(backend, found.description, max(ours, self._running(backend)), asked)
            self._answered(backend, found)
        except (aiohttp.ClientConnectorError, Vanished):
            raise
        except NotReady as error:
            return Trouble(Health.LOADING, str(error))
        except NETWORK_ERRORS as error:
            return Trouble(Health.DOWN, type(error).__name__)
        except Exception:
            log.exception("probe failed", backend=backend.name)
            return Trouble(Health.DOWN, "probe failed")
        return None

    async def _ask_activity(self, backend: Backend, evidence: Evidence) -> None:
        """Ask an engine whose requests are silent what it is doing. Raises OSError for a shortage of Milepost's own."""
        clock, activity = backend.link.clock, Activity()
        waits = self._waits(backend, evidence)
        if waits and stalls.silence(evidence, waits, clock.now) >= stalls.ASK_SECONDS:
            try:
                async with clock.timeout(self._settings.probe_timeout):
                    activity = await read_activity(backend)
            except NETWORK_ERRORS as error:
                if is_own_shortage(error):
                    raise
                standing = self._state.ledger.standings.get(backend.name)
                saving = standing is not None and standing.preparing is not None  # which holds up /slots
                if shows_slots_while_computing(backend) and not saving:
                    activity = Activity(working=False)
        evidence.note_activity(activity, clock.now)

    def _waits(self, backend: Backend, evidence: Evidence) -> list[Wait]:
        """Note the progress of the backend's requests, and list those that wait for it and not for their clients."""
        standing, waits = self._state.ledger.standings.get(backend.name), []
        rate = standing.speed.prefill_rate if standing else None
        for exchange, attempt in evidence.attempts.items():
            if attempt.heard is not None:
                evidence.note_progress(attempt.heard)
            transport = exchange.request.transport
            if transport and not transport.get_write_buffer_size():
                waits.append(Wait(attempt.begun, _allowance(backend, exchange, attempt, rate)))
        return waits

    def _judge(self, backend: Backend, evidence: Evidence, trouble: Trouble | None) -> None:
        now, waits = backend.link.clock.now, self._waits(backend, evidence)
        if trouble and backend.description and backend.description.load:
            evidence.note_activity(Activity(), now)  # its load is that of an earlier probe
        stall = stalls.stall_reason(evidence, waits, now)
        if trouble is None:
            if evidence.is_working(now):
                evidence.resting_until = -math.inf
            if stall:
                evidence.resting_until = now + stalls.REST_SECONDS
                if not waits:  # it can show nothing more until it is tried again
                    evidence.hung, evidence.hung_since = 0, math.inf
            self._set(backend, Health.DOWN if now < evidence.resting_until else Health.UP, stall)
        elif backend.description and self._running(backend) and not stall and backend.usable:
            self._failures[backend.name] = 0
            self._set(backend, Health.BUSY, trouble.reason)
        elif stall or not backend.usable or self._failures[backend.name] >= PATIENCE:
            self._set(backend, trouble.health, stall or trouble.reason)
        if stall or (trouble and not backend.usable):
            backend.link.abandon_calls()
        if stall and evidence.mute_for(now) >= stalls.GIVE_UP_SECONDS:
            self._end_requests(backend, evidence)

    def _end_requests(self, backend: Backend, evidence: Evidence) -> None:
        """End the requests on a frozen backend, or heartbeats would keep their clients waiting for ever."""
        if backend.engine and backend.engine.name in ALWAYS_ANSWER:
            for exchange in evidence.attempts:
                if self._fleet.serving(exchange.pool):
                    message = f"Backend {backend.name} has stopped answering. Send the request again."
                    exchange.ending = Refusal(504, "backend_stalled", message)

    def _running(self, backend: Backend) -> int:
        standing = self._state.ledger.standings.get(backend.name)
        return len(standing.running) if standing else 0

    def _answered(self, backend: Backend, found: Found) -> None:
        old, new = backend.description, found.description
        changed = old is None or found.engine is not backend.engine or (old.model, old.slots) != (new.model, new.slots)
        backend.engine, backend.description = found.engine, new
        if changed:
            mirror = found.engine.mirror(backend.settings, new, self._settings.max_chains)
            self._state.enrol(Standing(backend.name, mirror, new.slots, Speed(backend.settings.prefill_rate)))
            self._announce(backend, found)
        elif old and (old.instance != new.instance or new.served < old.served or (new.asleep and not old.asleep)):
            log.info("backend lost its cache", backend=backend.name, reason="asleep" if new.asleep else "restarted")
            if old.instance == new.instance:
                self._state.record(Cleared(backend.name))
        slotted = has_slots(self._state.ledger.standings[backend.name].mirror)
        self._sight(Sighted(backend.name, f"{found.engine.name} {new.model} {new.slots} {new.instance}", slotted))
        if changed or old is None or _names(old) != _names(new) or old.instance != new.instance:
            self._fleet.regroup()

    def _sight(self, sighted: Sighted) -> None:
        """Only what is news to this replica, or two that see a backend differently would clear it in turn."""
        if self._sighted.get(sighted.backend) != sighted or sighted.backend not in self._state.ledger.sightings:
            self._sighted[sighted.backend] = sighted
            self._state.record(sighted)

    def _announce(self, backend: Backend, found: Found) -> None:
        new = found.description
        log.info("backend found", backend=backend.name, engine=found.engine.name, slots=new.slots, models=_names(new))
        hidden = found.engine.name == "openai" and any(card.get("owned_by") == "llamacpp" for card in new.cards)
        if found.wants_key or (hidden and backend.settings.engine != "openai"):
            log.warning("backend does not show its settings; if it needs a key, set `key`", backend=backend.name)

    def _set(self, backend: Backend, health: Health, reason: str | None = None) -> None:
        if health == backend.health:
            return
        backend.health = health
        say = log.info if backend.usable else log.warning
        say("backend health", backend=backend.name, health=str(health), **({"reason": reason} if reason else {}))
        self._changed()


def _allowance(backend: Backend, exchange: Exchange, attempt: Attempt, prefill_rate: float | None) -> float:
    """Give the silence that a request can explain. Nothing bounds the time for media, or for loading a model."""
    identity, description = exchange.identity, backend.description
    loading = description and (description.asleep or (exchange.pool and exchange.pool.model in description.absent))
    if identity is None or identity.media or loading:
        return math.inf
    steps = stalls.LONGEST_STEP if attempt.claim.bid.plan else 0.0
    return steps + stalls.allowance(exchange.fields, identity.prompt.tokens, prefill_rate)


def _note_reports(backend: Backend, description: Description, ours: int, asked: float) -> None:
    load = description.load
    backend.others = max(load.running + load.waiting - ours, 0) if load else 0
    listed = set(_names(description))
    earlier = {model: when for model, when in backend.unloaded.items() if model in listed}
    backend.unloaded = earlier | dict.fromkeys(description.absent, asked)


def _names(description: Description) -> list[str]:
    return [card["id"] for card in description.cards]
