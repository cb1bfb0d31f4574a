"""argparse, fed from a table of options and made to complain in one line."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from milepost.config.errors import ConfigError, nearest, quoted
from milepost.config.kinds import BOOLEAN, SECRET
from milepost.config.option import Option, Source
from milepost.config.settings import BACKEND
from milepost.engines.settings import backend_options

ADMIN_KEY = Option("admin-key", SECRET, "The key to the admin API.", unset="$MILEPOST_ADMIN_KEY")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message.removeprefix("argument "))


def read_flags(arguments: Sequence[str], options: Sequence[Option], **help_text: Any) -> dict[str, object]:
    """Give the flags that were set, unconverted, by config key."""
    parser = Parser(
        allow_abbrev=False,  # an abbreviation would stop working when a setting is added
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=32),
        **help_text,
    )
    for option in options:
        shape: dict[str, Any] = {"action": "append" if option.many else "store", "metavar": option.kind.metavar}
        if option.kind is BOOLEAN:
            shape = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(option.flag, dest=option.key, help=_help(option), **shape)
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise _unknown(unknown[0], options)
    return vars(given)


def admin_key(flags: Source) -> str | None:
    """Read the admin key, for the commands that read no other variable."""
    if ADMIN_KEY.key not in flags.values:
        flags = Source({ADMIN_KEY.key: os.environ.get(ADMIN_KEY.variable, "").strip()}, lambda key: key.variable, [])
    return flags.read(ADMIN_KEY) if flags.values[ADMIN_KEY.key] else None


def _help(option: Option) -> str:
    """Give the first sentence of an option's meaning as plain text, with its default."""
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", option.help).partition(". ")[0].removesuffix(".")
    if option.many:
        text += "; repeatable"
    default = option.shown_default or option.unset
    if default not in ("none", "required"):
        text += f" (default: {default})"
    return text.replace("`", "").replace("%", "%%")


def _unknown(word: str, options: Sequence[Option]) -> ConfigError:
    if not word.startswith("-"):
        if BACKEND in options and ":" in word:
            return ConfigError(f"unexpected argument {quoted(word)}; put --backend before each URL")
        return ConfigError("unexpected argument without a flag; see --help")  # not repeated: it may be a key
    flag = word.partition("=")[0]
    if BACKEND in options and flag.removeprefix("--") in backend_options():
        return ConfigError(f"{flag} is a backend's setting; put it in a [[backend]] table of the --config file")
    flags = [*(option.flag for option in options), "--help"]
    return ConfigError(f"unknown flag {quoted(flag)}; did you mean {nearest(flag, flags)}?")
