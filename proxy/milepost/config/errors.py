"""Say in one line what a user got wrong."""

import difflib
from collections.abc import Iterable

MAX_QUOTED_CHARACTERS = 80


class ConfigError(Exception):
    """A mistake in the settings. The command prints it, with no traceback, and exits with 2."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the choice that a mistyped word most resembles, ignoring case.

    Choices that start with the word are preferred. Return None if the likeness, from 0 to 1, is
    below `cutoff`.
    """
    word = word.lower()
    by_lower_case = {choice.lower(): choice for choice in choices}
    completions = [choice for choice in by_lower_case if choice.startswith(word)]
    matches = difflib.get_close_matches(word, completions or by_lower_case, n=1, cutoff=cutoff)
    if not matches:
        return None
    return by_lower_case[matches[0]]


def quoted(value: object) -> str:
    """Return a value in a form that is short and safe to repeat in a message."""
    if isinstance(value, dict):
        return "a table"
    if isinstance(value, list):
        return "a list"
    if not isinstance(value, str):
        return str(value).lower()
    shown = _without_secrets(value)
    if len(shown) > MAX_QUOTED_CHARACTERS:
        shown = shown[:MAX_QUOTED_CHARACTERS] + "..."
    return repr(shown)


def _without_secrets(text: str) -> str:
    """Leave out the parts of a URL that can hold a secret: its credentials and its query."""
    if "@" in text:
        before, _, after = text.rpartition("@")
        if "?" in before:  # the @ may be within the query, so either side may be a secret
            return "..."
        text = f"...@{after}"
    if "?" in text:
        location, _, _ = text.partition("?")
        text = f"{location}?..."
    return text
