"""Decide what to prefill in a user's pause, where, and in which steps.

Some chat templates drop a tool loop's reasoning once the user speaks again, so the next prompt differs from the last
one from the loop's first step on. Rendering the next prompt, with a placeholder for the user's message, shows that
loss in advance. A *guess* is that prompt up to the placeholder.
"""

from dataclasses import dataclass, replace

from cachetools import LRUCache

from milepost.core.backend_state import BackendState
from milepost.core.prompt import Prompt
from milepost.core.protocols import has_slots
from milepost.core.request import PAUSE_ID, Candidate, Cost, RoutingRequest

STEP_SECONDS = 0.3  # a request that arrives may have to wait for one step
MAX_STEP_SECONDS = 1.0
MIN_STEP_TOKENS = 64
MAX_STEP_TOKENS = 2048
# Each step adds checkpoints to a short list. The one before the reply must stay, in case the reply comes back changed.
MAX_REPLY_STEPS = 2
MAX_UNANSWERED = 2  # guesses in a row for one kind of agent, after which it is taken to have no user
MAX_CONVERSATIONS = 512


@dataclass(frozen=True, slots=True)
class Guess:
    """The start of a conversation's next prompt."""

    prompt: Prompt  # up to the user's next message
    reply_start: int

    def step_end(self, start: int, step_tokens: int) -> int:
        """Return where the step from `start` ends. That is `start` itself once there is nothing left to prefill."""
        if start < self.reply_start:
            return min(start + step_tokens, self.reply_start)
        end = min(self.prompt.tokens, self.reply_start + MAX_REPLY_STEPS * step_tokens)
        return max(min(start + step_tokens, end), start)


def guess_for(last: RoutingRequest, expected: Prompt, output_tokens: int) -> Guess | None:
    """Return what to prefill of the `expected` prompt, or None if it only appends to the last request's."""
    kept = last.prompt.common(expected)
    if last.prompt.last_message_end - kept <= last.tolerance:
        return None
    starts = [start for start in expected.boundaries if kept < start < expected.last_message_end]
    if not starts:
        return None
    end = starts.pop()  # the placeholder's
    # Some templates keep a whole loop in one turn of the model's, so that the reply has no header of its own.
    reply_start = max(kept, end - output_tokens, *starts[-1:])
    return Guess(expected.cut(end), reply_start)


def step_tokens(backend: BackendState, depth: int) -> int | None:
    """Return how many tokens a step may take, or None if the engine is too slow for any step to be short."""
    if (speed := backend.prefill_speed) is None:
        return MIN_STEP_TOKENS
    rate = speed.rate_at(depth)
    if rate * MAX_STEP_SECONDS < MIN_STEP_TOKENS:
        return None
    return min(max(int(rate * STEP_SECONDS), MIN_STEP_TOKENS), MAX_STEP_TOKENS)


@dataclass(frozen=True, slots=True)
class Step:
    """A start of a guess, as a request, and the slot that it goes to."""

    request: RoutingRequest
    candidate: Candidate
    extends: bool  # the slot keeps all that it holds, so that the engine must reuse it


def next_step(backend: BackendState, last: RoutingRequest, guess: Guess) -> Step | None:
    """Plan a guess's next step. None if it is done, or its conversation has left its slot, or another would suffer."""
    whole = _as_request(last, guess.prompt)
    tokens = step_tokens(backend, guess.prompt.tokens)
    place = _own_place(backend, whole)
    if tokens is None or place is None or place.source is None:
        return None
    start = place.reuse
    extends = place.source.length == place.source.common(guess.prompt)
    if extends:  # `reuse` leaves out the last token of a prompt that is held whole
        start = place.source.length
    end = guess.step_end(start, tokens)
    if end == start:
        return None
    request = _as_request(last, guess.prompt.cut(end))
    if (place := _own_place(backend, request)) is None:
        return None
    candidate = Candidate(place.reuse, place.source, hint=place.hint, slot=place.slot, backend=backend.name)
    candidate.cost = Cost(prefill=STEP_SECONDS)
    return Step(request, candidate, extends)


def _as_request(last: RoutingRequest, prompt: Prompt) -> RoutingRequest:
    """Keep the session's hashes, by which the slot stays that session's. The engine sees no messages in token ids."""
    return replace(last, prompt=prompt, user_starts=(), max_output=1, id=PAUSE_ID, token_ids=None)


def _own_place(backend: BackendState, request: RoutingRequest) -> Candidate | None:
    """Find the idle slot that holds a request's session, if it can be named and using it disturbs nothing else."""
    mirror = backend.mirror
    if not has_slots(mirror):
        return None
    held = dict(mirror.idle())
    for candidate in mirror.match(request):
        source = candidate.source
        if source is None or candidate.hint is None or held.get(candidate.hint) is not source:
            continue
        is_own = source.last_message_hash == request.last_message_hash
        disturbs_others = candidate.scrub is not None or any(entry is not source for _, entry in candidate.leaving)
        if is_own and not disturbs_others and mirror.may_resume(request, source):
            return candidate
    return None


@dataclass(slots=True)
class _Conversation:
    awaited: Prompt | None = None  # the history in its latest guess, until its next request comes
    confirmed_by: str | None = None  # the latest request that agreed with a guess
    was_wrong: bool = False


class Guesses:
    """How guesses have turned out, by conversation and by kind of agent. It holds no text.

    Sub-agents and batch jobs end their loops too, but no user answers them. They are told by their tools.
    """

    def __init__(self) -> None:
        self._conversations = LRUCache[int, _Conversation](MAX_CONVERSATIONS)
        self._unanswered = LRUCache[int, int](MAX_CONVERSATIONS)

    def __bool__(self) -> bool:
        return bool(self._conversations)

    def was_wrong(self, request: RoutingRequest) -> bool:
        conversation = self._conversations.get(request.prompt.chain)
        return conversation is not None and conversation.was_wrong

    def note(self, last: RoutingRequest, guess: Guess) -> bool:
        """Keep a guess to be judged, and tell whether it is worth prefilling."""
        conversation = self._conversations.setdefault(last.prompt.chain, _Conversation())
        conversation.awaited = guess.prompt.cut(guess.reply_start)
        if conversation.confirmed_by is not None:
            return True
        kind = _kind_of(last)
        self._unanswered[kind] = self._unanswered.get(kind, 0) + 1
        return self._unanswered[kind] <= MAX_UNANSWERED

    def judge(self, request: RoutingRequest) -> None:
        """Compare a request with its conversation's guess. A title or a summary is not the turn that was meant."""
        conversation = self._conversations.get(request.prompt.chain)
        if conversation is None or conversation.awaited is None or request.side:
            return
        awaited, conversation.awaited = conversation.awaited, None
        if awaited.tokens - awaited.common(request.prompt) > request.tolerance:
            conversation.was_wrong = True
            return
        conversation.confirmed_by = request.id
        self._unanswered.pop(_kind_of(request), None)

    def note_miss(self, request: RoutingRequest) -> None:
        """Note that a request reused less than was predicted. If it agreed with a guess, the engine did not."""
        conversation = self._conversations.get(request.prompt.chain)
        if conversation is not None and conversation.confirmed_by == request.id:
            conversation.was_wrong = True


def _kind_of(request: RoutingRequest) -> int:
    return hash((request.tenant, request.traits and request.traits.tools))
