"""Find the cause of one cache miss, by comparing a turn with its session's last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from milepost.core.prompt import Prompt
from milepost.core.protocols import CacheKind
from milepost.core.value import value
from milepost.dialects.traits import Traits

Cause = Literal[
    "new_conversation",
    "prompt_changed",
    "no_checkpoint",
    "evicted",
    "backend_restarted",
    "moved_for_load",
    "unknown",
]
# A habit of a client or a chat template that changes a prompt. `advice.TITLES` describes each.
Pattern = Literal[
    "attribution_line",
    "date_line",
    "unstable_system_prompt",
    "tools_reordered",
    "tools_removed",
    "tools_changed",
    "options_changed",
    "system_hoisted",
    "reasoning_dropped",
]
# What else is known of a miss, where that changes the advice.
Detail = Literal[
    "no_history",  # the client sent no earlier turn, or not all of them
    "just_prefilled",  # the change lies within what the last turn prefilled in one go
    "drained",  # an operator took the last turn's backend out of service
    "flags_changed",  # the engine came back with other flags, which `Diagnosis.part` names
]

MIN_NEW_HIT_SHARE = 0.9  # of its prompt, that a new conversation must reuse to count as a hit
# Only these dialects number their messages as the chat template sees them.
CHAT_DIALECTS = ("chat", "ollama-chat")


@dataclass(slots=True)
class Served:
    """A turn that has been served, and what has happened to its cached prompt since."""

    request: str  # its id
    backend: str
    at: float  # when it ended
    prompt: Prompt
    message_hashes: Sequence[int]
    traits: Traits | None = None
    dialect: str = "chat"
    # The id of the request that pushed it out of the cache.
    evicted_by: str | None = None
    # The id of the request that took its slot, though the engine was expected to keep a copy.
    displaced_by: str | None = None
    # In a pool of several, the tokens of it that a backend picked at random would hold.
    held_blindly: int | None = None
    client: str = ""  # the program that sent it
    reused: int = 0  # tokens
    flags: Mapping[str, int] = field(default_factory=dict)  # `BackendState.flags` at the time


@value()
class Diagnosis:
    """Why a request missed the cache, if it did."""

    cause: Cause | None = None  # None for a hit
    lost: int = 0  # tokens that had been prefilled before, and were prefilled again
    part: str | None = None  # the first part of the request that differs from the last turn's
    pattern: Pattern | None = None
    culprit: str | None = None  # the request that evicted it, or the backend that it left
    detail: Detail | None = None


class Events(NamedTuple):
    """What has happened to the backend of a session's last turn, since that turn."""

    restarted: bool = False  # it has lost its cache
    drained: bool = False  # an operator has drained or removed it


class _Difference(NamedTuple):
    """Where a turn's request first differs from the last one's, and the known pattern, if any."""

    part: str
    pattern: Pattern | None = None


def diagnose_first(turn: Served, similar: Served | None, *, slack: int) -> Diagnosis:
    """Find out whether a turn with no known last one missed the cache, and why.

    `similar` is the latest turn whose system prompt was the same but for its dates. A client that
    sends no history, or only its end, shows in no other way that its date keeps changing.
    """
    prompt = turn.prompt
    if similar and similar.traits and turn.traits and system_differs(turn, similar):
        lost = min(prompt.system_end, similar.prompt.system_end) - turn.reused
        if lost > slack:
            pattern = _system_pattern(turn.traits, similar.traits)
            part = _system_name(turn)
            return Diagnosis("prompt_changed", lost, part, pattern, detail="no_history")
    if turn.reused >= MIN_NEW_HIT_SHARE * prompt.tokens:
        return Diagnosis()
    return Diagnosis("new_conversation")


def diagnose(
    turn: Served, last: Served, events: Events, *, cache: CacheKind, predicted: int, slack: int
) -> Diagnosis:
    """Find out whether a turn missed what its session's `last` one had left in the cache, and why.

    Milepost `predicted` how many tokens the engine would reuse. Counts within `slack` agree.
    """
    cached = turn.reused
    expected = min(last.prompt.history_end, turn.prompt.history_end)
    lost = expected - cached
    if lost <= slack + cache.block:
        return Diagnosis()

    common = min(turn.prompt.common(last.prompt), expected)
    lost_after_change = expected - common
    lost_before_change = common - cached - cache.block
    # However little follows a change in the system prompt, a model that cannot rewind may lose all
    # that comes before it.
    system_changed = lost_after_change > 0 and system_differs(turn, last)
    part: str | None = None
    if lost_after_change > slack or system_changed:
        part, pattern = _first_difference(turn, last, common, slack)
        if pattern or lost_after_change >= lost_before_change:
            return Diagnosis("prompt_changed", lost, part, pattern)

    if known := _known_event(turn, last, events, lost, part):
        return known
    branches = common < last.prompt.history_end - slack
    if branches and not cache.rewinds:
        detail: Detail | None = None
        if common >= last.reused:
            detail = "just_prefilled"
        return Diagnosis("no_checkpoint", lost, part, detail=detail)
    is_surprise = not cached or predicted > cached + slack
    return _infer_cause(last, cache, lost, part, is_surprise=is_surprise)


def _known_event(
    turn: Served, last: Served, events: Events, lost: int, part: str | None
) -> Diagnosis | None:
    """Return the miss that something which Milepost has seen explains, if there is such a thing."""
    has_moved = turn.backend != last.backend
    if has_moved and events.drained:
        return Diagnosis("moved_for_load", lost, part, culprit=last.backend, detail="drained")
    if events.restarted:
        changed = ", ".join(sorted({name for name, _ in turn.flags.items() ^ last.flags.items()}))
        if changed and not has_moved:
            return Diagnosis(
                "backend_restarted", lost, changed, culprit=last.backend, detail="flags_changed"
            )
        return Diagnosis("backend_restarted", lost, part, culprit=last.backend)
    if last.evicted_by:
        return Diagnosis("evicted", lost, part, culprit=last.evicted_by)
    if has_moved:
        return Diagnosis("moved_for_load", lost, part, culprit=last.backend)
    return None


def _infer_cause(
    last: Served, cache: CacheKind, lost: int, part: str | None, *, is_surprise: bool
) -> Diagnosis:
    """Infer from the kind of cache why a turn missed, where no known event explains it.

    A miss `is_surprise` if the engine reused nothing, or less than was predicted.
    """
    if last.displaced_by or cache.block:
        return Diagnosis("evicted", lost, part, culprit=last.displaced_by)
    if is_surprise:
        return Diagnosis("unknown", lost)
    if cache.rewinds:
        return Diagnosis("evicted", lost, part)
    return Diagnosis("no_checkpoint", lost, part)


def system_differs(turn: Served, last: Served) -> bool:
    """Tell whether two turns are known to have different system prompts."""
    if turn.traits is None or last.traits is None:
        return False
    return turn.traits.system != last.traits.system


def _first_difference(turn: Served, last: Served, common: int, slack: int) -> _Difference:
    """Find what changed between two turns whose prompts share only `common` tokens."""
    new = turn.traits
    old = last.traits
    if new is None or old is None:
        return _Difference("prompt")
    if new.system.whole != old.system.whole:
        return _Difference(_system_name(turn), _system_pattern(new, old))
    if new.tools != old.tools:
        return _Difference("tools", _tools_pattern(new, old))
    if new.options != old.options:
        return _Difference("chat_template_kwargs", "options_changed")
    edited = _first_edited_message(turn, last, new.systems)
    if edited is not None:
        return _Difference(_message_name(turn, edited))

    # The client only added messages, so the chat template must have changed the earlier text.
    added_systems = [index for index in new.systems if index not in old.systems]
    top_end = max(turn.prompt.system_end, last.prompt.first_turn_end)
    if added_systems and common <= top_end + slack:
        return _Difference(_message_name(turn, added_systems[0]), "system_hoisted")
    with_reasoning = [index for index in (old.reasoning, new.reasoning) if index is not None]
    if with_reasoning:
        return _Difference(_message_name(turn, max(with_reasoning)), "reasoning_dropped")
    return _Difference("messages")


def _first_edited_message(turn: Served, last: Served, systems: Sequence[int]) -> int | None:
    """Return the index of the first message that both turns have, but with different contents.

    The hashes leave out the system messages, whose indices are `systems`.
    """
    pairs = zip(turn.message_hashes, last.message_hashes, strict=False)
    edited = next((index for index, (new, old) in enumerate(pairs) if new != old), None)
    if edited is None:
        return None
    for system_index in systems:
        if system_index <= edited:
            edited += 1
    return edited


def _message_name(turn: Served, index: int) -> str:
    """Return what a turn's client would call one of its messages."""
    if turn.dialect in CHAT_DIALECTS:
        return f"messages[{index}]"
    return f"message {index}"


def _system_name(turn: Served) -> str:
    """Return what a turn's client would call its system prompt."""
    if turn.dialect in CHAT_DIALECTS:
        return _message_name(turn, 0)
    if turn.dialect == "responses":
        return "instructions"
    return "system"


def _system_pattern(new: Traits, old: Traits) -> Pattern:
    """Name the way in which two system prompts differ."""
    if new.system.unattributed == old.system.unattributed:
        return "attribution_line"
    if new.system.undated == old.system.undated:
        return "date_line"
    return "unstable_system_prompt"


def _tools_pattern(new: Traits, old: Traits) -> Pattern:
    """Name the way in which two lists of tools differ."""
    if sorted(new.tools) == sorted(old.tools):
        return "tools_reordered"
    new_names = {name for name, _ in new.tools}
    old_names = {name for name, _ in old.tools}
    if new_names < old_names:
        return "tools_removed"
    return "tools_changed"
