"""Track whose tokens each slot holds, on an engine whose slots tenants take turns in.

This is bookkeeping and no prediction. Each such request is sent to the slot that its lease names, and that slot is
erased first unless it is known to hold the same tenant's tokens alone. Whatever is in doubt counts as another's.
"""

from collections.abc import Iterable

from milepost.core.request import Lease, Usage


class SlotUsers:
    """The tenant of each slot that has one, by backend. It follows the leases, so every replica has the same."""

    def __init__(self) -> None:
        self._users: dict[str, dict[int, str]] = {}
        self.doubted_until = 0.0  # replicas that lost Redis may be writing to any slot until then

    def is_own(self, lease: Lease) -> bool:
        """Tell whether a lease's slot holds nothing but its own tenant's tokens."""
        users = self._users.get(lease.candidate.backend, {})
        return lease.request is not None and users.get(slot_of(lease)) == lease.request.tenant

    def lease_ended(self, lease: Lease, usage: Usage) -> None:
        request, backend = lease.request, lease.candidate.backend
        if request is None:
            return
        if not request.isolated:  # the engine may have put it in any slot
            self.forget(backend)
        elif usage.reached:  # it was sent, and so its slot had been made its own
            self._users.setdefault(backend, {})[slot_of(lease)] = request.tenant
        elif not self.is_own(lease):
            self._users.get(backend, {}).pop(slot_of(lease), None)

    def forget(self, backend: str) -> None:
        self._users.pop(backend, None)

    def doubt(self, until: float = 0.0) -> None:
        """Forget every slot's tenant, since leases have gone unheard or were heard out of order."""
        self._users.clear()
        self.doubted_until = max(self.doubted_until, until)


def slot_of(lease: Lease) -> int:
    """Return the slot to which an isolated request is sent."""
    return lease.candidate.slot or 0


def has_earlier_rival(lease: Lease, running: Iterable[Lease]) -> bool:
    """Tell whether another tenant's earlier request may still write to a lease's slot.

    `running` is the backend's leases, in the order in which they were granted.
    """
    for other in running:
        if other.ticket == lease.ticket:
            break
        if lease.request is None or other.request is None:
            continue
        may_share_slot = not other.request.isolated or slot_of(other) == slot_of(lease)
        if may_share_slot and other.request.tenant != lease.request.tenant:
            return True
    return False
