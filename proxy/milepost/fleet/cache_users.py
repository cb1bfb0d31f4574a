"""Keep the record of who has used each backend's cache.

A *record* is a set of tenants' names. It also has `KNOWN` if nobody else can have used the cache.
`state/grants.py` has the rules that read it.
"""

from collections.abc import Callable, Iterable

from milepost.config import Settings
from milepost.core.backend_state import BackendState
from milepost.core.request import Lease
from milepost.fleet.backend import Backend
from milepost.state.grants import KNOWN, Occupancy, subject_of, users_by_address
from milepost.state.local import State
from milepost.state.overrides import Override
from milepost.state.user_keys import UserKeys

ANYONE = ""  # whoever is of no tenant, as the user of --api-key is
PRESENT = 1.0  # the value of an override that puts a user in a record


class CacheUsers:
    """Reads and writes the backends' records, which are kept as overrides.

    `own_engine` says that Milepost has started its one backend, whose port changes at each start.
    """

    def __init__(
        self,
        settings: Settings,
        state: State,
        clock: Callable[[], float],
        *,
        own_engine: bool,
    ) -> None:
        self._settings = settings
        self._state = state
        self._clock = clock
        self._own_engine = own_engine
        self.keys = UserKeys(settings, state.ledger.overrides)
        self._revision = -1  # of the overrides, when `_by_address` was worked out
        self._by_address: dict[str, frozenset[str]] = {}

    @property
    def everyone(self) -> list[str]:
        """List the tenants' names. Those with a key of no tenant's count as one more."""
        settings = self._settings
        names = [tenant.name for tenant in settings.tenants]
        has_only_others = settings.guarded and not names
        has_user_of_none = any(not key.tenant for key in self.keys.by_hash().values())
        if settings.api_key is not None or has_only_others or has_user_of_none:
            names.append(ANYONE)
        return names

    def occupancy(self, backend: Backend) -> Occupancy:
        """Return who has used a backend's cache, and who is meant to.

        If an engine cannot show its past, the operator's list of its tenants vouches for that.
        """
        recorded = self._recorded(self._address(backend))
        listed = backend.settings.tenants
        is_vouched_for = bool(listed) and backend.engine.info.unused is None
        past_known = KNOWN in recorded or is_vouched_for
        return Occupancy(backend.name, recorded - {KNOWN}, past_known, listed)

    def has_served_tenants(self, backend: Backend) -> bool:
        """Tell whether a backend's record names any tenant."""
        tenants = self._recorded(self._address(backend)) - {KNOWN, ANYONE}
        return bool(tenants)

    def add(self, backend: Backend, user: str) -> None:
        """Record a user of a cache. Whatever the cache holds is open to that user from now on."""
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
        """Clear a backend's record if the probe that it has just answered shows an empty cache."""
        address = self._address(backend)
        state = self._state.ledger.backends[backend.name]
        self._migrate(backend.name, address)
        recorded = self._recorded(address)
        # A running request may have reached the engine after the probe's question.
        requests = [lease for lease in state.running.values() if _is_for_client(lease)]
        staying = _possible_senders(recorded, requests)

        info = backend.engine.info
        is_idle = not requests and self._was_quiet_during_probe(state)
        has_dropped_cache = info.asleep or backend.unloaded
        if info.unused or (is_idle and has_dropped_cache):
            self._write(address, {KNOWN, *staying})
        elif info.unused is None and self._was_seen_to_start(backend):
            # A closed port is weaker proof, since a tunnel can close too. So those who may use
            # the cache stay in its record.
            entitled = backend.settings.tenants or self.everyone
            self._write(address, {KNOWN, *staying, *recorded.intersection(entitled)})

    def _was_quiet_during_probe(self, state: BackendState) -> bool:
        """Tell whether no request can have ended on a backend since the probe was sent."""
        if state.idle_since is None:
            return True
        return state.pause(self._clock()) >= self._settings.probe_timeout

    def _was_seen_to_start(self, backend: Backend) -> bool:
        """Tell whether a backend's port was closed before this answer, or Milepost started it."""
        seen = self._state.ledger.seen.get(backend.name)
        if seen is None:
            return self._own_engine
        return not seen.identity

    def _migrate(self, name: str, address: str) -> None:
        """Move a record to a backend's address. Version 2 of the orders kept it by name."""
        if granted := self._recorded(name):
            self._write(address, self._recorded(address) | granted | {KNOWN})
            self._write(name, ())

    def _address(self, backend: Backend) -> str:
        """Return what a backend's record goes by, which a new name or a restart does not change."""
        url = backend.settings.url
        if self._own_engine:
            url = "run://engine"
        return f"{url} {backend.settings.part}"

    def _recorded(self, address: str) -> frozenset[str]:
        """Return the record at an address."""
        overrides = self._state.ledger.overrides
        if self._revision != overrides.revision:
            self._revision = overrides.revision
            self._by_address = users_by_address(overrides.of("tenant").values())
        return self._by_address.get(address, frozenset())

    def _write(self, address: str, users: Iterable[str]) -> None:
        """Make a record list exactly these users.

        Users are added first, then `KNOWN`, and removals come last. So no replica ever sees the
        record emptier than it is.
        """
        wanted = set(users)
        recorded = self._recorded(address)
        for user in sorted(wanted - recorded - {KNOWN}):
            self._override(address, user, PRESENT)
        if KNOWN in wanted - recorded:
            self._override(address, KNOWN, PRESENT)
        for user in sorted(recorded - wanted):
            self._override(address, user, None)

    def _override(self, address: str, user: str, value: float | None) -> None:
        subject = subject_of(address, user)
        at = self._state.ledger.overrides.time_to_outrank("tenant", subject, self._clock())
        self._state.record(Override("tenant", subject, value, at))


def _is_for_client(lease: Lease) -> bool:
    """Tell whether a lease is for a client's request, and not for a plan of Milepost's own."""
    return lease.request is not None or lease.candidate.plan is None


def _possible_senders(users: frozenset[str], leases: Iterable[Lease]) -> frozenset[str]:
    """Return those of the users who may have sent the requests of these leases."""
    senders = set()
    for lease in leases:
        if lease.request is None:  # it names no tenant, so it could be anyone's
            return users
        senders.add(lease.request.origin.tenant)
    return users & senders
