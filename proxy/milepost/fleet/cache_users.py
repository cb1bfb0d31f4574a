"""Keep the record of who has used each backend's cache. `state/grants.py` has the rules that read it."""

from collections.abc import Callable, Iterable

from milepost.config import Settings
from milepost.fleet.pools import Backend
from milepost.state.grants import KNOWN, Occupancy, subject_of, users_by_address
from milepost.state.local import State
from milepost.state.overrides import Override

ANYONE = ""  # the user of --api-key, or every caller while there are no tenants


class CacheUsers:
    """`own_engine` says that Milepost has started its one backend, on a port that is another at each start."""

    def __init__(self, settings: Settings, state: State, clock: Callable[[], float], *, own_engine: bool) -> None:
        self._settings = settings
        self._state = state
        self._clock = clock
        self._own_engine = own_engine
        self._revision = -1  # of the overrides, when `_by_address` was worked out
        self._by_address: dict[str, frozenset[str]] = {}

    @property
    def everyone(self) -> list[str]:
        """List the tenants' names. Whoever uses --api-key counts as one more."""
        names = [tenant.name for tenant in self._settings.tenants]
        if self._settings.api_key is not None:
            names.append(ANYONE)
        return names

    def occupancy(self, backend: Backend) -> Occupancy:
        """Return a backend's record. For an engine that cannot show its past, the operator's list vouches for it."""
        recorded, listed = self._recorded(self._address(backend)), backend.settings.tenants
        vouched = bool(listed) and backend.engine.info.unused is None
        return Occupancy(backend.name, recorded - {KNOWN}, KNOWN in recorded or vouched, listed)

    def has_served_tenants(self, backend: Backend) -> bool:
        return not self._recorded(self._address(backend)) <= {KNOWN, ANYONE}

    def add(self, backend: Backend, user: str) -> None:
        """Record a user of a cache. Whatever else the cache holds is open to that user from now on."""
        address = self._address(backend)
        recorded = self._recorded(address)
        if user not in recorded or KNOWN not in recorded:
            self._write(address, recorded | {KNOWN, user})

    def add_isolated(self, backend: Backend, user: str) -> None:
        """Record a user who reaches only its own slots, which says nothing of the cache's past."""
        address = self._address(backend)
        self._write(address, self._recorded(address) | {user})

    def withdraw(self, backend: Backend, user: str) -> None:
        """Take back a claim on a cache that the user has not used."""
        address = self._address(backend)
        self._write(address, self._recorded(address) - {user})

    def note_probe(self, backend: Backend) -> None:
        """Clear a backend's record if the probe that it has just answered shows that its cache is empty."""
        ledger, info, address = self._state.ledger, backend.engine.info, self._address(backend)
        state = ledger.backends[backend.name]
        self._migrate(backend.name, address)
        recorded = self._recorded(address)
        # A running request may have reached the engine after the probe's question.
        running = [lease for lease in state.running.values() if lease.request or lease.candidate.plan is None]
        if all(lease.request for lease in running):
            staying = recorded & {lease.request.tenant for lease in running if lease.request}
        else:
            staying = recorded
        quiet = state.idle_since is None or state.pause(self._clock()) >= self._settings.probe_timeout
        if info.unused or (quiet and not running and (info.asleep or backend.unloaded)):
            self._write(address, {KNOWN, *staying})
        elif info.unused is None and self._was_seen_to_start(backend):
            # A closed port is weaker proof, since a tunnel can close too. So those who may use the cache keep it.
            entitled = backend.settings.tenants or self.everyone
            self._write(address, {KNOWN, *staying, *recorded.intersection(entitled)})

    def _was_seen_to_start(self, backend: Backend) -> bool:
        seen = self._state.ledger.seen.get(backend.name)
        if seen is None:
            return self._own_engine
        return not seen.identity

    def _migrate(self, name: str, address: str) -> None:
        """Move the grants of version 2 of the orders, which went by a backend's name, to its address."""
        if granted := self._recorded(name):
            self._write(address, self._recorded(address) | granted | {KNOWN})
            self._write(name, ())

    def _address(self, backend: Backend) -> str:
        url = "run://engine" if self._own_engine else backend.settings.url
        return f"{url} {backend.settings.part}"

    def _recorded(self, address: str) -> frozenset[str]:
        overrides = self._state.ledger.overrides
        if self._revision != overrides.revision:
            self._revision = overrides.revision
            self._by_address = users_by_address(overrides.of("tenant").values())
        return self._by_address.get(address, frozenset())

    def _write(self, address: str, users: Iterable[str]) -> None:
        """Make a record list these users. Additions go first, so that no replica sees it emptier than it is."""
        wanted, recorded = set(users), self._recorded(address)
        for user in sorted(wanted - recorded - {KNOWN}):
            self._override(address, user, 1.0)
        if KNOWN in wanted - recorded:
            self._override(address, KNOWN, 1.0)
        for user in sorted(recorded - wanted):
            self._override(address, user, None)

    def _override(self, address: str, user: str, value: float | None) -> None:
        subject = subject_of(address, user)
        at = self._state.ledger.overrides.time_to_outrank("tenant", subject, self._clock())
        self._state.record(Override("tenant", subject, value, at))
