"""Keep the fleet in step with the settings, with DNS and with the operator's overrides."""

import asyncio
import json
import math
from dataclasses import replace

import structlog

from milepost.config import BackendSettings, Settings
from milepost.config.backend_url import DNS
from milepost.config.errors import ConfigError
from milepost.engines.client import ClientSessions
from milepost.engines.settings import backend_from
from milepost.fleet.discovery import Discovery
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Backend, Fleet
from milepost.state.backend_keys import Keyring, keyed_table, load_keyring
from milepost.state.local import State
from milepost.state.overrides import Override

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
        self._keyring: Keyring | None = None  # loaded once some added backend has a key
        self._keyring_wanted: tuple[str | None] | None = None  # the admin key with which it was last asked for
        self._started = False
        self._ignored: set[Override] = set()

    @property
    def _configured(self) -> dict[str, BackendSettings]:
        return {backend.name: backend for backend in self._settings.backends}

    def follow(self) -> None:
        """Add, remove and drain backends. It is cheap while nothing has changed."""
        if not self._started:
            self._started = True
            self._bring_back_own_engine()
        overrides = self._state.ledger.overrides
        revision = overrides.revision, self._monitor.parts_revision, self._settings.backends, self._settings.admin_key
        if revision == self._revision:
            return
        self._revision = revision
        self._follow_names()
        self._follow_admin_key()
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
        self._share_keys()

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
                self._discoveries[name] = Discovery(settings, self._settings.probe_interval, self._follow_afresh)
                self._keep(self._discoveries[name].task)
        self._monitor.complete = all(each.backends is not None for each in self._discoveries.values())

    def _bring_back_own_engine(self) -> None:
        """Take back an earlier run's drain or removal of the engine that this one has started, or of its models."""
        own = tuple(f"{backend.name}/" for backend in self._settings.backends if backend.link)
        for override in list(self._state.ledger.overrides):
            if not f"{override.subject}/".startswith(own):
                continue
            if override.kind == "member":
                self._ignored.add(override)
            elif override.kind == "drain" and override.value:
                self._state.record(replace(override, value=None, at=math.nextafter(override.at, math.inf)))

    def _follow_admin_key(self) -> None:
        """Load the identities that open added backends' keys, if there are any such, and again for a new admin key."""
        if not any(map(keyed_table, self._state.ledger.overrides.of("member").values())):
            return
        self._monitor.complete &= self._keyring is not None
        if self._keyring_wanted != (self._settings.admin_key,):
            self._keyring_wanted = (self._settings.admin_key,)
            self._keep(asyncio.create_task(self._load_keyring(self._settings.admin_key)))

    async def _load_keyring(self, admin_key: str | None) -> None:
        self._keyring = await asyncio.to_thread(load_keyring, self._settings.state_dir, admin_key)
        self._follow_afresh()

    def _share_keys(self) -> None:
        """Seal each key for the replicas that ask for it, and ask for those that this one lacks."""
        members = self._state.ledger.overrides.of("member")
        for name in list(members):
            if self._keyring and (resealed := self._keyring.resealed(members[name])) != members[name]:
                self._state.record(resealed)

    def _follow_afresh(self) -> None:
        self._revision = None
        self.follow()

    def _keep(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _wanted(self) -> dict[str, BackendSettings]:
        wanted = {name: settings for name, settings in self._configured.items() if name not in self._discoveries}
        wanted |= {found.name: found for each in self._discoveries.values() for found in each.backends or ()}
        for name, override in self._state.ledger.overrides.of("member").items():
            if override in self._ignored:
                continue
            if override.value is None:
                if wanted.pop(name, None) and not self._watching:
                    log.warning("a configured backend is left out: it was removed through the admin API", backend=name)
                continue
            try:
                if table := self._table(override):
                    wanted[name] = backend_from(table | {"name": name})
            except (ConfigError, ValueError, TypeError) as error:
                log.warning("cannot use a backend that was added through the admin API", backend=name, cause=str(error))
        return wanted

    def _table(self, override: Override) -> dict[str, object] | None:
        """Return an added backend's table, or None while its key cannot be opened."""
        stored = keyed_table(override)
        if stored is None:
            return dict(json.loads(str(override.value)))
        if self._keyring is None:
            return None
        table = self._keyring.opened(stored)
        if table is None:
            log.warning("an added backend is left out until a replica that has its key runs", backend=override.subject)
        return table
