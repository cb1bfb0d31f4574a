"""Tell a backend's mirror what is about to happen in its engine. Only the ledger calls these."""

from dataclasses import replace

from milepost.core.backend_state import BackendState
from milepost.core.plan import Discard, Erase, Plan, Restore, Scrub
from milepost.core.protocols import NullMirror, SlotMirror, has_slots
from milepost.core.request import Lease, RoutingRequest


def slot_mirror(backend: BackendState) -> SlotMirror:
    """Return a backend's mirror if it has slots, and otherwise one that ignores every step."""
    mirror = backend.mirror
    if has_slots(mirror):
        return mirror
    return NullMirror()


def follow_plan(backend: BackendState, plan: Plan, now: float) -> None:
    """Apply a plan's steps to a backend's mirror, as if they had already worked."""
    mirror = slot_mirror(backend)
    for step in plan.steps:
        match step:
            case Scrub(slot):
                mirror.scrub(slot)
            case Discard(slot=int(slot)) | Erase(slot):
                mirror.load(slot, None)
            case Restore(slot, file):
                mirror.load(slot, replace(file.entry, used=now))


def follow_request(backend: BackendState, lease: Lease, request: RoutingRequest) -> None:
    """Begin a lease's request in a backend's mirror, in the form in which it will be sent."""
    candidate = lease.candidate
    plan = candidate.plan
    is_primed = plan is not None and plan.primes
    if request.primer and not is_primed:
        request = replace(request, primer=0)
    if plan and plan.cuts:
        request = replace(request, cuts=plan.cuts)

    hint = candidate.hint
    if request.origin.isolated and candidate.slot is not None:  # the engine never picks for it
        hint = candidate.slot
    backend.mirror.begin(lease.ticket, request, hint, lease.started)
