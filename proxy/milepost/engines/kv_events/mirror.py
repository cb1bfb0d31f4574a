"""A paged mirror whose guesses the engine's KV events correct, for as long as they prove to be the better guide."""

from collections.abc import Callable
from typing import Any

from milepost.core.entry import ATTENTION
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.kv_events.feed import EventLog
from milepost.engines.paged_mirror import PagedMirror

MOST_CONFIDENCE = 3  # either side can win back the say in this many requests and one


class EventMirror(PagedMirror):
    def __init__(
        self, events: Callable[[], EventLog | None], *arguments: Any, shows_states: bool, **options: Any
    ) -> None:
        """`events` gives the log that is being followed at present.

        `shows_states` says that they cover recurrent and sliding-window layers. The rest is for `PagedMirror`.
        """
        super().__init__(*arguments, **options)
        self._events, self._shows_states = events, shows_states
        self._confidence = 0  # the disputes that the events have won, less those lost; below 0 they are not heeded
        self._losses_seen = 0
        self._disputes: dict[int, tuple[int, int, int]] = {}  # by ticket: the guess, the events' figure, the tolerance

    def match(self, request: RoutingRequest) -> list[Candidate]:
        candidates, log = super().match(request), self._events()
        if log and log.losses <= self._losses_seen and self._confidence >= 0:
            for candidate in candidates:
                candidate.reuse = self._by_events(log, request, candidate)
        return candidates

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        if log := self._events():
            if log.losses > self._losses_seen:
                self._confidence = min(self._confidence, -1)
            self._losses_seen = log.losses
            guess = super().match(request)[0]
            shown = self._by_events(log, request, guess)
            if shown != guess.reuse:
                self._disputes[ticket] = guess.reuse, shown, request.tolerance
        super().begin(ticket, request, hint, now)

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        dispute = self._disputes.pop(ticket, None)
        if dispute and usage.cached is not None:
            guessed, shown, tolerance = dispute
            lead = abs(guessed - usage.cached) - abs(shown - usage.cached)
            if lead > tolerance:
                self._confidence = min(self._confidence + 1, MOST_CONFIDENCE)
            elif lead < -tolerance:
                self._confidence = max(self._confidence - 1, -MOST_CONFIDENCE)
        super().finish(ticket, usage, now)

    def clear(self) -> None:
        self._disputes.clear()
        super().clear()

    def _by_events(self, log: EventLog, request: RoutingRequest, guess: Candidate) -> int:
        """Give the reuse that the events show, or the guess where they cannot tell."""
        origin, index, prompt = request.engine.get("block_origin"), log.index, request.prompt
        if request.token_ids is None or origin is None:
            return guess.reuse
        known = memoryview(request.token_ids())[: prompt.tokens - 1]
        matched, reusable = index.match(known, origin)
        if not matched and not log.complete:
            return guess.reuse
        ran_out = len(known) - matched < index.unit  # it holds all that is known of the prompt, and perhaps more
        kind = self.memory_type.current
        if kind != ATTENTION and not self._shows_states:  # so the events give only an upper bound
            resumable = guess.source.resume(matched, kind) if guess.source else 0
            reusable = guess.reuse if ran_out else min(guess.reuse, resumable)
        else:
            goes_further = ran_out and guess.reuse > matched and len(known) < prompt.tokens - 1
            is_finer = index.unit > self.block and 0 < guess.reuse - reusable < index.unit  # than a span
            if goes_further or is_finer:
                reusable = guess.reuse
        _, coming = self._best(self._pending(), prompt)  # what a running request has yet to store
        return max(reusable, coming)
