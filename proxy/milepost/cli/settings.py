"""Flags, then variables, then the config file: the first that gives a setting decides it."""

from collections.abc import Collection, Mapping
from os.path import expanduser
from pathlib import Path
from typing import Any

from milepost.cli.config_file import read_config
from milepost.config import Settings
from milepost.config.errors import ConfigError, nearest
from milepost.config.option import Source
from milepost.config.settings import BACKEND, CONFIG, OPTIONS, is_loopback
from milepost.engines.settings import read_backends


def read_settings(flags: Mapping[str, object], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Return the settings, and warnings that must wait until the settings have configured the log."""
    settings, warnings, _ = read_over_defaults(flags, environ, {})
    return settings, warnings


def read_over_defaults(
    flags: Mapping[str, object], environ: Mapping[str, str], defaults: Mapping[str, object]
) -> tuple[Settings, list[str], Collection[str]]:
    """Do as `read_settings`, with other defaults. Also return the names of the fields that some source gave."""
    warnings: list[str] = []
    sources = [*_sources(flags, environ, warnings), Source(defaults, lambda option: option.flag, warnings)]
    fields: dict[str, Any] = {}
    for option in OPTIONS:
        if giving := [source for source in sources if option.key in source.values]:
            if option is BACKEND and len(giving) > 1:
                warnings.append(f"{giving[0].where(option)} replaces the backends of {giving[1].where(option)}")
            fields[option.field] = read_backends(giving[0]) if option is BACKEND else giving[0].read(option)
    if not fields.get(BACKEND.field):
        raise ConfigError("no backend given; try: milepost serve --backend http://127.0.0.1:8080")
    tenants = fields.get("tenants", ())
    keys = [*(tenant.key for tenant in tenants), *filter(None, [fields.get("api_key")])]
    if len({*keys}) < len(keys):
        raise ConfigError("--tenant: each tenant needs a key of its own, which is not --api-key either")
    if fields.get("admin_key") in keys:
        raise ConfigError("--admin-key: the admin API needs a key of its own, which no client has")
    settings = Settings(**{"state_dir": _state_dir(environ), **fields})
    if not settings.guarded and not is_loopback(settings.host):
        warnings.append(f"anyone who can reach {settings.host}:{settings.port} can use the backends; set --api-key")
    return settings, warnings, fields.keys()


def read_admin_settings(flags: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Return the settings by which the admin API of `milepost serve` is reached, and defaults for the others."""
    sources = _sources(flags, environ, [])
    fields: dict[str, Any] = {"admin_key": None, "state_dir": _state_dir(environ), "tls_cert": None}
    for option in OPTIONS:
        giving = [source for source in sources if option.key in source.values]
        if giving and option.field in fields:
            fields[option.field] = giving[0].read(option)
    return Settings(**fields)


def _sources(flags: Mapping[str, object], environ: Mapping[str, str], warnings: list[str]) -> list[Source]:
    sources = [Source(flags, lambda option: option.flag, warnings), _variables(environ, warnings)]
    if naming := next((source for source in sources if CONFIG.key in source.values), None):
        sources.append(read_config(naming.read(CONFIG), warnings))
    return sources


def user_folder(environ: Mapping[str, str], variable: str, usual: str) -> Path:
    """Return one of the XDG base folders."""
    given = Path(environ.get(variable, ""))  # the specification says to ignore a relative one
    return given if given.is_absolute() else Path(expanduser(usual))  # noqa: PTH111 - Path's may raise


def _state_dir(environ: Mapping[str, str]) -> Path:
    return user_folder(environ, "XDG_STATE_HOME", "~/.local/state") / "milepost"


def _variables(environ: Mapping[str, str], warnings: list[str]) -> Source:
    known = {option.variable: option for option in (CONFIG, *OPTIONS)}
    values: dict[str, object] = {}
    for name, raw in sorted(environ.items()):
        if not name.startswith("MILEPOST_") or name.startswith("MILEPOST_TEST_") or not raw.strip():
            continue
        # Kubernetes gives every pod MILEPOST_SERVICE_HOST, MILEPOST_PORT=tcp://... and more
        # when a service is named milepost, so neither can be an error.
        if name == "MILEPOST_PORT" and raw.startswith("tcp://"):
            warnings.append("MILEPOST_PORT is ignored: it holds a service's address, as Kubernetes sets it")
        elif (option := known.get(name)) is None:
            warnings.append(f"unknown variable {name} is ignored; did you mean {nearest(name, known)}?")
        else:
            values[option.key] = [item for item in raw.split(",") if item.strip()] if option.many else raw
    return Source(values, lambda option: option.variable, warnings)
