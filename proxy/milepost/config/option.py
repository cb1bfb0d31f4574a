"""Declare a setting, and read it from a flag, a variable or a file."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from milepost.config.errors import ConfigError
from milepost.config.kinds import INPUT_FILE, SECRET, Kind
from milepost.config.pipes import rereadable

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Option:
    """One setting, under its three names: flag, variable and config key."""

    key: str
    kind: Kind
    help: str  # Markdown; --help shows its first sentence
    many: bool = False  # a repeatable flag, a comma-separated variable, a TOML list
    default: object = None
    unset: str = "none"  # what a default of None means
    raised_to: int | None = None  # a lower value draws a warning and becomes this
    stored_as: str = ""  # the field's name, where the key does not give it

    @property
    def flag(self) -> str:
        """Return the flag, such as `--max-body`."""
        return f"--{self.key}"

    @property
    def variable(self) -> str:
        """Return the environment variable, such as `MILEPOST_MAX_BODY`."""
        return "MILEPOST_" + self.key.upper().replace("-", "_")

    @property
    def field(self) -> str:
        """Return the name of the field that holds the value, such as `max_body`."""
        return self.stored_as or self.key.replace("-", "_")

    @property
    def shown_default(self) -> str | None:
        """Return the default as --help and the docs show it, or None if it is empty."""
        if self.default in (None, (), ""):
            return None
        return self.kind.show(self.default)


def setting(default: T, kind: Kind, meaning: str, *, key: str = "", **more: Any) -> T:
    """Declare a dataclass's field as a setting. One whose default is a tuple takes a list.

    `key` is needed only where it differs from the field's name. `more` are fields of `Option`.
    """
    option = Option(key, kind, meaning, many=isinstance(default, tuple), default=default, **more)
    metadata = {"option": option}
    return dataclasses.field(default=default, repr=kind is not SECRET, metadata=metadata)


def options_of(*owners: Any) -> list[Option]:
    """List the settings that dataclasses declare."""
    options = []
    for owner in owners:
        for field in dataclasses.fields(owner):
            if option := field.metadata.get("option"):
                key = option.key or field.name.replace("_", "-")
                options.append(replace(option, key=key, stored_as=field.name))
    return options


@dataclass(frozen=True, slots=True)
class Source:
    """Raw values from one place, by config key, and how to name that place in a message."""

    values: Mapping[str, object]
    where: Callable[[Option], str]
    warnings: list[str]
    folder: Path = Path()  # what relative paths start from

    def items(self, option: Option) -> list[object]:
        """Return the raw values that are given for an option, as a list even if there is one."""
        raw = self.values[option.key]
        if isinstance(raw, list):
            return raw
        return [raw]

    def read(self, option: Option) -> Any:
        """Return an option's value, or a tuple if it takes many. A bad one raises ConfigError."""
        if option.many:
            return tuple(self._read_one(option, item) for item in self.items(option))
        return self._read_one(option, self.values[option.key])

    def _place_of(self, option: Option, raw: object) -> str:
        """Say which of several items a bad one is, since an error cannot quote one with a key."""
        items = self.items(option)
        if not option.many or len(items) == 1:
            return ""
        return f" (item {items.index(raw) + 1} of {len(items)})"

    def _read_one(self, option: Option, raw: object) -> Any:
        try:
            value = option.kind.read(raw)
        except ValueError as error:
            place = self._place_of(option, raw)
            raise ConfigError(f"{self.where(option)}: {error}{place}") from None
        if option.raised_to is not None and value < option.raised_to:
            warning = f"{self.where(option)}: {value} is too low; using {option.raised_to}"
            self.warnings.append(warning)
            return option.raised_to
        if option.kind is INPUT_FILE:
            return rereadable(self.folder / value)
        if isinstance(value, Path):
            return self.folder / value
        return value
