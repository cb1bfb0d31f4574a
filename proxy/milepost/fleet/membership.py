"""Keep the fleet in step with the settings and with the operator's overrides."""

import asyncio
import json
from dataclasses import replace
from urllib.parse import quote

import structlog

from milepost.config import BackendSettings, Settings
from milepost.config.errors import ConfigError
from milepost.engines.client import ClientSessions
from milepost.engines.settings import backend_from
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Backend, Fleet
from milepost.state.local import State

log = structlog.get_logger()


class Membership:
    def __init__(
        self, settings: Settings, fleet: Fleet, state: State, monitor: Monitor, sessions: ClientSessions
    ) -> None:
        self._configured = {backend.name: backend for backend in settings.backends}
        self._fleet = fleet
        self._state = state
        self._monitor = monitor
        self._sessions = sessions
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._revision: object = None

    def follow(self) -> None:
        """Add, remove and drain backends. It is cheap while nothing has changed."""
        overrides = self._state.ledger.overrides
        revision = overrides.revision, self._monitor.parts_revision
        if revision == self._revision:
            return
        self._revision, wanted = revision, self._wanted()
        servers = {name: name for name in wanted}
        for name, backend in self._fleet.backends.items():
            for part in backend.engine.info.parts if name in servers and wanted[name] == backend.settings else ():
                own = f"{name}/{quote(part, safe='')}"
                wanted[own] = replace(backend.settings, name=own, engine=backend.engine.name, part=part)
                servers[own] = name
        for name in [name for name, backend in self._fleet.backends.items() if wanted.get(name) != backend.settings]:
            del self._fleet.backends[name]
            self._watching.pop(name).cancel()
            self._state.ledger.remove_backend(name)
            log.info("backend removed", backend=name)
        for name, settings in wanted.items():
            if name not in self._fleet.backends:
                self._add(Backend(settings, self._sessions))
            if settings.part:
                self._fleet.backends[name].server = self._fleet.backends[servers[name]]
            self._fleet.backends[name].draining = bool(
                overrides.value("drain", name) or overrides.value("drain", servers[name])
            )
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
        for name, override in self._state.ledger.overrides.of("member").items():
            if override.value is None:
                if wanted.pop(name, None) and not self._watching:
                    log.warning("a configured backend is left out: it was removed through the admin API", backend=name)
                continue
            try:
                wanted[name] = backend_from(json.loads(str(override.value)) | {"name": name})
            except (ConfigError, ValueError, TypeError) as error:
                log.warning("cannot use a backend that was added through the admin API", backend=name, cause=str(error))
        return wanted
