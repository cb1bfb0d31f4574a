"""The TOML file, as editors on any system save it."""

import codecs
import tomllib
from pathlib import Path

from milepost.config.backend_options import BACKEND_OPTIONS
from milepost.config.mistakes import ConfigError, nearest, quoted
from milepost.config.option import Source
from milepost.config.options import OPTIONS

LARGEST_FILE = 1024**2


def read_config(path: Path, warnings: list[str]) -> Source:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ConfigError(f"{path} is over 1 MiB, too large to be a config file")
    try:
        values = tomllib.loads(_decode(data).replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    _check_keys(values, path)
    return Source(values, lambda option: f"{path}: {option.key}", warnings, path.parent)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    # TOML starts with an ASCII character, so UTF-16 without a mark shows a zero byte at once.
    if 0 in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    return data.decode("utf-8-sig")


def _check_keys(values: dict[str, object], path: Path) -> None:
    known = [option.key for option in OPTIONS]
    for key in values:
        if key in known:
            continue
        if any(key == option.key for option in BACKEND_OPTIONS):
            raise ConfigError(f"{path}: {key} is a backend's setting; move it into a [[backend]] table")
        raise ConfigError(f"{path}: unknown key {quoted(key)}; did you mean {nearest(key, known)}?")
