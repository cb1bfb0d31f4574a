"""Decide who may use the admin API."""

from collections.abc import Mapping

from milepost.config import Settings
from milepost.config.settings import is_loopback
from milepost.core.errors import ProxyError
from milepost.gateway.http.access import has_key, host_name, is_same_origin

# How the names of the headers start that proxies, tunnels and balancers add.
FORWARDING_PREFIXES = (
    "forwarded",
    "via",
    "x-forwarded",
    "x-real-ip",
    "x-client-ip",
    "x-original-",
    "true-client-ip",
    "cdn-loop",
    "cf-",
    "x-envoy-",
    "x-amzn-trace-id",
    "tailscale-",
    "ngrok-",
    "fly-",
)


def check_access(
    headers: Mapping[str, str], settings: Settings, version: tuple[int, int] = (1, 1)
) -> None:
    """Raise ProxyError unless a caller may use the admin API. `version` is that of its HTTP.

    The caller needs the admin key. Where none is set, it must be on this machine.
    """
    if settings.admin_key is None:
        _require_local_caller(headers, settings, version)
        _require_checked_engine(settings)
    if "Origin" in headers and not is_same_origin(headers):
        raise ProxyError(403, "foreign_origin", "The admin API takes no calls from other origins.")
    if settings.admin_key is not None and not has_key(headers, settings.admin_key):
        message = (
            "This needs Milepost's admin key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
        raise ProxyError(401, "invalid_admin_key", message, {"WWW-Authenticate": "Bearer"})


def _require_local_caller(
    headers: Mapping[str, str], settings: Settings, version: tuple[int, int]
) -> None:
    """Refuse a caller that may not be on this machine.

    Listening on loopback is not enough. A proxy on the same host reaches that port too, and so
    does any web page, through DNS rebinding.
    """
    if not is_loopback(settings.host):
        message = "Milepost is not bound to loopback, so this needs --admin-key."
        raise ProxyError(403, "admin_key_needed", message)
    if not is_loopback(host_name(headers.get("Host", ""))):
        message = "Without --admin-key, the admin API answers only as localhost."
        raise ProxyError(403, "foreign_host", message)
    if _is_forwarded(headers, version):
        message = "This request came through a proxy, so it needs --admin-key."
        raise ProxyError(403, "admin_key_needed", message)


def _require_checked_engine(settings: Settings) -> None:
    """Refuse every caller until the engine of `milepost run` is checked, as it may want a key."""
    if any(backend.link and not backend.link.is_open for backend in settings.backends):
        message = (
            "The engine is starting. "
            "The admin API opens once Milepost has seen that it wants no key."
        )
        raise ProxyError(503, "engine_starting", message, {"Retry-After": "1", "Refresh": "2"})


def _is_forwarded(headers: Mapping[str, str], version: tuple[int, int]) -> bool:
    """Tell whether a request shows any sign of having come through a proxy."""
    if version < (1, 1):  # a bare `proxy_pass` in nginx may add no header, and speak HTTP/1.0
        return True
    origin_host = host_name(headers.get("Origin", "").partition("://")[2])
    has_remote_origin = bool(origin_host) and not is_loopback(origin_host)
    if has_remote_origin and is_same_origin(headers):  # so Host was rewritten on the way
        return True
    return any(name.lower().startswith(FORWARDING_PREFIXES) for name in headers)
