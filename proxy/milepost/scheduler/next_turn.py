"""Decide what to prefill in a user's pause, where, and in which steps.

Some chat templates drop a tool loop's reasoning once the user speaks again, so the next prompt
differs from the last one from the loop's first step on. Rendering the next prompt, with a
placeholder for the user's message, shows that loss in advance. A *guess* is that prompt up to the
placeholder. It is prefilled in short *steps*, so that a real request never waits long behind it.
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
# Each step adds checkpoints to a short list. The one before the reply must stay, in case the reply
# comes back changed.
MAX_REPLY_STEPS = 2
MAX_UNANSWERED = 2  # guesses in a row for one kind of agent, after which it counts as userless
MAX_CONVERSATIONS = 512


@dataclass(frozen=True, slots=True)
class Guess:
    """The start of a conversation's next prompt."""

    prompt: Prompt  # up to the user's next message
    reply_start: int  # where the model's latest reply starts in it

    def step_end(self, start: int, step_tokens: int) -> int:
        """Return where the step from `start` ends, or `start` if nothing is left to prefill."""
        full_step_end = start + step_tokens
        if start < self.reply_start:
            return min(full_step_end, self.reply_start)
        last_end = min(self.prompt.tokens, self.reply_start + MAX_REPLY_STEPS * step_tokens)
        if start >= last_end:
            return start
        return min(full_step_end, last_end)


def guess_for(last: RoutingRequest, expected: Prompt, output_tokens: int) -> Guess | None:
    """Return what to prefill of the `expected` next prompt, which ends with the placeholder.

    Return None if it only appends to the last request's, since the engine has that already.
    """
    kept = last.prompt.common(expected)
    only_appends = last.prompt.last_message_end - kept <= last.tolerance
    if only_appends:
        return None
    message_starts = [
        start for start in expected.boundaries if kept < start < expected.last_message_end
    ]
    if not message_starts:
        return None
    placeholder_start = message_starts.pop()
    # The reply's length bounds its start too. Some templates keep a whole loop in one turn of the
    # model's, so that the reply has no header of its own.
    reply_start = max(kept, placeholder_start - output_tokens)
    if message_starts:
        reply_start = max(reply_start, message_starts[-1])
    return Guess(expected.cut(placeholder_start), reply_start)


def step_tokens(backend: BackendState, depth: int) -> int | None:
    """Return how many tokens a step may take, or None if the engine is too slow for a short one."""
    speed = backend.prefill_speed
    if speed is None:
        return MIN_STEP_TOKENS
    rate = speed.rate_at(depth)
    if rate * MAX_STEP_SECONDS < MIN_STEP_TOKENS:
        return None
    tokens = max(int(rate * STEP_SECONDS), MIN_STEP_TOKENS)
    return min(tokens, MAX_STEP_TOKENS)


@dataclass(frozen=True, slots=True)
class Step:
    """One step in prefilling a guess."""

    request: RoutingRequest  # the guess, up to the step's end
    candidate: Candidate  # the slot that it goes to
    extends: bool  # the slot keeps all that it holds, so that the engine must reuse it


def next_step(backend: BackendState, last: RoutingRequest, guess: Guess) -> Step | None:
    """Plan the next step of the guess that follows the request `last`.

    Return None if the guess is done, the engine is too slow, the conversation has left its slot,
    or another conversation would suffer.
    """
    tokens = step_tokens(backend, guess.prompt.tokens)
    place = _own_place(backend, _as_request(last, guess.prompt))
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
    place = _own_place(backend, request)
    if place is None:
        return None
    candidate = Candidate(
        reuse=place.reuse,
        source=place.source,
        hint=place.hint,
        slot=place.slot,
        backend=backend.name,
        cost=Cost(prefill=STEP_SECONDS),
    )
    return Step(request, candidate, extends)


def _as_request(last: RoutingRequest, prompt: Prompt) -> RoutingRequest:
    """Return the request that prefills a prompt in the pause after `last`.

    It keeps the message hashes, by which the slot stays that session's. It is sent as token ids, in
    which the engine sees no user's messages.
    """
    origin = last.origin._replace(id=PAUSE_ID)
    return replace(last, prompt=prompt, user_starts=(), max_output=1, origin=origin, token_ids=None)


def _own_place(backend: BackendState, request: RoutingRequest) -> Candidate | None:
    """Find the idle slot with a request's session, if it can be named and disturbs nothing else."""
    mirror = backend.mirror
    if not has_slots(mirror):
        return None
    idle_slots = dict(mirror.idle())
    for candidate in mirror.match(request):
        source = candidate.source
        if source is None or candidate.hint is None:
            continue
        is_in_named_slot = idle_slots.get(candidate.hint) is source
        is_own = source.last_message_hash == request.last_message_hash
        if not (is_in_named_slot and is_own):
            continue
        empties_others = any(entry is not source for _, entry in candidate.leaving)
        disturbs_others = empties_others or candidate.clearing.scrub is not None
        if not disturbs_others and mirror.may_resume(request, source):
            return candidate
    return None


@dataclass(slots=True)
class _Conversation:
    """How the guesses for one conversation have turned out."""

    awaited: Prompt | None = None  # the history in its latest guess, until its next request comes
    confirmed_by: str | None = None  # the id of the latest request that agreed with a guess
    was_wrong: bool = False


class Guesses:
    """How guesses have turned out, by conversation and by kind of agent. It holds no text.

    Sub-agents and batch jobs end their loops too, but no user answers them, so guessing for them is
    wasted. They are told apart by their tools.
    """

    def __init__(self) -> None:
        self._conversations = LRUCache[int, _Conversation](MAX_CONVERSATIONS)  # by chain
        self._unanswered = LRUCache[int, int](MAX_CONVERSATIONS)  # guesses, by kind of agent

    def __bool__(self) -> bool:
        return bool(self._conversations)

    def was_wrong(self, request: RoutingRequest) -> bool:
        """Tell whether any guess for a request's conversation has proved wrong."""
        conversation = self._conversations.get(request.prompt.chain)
        return conversation is not None and conversation.was_wrong

    def note(self, last: RoutingRequest, guess: Guess) -> bool:
        """Keep a guess to be judged, and tell whether it is worth prefilling."""
        conversation = self._conversations.setdefault(last.prompt.chain, _Conversation())
        conversation.awaited = guess.prompt.cut(guess.reply_start)
        if conversation.confirmed_by is not None:
            return True
        kind = _kind_of_agent(last)
        self._unanswered[kind] = self._unanswered.get(kind, 0) + 1
        return self._unanswered[kind] <= MAX_UNANSWERED

    def judge(self, request: RoutingRequest) -> None:
        """Compare a request with its conversation's guess, and note whether they agree."""
        conversation = self._conversations.get(request.prompt.chain)
        if conversation is None or conversation.awaited is None:
            return
        if request.origin.side:  # a title or a summary is not the turn that was meant
            return
        awaited = conversation.awaited
        conversation.awaited = None
        wrong_tokens = awaited.tokens - awaited.common(request.prompt)
        if wrong_tokens > request.tolerance:
            conversation.was_wrong = True
            return
        conversation.confirmed_by = request.origin.id
        self._unanswered.pop(_kind_of_agent(request), None)

    def note_miss(self, request: RoutingRequest) -> None:
        """Note that a request reused less than was predicted.

        If the request seemed to agree with a guess, the engine has shown that guess to be wrong.
        """
        conversation = self._conversations.get(request.prompt.chain)
        if conversation is not None and conversation.confirmed_by == request.origin.id:
            conversation.was_wrong = True


def _kind_of_agent(request: RoutingRequest) -> int:
    """Return a hash that is the same for one tenant's requests with the same tools."""
    tools = None
    if request.traits:
        tools = request.traits.tools
    return hash((request.origin.tenant, tools))
