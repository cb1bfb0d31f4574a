"""Keep the fleet in step with the settings, with DNS and with the operator's overrides.

The fleet is made of:

1. the backends in the settings, with one for each address in place of a `dns+` URL;
2. plus or minus those that were added or removed through the admin API (`member` overrides);
3. plus the parts that each of those servers reports.
"""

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
from milepost.fleet.backend import Backend
from milepost.fleet.discovery import Discovery
from milepost.fleet.health import Monitor
from milepost.fleet.pools import Fleet
from milepost.state.backend_keys import Keyring, keyed_table, load_keyring
from milepost.state.local import State
from milepost.state.overrides import Override

log = structlog.get_logger()


class Membership:
    """Adds, removes and drains backends, and runs the task that watches each one's health."""

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        state: State,
        monitor: Monitor,
        sessions: ClientSessions,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._state = state
        self._monitor = monitor
        self._sessions = sessions
        self._discoveries: dict[str, Discovery] = {}  # by the name of the configured backend
        self._watching: dict[str, asyncio.Task[None]] = {}  # by the name of the backend
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = False
        self._followed: object = None  # the inputs with which the fleet was last brought in step
        self._ignored: set[Override] = set()
        self._keyring: Keyring | None = None  # loaded once some added backend has a key
        self._keyring_requested = False
        self._keyring_admin_key: str | None = None  # with which it was last requested

    def follow(self) -> None:
        """Add, remove and drain backends as needed. This is cheap while nothing has changed."""
        if not self._started:
            self._started = True
            self._bring_back_own_engine()
        inputs = (
            self._state.ledger.overrides.revision,
            self._monitor.parts_revision,
            self._settings.backends,
            self._settings.admin_key,
        )
        if inputs == self._followed:
            return
        self._followed = inputs
        self._follow_dns_names()
        self._follow_admin_key()
        self._update_backends()
        self._fleet.regroup()
        self._monitor.fleet_changed()
        self._share_keys()

    async def close(self) -> None:
        """Stop watching the backends and looking up their names."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _follow_afresh(self) -> None:
        """Follow a change that `follow` cannot see: new addresses, or a loaded keyring."""
        self._followed = None
        self.follow()

    def _update_backends(self) -> None:
        """Make the fleet the wanted one. A backend whose settings have changed is replaced."""
        backends = self._fleet.backends
        wanted = self._wanted_servers()
        staying = [old for name, old in backends.items() if wanted.get(name) == old.settings]
        server_of: dict[str, Backend] = {}
        for server in staying:
            for part in server.parts:
                wanted[part.name] = part
                server_of[part.name] = server

        for name, backend in list(backends.items()):
            if wanted.get(name) != backend.settings:
                self._remove(name)
        for name, settings in wanted.items():
            if name not in backends:
                self._add(Backend(settings, self._sessions, server_of.get(name)))
            backends[name].draining = self._is_drained(name, server_of.get(name))

    def _add(self, backend: Backend) -> None:
        self._fleet.backends[backend.name] = backend
        task = asyncio.create_task(self._monitor.watch(backend))
        self._watching[backend.name] = task
        self._keep_until_close(task)

    def _remove(self, name: str) -> None:
        del self._fleet.backends[name]
        self._watching.pop(name).cancel()
        self._state.ledger.remove_backend(name)
        log.info("backend removed", backend=name)

    def _is_drained(self, name: str, server: Backend | None) -> bool:
        """Tell whether the operator has drained a backend, or the server that it is a part of."""
        overrides = self._state.ledger.overrides
        if overrides.value("drain", name):
            return True
        return server is not None and bool(overrides.value("drain", server.name))

    def _keep_until_close(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _configured(self) -> dict[str, BackendSettings]:
        return {backend.name: backend for backend in self._settings.backends}

    def _wanted_servers(self) -> dict[str, BackendSettings]:
        """Return the settings of every backend that the fleet should have, parts aside."""
        wanted = self._configured()
        for name in self._discoveries:
            wanted.pop(name, None)  # its addresses take its place
        for discovery in self._discoveries.values():
            for found in discovery.backends or ():
                wanted[found.name] = found

        for name, override in self._state.ledger.overrides.of("member").items():
            if override in self._ignored:
                continue
            if override.value is None:
                removed = wanted.pop(name, None)
                is_starting = not self._watching
                if removed and is_starting:
                    log.warning(
                        "a configured backend is left out: it was removed through the admin API",
                        backend=name,
                    )
            elif added := self._added_backend(name, override):
                wanted[name] = added
        return wanted

    def _added_backend(self, name: str, override: Override) -> BackendSettings | None:
        """Return the settings of a backend from the admin API, or None if they cannot be used."""
        try:
            if table := self._table_of(override):
                return backend_from(table | {"name": name})
        except (ConfigError, ValueError, TypeError) as error:
            warning = "cannot use a backend that was added through the admin API"
            log.warning(warning, backend=name, cause=str(error))
        return None

    def _table_of(self, override: Override) -> dict[str, object] | None:
        """Return an added backend's table of settings, or None while its key cannot be opened."""
        sealed = keyed_table(override)
        if sealed is None:
            return dict(json.loads(str(override.value)))
        if self._keyring is None:
            return None
        table = self._keyring.opened(sealed)
        if table is None:
            warning = "an added backend is left out until a replica that has its key runs"
            log.warning(warning, backend=override.subject)
        return table

    def _follow_dns_names(self) -> None:
        """Keep looking up the names of the `dns+` URLs in the settings, and no others."""
        configured = self._configured()
        for name, discovery in list(self._discoveries.items()):
            if configured.get(name) != discovery.settings:
                del self._discoveries[name]
                discovery.task.cancel()
        for name, settings in configured.items():
            if settings.url.startswith(DNS) and name not in self._discoveries:
                discovery = Discovery(settings, self._settings.probe_interval, self._follow_afresh)
                self._discoveries[name] = discovery
                self._keep_until_close(discovery.task)
        discoveries = self._discoveries.values()
        self._monitor.complete = all(discovery.backends is not None for discovery in discoveries)

    def _bring_back_own_engine(self) -> None:
        """Undo an earlier run's drain or removal of the engine that this run has started.

        That goes for the engine's models too, whose names are its own, a slash, and theirs.
        """
        prefixes = tuple(f"{backend.name}/" for backend in self._settings.backends if backend.link)
        for override in list(self._state.ledger.overrides):
            if not f"{override.subject}/".startswith(prefixes):
                continue
            if override.kind == "member":
                self._ignored.add(override)
            elif override.kind == "drain" and override.value:
                just_after = math.nextafter(override.at, math.inf)
                self._state.record(replace(override, value=None, at=just_after))

    def _follow_admin_key(self) -> None:
        """Load the keyring once some added backend has a key, and again for a new admin key."""
        members = self._state.ledger.overrides.of("member").values()
        if not any(keyed_table(member) for member in members):
            return
        if self._keyring is None:
            self._monitor.complete = False
        admin_key = self._settings.admin_key
        if self._keyring_requested and self._keyring_admin_key == admin_key:
            return
        self._keyring_requested = True
        self._keyring_admin_key = admin_key
        self._keep_until_close(asyncio.create_task(self._load_keyring(admin_key)))

    async def _load_keyring(self, admin_key: str | None) -> None:
        self._keyring = await asyncio.to_thread(load_keyring, self._settings.state_dir, admin_key)
        self._follow_afresh()

    def _share_keys(self) -> None:
        """Seal each key for the replicas that ask for it, and ask for those that this one lacks."""
        if not self._keyring:
            return
        members = self._state.ledger.overrides.of("member")
        for name in list(members):
            resealed = self._keyring.resealed(members[name])
            if resealed != members[name]:
                self._state.record(resealed)
