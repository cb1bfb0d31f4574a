"""The TOML file, as editors on any system save it."""

import io
import tomllib
from pathlib import Path

import webencodings

from milepost.config.errors import ConfigError, nearest, quoted
from milepost.config.option import Source
from milepost.config.pipes import rereadable
from milepost.config.settings import OPTIONS
from milepost.engines.settings import backend_options

LARGEST_FILE = 1024**2


def read_config(path: Path, warnings: list[str]) -> Source:
    readable = rereadable(path)
    try:
        with readable.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, too large to be a config file")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        values = tomllib.loads(io.StringIO(text, newline=None).read())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}: line {line} is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        cause = "it has zero bytes, like UTF-16 with no byte order mark; save it as UTF-8" if 0 in data[:2] else error
        raise ConfigError(f"{path} is not valid TOML: {cause}") from None
    _check_keys(values, path)
    folder = path.parent
    if readable != path:  # a pipe lies in no folder that its relative paths could mean
        folder = Path()
    return Source(values, lambda option: f"{path}: {option.key}", warnings, folder)


def _check_keys(values: dict[str, object], path: Path) -> None:
    known = [option.key for option in OPTIONS]
    for key in values:
        if key in known:
            continue
        if key in backend_options():
            raise ConfigError(f"{path}: {key} is a backend's setting; move it into a [[backend]] table")
        raise ConfigError(f"{path}: unknown key {quoted(key)}; did you mean {nearest(key, known)}?")
