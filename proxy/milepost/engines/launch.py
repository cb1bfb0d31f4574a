"""Read an engine's command line, and change it so that the engine serves Milepost alone."""

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from milepost.config.engine_link import PublicFace
from milepost.config.errors import ConfigError
from milepost.config.option import options_of
from milepost.core.errors import Advice

LOOPBACK = "127.0.0.1"
MAX_FOLDER_NAME = 48  # bytes; the whole path of a Unix socket must fit in about 100


@dataclass(frozen=True, slots=True)
class Flag:
    """One of an engine's flags, under each of its spellings."""

    names: tuple[str, ...]
    variable: str = ""  # the environment variable that sets it too
    switch: bool = False  # it takes no value, and reads as "true"
    negations: tuple[str, ...] = ()  # spellings that read as "false"
    several: bool = False  # it takes every word up to the next flag


class Command:
    """A user's command line and environment.

    `words[:start]` name the program and whatever wraps it. The rest are the engine's arguments.
    """

    def __init__(self, words: Sequence[str], start: int, environ: Mapping[str, str]) -> None:
        self.program = list(words[:start])
        self.arguments = list(words[start:])
        self.environ = dict(environ)
        self.added: list[str] = []  # by `add` and `add_variable`, to be shown to the user

    @property
    def words(self) -> list[str]:
        """Return the whole command line as it stands now."""
        return [*self.program, *self.arguments]

    def values(self, flag: Flag) -> list[str]:
        """List every value that a flag is given, in the order in which the engine reads them."""
        values, _ = self._split(flag)
        if flag.variable in self.environ:
            return [self.environ[flag.variable], *values]
        return values

    def value(self, flag: Flag) -> str | None:
        """Return the value of a flag that takes effect, which is its last, or None."""
        return next(reversed(self.values(flag)), None)

    def take(self, flag: Flag) -> list[str]:
        """Remove a flag and its variable, and return their values."""
        values = self.values(flag)
        _, self.arguments = self._split(flag)
        self.environ.pop(flag.variable, None)
        return values

    def add(self, *words: str) -> None:
        """Append arguments, and note them to be shown to the user."""
        self.arguments += words
        self.added.append(" ".join(words))

    def add_variable(self, name: str, value: str) -> None:
        """Set an environment variable, and note it to be shown to the user."""
        self.environ[name] = value
        self.added.append(f"{name}={value}")

    def _split(self, flag: Flag) -> tuple[list[str], list[str]]:
        """Sort the arguments into a flag's values and all the other words."""
        values = []
        others = []
        left = list(self.arguments)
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


class PrivateFolder:
    """A temporary folder that only this user can enter, for one start of an engine."""

    def __init__(self) -> None:
        self.made: Path | None = None

    def file(self, name: str) -> Path:
        """Return a path in the folder, which is made when it is first needed. Raises OSError."""
        if self.made is None:
            parent = tempfile.gettempdir()
            if len(parent.encode()) > MAX_FOLDER_NAME:
                parent = "/tmp"
            self.made = Path(tempfile.mkdtemp(prefix="milepost-", dir=parent))
        return self.made / name

    def remove(self) -> None:
        """Delete the folder and all that is in it, if it was ever made."""
        if self.made:
            shutil.rmtree(self.made, ignore_errors=True)


class Keying(Enum):
    """How an engine is given its private key, if Milepost's clients need no key.

    The private key must then not hide a key of the engine's own, which was meant to keep them out.
    """

    CAUTIOUS = auto()  # in no way that could hide a key of its own
    NONE = auto()  # not at all, to see whether it wants one
    FULL = auto()  # in every way, since the start just before has shown that it has none


@dataclass(frozen=True, slots=True)
class Additions:
    """What Milepost has for one start of an engine."""

    port: int
    key: str  # the engine's private key
    keying: Keying
    folder: PrivateFolder
    slot_folder: Path | None
    saves: bool  # the store is on
    guarded: bool  # Milepost's clients need a key
    has_tenants: bool
    owns_memory: bool = False  # `slot_folder` is in RAM, in place of the engine's own prompt cache
    # What a start script made of the command at an earlier start, if that called for more flags.
    seen: "Launcher | None" = None


HOST = Flag(("--host",))
PORT = Flag(("--port",))
MODEL = Flag(("--model",))
OFF = (None, "", "false", "0")  # the values of a flag that is not in force
_LIST_ITEM = re.compile(r"""[^\s,"']+""")  # of a list with commas, or the inside of one in JSON


class Launcher:
    """What `milepost run` needs to know of one engine's command line.

    The methods change `command` as they go, and may block on the files that it names.
    """

    program: ClassVar[re.Pattern[str]]  # matches the program's file name, or its module's
    # The program is a binary. So a script of that name is a wrapper, and its process has that name.
    compiled: ClassVar[bool] = False
    # The flags that say how clients reach the engine, by the key of Milepost's setting for each.
    public: ClassVar[Mapping[str, Flag]] = {"host": HOST, "port": PORT}
    # The flags with which clients or Milepost would look in the wrong place.
    refused: ClassVar[Sequence[Flag]] = ()
    # The flags that the mirror must know, by the key of the engine's option for each.
    reported: ClassVar[Mapping[str, Flag]] = {}
    # The variable that gives the engine a key without showing it to other users of the machine.
    key_variable: ClassVar[str] = ""
    # One of these paths refuses a GET that lacks the key.
    guarded_paths: ClassVar[Sequence[str]] = ("/v1/models",)
    early_path: ClassVar[str] = ""  # refuses a POST that lacks the key, even while the model loads
    inner_ports: ClassVar[bool] = False  # its workers listen on ports that are not the server's
    saves_slots: ClassVar[bool] = False
    default_port: ClassVar[int] = 8080  # where its clients look if the command names none
    origins_flag: ClassVar[Flag] = Flag(("--allowed-origins",))  # the web pages that may call it

    def __init__(self, command: Command) -> None:
        self.command = command
        # The values, of flags or variables, with which `prepare` gave the private key.
        self.keys: list[str] = []
        self.further_keys: list[str] = []  # the clients' keys after the first, once they are taken
        self.why_no_saves: Advice | None = None  # if `prepare` could not give it to the store
        self.working_folder = Path()  # where the command's relative paths start

    @classmethod
    def arguments_start(cls, words: Sequence[str], position: int) -> int | None:
        """Return where the engine's arguments start, if the word at `position` is its program."""
        if cls.program.fullmatch(Path(words[position]).name):
            return position + 1
        return None

    @classmethod
    def of_process(cls, words: Sequence[str], environ: Mapping[str, str]) -> Self | None:
        """Return a launcher for a running process's command, or None if it is not this engine."""
        names = words  # an interpreter's words may come before the program's
        if cls.compiled:
            names = words[:1]
        for position in range(len(names)):
            if start := cls.arguments_start(words, position):
                return cls(Command(words, start, environ))
        return None

    @cached_property
    def sees_all_flags(self) -> bool:
        """Tell whether the arguments go to the engine itself. A script may add its own."""
        program = self.command.program[-1]
        if self.compiled and self._is_script(program):
            return False
        return bool(self.program.fullmatch(Path(program).name))

    def take_settings(self) -> dict[str, object]:
        """Remove the flags that say how clients reach the engine, and return them as Milepost's."""
        for flag in self.refused:
            if self._value(flag) not in OFF:
                name = flag.names[-1]
                raise ConfigError(f"`milepost run` cannot keep the engine's {name}; leave it out")
        taken: dict[str, object] = {}
        if keys := list(dict.fromkeys(self._take_keys())):
            taken["api-key"], *self.further_keys = keys
        for key, flag in self.public.items():
            if value := self._value(flag):
                taken[key] = value
            self.command.take(flag)
        return taken

    def model(self) -> str:
        """Name the model, in the same way at every start, so that its files are found again."""
        return self._value(MODEL) or ""

    def port(self) -> str | None:
        """Return the port that the command names, or None."""
        return self._value(self.public["port"])

    def usual_port(self) -> int:
        """Return the port on which the engine would listen if its command names none."""
        return self.default_port

    def allowed_origins(self) -> Sequence[str]:
        """List the origins of the web pages that the user has told the engine to take."""
        items = _LIST_ITEM.findall((self._value(self.origins_flag) or "").lower())
        return [item for item in items if item == "*" or "://" in item]

    def public_face(self) -> PublicFace:
        """Return what the command lets clients do. Call it before `take_settings`."""
        return PublicFace()

    def prepare(self, additions: Additions) -> None:
        """Add the engine's private address and key. Raises OSError.

        A subclass also adds the flags that help Milepost, unless the user has set them.
        """
        self.command.add("--host", LOOPBACK, "--port", str(additions.port))
        wants_key = additions.guarded or additions.keying is not Keying.NONE
        if self.key_variable and wants_key:
            self._give_key(additions)

    def options(self, options_type: Any) -> dict[str, Any]:
        """Return the options that the engine's flags set. It reports any bad value itself."""
        found = {}
        for option in options_of(options_type):
            if option.key in self.reported:
                with suppress(ValueError):
                    found[option.field] = option.kind.read(self._reported_value(option.key))
        return found

    def can_lend_memory(self) -> bool:
        """Tell whether Milepost may use the memory of the engine's prompt cache for slot files."""
        return False

    def rules_out_other_keys(self, running: Self) -> bool:
        """Tell whether this command's `running` process surely has no key but the private one."""
        return False

    def leaves_children_open(self, running: Self) -> bool:
        """Tell whether the `running` process starts servers that the private key does not reach."""
        return False

    def calls_for_more_flags(self, running: Self) -> str | None:
        """Say why to start again with the `running` process as `Additions.seen`, or return None."""
        return None

    def overridden_flag(self, running: Self | None) -> str | None:
        """Name a flag that a script has added, and with which Milepost cannot work.

        `running` is the engine's real process, or None if that cannot be seen.
        """
        if running is None:
            return None
        flags = [*self.refused]
        if "tls-cert" in self.public:
            flags.append(self.public["tls-cert"])
        for flag in flags:
            if running._value(flag) not in (*OFF, self._value(flag)):
                return flag.names[-1]
        return None

    def _value(self, flag: Flag) -> str | None:
        """Return a flag's value, from wherever the engine looks for it."""
        return self.command.value(flag)

    def _reported_value(self, key: str) -> str | None:
        if not self.sees_all_flags:
            return None
        return self._value(self.reported[key])

    def _take_keys(self) -> list[str]:
        """Remove the flags that give clients' keys, and return every key that they allowed."""
        return []

    def _give_key(self, additions: Additions) -> None:
        self.command.environ[self.key_variable] = additions.key
        self.keys.append(additions.key)

    def _is_script(self, word: str) -> bool:
        """Tell whether a program is a text file, by the lack of a NUL in its first bytes."""
        path = shutil.which(word, path=self.command.environ.get("PATH")) or word
        with suppress(OSError):
            if Path(path).is_file():
                with Path(path).open("rb") as file:
                    return b"\0" not in file.read(256)
        return False
