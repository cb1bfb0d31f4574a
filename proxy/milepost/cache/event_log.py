"""Applies one publisher's batches of KV events in order, and knows whether any is missing."""

from milepost.cache.block_index import BlockIndex, Overflow
from milepost.cache.events import BadEvents, Cleared, decode


class EventLog:
    def __init__(self) -> None:
        self.index = BlockIndex()
        self.next = 0  # the number of the batch that is due
        self.losses = 0  # gaps that could not be filled, and batches that could not be used
        self._unbroken = False

    @property
    def whole(self) -> bool:
        """The index holds all that the engine does."""
        return self._unbroken and not self.index.strays

    def add(self, number: int, payload: bytes) -> None:
        if number < self.next:
            return  # it has come both live and in a replay
        if number > self.next:
            self._lose()
        self._unbroken |= number == 0
        self.next = number + 1
        try:
            events = decode(payload)
            self.index.apply(events)
        except (BadEvents, Overflow):
            self._lose()
        else:
            self._unbroken |= Cleared() in events

    def restart(self) -> None:
        self.index, self.next, self._unbroken = BlockIndex(), 0, False

    def _lose(self) -> None:
        """What was missed may have removed any block, so none is vouched for."""
        self.index.clear()
        self._unbroken = False
        self.losses += 1
