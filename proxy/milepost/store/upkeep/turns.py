"""Lend a backend's slot to a probe, if no request wants the engine and nothing would be lost."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from milepost.core.entry import Entry
from milepost.core.plan import Plan, Probe
from milepost.core.protocols import SlotDriver, StepFailed, has_slots
from milepost.core.request import Candidate, Lease, Usage
from milepost.engines.slots.probe import Turn
from milepost.fleet.pools import Backend
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue
from milepost.store.view import NEGLIGIBLE_TOKENS

IDLE_SECONDS = 2.0  # short, because an engine that falls asleep drops its slots unsaved
GATE_POLL = 0.02


async def acquire(state: State, backend: Backend, plan: Plan) -> Lease | None:
    """Take a lease for the store's own work, unless another plan is running there."""
    ledger = state.ledger
    if ledger.backends[backend.name].preparing is not None:
        return None
    if ledger.store and ledger.store.disconnected:
        return None
    return await state.acquire(None, Candidate(backend=backend.name, plan=plan))


@dataclass(slots=True)
class Turns:
    """The turns of one backend's probe."""

    backend: Backend
    state: State
    queue: AdmissionQueue
    clock: Callable[[], float]
    save_slots: Callable[[], Awaitable[object]]
    has_other_work: Callable[[], bool]  # the store itself wants the engine
    _last_turn_ended: float | None = None
    _refused_at: float | None = -1.0  # the backend's `idle_since` when it last had no spare slot

    def is_awaited(self) -> bool:
        """Tell whether a request waits for the probe, because a restore will repay that."""
        return "probe" in self._reasons()

    def is_wanted(self) -> bool:
        """Tell whether a request, a swap of models or the store itself waits for the engine."""
        server = self.backend.server
        swapping = server is not None and server.swapping.locked()
        return bool(self._reasons()) or swapping or self.has_other_work()

    @asynccontextmanager
    async def taking(self, driver: SlotDriver) -> AsyncIterator[Turn | None]:
        """Hold a slot for the block, and leave it empty. None if no slot can be spared now."""
        urgent = self.is_awaited()
        slot = await self._spare_slot(driver, urgent)
        lease = None
        if slot is not None:
            lease = await acquire(self.state, self.backend, Plan((Probe(slot),)))
        if slot is None or lease is None:
            yield None
            return
        try:
            yield Turn(slot, urgent, self.is_wanted)
        finally:
            try:
                with suppress(StepFailed):
                    await driver.erase(slot)
            finally:
                self.state.release(lease, Usage())
                self._last_turn_ended = self.state.ledger.backends[self.backend.name].idle_since
        if self.state.replicas > 1:  # the others' requests cannot be seen waiting
            await asyncio.sleep(GATE_POLL)

    def _reasons(self) -> set[str]:
        return {
            waiting.reason
            for waiting in self.queue.waiting()
            if waiting.backend == self.backend.name
        }

    async def _spare_slot(self, driver: SlotDriver, urgent: bool) -> int | None:
        """Save the idle slots, since any task may empty them, and choose the emptiest."""
        state = self.state.ledger.backends[self.backend.name]
        store = self.state.ledger.store
        if state.busy_slots >= (state.n_slots or 1) or not (urgent or self._is_quiet()):
            return None
        # With no prompt cache a task empties no other slot, and a save of gigabytes has to wait for
        # a pause of its own.
        owns_memory = store is not None and store.limits.owns_memory
        if urgent or not owns_memory:
            await self.save_slots()
        lengths = await driver.inspect()
        busy: Collection[int] = ()
        if urgent:  # the engine may have placed a running request itself
            busy = await driver.busy_slots() or ()
            if state.unnamed_leases() and len(busy) < state.busy_slots:
                # One is not shown in a slot yet, and could take the very one that the probe names.
                return None
        if store is None or not has_slots(state.mirror) or not (urgent or self._is_quiet()):
            return None
        idle = [(slot, entry) for slot, entry in state.mirror.idle() if slot not in busy]
        held = {slot: _tokens_in(slot, entry, lengths) for slot, entry in idle}
        # The slots that hold something unknown, as from before Milepost started.
        unaccounted = {
            slot for slot, entry in idle if entry is None and held[slot] > NEGLIGIBLE_TOKENS
        }
        spare = min(held, key=lambda slot: (slot in unaccounted, held[slot]), default=None)
        is_empty = spare is not None and held[spare] <= NEGLIGIBLE_TOKENS
        if urgent or (owns_memory and is_empty):
            return spare
        if spare in unaccounted or store.has_unsaved(state):
            self._refused_at = state.idle_since
            return None
        return spare

    def _is_quiet(self) -> bool:
        """Tell whether the engine is awake and idle, for a while if it holds a conversation."""
        state = self.state.ledger.backends[self.backend.name]
        if state.running or self.is_wanted():
            return False
        if self.backend.engine.info.asleep or not has_slots(state.mirror):
            return False
        if state.idle_since == self._refused_at:
            return False
        held = [entry for _, entry in state.mirror.idle() if entry]
        holds_one = any(entry.length > NEGLIGIBLE_TOKENS for entry in held)
        if not holds_one or state.idle_since == self._last_turn_ended:
            return True
        latest = max(entry.used for entry in held)
        return self.clock() - latest >= IDLE_SECONDS


def _tokens_in(slot: int, entry: Entry | None, lengths: Sequence[int | None]) -> int:
    """Return the tokens in an idle slot: by the mirror's entry, or else by the engine's report."""
    if entry:
        return entry.length
    if slot < len(lengths):
        return lengths[slot] or 0
    return 0
