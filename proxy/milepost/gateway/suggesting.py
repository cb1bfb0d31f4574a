"""Tell a user whose engines could save checkpoints that Milepost is not using them."""

import asyncio
from contextlib import suppress

import structlog

from milepost.core.drivers import StepFailed
from milepost.engines.slot_routes import SavesSlots, SlotRoutes
from milepost.gateway.fleet import Fleet

log = structlog.get_logger()


async def suggest_store(fleet: Fleet, probed: asyncio.Event) -> None:
    await probed.wait()
    able: list[str] = []
    for backend in list(fleet.backends.values()):
        awake = backend.usable and backend.description is not None and not backend.description.asleep
        with suppress(StepFailed):
            if awake and isinstance(backend.engine, SavesSlots) and await SlotRoutes(backend.link).can_save():
                able.append(backend.name)
    if able:
        log.info("these backends can save checkpoints; --steer store would spare them most re-reading", backends=able)
