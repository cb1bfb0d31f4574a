"""Bound how long a request waits by Milepost's own choice, while an engine could take it.

Prices say whether a wait looks worth it, but they rest on guesses, such as when a reply will end.
These limits hold however wrong the guesses are.
"""

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.request import Candidate, Cost

# These two are multiples of --admission-wait. Its default is half of the shortest timeout that is
# common among clients.
ANSWER_WITHIN = 1.5  # a held request should have its whole answer by then
SLOW_ANSWER = 4.0  # a client whose answer takes this long in any case has no such timeout

MAX_UNMEASURED_WAIT = 1.0  # seconds, to spare a prefill whose length is itself a guess


def admission_limit(admission_wait: float, tokens: int, backend: BackendState) -> float:
    """Return the age, in seconds, up to which a request may be held for admission.

    A client's timeout covers the prefill and the answer too, so a request that needs long for them
    is held less. `tokens` is its own prefill, and that of the held requests which will be let in
    just before it.
    """
    seconds_to_answer = backend.output_seconds
    rate = backend.peak_prefill_rate or backend.given_prefill_rate
    if rate:
        seconds_to_answer += tokens / rate
    if seconds_to_answer >= SLOW_ANSWER * admission_wait:
        return admission_wait
    return min(admission_wait, ANSWER_WITHIN * admission_wait - seconds_to_answer)


def slot_limit(wanted: Candidate, free: Candidate, backend: BackendState) -> float:
    """Return how long a request may pass over a `free` place on `backend` for the `wanted` one.

    Waiting for as long as it could spare at most doubles the request's time. Where both places are
    in one engine it risks less, since that engine alone would have given it the free slot at once.
    It waits longer for its own backend if the free one has other sessions, which a move would hurt.
    """
    spared = _own_seconds(free.cost) - _own_seconds(wanted.cost)
    if free.backend == wanted.backend:
        limit = tuning.IDLE_SLOT_WAIT * spared
    else:
        would_crowd_others = free.ranking.sessions > 0 and not wanted.ranking.moves
        if would_crowd_others:
            spared *= tuning.OWN_BACKEND_WAIT
        spared_others = _others_seconds(free.cost) - _others_seconds(wanted.cost)
        limit = spared + free.cost.wait + min(spared_others, tuning.MAX_WAIT_FOR_OTHERS)
    if backend.prefill_rate is None:
        return min(limit, MAX_UNMEASURED_WAIT)
    return limit


def _own_seconds(cost: Cost) -> float:
    """Return the part of a price that is work for the request itself."""
    return cost.prefill + cost.files


def _others_seconds(cost: Cost) -> float:
    """Return the part of a price that other sessions pay."""
    return cost.displaced + cost.crowding
