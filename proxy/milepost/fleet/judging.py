"""Decide a backend's health from what its probes and its requests have shown.

Nothing here calls the backend. The first row that fits decides:

| Its latest probe | And | Health |
|---|---|---|
| was answered | it has stalled | down |
| was answered | its model is not loaded | unloaded |
| was answered | it fails requests, and another backend can stand in | down |
| was answered | | up |
| failed | it has stalled, and its process still runs | the failure's |
| failed | it is usable, and has work of ours | busy |
| failed | it is out already, or `MAX_FAILED_PROBES` have failed | the failure's |
| failed | | unchanged |
"""

from typing import NamedTuple

from milepost.fleet import stalls
from milepost.fleet.backend import Backend, Health
from milepost.fleet.failures import MAX_REST_SECONDS
from milepost.fleet.stalls import Probe, Stall, Wait
from milepost.state.ledger import Ledger

MAX_FAILED_PROBES = 3  # in a row, before an idle backend is left out


class ProbeFailure(NamedTuple):
    """How a probe failed, and the health that follows if that goes on."""

    probe: Probe
    health: Health
    reason: str


class Verdict(NamedTuple):
    """A backend's health, and the reason if it is not good."""

    health: Health
    reason: str | None = None


def count_leases(backend: Backend, ledger: Ledger) -> int:
    """Count the leases on a backend, which are the work that Milepost has given it."""
    state = ledger.backends.get(backend.name)
    if state is None:
        return 0
    return len(state.running)


def open_waits(backend: Backend, ledger: Ledger) -> list[Wait]:
    """List the requests to which a backend owes their next byte."""
    return backend.evidence.waits(_prefill_rate(backend, ledger))


def stall_of(backend: Backend, ledger: Ledger) -> Stall | None:
    """Return how a backend is stuck, or None if it is not."""
    return stalls.find_stall(
        backend.evidence,
        open_waits(backend, ledger),
        backend.client.clock.now,
        always_answers=backend.engine.always_answers,
        prefill_rate=_prefill_rate(backend, ledger),
    )


def judge_answering(backend: Backend, stall: Stall | None, *, has_stand_in: bool) -> Verdict:
    """Return the health of a backend that answers its probes.

    A stalled one is also given a rest if another can stand in. Once its requests have moved
    there it can show nothing, and would look well at once.
    """
    if stall:
        if has_stand_in and not backend.evidence.has_open_question:
            backend.standing.leave_out(stall.reason, MAX_REST_SECONDS, backend.client.clock.now)
        return Verdict(Health.DOWN, stall.reason)
    if backend.unloaded:
        return Verdict(Health.UNLOADED)
    if backend.standing.reason and has_stand_in:
        return Verdict(Health.DOWN, backend.standing.reason)
    return Verdict(Health.UP)


def judge_failing(
    backend: Backend,
    stall: Stall | None,
    failure: ProbeFailure,
    *,
    has_work: bool,
) -> Verdict | None:
    """Return the health of a backend whose probe has failed, or None to leave it as it is.

    An engine may be slow to answer while it computes, so the failures of a busy one are forgiven.
    """
    if stall and backend.running:
        return Verdict(failure.health, stall.reason)
    if backend.usable and has_work:
        backend.evidence.failures = 0
        return Verdict(Health.BUSY, failure.reason)
    if not backend.usable or backend.evidence.failures >= MAX_FAILED_PROBES:
        return Verdict(failure.health, failure.reason)
    return None


def _prefill_rate(backend: Backend, ledger: Ledger) -> float | None:
    state = ledger.backends.get(backend.name)
    if state is None:
        return None
    return state.prefill_rate
