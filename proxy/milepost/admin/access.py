"""Decide who may use the admin API."""

from collections.abc import Mapping

from milepost.config import Settings
from milepost.config.settings import is_loopback
from milepost.core.errors import ProxyError
from milepost.gateway.access import has_key, host_name, is_same_origin

# How the names of the headers start that proxies, tunnels and balancers add.
FORWARDING = (
    *("forwarded", "via", "x-forwarded", "x-real-ip", "x-client-ip", "x-original-", "true-client-ip", "cdn-loop"),
    *("cf-", "x-envoy-", "x-amzn-trace-id", "tailscale-", "ngrok-", "fly-"),
)


def check_access(headers: Mapping[str, str], settings: Settings, version: tuple[int, int] = (1, 1)) -> None:
    """Refuse a caller that lacks the admin key or, where there is none, one that may not be on this machine."""
    if settings.admin_key is None:
        _check_local(headers, settings, version)
        _check_engine(settings)
    if "Origin" in headers and not is_same_origin(headers):
        raise ProxyError(403, "foreign_origin", "The admin API takes no calls from other origins.")
    if settings.admin_key is not None and not has_key(headers, settings.admin_key):
        message = "This needs Milepost's admin key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ProxyError(401, "invalid_admin_key", message, {"WWW-Authenticate": "Bearer"})


def _check_local(headers: Mapping[str, str], settings: Settings, version: tuple[int, int]) -> None:
    """A loopback port is also reached by a proxy on the same host, and by any web page through DNS rebinding."""
    if not is_loopback(settings.host):
        raise ProxyError(403, "admin_key_needed", "Milepost is not bound to loopback, so this needs --admin-key.")
    if not is_loopback(host_name(headers.get("Host", ""))):
        raise ProxyError(403, "foreign_host", "Without --admin-key, the admin API answers only as localhost.")
    if _is_forwarded(headers, version):
        raise ProxyError(403, "admin_key_needed", "This request came through a proxy, so it needs --admin-key.")


def _check_engine(settings: Settings) -> None:
    """Under `milepost run`, an engine that has not been checked yet may turn out to want a key."""
    if any(backend.link and not backend.link.is_open for backend in settings.backends):
        message = "The engine is starting. The admin API opens once Milepost has seen that it wants no key."
        raise ProxyError(503, "engine_starting", message, {"Retry-After": "1", "Refresh": "2"})


def _is_forwarded(headers: Mapping[str, str], version: tuple[int, int]) -> bool:
    if version < (1, 1):  # a bare `proxy_pass` in nginx may add no header, and speak HTTP/1.0
        return True
    origin = host_name(headers.get("Origin", "").partition("://")[2])
    if origin and not is_loopback(origin) and is_same_origin(headers):  # so Host was rewritten on the way
        return True
    return any(name.lower().startswith(FORWARDING) for name in headers)
