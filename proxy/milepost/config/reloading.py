"""The rule that a reload never opens what was closed.

A file that an editor or a secrets manager is still writing reads as empty or cut short, and is
valid all the same. So a reload may add or change a key or a certificate, but only a restart takes
one away.
"""

from milepost.config.errors import ConfigError, quoted
from milepost.config.settings import BackendSettings, Settings


def check_reload(old: Settings, new: Settings) -> None:
    """Raise ConfigError if the new settings lack a protection that the old ones have."""
    if lost := lost_protections(old, new):
        raise ConfigError(f"they lack {', '.join(lost)}, which only a restart takes away")


def lost_protections(old: Settings, new: Settings) -> list[str]:
    """Name the keys, certificates and restrictions that the old settings have and the new lack."""
    lost = []
    if old.api_key is not None and not new.guarded:
        lost.append("api-key")
    if old.users and not new.guarded:
        lost.append("every user")
    if old.require_key and not new.guarded:
        lost.append("require-key")
    if old.user_header and not new.user_header:
        lost.append("user-header")
    if old.tenants and not new.tenants:
        lost.append("every tenant")
    if old.admin_key is not None and new.admin_key is None:
        lost.append("admin-key")
    if old.metrics_key and not (new.metrics_key or new.admin_key or new.guarded):
        lost.append("metrics-key")
    if old.tls_cert and not new.tls_cert:
        lost.append("tls-cert")
    for before in old.backends:
        for after in new.backends:
            is_same_backend = before.name == after.name or _address(before) == _address(after)
            if is_same_backend:
                name = quoted(before.name)
                lost += [
                    f"the {what} of backend {name}" for what in _lost_by_backend(before, after)
                ]
    return lost


def _lost_by_backend(old: BackendSettings, new: BackendSettings) -> list[str]:
    lost = []
    if old.key and not new.key:
        lost.append("key")
    if old.ca_file and not new.ca_file:
        lost.append("ca-file")
    if old.tenants and not new.tenants:
        lost.append("tenants")
    if "https://" in old.url and "https://" not in new.url:
        lost.append("https")
    return lost


def _address(backend: BackendSettings) -> str:
    """Return a backend's URL without its scheme."""
    _, _, address = backend.url.partition("://")
    return address
