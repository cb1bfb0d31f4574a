"""Read the list of backends. Each is a URL, or a `[[backend]]` table with the engines' keys."""

import ssl
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.config import BackendSettings
from milepost.config.backend_url import DNS, default_name
from milepost.config.errors import ConfigError, nearest, quoted
from milepost.config.kinds import choice
from milepost.config.option import Option, Source, options_of
from milepost.config.settings import BACKEND, OPTIONS
from milepost.engines import ENGINES


def backend_options() -> dict[str, Option]:
    """Return the options of a `[[backend]]` table, by key.

    Those of all engines are allowed, since the kind of server may not be known yet.
    """
    option_types = [engine.options_type for engine in ENGINES]
    options = {option.key: option for option in options_of(BackendSettings, *option_types)}
    engine_names = [engine.name for engine in ENGINES]
    options["engine"] = replace(options["engine"], kind=choice(["auto", *engine_names]))
    return options


def read_backends(source: Source) -> tuple[BackendSettings, ...]:
    """Return the backends that the settings list. Raises ConfigError, as for one listed twice."""
    numbered = enumerate(source.items(BACKEND), 1)
    backends = tuple(_read_backend(item, number, source) for number, item in numbered)
    if url := _repeated([backend.url for backend in backends]):
        raise ConfigError(f"{source.where(BACKEND)}: {url} is listed twice")
    if name := _repeated([backend.name for backend in backends]):
        raise ConfigError(
            f"{source.where(BACKEND)}: two backends are named {quoted(name)}; "
            "give each its own `name` in a [[backend]] table"
        )
    return backends


def backend_from(table: dict[str, object]) -> BackendSettings:
    """Read one table that came from somewhere other than the config file."""
    backend = _read_backend(table, 0, Source({}, lambda _: "backend", []))
    if backend.url.startswith(DNS):
        raise ConfigError(f"backend: a {DNS} URL can be given only in the settings")
    return backend


def _read_backend(item: object, number: int, source: Source) -> BackendSettings:
    """Read one URL or table. Errors name a table by its `number` in the list, unless that is 0."""
    where = source.where(BACKEND)
    if isinstance(item, dict):
        if number:
            where = f"{where} {number}"
        _check_keys(item, where)
        table = Source(
            item,
            lambda option: f"{where}: {option.key}",
            source.warnings,
            source.folder,
        )
    else:
        table = Source({"url": item}, lambda _: where, source.warnings)
    present = [option for key, option in backend_options().items() if key in table.values]
    given = {option.field: table.read(option) for option in present}
    given.setdefault("name", default_name(given["url"]))
    backend = backend_settings(**given)
    if backend.ca_file:
        _check_certificates(backend.ca_file, f"{where}: ca-file")
    return backend


def backend_settings(**given: Any) -> BackendSettings:
    """Return the settings with these values. The engines' own go into `options`."""
    shared = {}
    for option in options_of(BackendSettings):
        if option.field in given:
            shared[option.field] = given.pop(option.field)
    return BackendSettings(**shared, options=given)


def _check_keys(table: dict[str, object], where: str) -> None:
    """Raise ConfigError, with the likely fix, if a table has an unknown key or no URL."""
    known = backend_options()
    for key in table:
        if key in known:
            continue
        if key == "api-key":
            fix = "a backend's own is `key`, and Milepost's goes above the first table"
            raise ConfigError(f"{where}: unknown key 'api-key'; {fix}")
        if any(key == option.key for option in OPTIONS):
            # TOML puts every line after a table's header into that table.
            fix = "move it above the first [[backend]]"
            raise ConfigError(f"{where}: {key} is not a backend's setting; {fix}")
        suggestion = nearest(key, known)
        raise ConfigError(f"{where}: unknown key {quoted(key)}; did you mean {suggestion}?")
    if "url" not in table:
        raise ConfigError(f"{where}: url is missing")


def _check_certificates(path: Path, where: str) -> None:
    try:
        ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise ConfigError(f"{where}: {path} holds no PEM certificate") from None
    except OSError as error:
        raise ConfigError(f"{where}: cannot read {path}: {error.strerror}") from None


def _repeated(values: list[str]) -> str | None:
    """Return the first value that occurs twice, or None."""
    return next((value for value in values if values.count(value) > 1), None)
