"""Read an engine's command line, and change it so that the engine serves Milepost alone."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from milepost.config.errors import ConfigError
from milepost.config.option import options_of

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Flag:
    """One of an engine's flags, under each of its spellings."""

    names: tuple[str, ...]
    variable: str = ""  # the environment variable that sets it too
    switch: bool = False  # it takes no value, and reads as "true"
    negations: tuple[str, ...] = ()  # spellings that read as "false"
    several: bool = False  # it takes every word up to the next flag


class Command:
    """A user's command line and environment. `words[:start]` name the program, and whatever wraps it."""

    def __init__(self, words: Sequence[str], start: int, environ: Mapping[str, str]) -> None:
        self.program = list(words[:start])
        self.arguments = list(words[start:])
        self.environ = dict(environ)
        self.added: list[str] = []  # by `add` and `add_variable`, to be shown to the user

    @property
    def words(self) -> list[str]:
        return [*self.program, *self.arguments]

    def values(self, flag: Flag) -> list[str]:
        """List every value that a flag is given, in the order in which the engine reads them."""
        inherited = [self.environ[flag.variable]] if flag.variable in self.environ else []
        return inherited + self._split(flag)[0]

    def value(self, flag: Flag) -> str | None:
        return next(reversed(self.values(flag)), None)

    def take(self, flag: Flag) -> list[str]:
        """Remove a flag and its variable, and return their values."""
        values = self.values(flag)
        self.arguments = self._split(flag)[1]
        self.environ.pop(flag.variable, None)
        return values

    def add(self, *words: str) -> None:
        self.arguments += words
        self.added.append(" ".join(words))

    def add_variable(self, name: str, value: str) -> None:
        self.environ[name] = value
        self.added.append(f"{name}={value}")

    def _split(self, flag: Flag) -> tuple[list[str], list[str]]:
        """Sort the arguments into a flag's values and all the other words."""
        values, others, left = [], [], list(self.arguments)
        while left:
            word = left.pop(0)
            name, equals, attached = word.partition("=")
            if name.startswith("--"):
                name = name.replace("_", "-")
            if name in flag.negations:
                values.append("false")
            elif name not in flag.names:
                others.append(word)
            elif equals:
                values.append(attached)
            elif flag.switch:
                values.append("true")
            elif not left:
                raise ConfigError(f"the engine's {name} needs a value")
            else:
                values.append(left.pop(0))
                while flag.several and left and not left[0].startswith("-"):
                    values.append(left.pop(0))
        return values, others


HOST = Flag(("--host",))
PORT = Flag(("--port",))
MODEL = Flag(("--model",))


class Launcher:
    """What `milepost run` needs to know of one engine's command line. It changes `command` as it goes."""

    program: ClassVar[re.Pattern[str]]  # matches the program's file name, or its module's
    public: ClassVar[Mapping[str, Flag]] = {"host": HOST, "port": PORT}  # by the key of Milepost's setting
    refused: ClassVar[Sequence[Flag]] = ()  # with these, clients or Milepost would look in the wrong place
    reported: ClassVar[Mapping[str, Flag]] = {}  # by the key of the engine's option
    key_variable: ClassVar[str] = ""  # gives the engine a key without showing it to other users of the machine
    saves_slots: ClassVar[bool] = False
    default_port: ClassVar[int] = 8080  # where its clients look if the command names none

    def __init__(self, command: Command) -> None:
        self.command = command
        self.sees_all_flags = bool(self.program.fullmatch(Path(command.program[-1]).name))  # a script may add its own

    def take_settings(self) -> dict[str, object]:
        """Remove the flags that say how clients reach the engine, and return them as Milepost's."""
        for flag in self.refused:
            if self.command.value(flag) not in (None, "", "false", "0"):
                raise ConfigError(f"`milepost run` cannot keep the engine's {flag.names[-1]}; leave it out")
        given = {key: self.command.take(flag) for key, flag in self.public.items()}
        keys = {key for listed in given.pop("api-key", []) + self._other_keys() for key in listed.split(",") if key}
        if len(keys) > 1:
            raise ConfigError("the engine has several API keys; give each to Milepost instead, as --tenant NAME=KEY")
        given["api-key"] = [*keys]
        return {key: values[-1] for key, values in given.items() if values}

    def model(self) -> str:
        """Name the model, in the same way at every start, so that its files are found again."""
        return self.command.value(MODEL) or ""

    def prepare(self, port: int, key: str, slot_folder: Path | None) -> None:
        """Add the engine's private address and key, and the flags that help Milepost unless the user has set them."""
        self.command.add("--host", LOOPBACK, "--port", str(port))
        if self.key_variable:
            self.command.environ[self.key_variable] = key

    def options(self, options_type: Any) -> dict[str, Any]:
        """Return the engine's options as its flags set them. A bad value is left for the engine to complain of."""
        found = {}
        for option in options_of(options_type):
            if option.key in self.reported:
                with suppress(ValueError):
                    found[option.field] = option.kind.read(self._reported_value(option.key))
        return found

    def _reported_value(self, key: str) -> str | None:
        return self.command.value(self.reported[key])

    def _other_keys(self) -> list[str]:
        """Remove any other flags that give clients' keys, and return those."""
        return []
