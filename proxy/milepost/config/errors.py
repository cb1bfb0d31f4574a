"""What a user got wrong, said in one line."""

import difflib
from collections.abc import Iterable

LONGEST_ECHO = 80


class ConfigError(Exception):
    """A mistake in the settings. It ends the command with its message and status 2, and no traceback."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    begun = [choice for choice in by_lower if choice.startswith(word.lower())]
    matches = difflib.get_close_matches(word.lower(), begun or by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def quoted(value: object) -> str:
    """Make a value fit to repeat in a message. The parts of a URL that can hold a secret are left out."""
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    if not isinstance(value, str):
        return str(value).lower()
    if "@" in value:
        value = "...@" + value.rpartition("@")[2] if "?" not in value.rpartition("@")[0] else "..."
    if "?" in value:
        value = value.partition("?")[0] + "?..."
    return repr(value if len(value) <= LONGEST_ECHO else value[:LONGEST_ECHO] + "...")
