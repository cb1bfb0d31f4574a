"""The kinds of value that a setting can take.

Each reads text, from a flag or a variable, as well as the matching TOML type.
A `ValueError` says what was expected; the caller adds where the value came from.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.config.errors import nearest, quoted
from milepost.core.retention import POLICIES

# What each unit stands for, in lower case. Only kB, MB, GB and TB are powers of 1,000.
BYTES_IN = {
    "": 1,
    "b": 1,
    **dict.fromkeys(("k", "ki", "kib"), 1024),
    **dict.fromkeys(("m", "mi", "mib"), 1024**2),
    **dict.fromkeys(("g", "gi", "gib"), 1024**3),
    **dict.fromkeys(("t", "ti", "tib"), 1024**4),
    "kb": 1000,
    "mb": 1000**2,
    "gb": 1000**3,
    "tb": 1000**4,
}
SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
NO_UNIT = {"": 1}
TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}

_QUANTITY = re.compile(r"(?P<number>\d*\.?\d+(?:e[-+]?\d+)?)\s*(?P<unit>[a-z]*)")


@dataclass(frozen=True, slots=True)
class Kind:
    """How one kind of value is read and shown."""

    metavar: str  # what stands for the value in --help
    read: Callable[[object], Any]  # raises ValueError
    show: Callable[[Any], str] = str  # how --help prints a default


def expected(what: str, raw: object) -> ValueError:
    """Return the error for a value that is not `what` it should be."""
    return ValueError(f"expected {what}, not {quoted(raw)}")


def read_text(raw: object) -> str:
    """Read printable text that is not empty, and strip the spaces around it."""
    if not isinstance(raw, str):
        raise expected("text", raw)
    stripped = raw.strip()
    if not stripped or not stripped.isprintable():
        raise expected("text", raw)
    return stripped


def text(metavar: str) -> Kind:
    """Return the kind that takes any printable text."""
    return Kind(metavar, read_text)


def integer(least: int | None = None, most: int | None = None) -> Kind:
    """Return the kind that takes a whole number, within whichever bounds are given."""
    if least is None:
        what = "a whole number"
    elif most is None:
        what = f"a whole number of at least {least}"
    else:
        what = f"a whole number from {least} to {most}"

    def read(raw: object) -> int:
        try:
            value = int(str(raw))
        except ValueError:
            raise expected(what, raw) from None
        too_low = least is not None and value < least
        too_high = most is not None and value > most
        if too_low or too_high:
            raise expected(what, raw)
        return value

    return Kind("N", read)


def quantity(
    metavar: str, what: str, units: Mapping[str, float], allowed: Callable[[float], bool]
) -> Kind:
    """Return the kind that takes a number with no sign, which one of `units` may follow."""

    def read(raw: object) -> float:
        match = _QUANTITY.fullmatch(str(raw).strip().lower())
        if match is None or match["unit"] not in units:
            raise expected(what, raw)
        value = float(match["number"]) * units[match["unit"]]
        if not math.isfinite(value) or not allowed(value):
            raise expected(what, raw)
        return value

    return Kind(metavar, read, "{:g}".format)


def choice(choices: Collection[str]) -> Kind:
    """Return the kind that takes one of some words.

    The collection may grow later, as when a policy is added.
    """

    def read(raw: object) -> str:
        word = str(raw).strip().lower()
        if word not in choices:
            listed = ", ".join(choices)
            guess = nearest(word, choices)
            raise ValueError(f"{quoted(raw)} is not one of {listed}; did you mean {guess}?")
        return word

    return Kind("|".join(choices), read)


def read_boolean(raw: object) -> bool:
    """Read true or false, in any of the spellings in `TRUTH`."""
    try:
        return TRUTH[str(raw).strip().lower()]
    except KeyError:
        raise expected("true or false", raw) from None


def show_boolean(value: bool) -> str:
    """Write a boolean as TOML does."""
    if value:
        return "true"
    return "false"


def read_secret(raw: object) -> str:
    """Read a key. The error never quotes it."""
    if not isinstance(raw, str) or not re.fullmatch(r"[!-~]+", raw.strip()):
        raise ValueError("expected a key in ASCII text, not empty and without spaces")
    return raw.strip()


def read_header_value(raw: object) -> str:
    """Read text that can be sent as the value of an HTTP header."""
    if not isinstance(raw, str) or not re.fullmatch(r"[ -~]{1,128}", raw.strip()):
        raise expected("up to 128 printable ASCII characters, since it is sent as a header", raw)
    return raw.strip()


def read_path(raw: object) -> Path:
    """Read the path of a file or a folder, and expand a leading `~`."""
    try:
        return Path(read_text(raw)).expanduser()
    except RuntimeError:
        raise expected("a path whose ~ names a known user", raw) from None


def read_route(raw: object) -> str:
    """Read the path of an HTTP route."""
    route = read_text(raw)
    if not route.startswith("/"):
        raise expected("a path that starts with /, such as /slots", raw)
    return route


def read_origin(raw: object) -> str:
    """Read an origin, and write it as a browser would: lower case, no slash, no default port."""
    origin = read_text(raw).lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:*\[\]-]+", origin, re.ASCII):
        raise expected("an origin such as https://chat.example.com, without a path", raw)
    if origin.startswith("https:"):
        return origin.removesuffix(":443")
    return origin.removesuffix(":80")


def read_host_name(raw: object) -> str:
    """Read a host's name, which may contain `*`, in lower case and without a final dot."""
    name = read_text(raw).lower().removesuffix(".")
    if not re.fullmatch(r"[\w.*-]+", name, re.ASCII):
        raise expected("a name such as llm.example.com, without a scheme or a port", raw)
    return name


def read_redis_prefix(raw: object) -> str:
    """Read the prefix of Milepost's keys in Redis. It goes between braces, as their hash tag."""
    prefix = read_text(raw)
    if "{" in prefix or "}" in prefix:
        raise expected("a name without braces", raw)
    return prefix


def read_size(raw: object) -> int:
    """Read a size, such as 64MiB or 20GB, as a number of bytes."""
    kind = quantity("SIZE", "a size such as 64MiB or 20GB", BYTES_IN, lambda size: size >= 1)
    size: float = kind.read(raw)
    return round(size)


def show_size(size: int) -> str:
    """Write a number of bytes in the largest binary unit that divides it."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        count, rest = divmod(size, BYTES_IN[unit.lower()])
        if rest == 0:
            return f"{count}{unit}"
    return str(size)


BOOLEAN = Kind("BOOL", read_boolean, show_boolean)
DIRECTORY = Kind("DIR", read_path)
FILE = Kind("FILE", read_path)
INPUT_FILE = Kind("FILE", read_path)  # it may be a pipe, which is then read once
HOST_NAME = Kind("NAME", read_host_name)
ORIGIN = Kind("ORIGIN", read_origin)
ROUTE = Kind("PATH", read_route)
SECRET = Kind("KEY", read_secret)
SIZE = Kind("SIZE", read_size, show_size)
POLICY = choice(POLICIES)
FRACTION = quantity("FRACTION", "a number from 0 to 1", NO_UNIT, lambda share: share <= 1)
RATE = quantity("RATE", "a number above 0", NO_UNIT, lambda rate: rate > 0)
SECONDS = quantity(
    "SECONDS", "a time above 0, such as 3, 500ms or 30m", SECONDS_IN, lambda seconds: seconds > 0
)
SECONDS_OR_ZERO = quantity(
    "SECONDS", "0, or a time such as 3, 500ms or 30m", SECONDS_IN, lambda _: True
)
