"""Tell a user whose engines could save checkpoints that Milepost is not using them."""

import asyncio
from contextlib import suppress

import structlog

from milepost.engines.link import NETWORK_ERRORS
from milepost.engines.slot_files import Saving, can_save
from milepost.gateway.fleet import Fleet

log = structlog.get_logger()


async def suggest_store(fleet: Fleet, probed: asyncio.Event) -> None:
    await probed.wait()
    able: list[str] = []
    for backend in list(fleet.backends.values()):
        awake = backend.usable and backend.description is not None and not backend.description.asleep
        with suppress(*NETWORK_ERRORS):
            if awake and isinstance(backend.engine, Saving) and await can_save(backend.link):
                able.append(backend.name)
    if able:
        log.info("these backends can save checkpoints; --steer store would spare them most re-reading", backends=able)
