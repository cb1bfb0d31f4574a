"""A paged mirror that the engine's KV events correct, while they prove to be the better guide.

There are two figures for what a request will reuse: the *guess* of the `PagedMirror`, and what the
events show. A request for which they differ is a *dispute*, and the engine's own count of cached
tokens settles it. The events are used unless they have lately lost more disputes than they won.
"""

from collections.abc import Callable
from typing import NamedTuple

from milepost.core.entry import ATTENTION
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.kv_events.feed import EventLog
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror

BLOCK_ORIGIN = "block_origin"  # in `RoutingRequest.engine`: the key that its first block continues
MAX_CONFIDENCE = 3  # either way, so that the losing side can take over again within four disputes


class Dispute(NamedTuple):
    """Two differing predictions of one request's reuse, in tokens."""

    guessed: int
    shown: int  # by the events
    tolerance: int  # neither wins unless it is nearer to the count by more than this


class EventMirror(PagedMirror):
    """The mirror of vLLM or SGLang. It is a plain `PagedMirror` while no events are followed."""

    def __init__(
        self,
        current_log: Callable[[], EventLog | None],
        memory_type: MemoryTypeEstimator,
        *,
        shows_states: bool,
        block: int,
        capacity: int | None,
        max_entries: int,
    ) -> None:
        """`shows_states` says that the events cover recurrent and sliding-window layers too."""
        super().__init__(memory_type, block, capacity, max_entries)
        self._current_log = current_log
        self._shows_states = shows_states
        self._confidence = 0  # the disputes that the events have won, less those they have lost
        self._losses_seen = 0  # `EventLog.losses` at the latest request
        self._disputes: dict[int, Dispute] = {}  # by ticket

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the way to serve a request, with the events' figure if they are trusted."""
        candidates = super().match(request)
        log = self._current_log()
        if log and self._trusts(log):
            for candidate in candidates:
                candidate.reuse = self._reuse_by_events(log, request, candidate)
        return candidates

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, and note a dispute if the two figures differ."""
        if log := self._current_log():
            if log.losses > self._losses_seen:
                # After a gap the events must win a dispute before they are used again.
                self._confidence = min(self._confidence, -1)
            self._losses_seen = log.losses
            (guess,) = super().match(request)
            shown = self._reuse_by_events(log, request, guess)
            if shown != guess.reuse:
                self._disputes[ticket] = Dispute(guess.reuse, shown, request.tolerance)
        super().begin(ticket, request, hint, now)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end, and let the engine's count settle its dispute."""
        dispute = self._disputes.pop(ticket, None)
        if dispute and usage.cached is not None:
            self._settle(dispute, usage.cached)
        super().finish(ticket, usage, now)

    def clear(self) -> None:
        """Forget the entries, the running requests and their disputes."""
        self._disputes.clear()
        super().clear()

    def _trusts(self, log: EventLog) -> bool:
        has_new_gap = log.losses > self._losses_seen
        return self._confidence >= 0 and not has_new_gap

    def _settle(self, dispute: Dispute, cached: int) -> None:
        guess_error = abs(dispute.guessed - cached)
        events_error = abs(dispute.shown - cached)
        if guess_error > events_error + dispute.tolerance:
            self._confidence = min(self._confidence + 1, MAX_CONFIDENCE)
        elif events_error > guess_error + dispute.tolerance:
            self._confidence = max(self._confidence - 1, -MAX_CONFIDENCE)

    def _reuse_by_events(self, log: EventLog, request: RoutingRequest, guess: Candidate) -> int:
        """Return the reuse that the events show, or the guess where they cannot tell."""
        origin = request.engine.get(BLOCK_ORIGIN)
        if request.token_ids is None or origin is None:
            return guess.reuse
        max_reuse = request.prompt.tokens - 1  # the last token is always prefilled
        known_ids = memoryview(request.token_ids())[:max_reuse]  # perhaps only the prompt's start
        matched, reusable = log.index.match(known_ids, origin)
        if not matched and not log.complete:
            return guess.reuse  # the blocks may have been stored in a batch that was missed

        unit = log.index.unit
        holds_all_known = len(known_ids) - matched < unit  # and so perhaps more than that
        if self._shows_states or self.memory_type.current == ATTENTION:
            has_unknown_rest = len(known_ids) < max_reuse
            guess_goes_further = holds_all_known and has_unknown_rest and guess.reuse > matched
            # The index counts in whole spans, where the engine and the guess count in pages.
            guess_is_finer = unit > self.block and 0 < guess.reuse - reusable < unit
            if guess_goes_further or guess_is_finer:
                reusable = guess.reuse
        elif holds_all_known:
            reusable = guess.reuse
        else:
            reusable = self._guess_within(guess, matched)

        # Events cannot show what a running request has yet to store.
        _, from_running = self._best(self._pending(), request.prompt)
        return max(reusable, from_running)

    def _guess_within(self, guess: Candidate, matched: int) -> int:
        """Return the guess, cut back to a state within the attention blocks that the events show.

        Events that leave out the other layers' states give only that upper bound.
        """
        if guess.source is None:
            return 0
        return min(guess.reuse, guess.source.resume(matched, self.memory_type.current))
