"""The list of backends, each a plain URL or a `[[backend]]` table."""

import ssl
from pathlib import Path

from milepost.config import BackendSettings
from milepost.config.backend_options import BACKEND_OPTIONS
from milepost.config.backend_url import default_name
from milepost.config.mistakes import ConfigError, nearest, quoted
from milepost.config.option import Source
from milepost.config.options import BACKEND, OPTIONS


def read_backends(source: Source) -> tuple[BackendSettings, ...]:
    backends = tuple(_read_backend(item, number, source) for number, item in enumerate(source.items(BACKEND), 1))
    urls, names = [backend.url for backend in backends], [backend.name for backend in backends]
    if url := _repeated(urls):
        raise ConfigError(f"{source.where(BACKEND)}: {url} is listed twice")
    if name := _repeated(names):
        raise ConfigError(
            f"{source.where(BACKEND)}: two backends are named {quoted(name)}; "
            "give each its own `name` in a [[backend]] table"
        )
    return backends


def backend_from(table: dict[str, object]) -> BackendSettings:
    """One table that came from somewhere other than the config file."""
    return _read_backend(table, 0, Source({}, lambda _: "backend", []))


def _read_backend(item: object, number: int, source: Source) -> BackendSettings:
    where = source.where(BACKEND)
    if isinstance(item, dict):
        where = f"{where} {number}" if number else where
        _check_keys(item, where)
        table = Source(item, lambda option: f"{where}: {option.key}", source.warnings, source.folder)
    else:
        table = Source({"url": item}, lambda _: where, source.warnings)
    fields = {option.field: table.read(option) for option in BACKEND_OPTIONS if option.key in table.values}
    fields.setdefault("name", default_name(fields["url"]))
    backend = BackendSettings(**fields)
    if backend.ca_file:
        _check_certificates(backend.ca_file, f"{where}: ca-file")
    return backend


def _check_keys(table: dict[str, object], where: str) -> None:
    known = [option.key for option in BACKEND_OPTIONS]
    for key in table:
        if key in known:
            continue
        if key == "api-key":
            raise ConfigError(
                f"{where}: unknown key 'api-key'; a backend's own is `key`, and Milepost's goes above the first table"
            )
        if any(key == option.key for option in OPTIONS):
            # TOML puts every line after a table's header into that table.
            raise ConfigError(f"{where}: {key} is not a backend's setting; move it above the first [[backend]]")
        raise ConfigError(f"{where}: unknown key {quoted(key)}; did you mean {nearest(key, known)}?")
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
    return next((value for value in values if values.count(value) > 1), None)
