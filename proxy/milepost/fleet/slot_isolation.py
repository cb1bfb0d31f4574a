"""Let tenants take turns in the slots of an engine that has no other cache, by erasing a slot between two of them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from milepost.core.plan import Plan, Scrub
from milepost.core.protocols import StepFailed, has_slots
from milepost.core.request import Candidate, Lease, Usage
from milepost.fleet.pools import Backend
from milepost.state.local import State
from milepost.state.slot_users import has_earlier_rival, slot_of

log = structlog.get_logger()

TEST_TIMEOUT = 120.0  # seconds; its slot may have to finish a reply first


class SlotIsolation:
    def __init__(self, state: State) -> None:
        self._state = state
        self._changed = asyncio.Event()
        self._tests: dict[Backend, asyncio.Task[None]] = {}
        state.watch(self._changed.set)

    async def test(self, backend: Backend) -> None:
        """Find out whether a backend's process can isolate slots, unless that is known. It outlasts its caller."""
        if backend.engine.isolates_slots is not None or not backend.usable:
            return
        if backend not in self._tests:
            task = self._tests[backend] = asyncio.create_task(self._run_test(backend))
            task.add_done_callback(lambda _: self._tests.pop(backend))
        await asyncio.wait([self._tests[backend]])

    def close(self) -> None:
        for task in self._tests.values():
            task.cancel()

    async def wait_for_slot(self, lease: Lease) -> None:
        """Wait until no other tenant's request can reach a lease's slot, since the engine takes them in any order."""
        backends, name = self._state.ledger.backends, lease.candidate.backend
        await self._until(lambda: name not in backends or not has_earlier_rival(lease, backends[name].running.values()))

    async def clean_slot(self, lease: Lease, backend: Backend) -> bool:
        """Erase a lease's slot unless it is its tenant's own. False if the process is not the one that was tested.

        Raises StepFailed.
        """
        driver = backend.engine.driver()
        assert driver is not None
        restored = lease.progress is not None and lease.progress.restored
        if await driver.instance() != backend.engine.info.instance:
            return False
        if not (restored or self._state.ledger.slot_users.is_own(lease)):
            await driver.erase(slot_of(lease))
        return True

    def stays_own(self, lease: Lease) -> bool:
        """Tell whether every replica keeps out of a lease's slot. One that has lost Redis does not know of it."""
        all_are_heard = self._state.status != "offline" and lease.started >= self._state.ledger.slot_users.doubted_until
        return all_are_heard and self._state.holds(lease)

    async def _run_test(self, backend: Backend) -> None:
        """Test a backend under a lease that keeps other work out. One that gives no answer is tested again later."""
        with suppress(StepFailed, TimeoutError):
            async with asyncio.timeout(TEST_TIMEOUT):
                if not await backend.engine.may_isolate_slots():
                    return
                lease = await self._lease_a_slot(backend.name)
                try:
                    await backend.engine.test_isolation(slot_of(lease))
                finally:
                    self._state.release(lease, Usage())
            log.info("backend tested for tenants", backend=backend.name, shares=backend.engine.isolates_slots)

    async def _lease_a_slot(self, name: str) -> Lease:
        backends = self._state.ledger.backends
        while True:
            await self._until(lambda: name not in backends or backends[name].preparing is None)
            if name not in backends:
                raise StepFailed("the backend was removed")
            mirror = backends[name].mirror
            idle = mirror.idle() if has_slots(mirror) else ()
            slot, _ = min(idle, key=lambda held: held[1].length if held[1] else 0, default=(0, None))
            candidate = Candidate(backend=name, slot=slot, plan=Plan((Scrub(slot),)))
            if lease := await self._state.acquire(None, candidate):
                return lease

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()
