"""One setting, under its three names: flag, variable and config key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.config.kinds import Kind
from milepost.config.mistakes import ConfigError


@dataclass(frozen=True, slots=True)
class Option:
    key: str  # as in the config file
    kind: Kind
    help: str
    many: bool = False  # a repeatable flag, a comma-separated variable, a TOML list
    stored_as: str | None = None  # the field's name, where the key does not give it
    raised_to: int | None = None  # a lower value draws a warning and becomes this

    @property
    def flag(self) -> str:
        return f"--{self.key}"

    @property
    def variable(self) -> str:
        return "MILEPOST_" + self.key.upper().replace("-", "_")

    @property
    def field(self) -> str:
        return self.stored_as or self.key.replace("-", "_")


@dataclass(frozen=True, slots=True)
class Source:
    """Raw values from one place, by config key, and how to name that place in a message."""

    values: Mapping[str, object]
    where: Callable[[Option], str]
    warnings: list[str]
    folder: Path = Path()  # what relative paths start from

    def items(self, option: Option) -> list[object]:
        raw = self.values[option.key]
        return raw if isinstance(raw, list) else [raw]

    def read(self, option: Option) -> Any:
        if option.many:
            return tuple(self._read_one(option, item) for item in self.items(option))
        return self._read_one(option, self.values[option.key])

    def _read_one(self, option: Option, raw: object) -> Any:
        try:
            value = option.kind.read(raw)
        except ValueError as error:
            raise ConfigError(f"{self.where(option)}: {error}") from None
        if option.raised_to is not None and value < option.raised_to:
            self.warnings.append(f"{self.where(option)}: {value} is too low; using {option.raised_to}")
            return option.raised_to
        return self.folder / value if isinstance(value, Path) else value
