"""Read from `/slots` or `/metrics` whether a llama.cpp server is working."""

import re
from collections.abc import Sequence
from typing import Any

from milepost.engines.base import Activity, BusySlot, Fields, whole_number
from milepost.engines.llamacpp.driver import is_busy_slot

_REQUESTS_PROCESSING = re.compile(r"^llamacpp:requests_processing (\d{1,9})", re.MULTILINE)
_SLOT_COUNTERS = ("id_task", "n_prompt_tokens", "n_prompt_tokens_processed", "next_token")


def activity_in_slots(slots: Sequence[Any]) -> Activity:
    """Return the activity that `/slots` shows, with a hash of the busy slots' counters."""
    busy = [slot for slot in slots if is_busy_slot(slot)]
    if not busy:
        return Activity(working=False)
    counters = [[slot.get(name) for name in _SLOT_COUNTERS] for slot in busy]
    generating = all(map(_is_generating, busy))
    progress = (_progress(index, slot) for index, slot in enumerate(slots) if is_busy_slot(slot))
    return Activity(True, hash(repr(counters)), generating, tuple(progress))


def activity_in_metrics(text: str) -> Activity:
    """Return the activity that `/metrics` shows, which is only whether any request is running."""
    processing = _REQUESTS_PROCESSING.search(text)
    if processing is None:
        return Activity()
    return Activity(working=int(processing[1]) > 0)


def _progress(index: int, slot: Fields) -> BusySlot:
    cached = whole_number(slot, "n_prompt_tokens_cache") or 0
    prefilled = whole_number(slot, "n_prompt_tokens_processed") or 0
    return BusySlot(index, cached, cached + prefilled, _is_generating(slot))


def _is_generating(slot: Fields) -> bool:
    """Tell whether a slot in `/slots` has finished its prefill."""
    progress = slot.get("next_token")
    if not isinstance(progress, list):
        return False
    return any(whole_number(entry, "n_decoded") for entry in progress)
