"""Who may use the admin API."""

from collections.abc import Mapping
from ipaddress import ip_address

from yarl import URL

from milepost.config import Settings
from milepost.gateway.headers import has_key
from milepost.gateway.refusal import Refusal


def check_access(headers: Mapping[str, str], settings: Settings) -> None:
    """Without a key, any page that the operator visits could reach a loopback port, directly or by DNS rebinding."""
    host = headers.get("Host", "")
    if settings.admin_key is None:
        if not is_loopback(settings.host):
            raise Refusal(403, "admin_key_needed", "Milepost is not bound to loopback, so this needs --admin-key.")
        if not is_loopback(_parsed(f"http://{host}").host or ""):
            raise Refusal(403, "foreign_host", "Without --admin-key, the admin API answers only as localhost.")
    if _is_foreign(headers, host):
        raise Refusal(403, "foreign_origin", "The admin API takes no calls from other origins.")
    if settings.admin_key is not None and not has_key(headers, settings.admin_key):
        message = "This needs Milepost's admin key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise Refusal(401, "invalid_admin_key", message, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _is_foreign(headers: Mapping[str, str], host: str) -> bool:
    # Only a browser sets the second, and it stays right behind a proxy that rewrites Host.
    if "Origin" not in headers or headers.get("Sec-Fetch-Site") == "same-origin":
        return False
    origin = _parsed(headers["Origin"])
    own = _parsed(f"{origin.scheme}://{host}")
    return not origin.host or (origin.host, origin.port) != (own.host, own.port)


def _parsed(url: str) -> URL:
    try:
        parsed = URL(url)
        return parsed if parsed.host and parsed.port else URL()
    except ValueError:
        return URL()
