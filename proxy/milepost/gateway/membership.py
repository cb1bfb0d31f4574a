"""Keep the fleet in step with the settings and with the operator's orders."""

import asyncio
import json

import structlog

from milepost.config import BackendSettings, Settings
from milepost.config.backends import backend_from
from milepost.config.mistakes import ConfigError
from milepost.engines.backend import Backend
from milepost.engines.link import Link, Sessions
from milepost.gateway.fleet import Fleet
from milepost.gateway.monitor import Monitor
from milepost.state.interface import State

log = structlog.get_logger()


class Membership:
    def __init__(self, settings: Settings, fleet: Fleet, state: State, monitor: Monitor, sessions: Sessions) -> None:
        self._configured = {backend.name: backend for backend in settings.backends}
        self._fleet = fleet
        self._state = state
        self._monitor = monitor
        self._sessions = sessions
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._revision: int | None = None

    def follow(self) -> None:
        """Cheap while no order has changed."""
        orders = self._state.ledger.orders
        if orders.revision == self._revision:
            return
        self._revision, wanted = orders.revision, self._wanted()
        for name in [name for name, backend in self._fleet.backends.items() if wanted.get(name) != backend.settings]:
            del self._fleet.backends[name]
            self._watching.pop(name).cancel()
            self._state.dismiss(name)
            log.info("backend removed", backend=name)
        for name, settings in wanted.items():
            if name not in self._fleet.backends:
                self._add(Backend(settings, Link(settings, self._sessions)))
            self._fleet.backends[name].draining = bool(orders.value("drain", name))
        self._fleet.regroup()
        self._monitor.fleet_changed()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _add(self, backend: Backend) -> None:
        self._fleet.backends[backend.name] = backend
        task = self._watching[backend.name] = asyncio.create_task(self._monitor.watch(backend))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _wanted(self) -> dict[str, BackendSettings]:
        wanted = dict(self._configured)
        for name, order in self._state.ledger.orders.of("member").items():
            if order.value is None:
                if wanted.pop(name, None) and not self._watching:
                    log.warning("a configured backend is left out: it was removed through the admin API", backend=name)
                continue
            try:
                wanted[name] = backend_from(json.loads(str(order.value)) | {"name": name})
            except (ConfigError, ValueError, TypeError) as error:
                log.warning("cannot use a backend that was added through the admin API", backend=name, cause=str(error))
        return wanted
