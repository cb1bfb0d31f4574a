"""Probe each backend, and keep the fleet and the state in step with what is found."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import structlog

from milepost.config import Settings
from milepost.core.slot_mirror import has_slots
from milepost.engines.backend import Backend, Health
from milepost.engines.engine import Description
from milepost.engines.feed import Feed
from milepost.engines.link import NETWORK_ERRORS, NEVER_CONNECTED
from milepost.engines.probe import Found, NotReady, probe
from milepost.engines.sessions import IDLE_SECONDS
from milepost.gateway.fleet import Fleet
from milepost.routing.speed import Speed
from milepost.routing.standing import Standing
from milepost.state.changes import Cleared, Sighted
from milepost.state.interface import State

log = structlog.get_logger()

PATIENCE = 3  # failed probes in a row before a backend that accepts connections is left out
RETRY_SOON = 0.25  # seconds between probes while a backend is out


class Monitor:
    def __init__(self, settings: Settings, fleet: Fleet, state: State, changed: Callable[[], None]) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._changed = changed
        self._failures: Counter[str] = Counter()
        self._sighted: dict[str, Sighted] = {}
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
        asked, ours = time.time(), self._running(backend)
        try:
            async with asyncio.timeout(self._settings.probe_timeout):
                found = await probe(backend.link, backend.settings)
            _note_reports(backend, found.description, max(ours, self._running(backend)), asked)
            self._answered(backend, found)
        except NEVER_CONNECTED as error:
            self.unreachable(backend, error)
        except NotReady as error:
            self._faltered(backend, Health.LOADING, str(error))
        except NETWORK_ERRORS as error:
            self._faltered(backend, Health.DOWN, type(error).__name__)
        except Exception:
            log.exception("probe failed", backend=backend.name)
            self._faltered(backend, Health.DOWN, "probe failed")

    def unreachable(self, backend: Backend, error: BaseException) -> None:
        """A refused connection means that the process is gone, and its cache with it. A broken network does not."""
        if self._fleet.backends.get(backend.name) is not backend:
            return
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        if isinstance(cause, ConnectionRefusedError):
            self._sight(Sighted(backend.name, ""))
        elif isinstance(error, aiohttp.ConnectionTimeoutError) and self._working(backend):
            self._faltered(backend, Health.DOWN, "slow to accept", patient=False)
            return
        self._set(backend, Health.DOWN, f"{type(cause).__name__}: {cause}")

    def _working(self, backend: Backend) -> bool:
        return self._running(backend) > 0

    def _running(self, backend: Backend) -> int:
        standing = self._state.ledger.standings.get(backend.name)
        return len(standing.running) if standing else 0

    def _faltered(self, backend: Backend, health: Health, reason: str, patient: bool = True) -> None:
        """An engine in a long prefill may leave probes unanswered, so one with our work is busy and not dead."""
        self._failures[backend.name] += 1
        if patient and backend.usable and self._working(backend):
            self._failures[backend.name] = 0
            self._set(backend, Health.BUSY, reason)
        elif not backend.usable or self._failures[backend.name] >= PATIENCE:
            self._set(backend, health, reason)

    def _answered(self, backend: Backend, found: Found) -> None:
        self._failures[backend.name] = 0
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
        self._set(backend, Health.UP)

    def _sight(self, sighted: Sighted) -> None:
        """Only what is news to this replica, or two that see a backend differently would clear it in turn."""
        if self._sighted.get(sighted.backend) != sighted or sighted.backend not in self._state.ledger.sightings:
            self._sighted[sighted.backend] = sighted
            self._state.record(sighted)

    def _announce(self, backend: Backend, found: Found) -> None:
        new = found.description
        log.info("backend found", backend=backend.name, engine=found.engine.name, slots=new.slots, models=_names(new))
        if self._settings.tenants and not backend.salts:
            log.warning(
                "backend cannot keep tenants' caches apart; its timing may reveal a shared prefix", backend=backend.name
            )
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


def _note_reports(backend: Backend, description: Description, ours: int, asked: float) -> None:
    load = description.load
    backend.others = max(load.running + load.waiting - ours, 0) if load else 0
    listed = set(_names(description))
    earlier = {model: when for model, when in backend.unloaded.items() if model in listed}
    backend.unloaded = earlier | dict.fromkeys(description.absent, asked)


def _names(description: Description) -> list[str]:
    return [card["id"] for card in description.cards]
