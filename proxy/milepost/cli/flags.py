"""Parse a command's flags with argparse, from a table of options. Each error is one line."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from milepost.config.errors import ConfigError, nearest, quoted
from milepost.config.kinds import BOOLEAN, SECRET
from milepost.config.option import Option, Source
from milepost.config.settings import BACKEND
from milepost.engines.settings import backend_options

ADMIN_KEY = Option("admin-key", SECRET, "The key to the admin API.", unset="$MILEPOST_ADMIN_KEY")
MARKDOWN_LINK = re.compile(r"\[(.*?)\]\(.*?\)")  # the group is the link's text


class Parser(argparse.ArgumentParser):
    """An argument parser that raises ConfigError, where argparse would print usage and exit."""

    def error(self, message: str) -> NoReturn:
        """Raise argparse's complaint as a ConfigError."""
        raise ConfigError(message.removeprefix("argument "))


def read_flags(
    arguments: Sequence[str],
    options: Sequence[Option],
    shown_defaults: Mapping[str, str] | None = None,
    **help_text: Any,
) -> dict[str, object]:
    """Return the flags that were set, unconverted, by config key.

    `shown_defaults` replace the options' own in --help. `help_text` goes to argparse.
    """
    parser = Parser(
        allow_abbrev=False,  # an abbreviation would stop working when a setting is added
        argument_default=argparse.SUPPRESS,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        **help_text,
    )
    for option in options:
        meaning = _help(option, shown_defaults or {})
        parser.add_argument(option.flag, dest=option.key, help=meaning, **_action(option))
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise _unknown_argument(unknown[0], options)
    return vars(given)


def flag_source(values: Mapping[str, object]) -> Source:
    """Return a source that converts the values of flags, and names the flag in each error."""
    return Source(values, lambda option: option.flag, [])


def admin_key(flags: Source) -> str | None:
    """Return the admin key from its flag or its variable, for commands that read no others."""
    source = flags
    if ADMIN_KEY.key not in flags.values:
        from_variable = os.environ.get(ADMIN_KEY.variable, "").strip()
        source = Source({ADMIN_KEY.key: from_variable}, lambda option: option.variable, [])
    if not source.values[ADMIN_KEY.key]:
        return None
    key: str = source.read(ADMIN_KEY)
    return key


def _action(option: Option) -> dict[str, Any]:
    """Return the arguments that tell argparse how an option's flag takes its value."""
    if option.kind is BOOLEAN:
        return {"action": argparse.BooleanOptionalAction}
    if option.many:
        return {"action": "append", "metavar": option.kind.metavar}
    return {"action": "store", "metavar": option.kind.metavar}


def _help(option: Option, shown_defaults: Mapping[str, str]) -> str:
    """Return the first sentence of an option's meaning as plain text, with its default."""
    without_links = MARKDOWN_LINK.sub(r"\1", option.help)
    first_sentence, _, _ = without_links.partition(". ")
    text = first_sentence.removesuffix(".")
    if option.many:
        text += "; repeatable"
    default = shown_defaults.get(option.key) or option.shown_default or option.unset
    if default not in ("none", "required"):
        text += f" (default: {default})"
    return text.replace("`", "").replace("%", "%%")  # argparse expands % in help


def _unknown_argument(word: str, options: Sequence[Option]) -> ConfigError:
    """Return the error for a word that no option takes, with a guess at what was meant."""
    takes_backends = BACKEND in options
    if not word.startswith("-"):
        if takes_backends and ":" in word:
            return ConfigError(f"unexpected argument {quoted(word)}; put --backend before each URL")
        # The word is not repeated, since it may be a key.
        return ConfigError("unexpected argument without a flag; see --help")

    flag, _, _ = word.partition("=")
    if takes_backends and flag.removeprefix("--") in backend_options():
        remedy = "put it in a [[backend]] table of the --config file"
        return ConfigError(f"{flag} is a backend's setting; {remedy}")
    known = [*(option.flag for option in options), "--help"]
    return ConfigError(f"unknown flag {quoted(flag)}; did you mean {nearest(flag, known)}?")
