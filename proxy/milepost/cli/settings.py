"""Read the settings from the flags, the environment's variables and the config file.

They rank in that order: the first source that gives a setting decides it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

from milepost.cli.config_file import read_config
from milepost.config import Settings
from milepost.config.errors import ConfigError, nearest
from milepost.config.option import Option, Source
from milepost.config.settings import BACKEND, CONFIG, OPTIONS, is_loopback
from milepost.engines.settings import read_backends


def read_settings(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    defaults: Mapping[str, object] | None = None,
) -> tuple[Settings, list[str]]:
    """Return the settings of `milepost serve`, and warnings to log once the log is configured."""
    settings, warnings, _ = read_over_defaults(flags, environ, defaults or {})
    _check_ram_dir(settings)
    return settings, warnings


def read_over_defaults(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    defaults: Mapping[str, object],
) -> tuple[Settings, list[str], Collection[str]]:
    """Return the settings, the warnings, and the names of the fields that some source gave.

    `defaults` is one more source, which ranks last. Raises ConfigError for a bad setting.
    """
    warnings: list[str] = []
    sources = _sources(flags, environ, warnings)
    sources.append(Source(defaults, lambda option: option.flag, warnings))
    fields: dict[str, Any] = {}
    for option in OPTIONS:
        giving = _sources_giving(option, sources)
        if not giving:
            continue
        if option is BACKEND:
            fields[option.field] = _read_first_backends(giving, warnings)
        else:
            fields[option.field] = giving[0].read(option)
    if not fields.get(BACKEND.field):
        raise ConfigError("no backend given; try: milepost serve --backend http://127.0.0.1:8080")
    _check_keys_differ(fields)
    _check_users_tenants(fields)

    settings = Settings(**{"state_dir": _default_state_dir(environ), **fields})
    if not settings.guarded and not is_loopback(settings.host):
        address = f"{settings.host}:{settings.port}"
        warnings.append(f"anyone who can reach {address} can use the backends; set --api-key")
    return settings, warnings, fields.keys()


def read_admin_settings(flags: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Return the settings that it takes to reach the admin API, and defaults for all the others."""
    sources = _sources(flags, environ, [])
    fields: dict[str, Any] = {
        "admin_key": None,
        "state_dir": _default_state_dir(environ),
        "tls_cert": None,
    }
    for option in OPTIONS:
        giving = _sources_giving(option, sources)
        if giving and option.field in fields:
            fields[option.field] = giving[0].read(option)
    return Settings(**fields)


def models_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder in which `milepost run` gives each model one of its own."""
    return user_folder(environ, "XDG_CACHE_HOME", "~/.cache") / "milepost" / "models"


def user_folder(environ: Mapping[str, str], variable: str, usual: str) -> Path:
    """Return the XDG base folder that a variable names, or else the `usual` one."""
    given = Path(environ.get(variable, ""))
    if given.is_absolute():  # the specification says to ignore a relative one
        return given
    return Path(expanduser(usual))  # noqa: PTH111 - Path's may raise


def _default_state_dir(environ: Mapping[str, str]) -> Path:
    return user_folder(environ, "XDG_STATE_HOME", "~/.local/state") / "milepost"


def _sources(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    warnings: list[str],
) -> list[Source]:
    """List the flags, the variables, and the config file if either of those names one."""
    sources = [Source(flags, lambda option: option.flag, warnings), _variables(environ, warnings)]
    if naming := _sources_giving(CONFIG, sources):
        sources.append(read_config(naming[0].read(CONFIG), warnings))
    return sources


def _sources_giving(option: Option, sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if option.key in source.values]


def _read_first_backends(sources: Sequence[Source], warnings: list[str]) -> object:
    """Return the backends of the first source. Warn that those of the next are not added."""
    first, *others = sources
    if others:
        replaced = others[0].where(BACKEND)
        warnings.append(f"{first.where(BACKEND)} replaces the backends of {replaced}")
    return read_backends(first)


def _check_keys_differ(fields: Mapping[str, Any]) -> None:
    """Raise ConfigError if one key would let its holder act as two different callers."""
    client_keys = [tenant.key for tenant in fields.get("tenants", ())]
    if api_key := fields.get("api_key"):
        client_keys.append(api_key)
    if len(set(client_keys)) < len(client_keys):
        rule = "each tenant needs a key of its own, which is not --api-key either"
        raise ConfigError(f"--tenant: {rule}")
    for user in fields.get("users", ()):
        if user.key in client_keys:
            rule = "each user needs a key that nobody else has"
            raise ConfigError(f"--user: a key of {user.name} is given twice; {rule}")
        client_keys.append(user.key)
    if fields.get("admin_key") in client_keys:
        raise ConfigError("--admin-key: the admin API needs a key of its own, which no client has")


def _check_users_tenants(fields: Mapping[str, Any]) -> None:
    """Raise ConfigError for a user whose tenant does not exist."""
    tenants = {tenant.name for tenant in fields.get("tenants", ())}
    for user in fields.get("users", ()):
        if user.tenant and user.tenant not in tenants:
            raise ConfigError(f"--user: no --tenant is named {user.tenant}")


def _check_ram_dir(settings: Settings) -> None:
    """Raise ConfigError if --ram-dir is given where there can be no RAM tier."""
    if settings.ram_dir is None:
        return
    folder = settings.checkpoint_dir
    if folder is None or folder.resolve() == settings.ram_dir.resolve():
        raise ConfigError("--ram-dir: it needs a --checkpoint-dir too, which is another folder")
    if settings.redis:
        raise ConfigError("--ram-dir: the RAM tier belongs to one process, so leave out --redis")


def _variables(environ: Mapping[str, str], warnings: list[str]) -> Source:
    """Return the MILEPOST_* variables as a source. Commas or lines separate a list's items."""
    known = {option.variable: option for option in (CONFIG, *OPTIONS)}
    values: dict[str, object] = {}
    for name, raw in sorted(environ.items()):
        is_ours = name.startswith("MILEPOST_") and not name.startswith("MILEPOST_TEST_")
        if not is_ours or not raw.strip():
            continue
        option = known.get(name)
        # Kubernetes gives every pod MILEPOST_SERVICE_HOST, MILEPOST_PORT=tcp://... and more
        # when a service is named milepost, so neither can be an error.
        if name == "MILEPOST_PORT" and raw.startswith("tcp://"):
            reason = "it holds a service's address, as Kubernetes sets it"
            warnings.append(f"MILEPOST_PORT is ignored: {reason}")
        elif option is None:
            suggestion = nearest(name, known)
            warnings.append(f"unknown variable {name} is ignored; did you mean {suggestion}?")
        elif option.many:
            values[option.key] = [item for item in re.split(r"[,\r\n]", raw) if item.strip()]
        else:
            values[option.key] = raw
    return Source(values, lambda option: option.variable, warnings)
