"""Decide when a request may use llama.cpp's cache on a server that several tenants share.

The engine has no salt. It looks beyond a named slot, in its prompt cache, only if the prompt shares too little with
that slot. So a request may resume if it names a slot of its own with which it shares enough, and else must not.
"""

from milepost.core.entry import Entry
from milepost.core.protocols import SlotDriver, StepFailed
from milepost.core.request import Lease, RoutingRequest
from milepost.engines.llamacpp.rules import CACHE_PROMPT, LENGTH_SLACK, SAVE_BELOW, SIMILARITY, may_name_slot

MARGIN = 8  # tokens


def may_resume(request: RoutingRequest, source: Entry | None) -> bool:
    """Tell whether a request will be allowed to use what is in its slot."""
    return request.engine.get(CACHE_PROMPT, True) and (not request.isolated or stays_in_slot(request, source))


def stays_in_slot(request: RoutingRequest, held: Entry | None, length: int = 0, similarity: float = SIMILARITY) -> bool:
    """Tell whether the engine will look no further than the slot, whose true `length` it may have given.

    Keys include the tenant, so another's prompt shares none.
    """
    if held is None or not (request.exact and held.exact and may_name_slot(request)):
        return False
    common = held.common(request.prompt) - MARGIN
    return common > similarity * request.prompt.tokens and common >= SAVE_BELOW * max(length, held.length)


async def slot_is_its_own(lease: Lease, driver: SlotDriver, similarity: float) -> bool:
    """Check the slot against the engine's own account of it, since a wrong prediction would show another's prompt."""
    request, slot, held = lease.request, lease.candidate.hint, lease.candidate.source
    if request is None or not request.isolated or slot is None or held is None:
        return False
    if not stays_in_slot(request, held, similarity=similarity):
        return False
    plan = lease.candidate.plan
    if plan and plan.restore:
        restored = bool(lease.progress and lease.progress.restored)
        return restored and stays_in_slot(request, held, plan.restore.file.tokens, similarity)
    try:
        length = (await driver.inspect())[slot]
    except (StepFailed, IndexError):
        return False
    if length is None or length < held.length - LENGTH_SLACK or (held.output and length > held.length + LENGTH_SLACK):
        return False
    return stays_in_slot(request, held, length, similarity)
