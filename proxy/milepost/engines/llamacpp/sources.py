"""Look for a flag of `llama-server` wherever it does: in arguments, variables and config.ini."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from milepost.config.kinds import TRUTH
from milepost.engines.launch import Command, Flag
from milepost.engines.llamacpp import config_ini, flags

ROUTER = "router"  # in place of a model's name


class FlagSources:
    """What a command sets, as it stands at each call. The methods may block on its files."""

    def __init__(self, command: Command) -> None:
        self.command = command

    def value(self, flag: Flag) -> str | None:
        """Return the last value that a flag is given under one of its own names, or None."""
        value = self.command.value(flag)
        if value is not None:
            return value
        negated_variable = flag.variable.replace("_ARG_", "_ARG_NO_")
        if flag.negations and negated_variable in self.command.environ:
            return "false"
        if configured := self._values_in_config(flag):
            return configured[-1]
        return None

    def all_values(self, flag: Flag) -> list[str]:
        """List every value of a flag, for those that add up, as keys do."""
        return self._values_in_config(flag) + self.command.values(flag)

    def is_set(self, flag: Flag) -> bool:
        """Tell whether a flag is given under one of its own names."""
        return self.value(flag) is not None

    def is_on(self, switch: Flag) -> bool:
        """Tell whether a switch is turned on."""
        return TRUTH.get(self.value(switch) or "", False)

    def in_force(self, flag: Flag) -> str | None:
        """Return the value that takes effect, which a shorthand after the flag may have set."""
        for word in reversed(self.command.arguments):
            if word.partition("=")[0] in flag.names:
                break
            shorthand = _shorthand(word)
            if shorthand and flag in shorthand.sets:
                return str(shorthand.sets[flag])
        return self.value(flag)

    @property
    def shorthand(self) -> str:
        """Return the last flag that is one of `SHORTHANDS`, or an empty string."""
        return next((word for word in reversed(self.command.arguments) if _shorthand(word)), "")

    @property
    def has_presets(self) -> bool:
        """Tell whether this is a router with a file that gives each model flags of its own."""
        return bool(self.value(flags.PRESETS))

    def presets_set(self, flag: Flag, working_folder: Path) -> bool:
        """Tell whether a router's presets give any model a flag."""
        with suppress(OSError):
            if path := self.value(flags.PRESETS):
                text = (working_folder / path).read_text(errors="replace")
                return not _names_in_files(flag).isdisjoint(config_ini.names_in(text))
        return False

    def model(self) -> str:
        """Name the model by where it is downloaded from, or by its file. A router has neither."""
        if self.shorthand:
            return self.shorthand.removeprefix("--")
        downloads = [value for value in map(self.value, flags.DOWNLOADS) if value]
        if downloads:
            return " ".join(downloads)
        if path := self.value(flags.MODEL):
            return str(Path(path).resolve())
        return ROUTER

    def _values_in_config(self, flag: Flag) -> list[str]:
        """List the values that config.ini gives a flag, under any of its names."""
        names = _names_in_files(flag)
        negations = {name.lstrip("-") for name in flag.negations}
        values = []
        for name, value in self._config:
            if name in names:
                values.append(value)
            elif name in negations:
                values.append(str(not TRUTH.get(value, True)).lower())
        return values

    @cached_property
    def _config(self) -> list[tuple[str, str]]:
        return config_ini.read_entries(self.command.environ)


def _names_in_files(flag: Flag) -> set[str]:
    """Return the names by which config.ini or a preset can set a flag."""
    return {name.lstrip("-") for name in (flag.variable, *flag.names)}


def _shorthand(word: str) -> flags.Shorthand | None:
    return next((known for known in flags.SHORTHANDS if known.flags.fullmatch(word)), None)
