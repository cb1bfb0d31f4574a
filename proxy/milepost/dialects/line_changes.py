"""Find the few lines in which two system prompts differ, and word that for the model.

A system prompt may have several *parts*, such as the blocks of Anthropic's `system`. Here it is a
list of them, each as its lines. `difflib` is not used for the lines, since a prompt can be written
on which it takes minutes. The search here stops at `MAX_CHANGED_LINES`.
"""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from msgspec import Struct

from milepost.dialects import billing_line
from milepost.dialects.reminders import CLOSING_TAG, OPENING_TAG

Lines = list[list[str]]  # of each part

MAX_CHANGED_LINES = 64  # those removed and those added, together
MIN_SHARED_WORDS = 0.5  # as a share; a prompt with fewer is another prompt, however short
_AGREEING_LINES = 2  # that end a change; one alone may be any blank line
_MAX_PLACE_CHARACTERS = 80

_EXPLANATION = (
    "The instructions at the start of this conversation have changed. Lines marked - are gone "
    "from them, lines marked + are new, and the others show the place."
)


class Edit(Struct, frozen=True):
    """A run of lines that another replaces. It is stored, so its fields keep their names."""

    part: int
    line: int  # where the run starts, once the edits before it have been made
    removed: tuple[str, ...]
    added: tuple[str, ...]


def lines_of(texts: Iterable[str]) -> Lines:
    """Return a system prompt's lines, without the billing line, which is not for the model."""
    return [billing_line.without_line(text).split("\n") for text in texts]


def edited(prompt: Lines, edits: Iterable[Edit]) -> Lines:
    """Return a system prompt with some edits made, in their order."""
    result = [list(lines) for lines in prompt]
    for edit in edits:
        result[edit.part][edit.line : edit.line + len(edit.removed)] = edit.added
    return result


def few_edits(old: Lines, new: Lines) -> list[Edit] | None:
    """Return the edits that turn one system prompt into another, or None if it takes too many."""
    if old == new:
        return []
    if len(old) != len(new):
        return None
    edits: list[Edit] = []
    lines_left = MAX_CHANGED_LINES
    for part, (old_lines, new_lines) in enumerate(zip(old, new, strict=True)):
        old_at, new_at = _next_difference(old_lines, 0, new_lines, 0)
        while old_at < len(old_lines) or new_at < len(new_lines):
            ends = _next_agreement(old_lines, old_at, new_lines, new_at, lines_left)
            if ends is None:
                return None
            old_end, new_end = ends
            removed = tuple(old_lines[old_at:old_end])
            added = tuple(new_lines[new_at:new_end])
            edits.append(Edit(part, new_at, removed, added))
            lines_left -= len(removed) + len(added)
            old_at, new_at = _next_difference(old_lines, old_end, new_lines, new_end)

    shared_words = SequenceMatcher(None, _words(old), _words(new)).quick_ratio()
    if shared_words < MIN_SHARED_WORDS:
        return None
    return edits


def describe(edits: Sequence[Edit], new: Lines) -> str:
    """Return the text that tells the model of some edits. `new` is the prompt that they give."""
    lines = [OPENING_TAG, _EXPLANATION]  # agents have told the model what this tag means
    for edit in edits:
        lines.append(_place_of(edit, new))
        lines += [f"- {line}" for line in edit.removed]
        lines += [f"+ {line}" for line in edit.added]
    lines.append(CLOSING_TAG)
    return "\n".join(lines)


def _next_difference(old: list[str], old_at: int, new: list[str], new_at: int) -> tuple[int, int]:
    """Return where two texts first differ, from these lines on, or where either ends."""
    while old_at < len(old) and new_at < len(new) and old[old_at] == new[new_at]:
        old_at += 1
        new_at += 1
    return old_at, new_at


def _next_agreement(
    old: list[str], old_at: int, new: list[str], new_at: int, max_skipped: int
) -> tuple[int, int] | None:
    """Return the nearest lines at which two texts agree again or both end, if that is near."""
    for skipped in range(1, max_skipped + 1):
        for removed in range(skipped + 1):
            old_end = old_at + removed
            new_end = new_at + skipped - removed
            if old_end > len(old) or new_end > len(new):
                continue
            if old[old_end : old_end + _AGREEING_LINES] == new[new_end : new_end + _AGREEING_LINES]:
                return old_end, new_end
    return None


def _place_of(edit: Edit, new: Lines) -> str:
    """Return a line that shows where an edit is: the start of the last line of text before it."""
    earlier_parts = [line for lines in new[: edit.part] for line in lines]
    for line in reversed(earlier_parts + new[edit.part][: edit.line]):
        if len(line) > _MAX_PLACE_CHARACTERS:
            return f"  {line[:_MAX_PLACE_CHARACTERS]}..."
        if line.strip():
            return f"  {line}"
    return "  (at the start)"


def _words(prompt: Lines) -> list[str]:
    return [word for lines in prompt for line in lines for word in line.split()]
