"""Let tenants take turns in the slots of an engine that has no other cache.

A slot is erased between one tenant and the next. Each process of an engine is first tested, to
see that this really keeps them apart.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from milepost.core.backend_state import BackendState
from milepost.core.plan import Plan, Scrub
from milepost.core.protocols import StepFailed, has_slots
from milepost.core.request import Candidate, Lease, Usage
from milepost.fleet.backend import Backend
from milepost.state.local import State
from milepost.state.slot_users import has_earlier_rival, slot_of

log = structlog.get_logger()

TEST_TIMEOUT = 120.0  # seconds; its slot may have to finish a reply first


class SlotIsolation:
    """Tests whether backends can keep tenants apart by slot, and clears a slot for its tenant."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._changed = asyncio.Event()
        self._tests: dict[Backend, asyncio.Task[None]] = {}
        state.watch(self._changed.set)

    async def test(self, backend: Backend) -> None:
        """Find out whether a backend's process can isolate slots, unless that is known.

        Callers share one test, which goes on if they are cancelled.
        """
        if backend.engine.isolates_slots is not None or not backend.usable:
            return
        if backend not in self._tests:
            task = asyncio.create_task(self._run_test(backend))
            self._tests[backend] = task
            task.add_done_callback(lambda _: self._tests.pop(backend))
        await asyncio.wait([self._tests[backend]])

    def close(self) -> None:
        """Cancel the tests that are running."""
        for task in self._tests.values():
            task.cancel()

    async def wait_for_slot(self, lease: Lease) -> None:
        """Wait until no other tenant's request can reach a lease's slot.

        The engine takes the requests that wait for one slot in any order.
        """

        def has_no_rival() -> bool:
            state = self._state.ledger.backends.get(lease.candidate.backend)
            return state is None or not has_earlier_rival(lease, state.running.values())

        await self._until(has_no_rival)

    async def clean_slot(self, lease: Lease, backend: Backend) -> bool:
        """Erase a lease's slot, unless what it holds is the tenant's own.

        Return False if the backend's process is not the one that was tested. Raises StepFailed.
        """
        driver = backend.engine.driver()
        assert driver is not None
        was_restored = lease.progress is not None and lease.progress.restored
        if await driver.instance() != backend.engine.info.instance:
            return False
        holds_own_prompt = was_restored or self._state.ledger.slot_users.is_own(lease)
        if not holds_own_prompt:
            await driver.erase(slot_of(lease))
        return True

    def stays_own(self, lease: Lease) -> bool:
        """Tell whether every replica keeps out of a lease's slot.

        A replica that has lost Redis does not know of the lease.
        """
        if self._state.status == "offline":
            return False
        if lease.started < self._state.ledger.slot_users.doubted_until:
            return False
        return self._state.holds(lease)

    async def _run_test(self, backend: Backend) -> None:
        """Test a backend, under a lease that keeps other work out.

        A backend that gives no answer stays untested, and is tried again later.
        """
        with suppress(StepFailed, TimeoutError):
            async with asyncio.timeout(TEST_TIMEOUT):
                if not await backend.engine.may_isolate_slots():
                    return
                lease = await self._lease_a_slot(backend.name)
                try:
                    await backend.engine.test_isolation(slot_of(lease))
                finally:
                    self._state.release(lease, Usage())
            shares = backend.engine.isolates_slots
            log.info("backend tested for tenants", backend=backend.name, shares=shares)

    async def _lease_a_slot(self, name: str) -> Lease:
        """Lease a slot for a test to overwrite, once no other plan runs on the backend."""
        backends = self._state.ledger.backends
        while True:
            await self._until(lambda: name not in backends or backends[name].preparing is None)
            if name not in backends:
                raise StepFailed("the backend was removed")
            slot = _emptiest_slot(backends[name])
            candidate = Candidate(backend=name, slot=slot, plan=Plan((Scrub(slot),)))
            if lease := await self._state.acquire(None, candidate):
                return lease

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait until a condition on the state holds."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _emptiest_slot(state: BackendState) -> int:
    """Return the idle slot that holds the fewest tokens, or slot 0 if none is idle."""
    mirror = state.mirror
    if not has_slots(mirror):
        return 0
    tokens_by_slot = {}
    for slot, entry in mirror.idle():
        tokens_by_slot[slot] = 0
        if entry:
            tokens_by_slot[slot] = entry.length
    return min(tokens_by_slot, key=lambda slot: tokens_by_slot[slot], default=0)
