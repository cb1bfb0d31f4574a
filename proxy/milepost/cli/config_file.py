"""Read the TOML config file, in any encoding and with any line ends that editors save."""

import io
import tomllib
from pathlib import Path

import webencodings

from milepost.config.errors import ConfigError, nearest, quoted
from milepost.config.option import Source
from milepost.config.pipes import rereadable
from milepost.config.settings import OPTIONS
from milepost.engines.settings import backend_options

MAX_FILE_BYTES = 1024**2


def read_config(path: Path, warnings: list[str]) -> Source:
    """Return a config file as a source of settings. Raises ConfigError for a bad file or key."""
    readable = rereadable(path)
    values = _parse(_read_bytes(readable, path), path)
    _check_keys(values, path)
    folder = path.parent
    if readable != path:  # a pipe lies in no folder that its relative paths could mean
        folder = Path()
    return Source(values, lambda option: f"{path}: {option.key}", warnings, folder)


def _read_bytes(readable: Path, path: Path) -> bytes:
    """Return the contents of `readable`. Errors name the `path` that the user gave."""
    try:
        with readable.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large to be a config file")
    return data


def _parse(data: bytes, path: Path) -> dict[str, object]:
    """Return the values in TOML that is UTF-8, or in whatever its byte order mark names."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        with_unix_line_ends = io.StringIO(text, newline=None).read()
        return tomllib.loads(with_unix_line_ends)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not UTF-8, nor UTF-16 with a byte order mark"
        raise ConfigError(f"{path}: {problem}; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if b"\0" in data[:2]:
            cause = "it has zero bytes, like UTF-16 with no byte order mark; save it as UTF-8"
        raise ConfigError(f"{path} is not valid TOML: {cause}") from None


def _check_keys(values: dict[str, object], path: Path) -> None:
    """Raise ConfigError, with a suggestion, for the first key that is not a setting."""
    known = [option.key for option in OPTIONS]
    for key in values:
        if key in known:
            continue
        if key in backend_options():
            remedy = "move it into a [[backend]] table"
            raise ConfigError(f"{path}: {key} is a backend's setting; {remedy}")
        raise ConfigError(f"{path}: unknown key {quoted(key)}; did you mean {nearest(key, known)}?")
