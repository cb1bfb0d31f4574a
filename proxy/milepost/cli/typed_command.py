"""Make the command that the user typed into one that can be read, and started, more than once."""

import fcntl
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from milepost.config.pipes import private_copy, rereadable

_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
# The path of a file descriptor, as a whole word or as what follows `=`.
_DESCRIPTOR = re.compile(r"(?<![^=])(?:/dev/stdin|(?:/dev|/proc/self)/fd/(?P<number>\d{1,9}))$")
STDIN = 0
# Milepost's keys and its line to systemd are not the engine's business.
OWN_VARIABLES = ("MILEPOST_", "NOTIFY_SOCKET")


def repeatable(
    words: Sequence[str], environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the engine's words and variables, with a copy in place of each pipe.

    It blocks, and raises ConfigError.
    """
    words, assigned = _split_off_env(words)
    variables = {
        name: value for name, value in environ.items() if not name.startswith(OWN_VARIABLES)
    }
    variables |= assigned
    copied_words = [_with_pipe_copied(word) for word in words]
    copied_variables = {name: _with_pipe_copied(value) for name, value in variables.items()}
    return copied_words, copied_variables


def _split_off_env(words: Sequence[str]) -> tuple[Sequence[str], dict[str, str]]:
    """Return the command after a leading `env NAME=VALUE …`, and the variables that it sets.

    A key or a flag which is given that way is then seen. An `env` with options is left as it is.
    """
    if Path(words[0]).name != "env":
        return words, {}
    assigned = {}
    for position, word in enumerate(words[1:], 1):
        if assignment := _ASSIGNMENT.fullmatch(word):
            assigned[assignment["name"]] = assignment["value"]
        elif word.startswith("-"):
            break
        else:
            return words[position:], assigned
    return words, {}


def _with_pipe_copied(word: str) -> str:
    """Return a word with the path of a copy in place of a pipe that the engine would read."""
    found = _DESCRIPTOR.search(word)
    if found is None:
        return word
    descriptor = int(found["number"] or STDIN)
    if not _is_for_reading(descriptor):
        return word  # the engine inherits it, as for `--log-file >(…)`
    path = Path(found.group())
    if descriptor == STDIN:  # the engine gets no standard input
        path = private_copy(path)
    return word[: found.start()] + str(rereadable(path))


def _is_for_reading(descriptor: int) -> bool:
    try:
        access_mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        return False
    return access_mode == os.O_RDONLY
