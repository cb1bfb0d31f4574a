"""What routing knows, put in the checkpoint store's terms."""

from functools import partial

from milepost.core.slot_mirror import has_slots
from milepost.routing.speed import DEFAULT_PREFILL_RATE
from milepost.routing.standing import Standing
from milepost.routing.threads import Threads
from milepost.store.store import Store
from milepost.store.view import View


def view_of(
    store: Store, standing: Standing, threads: Threads, now: float, rate: float | None = None, parent: int | None = None
) -> View | None:
    """Give the store's view of a backend, or None if it may use no files now."""
    group, mirror = store.group_of(standing.name, now), standing.mirror
    if group is None or not has_slots(mirror):
        return None
    return View(
        store,
        store.backends[standing.name],
        group,
        mirror,
        chance=partial(threads.chance, now=now),
        now=now,
        prefill_rate=rate or standing.speed.prefill_rate or DEFAULT_PREFILL_RATE,
        busy_slots=standing.seated,
        pause=standing.pause(now),
        parent=parent,
    )
