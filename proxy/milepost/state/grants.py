"""Decide which tenant may use a cache that cannot keep tenants apart.

Such a cache serves a tenant only if everything in it is that tenant's own. So Milepost records who
has used each one since it was last known to be empty. The record goes by the backend's address,
which a new name does not change. It is kept as overrides, which replicas share and restarts keep.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from milepost.state.overrides import Override

SEPARATOR = "\n"  # in neither an address nor a tenant's name
# Recorded in place of a tenant, to say that the record lists every user. It is no valid name.
KNOWN = "(known)"


@dataclass(frozen=True, slots=True)
class Occupancy:
    """Who has used one backend's cache, and who is meant to."""

    backend: str
    users: frozenset[str] = frozenset()
    past_known: bool = False  # nobody but `users` has used it
    listed: tuple[str, ...] = ()  # the backend's `tenants` setting: those who may share it

    @property
    def is_free(self) -> bool:
        """Tell whether the cache is known to be empty, and is set aside for nobody."""
        return self.past_known and not self.users and not self.listed

    def admits(self, tenant: str) -> bool:
        """Tell whether the tenant may use the cache as it is."""
        if not self.past_known:
            return False
        if self.listed:
            return tenant in self.listed and self.users <= set(self.listed)
        return self.users == {tenant}


def to_grant(tenant: str, everyone: Collection[str], backends: Sequence[Occupancy]) -> list[str]:
    """Return the free backends that a tenant should get now.

    Each of `everyone` is owed an equal share of the backends that list no tenants. A tenant gets
    one more than its share if that still leaves a share for each tenant that has no backend yet.
    """
    unlisted = [backend for backend in backends if not backend.listed]
    free = [backend.backend for backend in unlisted if backend.is_free]
    share = len(unlisted) // len(everyone)
    held = _count_held(tenant, unlisted)
    owed = max(share - held, 0)

    others = [other for other in everyone if other != tenant]
    waiting = [other for other in others if _count_held(other, unlisted) == 0]
    has_spare = len(free) > owed + len(waiting) * share
    if has_spare and held <= share:
        return free[: owed + 1]
    return free[:owed]


def subject_of(address: str, user: str) -> str:
    """Return the subject of the override which records that a tenant has used a backend."""
    return f"{address}{SEPARATOR}{user}"


def users_by_address(overrides: Iterable[Override]) -> dict[str, frozenset[str]]:
    """Return each backend's recorded users, from the overrides of the kind `tenant`."""
    users: dict[str, set[str]] = {}
    for override in overrides:
        is_withdrawn = override.value is None
        if not is_withdrawn:
            address, _, user = override.subject.partition(SEPARATOR)
            users.setdefault(address, set()).add(user)
    return {address: frozenset(names) for address, names in users.items()}


def _count_held(tenant: str, backends: Iterable[Occupancy]) -> int:
    return sum(1 for backend in backends if backend.admits(tenant))
