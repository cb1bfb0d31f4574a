"""Choose the place that a waiting request should wait for, or take.

A request may wait by choice, although an engine could take it, in two ways:

- It is *held for admission* while the backend's cache is too full for another conversation.
- It *passes over* a free place for a busy one that has its prompt cached.

Both rest on guesses, so both end at a limit from `scheduler/patience.py`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cachetools import TTLCache
from xxhash import xxh3_64_intdigest

from milepost.core.request import Candidate, RoutingRequest
from milepost.scheduler.choice import NO_QUEUE, Queue, Strategy, soonest, soonest_ready
from milepost.scheduler.patience import admission_limit, slot_limit
from milepost.scheduler.send_ahead import may_send_ahead
from milepost.state.ledger import Ledger
from milepost.state.waiter import Waiter

RETRY_SECONDS = 120.0  # for which the same prompt counts as a retry of one that was held
MAX_HELD_PROMPTS = 16_384  # that are remembered, to recognise such retries

Queues = Mapping[str, Queue]  # for each backend's name, the work that is ahead of a request


class Chooser:
    """Ranks the places for a request, and limits how long it waits for the best of them."""

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.strategy: Strategy = soonest
        self.admission_wait = 0.0  # the longest hold for admission, in seconds
        self.sends_ahead = True  # the first in a line may wait in the engine's own queue
        self._ledger = ledger
        self._clock = clock
        # When each held prompt first arrived, by the prompt's hash.
        self._first_arrivals = TTLCache[int, float](MAX_HELD_PROMPTS, RETRY_SECONDS, clock)

    def rank(
        self,
        request: RoutingRequest | None,
        names: Sequence[str],
        queues: Queues,
        *,
        may_hold: bool = True,
        strategy: Strategy | None = None,
    ) -> list[Candidate]:
        """Return the places for a request on the named backends, the best first.

        Without `may_hold`, none of them waits for admission. `strategy` replaces the usual one.
        """
        admission_wait = 0.0
        if may_hold:
            admission_wait = self.admission_wait
        return self._ledger.decide(
            request,
            names,
            queues=queues,
            strategy=strategy or self.strategy,
            now=self._clock(),
            admission_wait=admission_wait,
        )

    def choose(self, waiter: Waiter, names: Sequence[str], queues: Queues) -> Candidate:
        """Return a waiter's best place, and set the time at which it stops waiting by choice.

        After that time, or once a full queue has rejected it, the place is a free one if any is.
        """
        request = waiter.request
        now = self._clock()
        ranked = self.rank(request, names, queues, may_hold=not waiter.rejected)
        if request and ranked[0].waits_for == "admission":
            waiter.hold_ends = self._admission_ends(request, ranked[0], queues)
            if now < waiter.hold_ends:
                return ranked[0]
            ranked = self.rank(request, names, queues, may_hold=False)

        best = ranked[0]
        free = self._passed_over(ranked)
        if free is None:
            waiter.passing_since = None
            waiter.hold_ends = math.inf
            if self.may_send_ahead(request, best, queues):
                return replace(best, waits_for=None, slot=None)
            return best

        if waiter.passing_since is None:
            waiter.passing_since = now
        limit = slot_limit(best, free, self._ledger.backends[free.backend])
        waiter.hold_ends = waiter.passing_since + limit
        if now < waiter.hold_ends and not waiter.rejected:
            return best
        return self.rank(request, [free.backend], queues, may_hold=False, strategy=soonest_ready)[0]

    def may_send_ahead(
        self, request: RoutingRequest | None, best: Candidate, queues: Queues
    ) -> bool:
        """Tell whether a request could wait for its best place in the engine's own queue."""
        backend = self._ledger.backends.get(best.backend)
        if request is None or backend is None or not self.sends_ahead:
            return False
        queue = queues.get(best.backend, NO_QUEUE)
        return may_send_ahead(request, best, backend, queue, self._clock())

    def _passed_over(self, ranked: Sequence[Candidate]) -> Candidate | None:
        """Return the best free place, if a guess at the prices has ranked a busy one above it."""
        if ranked[0].ready or self.strategy is not soonest:
            return None
        return next((candidate for candidate in ranked if candidate.ready), None)

    def _admission_ends(self, request: RoutingRequest, held: Candidate, queues: Queues) -> float:
        """Return when a held request goes ahead. A client's retry is as old as its first try."""
        prompt_hash = xxh3_64_intdigest(request.prompt.keys)
        arrived = self._first_arrivals.get(prompt_hash, request.arrived)
        self._first_arrivals[prompt_hash] = arrived  # each try renews the entry

        own_tokens = request.prompt.tokens - held.reuse
        tokens_ahead = queues.get(held.backend, NO_QUEUE).held_tokens
        backend = self._ledger.backends[held.backend]
        return arrived + admission_limit(self.admission_wait, own_tokens + tokens_ahead, backend)
