"""Find the cause of one miss, by comparing a turn with its session's last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from milepost.core.prompt import Prompt
from milepost.core.value import value
from milepost.dialects.traits import Traits

Cause = Literal[
    "new_conversation", "prompt_changed", "no_checkpoint", "evicted", "backend_restarted", "moved_for_load", "unknown"
]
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

NEW_HIT = 0.9  # of a new conversation's prompt


@dataclass(slots=True)
class Served:
    """A conversation's turn, and what has befallen it since."""

    request: str
    backend: str
    at: float
    prompt: Prompt
    message_hashes: Sequence[int]
    traits: Traits | None = None
    dialect: str = "chat"
    evicted_by: str | None = None
    displaced_by: str | None = None  # took its slot, though the engine was expected to keep a copy
    held_blindly: int | None = None  # what a backend picked at random would hold of it, in a pool of several


@value()
class CacheKind:
    """How a backend's cache can fall short of a prompt that it has seen."""

    rewinds: bool = False  # the model resumes at any token, so it needs no checkpoint
    block: int = 0  # above 0 for a paged cache, which keeps only whole blocks and evicts them from a prompt's end


@value()
class Diagnosis:
    cause: Cause | None = None  # None for a hit
    lost: int = 0  # tokens that had been prefilled before
    part: str | None = None  # the first that differs
    pattern: Pattern | None = None
    culprit: str | None = None  # the request that evicted it, or the backend that it left


def diagnose(
    turn: Served, last: Served | None, *, cache: CacheKind, cached: int, predicted: int, slack: int, restarted: bool
) -> Diagnosis:
    """Give a miss its cause. `restarted`: the last turn's backend lost its cache. Counts within `slack` agree."""
    prompt = turn.prompt
    if last is None:
        return Diagnosis() if cached >= NEW_HIT * prompt.tokens else Diagnosis("new_conversation")
    had = min(last.prompt.last_message_end or last.prompt.tokens, prompt.last_message_end or prompt.tokens)
    if (lost := had - cached) <= slack + cache.block:
        return Diagnosis()
    common = min(prompt.common(last.prompt), had)
    # However little follows a change in the system prompt, a model that cannot rewind may lose all before it.
    changed = common < had - slack or (common < had and _system_changed(turn, last))
    part, pattern = _difference(turn, last, common, slack) if changed else (None, None)
    if part and (pattern or had - common >= common - cached - cache.block):
        return Diagnosis("prompt_changed", lost, part, pattern)
    if restarted:
        return Diagnosis("backend_restarted", lost, part, culprit=last.backend)
    if last.evicted_by:
        return Diagnosis("evicted", lost, part, culprit=last.evicted_by)
    if turn.backend != last.backend:
        return Diagnosis("moved_for_load", lost, part, culprit=last.backend)
    branches = common < (last.prompt.last_message_end or last.prompt.tokens) - slack
    if branches and not cache.rewinds:
        return Diagnosis("no_checkpoint", lost, part)
    if last.displaced_by or cache.block:
        return Diagnosis("evicted", lost, part, culprit=last.displaced_by)
    if not cached or predicted > cached + slack:
        return Diagnosis("unknown", lost)
    return Diagnosis("evicted" if cache.rewinds else "no_checkpoint", lost, part)


def _system_changed(turn: Served, last: Served) -> bool:
    return turn.traits is not None and last.traits is not None and turn.traits.system != last.traits.system


def _difference(turn: Served, last: Served, common: int, slack: int) -> tuple[str, Pattern | None]:
    new, old = turn.traits, last.traits
    if new is None or old is None:
        return "prompt", None
    if new.system.whole != old.system.whole:
        return _part(turn, 0, system=True), _system_pattern(new, old)
    if new.tools != old.tools:
        return "tools", _tools_pattern(new, old)
    if new.options != old.options:
        return "chat_template_kwargs", "options_changed"
    shared = next(
        (n for n, pair in enumerate(zip(turn.message_hashes, last.message_hashes, strict=False)) if len({*pair}) > 1),
        None,
    )
    added = [index for index in new.systems if index not in old.systems]
    if shared is None and added and common <= max(turn.prompt.system_end, last.prompt.first_turn_end) + slack:
        return _part(turn, added[0]), "system_hoisted"
    reasoning = [index for index in (old.reasoning, new.reasoning) if index is not None]
    if shared is None:
        return (_part(turn, max(reasoning)), "reasoning_dropped") if reasoning else ("messages", None)
    for index in new.systems:  # the hashes leave them out
        shared += index <= shared
    return _part(turn, shared), None


def _part(turn: Served, index: int, system: bool = False) -> str:
    """Name a message for the client. Only chat numbers its items as the template sees them."""
    if turn.dialect in ("chat", "ollama-chat"):
        return f"messages[{index}]"
    return ("instructions" if turn.dialect == "responses" else "system") if system else f"message {index}"


def _system_pattern(new: Traits, old: Traits) -> Pattern:
    if new.system.unattributed == old.system.unattributed:
        return "attribution_line"
    return "date_line" if new.system.undated == old.system.undated else "unstable_system_prompt"


def _tools_pattern(new: Traits, old: Traits) -> Pattern:
    if sorted(new.tools) == sorted(old.tools):
        return "tools_reordered"
    return "tools_removed" if {name for name, _ in new.tools} < {name for name, _ in old.tools} else "tools_changed"
