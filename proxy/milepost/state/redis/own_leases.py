"""The leases that this replica holds, and whether the other replicas still believe in them."""

import time

from milepost.core.request import Lease


class OwnLeases:
    """This replica's running leases.

    One that Redis granted holds only while this replica's period lasts and its session is
    unbroken. One that was taken without asking promised nothing, and holds until it ends.
    """

    def __init__(self) -> None:
        self.running: dict[int, Lease] = {}  # by ticket
        self.period_ends = 0.0  # on the monotonic clock
        self._granted: set[int] = set()
        self._lost: set[int] = set()  # of the granted ones

    def add(self, lease: Lease, *, granted: bool) -> None:
        """Note that a lease has begun, and whether Redis `granted` it."""
        self.running[lease.ticket] = lease
        if granted:
            self._granted.add(lease.ticket)

    def remove(self, lease: Lease) -> bool:
        """Note that a lease has ended. Return whether Redis had granted it."""
        was_granted = lease.ticket in self._granted
        self.running.pop(lease.ticket, None)
        self._granted.discard(lease.ticket)
        self._lost.discard(lease.ticket)
        return was_granted

    def holds(self, lease: Lease) -> bool:
        """Tell whether a lease is running, and its grant, if it had one, still stands."""
        if lease.ticket not in self._granted:
            return lease.ticket in self.running
        if lease.ticket in self._lost:
            return False
        return time.monotonic() < self.period_ends

    def lose_grants(self) -> None:
        """Give up every grant so far, since the other replicas may have ended those leases."""
        self._lost = set(self._granted)
