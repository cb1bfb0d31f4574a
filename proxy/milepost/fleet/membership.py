"""Keep the fleet in step with the settings, with DNS and with the operator's overrides."""

import asyncio
import json

import structlog

from milepost.config import BackendSettings, Settings
from milepost.config.backend_url import DNS
from milepost.config.errors import ConfigError
from milepost.engines.client import ClientSessions
from milepost.engines.settings import backend_from
from milepost.fleet.discovery import Discovery
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Backend, Fleet
from milepost.state.local import State

log = structlog.get_logger()


class Membership:
    def __init__(
        self, settings: Settings, fleet: Fleet, state: State, monitor: Monitor, sessions: ClientSessions
    ) -> None:
        self._settings = settings
        self._discoveries: dict[str, Discovery] = {}
        self._fleet = fleet
        self._state = state
        self._monitor = monitor
        self._sessions = sessions
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._revision: object = None

    @property
    def _configured(self) -> dict[str, BackendSettings]:
        return {backend.name: backend for backend in self._settings.backends}

    def follow(self) -> None:
        """Add, remove and drain backends. It is cheap while nothing has changed."""
        overrides = self._state.ledger.overrides
        revision = overrides.revision, self._monitor.parts_revision, self._settings.backends
        if revision == self._revision:
            return
        self._revision = revision
        self._follow_names()
        wanted = self._wanted()
        staying = [backend for name, backend in self._fleet.backends.items() if wanted.get(name) == backend.settings]
        servers = {part.name: server for server in staying for part in server.parts}
        wanted |= {part.name: part for server in staying for part in server.parts}
        for name in [name for name, backend in self._fleet.backends.items() if wanted.get(name) != backend.settings]:
            del self._fleet.backends[name]
            self._watching.pop(name).cancel()
            self._state.ledger.remove_backend(name)
            log.info("backend removed", backend=name)
        for name, settings in wanted.items():
            if name not in self._fleet.backends:
                self._add(Backend(settings, self._sessions, servers.get(name)))
            drained = [name, servers[name].name] if name in servers else [name]
            self._fleet.backends[name].draining = any(overrides.value("drain", each) for each in drained)
        self._fleet.regroup()
        self._monitor.fleet_changed()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _add(self, backend: Backend) -> None:
        self._fleet.backends[backend.name] = backend
        self._watching[backend.name] = asyncio.create_task(self._monitor.watch(backend))
        self._keep(self._watching[backend.name])

    def _follow_names(self) -> None:
        """Look up the names of the `dns+` URLs in the settings, and no others."""
        for name in [name for name, each in self._discoveries.items() if self._configured.get(name) != each.settings]:
            self._discoveries.pop(name).task.cancel()
        for name, settings in self._configured.items():
            if settings.url.startswith(DNS) and name not in self._discoveries:
                self._discoveries[name] = Discovery(settings, self._settings.probe_interval, self._addresses_changed)
                self._keep(self._discoveries[name].task)
        self._monitor.complete = all(each.backends is not None for each in self._discoveries.values())

    def _addresses_changed(self) -> None:
        self._revision = None
        self.follow()

    def _keep(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _wanted(self) -> dict[str, BackendSettings]:
        wanted = {name: settings for name, settings in self._configured.items() if name not in self._discoveries}
        wanted |= {found.name: found for each in self._discoveries.values() for found in each.backends or ()}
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
