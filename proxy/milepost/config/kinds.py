"""The kinds of value that a setting can take.

Each reads text, from a flag or a variable, as well as the matching TOML type.
A `ValueError` says what was expected; the caller adds where the value came from.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.config.errors import nearest, quoted
from milepost.core.retention import POLICIES

BYTES = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
BYTES["b"] = 1
SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True, slots=True)
class Kind:
    metavar: str
    read: Callable[[object], Any]
    show: Callable[[Any], str] = str  # how --help prints a default


def expected(what: str, raw: object) -> ValueError:
    return ValueError(f"expected {what}, not {quoted(raw)}")


def read_text(raw: object) -> str:
    if not isinstance(raw, str) or not raw.strip() or not raw.strip().isprintable():
        raise expected("text", raw)
    return raw.strip()


def text(metavar: str) -> Kind:
    return Kind(metavar, read_text)


def integer(least: int | None = None, most: int | None = None) -> Kind:
    bounds = "" if least is None else f" of at least {least}" if most is None else f" from {least} to {most}"

    def read(raw: object) -> int:
        try:
            value = int(str(raw))
        except ValueError:
            raise expected(f"a whole number{bounds}", raw) from None
        if (least is not None and value < least) or (most is not None and value > most):
            raise expected(f"a whole number{bounds}", raw)
        return value

    return Kind("N", read)


def quantity(metavar: str, what: str, units: dict[str, Any], allowed: Callable[[float], bool]) -> Kind:
    """Take a number that may be followed by one of `units`."""

    def read(raw: object) -> float:
        match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-z]*)", str(raw).strip().lower())
        value = float(match[1]) * units[match[2]] if match and match[2] in units else math.nan
        if not math.isfinite(value) or not allowed(value):
            raise expected(what, raw)
        return value

    return Kind(metavar, read, "{:g}".format)


def choice(choices: Collection[str]) -> Kind:
    """Take one of some words. The collection may grow later, as when a policy is added."""

    def read(raw: object) -> str:
        word = str(raw).strip().lower()
        if word not in choices:
            listed = ", ".join(choices)
            raise ValueError(f"{quoted(raw)} is not one of {listed}; did you mean {nearest(word, choices)}?")
        return word

    return Kind("|".join(choices), read)


def read_boolean(raw: object) -> bool:
    try:
        return TRUTH[str(raw).strip().lower()]
    except KeyError:
        raise expected("true or false", raw) from None


def read_secret(raw: object) -> str:
    if not isinstance(raw, str) or not re.fullmatch(r"[!-~]+", raw.strip()):
        raise ValueError("expected a key in ASCII text, not empty and without spaces")
    return raw.strip()


def read_header_value(raw: object) -> str:
    if not isinstance(raw, str) or not re.fullmatch(r"[ -~]{1,128}", raw.strip()):
        raise expected("up to 128 printable ASCII characters, since it is sent as a header", raw)
    return raw.strip()


def read_path(raw: object) -> Path:
    try:
        return Path(read_text(raw)).expanduser()
    except RuntimeError:
        raise expected("a path whose ~ names a known user", raw) from None


def read_route(raw: object) -> str:
    route = read_text(raw)
    if not route.startswith("/"):
        raise expected("a path that starts with /, such as /slots", raw)
    return route


def read_origin(raw: object) -> str:
    """Read an origin, and write it as a browser would: in lower case, with no slash and no default port."""
    origin = read_text(raw).lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:*\[\]-]+", origin, re.ASCII):
        raise expected("an origin such as https://chat.example.com, without a path", raw)
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def read_host_name(raw: object) -> str:
    name = read_text(raw).lower().removesuffix(".")
    if not re.fullmatch(r"[\w.*-]+", name, re.ASCII):
        raise expected("a name such as llm.example.com, without a scheme or a port", raw)
    return name


def read_redis_prefix(raw: object) -> str:
    prefix = read_text(raw)
    if "{" in prefix or "}" in prefix:  # it becomes the keys' hash tag
        raise expected("a name without braces", raw)
    return prefix


def read_size(raw: object) -> int:
    size: float = quantity("SIZE", "a size such as 64MiB or 20GB", BYTES, lambda size: size >= 1).read(raw)
    return round(size)


def show_size(size: int) -> str:
    unit = next((unit for unit in ("TiB", "GiB", "MiB", "KiB") if size % BYTES[unit.lower()] == 0), "")
    return f"{size // BYTES[unit.lower()]}{unit}"


BOOLEAN = Kind("BOOL", read_boolean, lambda on: "true" if on else "false")
DIRECTORY = Kind("DIR", read_path)
FILE = Kind("FILE", read_path)
INPUT_FILE = Kind("FILE", read_path)  # it may be a pipe, which is then read once
HOST_NAME = Kind("NAME", read_host_name)
ORIGIN = Kind("ORIGIN", read_origin)
ROUTE = Kind("PATH", read_route)
SECRET = Kind("KEY", read_secret)
SIZE = Kind("SIZE", read_size, show_size)
POLICY = choice(POLICIES)
FRACTION = quantity("FRACTION", "a number from 0 to 1", {"": 1}, lambda share: share <= 1)
RATE = quantity("RATE", "a number above 0", {"": 1}, lambda rate: rate > 0)
SECONDS = quantity("SECONDS", "a time above 0, such as 3, 500ms or 30m", SECONDS_IN, lambda seconds: seconds > 0)
SECONDS_OR_ZERO = quantity("SECONDS", "0, or a time such as 3, 500ms or 30m", SECONDS_IN, lambda _: True)
