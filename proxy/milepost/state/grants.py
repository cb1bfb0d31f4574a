"""Which tenants may use which backends, where the engine has no `cache_salt` to keep their caches apart.

A backend that a tenant has used stays that tenant's, since Milepost cannot see when its cache has forgotten them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from milepost.state.overrides import Override

SEPARATOR = "\n"  # in neither a backend's name nor a tenant's


@dataclass(frozen=True, slots=True)
class Occupancy:
    backend: str
    tenants: Sequence[str] = ()  # that it has been given to, the first first
    isolates: bool = False  # a request can be kept to its own slot, so several tenants can use it

    @property
    def shared(self) -> bool:
        return self.isolates and len(self.tenants) > 1

    def admits(self, tenant: str) -> bool:
        return self.shared or tenant in self.tenants[:1]


def to_grant(tenant: str, everyone: Collection[str], backends: Sequence[Occupancy], has_other: bool) -> list[str]:
    """List the backends to give a tenant now: its equal share of the unused ones, or failing that those it can share.

    `has_other` says that some backend of the model is open to it without a grant.
    """
    own = sum(each.admits(tenant) for each in backends)
    unused = [each.backend for each in backends if not each.tenants]
    share = len(backends) // len(everyone)
    waiting = sum(not any(each.admits(other) for each in backends) for other in everyone if other != tenant)
    spare = len(unused) > max(share - own, 0) + waiting * share
    if granted := unused[: max(share + spare - own, 0)]:
        return granted
    return [] if own or has_other else [each.backend for each in backends if each.isolates]


def grant(backend: str, tenant: str, now: float) -> Override:
    return Override("tenant", f"{backend}{SEPARATOR}{tenant}", 1.0, now)


def tenants_by_backend(overrides: Collection[Override]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for override in sorted(overrides, key=lambda override: (override.at, override.subject)):
        backend, _, tenant = override.subject.partition(SEPARATOR)
        found.setdefault(backend, []).append(tenant)
    return found
