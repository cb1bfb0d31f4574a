"""Decide which tenant may use a cache that cannot keep tenants apart.

Such a cache serves a tenant only if everything in it is that tenant's own. So Milepost keeps, for each, a record of who
has used it since it was last known to be empty. The record goes by the backend's address, which a new name does not
change, and is kept as overrides, which replicas share and restarts keep.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from milepost.state.overrides import Override

SEPARATOR = "\n"  # in neither an address nor a tenant's name
KNOWN = "(known)"  # in place of a tenant's name: the record lists every user. No tenant can be called this.


@dataclass(frozen=True, slots=True)
class Occupancy:
    """Who has used one backend's cache, and who is meant to."""

    backend: str
    users: frozenset[str] = frozenset()
    past_known: bool = False  # nobody else has used it
    listed: tuple[str, ...] = ()  # the `tenants` of its table

    @property
    def is_free(self) -> bool:
        return self.past_known and not self.users and not self.listed

    def admits(self, tenant: str) -> bool:
        """Tell whether the tenant may use the cache as it is."""
        if not self.past_known:
            return False
        if self.listed:
            return tenant in self.listed and self.users <= set(self.listed)
        return self.users == {tenant}


def to_grant(tenant: str, everyone: Collection[str], backends: Sequence[Occupancy]) -> list[str]:
    """List the free backends to give a tenant now, so that each of `everyone` can have an equal share."""
    unlisted = [backend for backend in backends if not backend.listed]
    free = [backend.backend for backend in unlisted if backend.is_free]
    share = len(unlisted) // len(everyone)
    owed = max(share - sum(backend.admits(tenant) for backend in unlisted), 0)
    others_waiting = sum(not any(b.admits(other) for b in unlisted) for other in everyone if other != tenant)
    has_spare = len(free) > owed + others_waiting * share
    within_share = sum(backend.admits(tenant) for backend in unlisted) <= share
    return free[: owed + (has_spare and within_share)]


def subject_of(address: str, user: str) -> str:
    return f"{address}{SEPARATOR}{user}"


def users_by_address(overrides: Iterable[Override]) -> dict[str, frozenset[str]]:
    """Group the overrides of the kind `tenant` that stand."""
    found: dict[str, set[str]] = {}
    for override in overrides:
        if override.value is not None:
            address, _, user = override.subject.partition(SEPARATOR)
            found.setdefault(address, set()).add(user)
    return {address: frozenset(users) for address, users in found.items()}
