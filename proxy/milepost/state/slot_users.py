"""Track whose tokens each slot holds, on an engine whose slots tenants take turns in.

This is bookkeeping, not prediction. An *isolated* request is sent to the slot that its lease names.
That slot is erased first, unless it is known to hold the same tenant's tokens alone. A slot that is
in any doubt counts as another tenant's.
"""

from collections.abc import Iterable

from milepost.core.request import Lease, Usage


class SlotUsers:
    """The tenant of each slot, where known. It follows the leases, so replicas agree on it."""

    def __init__(self) -> None:
        self._tenants: dict[str, dict[int, str]] = {}  # by backend, then by slot
        self.doubted_until = 0.0  # replicas that lost Redis may be writing to any slot until then

    def is_own(self, lease: Lease) -> bool:
        """Tell whether a lease's slot holds nothing but its own tenant's tokens."""
        if lease.request is None:
            return False
        tenants = self._tenants.get(lease.candidate.backend, {})
        return tenants.get(slot_of(lease)) == lease.request.origin.tenant

    def lease_ended(self, lease: Lease, usage: Usage) -> None:
        """Record whose tokens a request has left in its slot."""
        request = lease.request
        if request is None:
            return
        backend = lease.candidate.backend
        if not request.origin.isolated:  # the engine may have put it in any slot
            self.forget(backend)
        elif usage.reached:  # it was sent, so its slot had been made its own
            self._tenants.setdefault(backend, {})[slot_of(lease)] = request.origin.tenant
        elif not self.is_own(lease):  # it ended early, perhaps before its slot was erased
            self._tenants.get(backend, {}).pop(slot_of(lease), None)

    def forget(self, backend: str) -> None:
        """Forget the tenants of one backend's slots, so that each is erased before its next use."""
        self._tenants.pop(backend, None)

    def doubt(self, until: float = 0.0) -> None:
        """Forget every slot's tenant, since leases have gone unheard or were heard out of order."""
        self._tenants.clear()
        self.doubted_until = max(self.doubted_until, until)


def slot_of(lease: Lease) -> int:
    """Return the slot to which an isolated request is sent."""
    return lease.candidate.slot or 0


def has_earlier_rival(lease: Lease, running: Iterable[Lease]) -> bool:
    """Tell whether another tenant's earlier request may still write to a lease's slot.

    `running` is the backend's leases, in the order in which they were granted.
    """
    if lease.request is None:
        return False
    for other in running:
        if other.ticket == lease.ticket:
            break
        if other.request is None:
            continue
        may_share_slot = not other.request.origin.isolated or slot_of(other) == slot_of(lease)
        if may_share_slot and other.request.origin.tenant != lease.request.origin.tenant:
            return True
    return False
