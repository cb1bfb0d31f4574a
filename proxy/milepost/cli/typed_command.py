"""Make the command that the user typed into one that can be read, and started, more than once."""

import fcntl
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from milepost.config.pipes import private_copy, rereadable

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_DESCRIPTOR = re.compile(r"(?<![^=])(?:/dev/stdin|(?:/dev|/proc/self)/fd/(\d{1,9}))$")  # a word, or what follows `=`
# Milepost's keys and its line to systemd are not the engine's business.
OWN_VARIABLES = ("MILEPOST_", "NOTIFY_SOCKET")


def repeatable(words: Sequence[str], environ: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the engine's words and variables, with a copy in place of each pipe. It blocks, and raises ConfigError."""
    words, assigned = _without_env(words)
    variables = {name: value for name, value in environ.items() if not name.startswith(OWN_VARIABLES)} | assigned
    return [_copied(word) for word in words], {name: _copied(value) for name, value in variables.items()}


def _without_env(words: Sequence[str]) -> tuple[Sequence[str], dict[str, str]]:
    """Carry out a leading `env NAME=VALUE …`, so that a key or a flag which is given that way is seen."""
    if Path(words[0]).name != "env":
        return words, {}
    assigned = {}
    for start, word in enumerate(words[1:], 1):
        if assignment := _ASSIGNMENT.fullmatch(word):
            assigned[assignment[1]] = assignment[2]
        elif word.startswith("-"):
            break
        else:
            return words[start:], assigned
    return words, {}


def _copied(word: str) -> str:
    found = _DESCRIPTOR.search(word)
    if found is None:
        return word
    descriptor, path = int(found[1] or 0), Path(found[0])
    if not _is_for_reading(descriptor):
        return word  # the engine inherits it, as for `--log-file >(…)`
    if descriptor == 0:  # the engine gets no standard input
        path = private_copy(path)
    return word[: found.start()] + str(rereadable(path))


def _is_for_reading(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    except OSError:
        return False
