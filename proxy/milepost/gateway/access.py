"""Decide who may use Milepost, and as which tenant.

Where clients need no key, that is a question of web pages. Any page that a user opens can send requests to a port on
that user's machine or network. It names itself in `Origin`. With DNS rebinding it needs none, but then its own domain
is in `Host`. A backend cannot refuse either, since Milepost gives it a new `Host` and the backend's own key.
"""

import hmac
import re
import socket
from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from milepost.config import Settings, Tenant
from milepost.config.settings import is_loopback
from milepost.core.errors import ProxyError, quoted

# Nobody can register a name under these in the public DNS.
PRIVATE_DOMAINS = (".localhost", ".local", ".localdomain", ".internal", ".lan", ".home", ".home.arpa", ".svc")
# Desktop applications send these, and no web page can.
APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)(?:%[\w.-]+)?\]|(?P<name>[\w.-]+))(?::\d*)?", re.ASCII)
MACHINE_NAME = socket.gethostname().lower()


def authorise(headers: Mapping[str, str], settings: Settings) -> Tenant | None:
    """Give the caller's tenant, or None for --api-key. Every key is compared, so the time taken tells nothing."""
    tenants = [tenant for tenant in settings.tenants if has_key(headers, tenant.key)]
    if settings.api_key is not None and has_key(headers, settings.api_key):
        return None
    if tenants:
        return tenants[0]
    message = "Milepost needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise ProxyError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


def has_any_key(headers: Mapping[str, str], settings: Settings) -> bool:
    keys = [settings.api_key, settings.admin_key, *(tenant.key for tenant in settings.tenants)]
    matches = [has_key(headers, key) for key in keys if key]
    return any(matches)


def has_key(headers: Mapping[str, str], key: str) -> bool:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    matches = [hmac.compare_digest(each.encode(errors="surrogateescape"), key.encode()) for each in offered]
    return any(matches)


def check_site(headers: Mapping[str, str], settings: Settings, *, page: bool) -> None:
    """Refuse what a foreign page has sent. `page` says that the path is a web UI's, to which any site may link."""
    check_host(headers, settings)
    check_origin(headers, settings)
    if "Origin" in headers or headers.get("Sec-Fetch-Site") not in ("cross-site", "same-site"):
        return
    mode = headers.get("Sec-Fetch-Mode")
    if mode == "no-cors" or (mode == "navigate" and not page):  # an image, a script or a form, which name no origin
        raise ProxyError(403, "foreign_origin", "Without --api-key, Milepost takes no requests that other sites embed.")


def check_host(headers: Mapping[str, str], settings: Settings) -> None:
    if not is_own_host(headers, settings):
        message = f"Milepost does not answer as {quoted(headers['Host'])} without a key. Add it with --allow-host."
        raise ProxyError(403, "foreign_host", message)


def check_origin(headers: Mapping[str, str], settings: Settings) -> None:
    if not is_allowed_origin(headers, settings):
        message = f"Milepost takes no calls from {quoted(headers['Origin'])} without a key. Add it with --allow-origin."
        raise ProxyError(403, "foreign_origin", message)


def is_own_host(headers: Mapping[str, str], settings: Settings) -> bool:
    """Say whether `Host` is an address, or a name that no stranger can point at Milepost."""
    if not headers.get("Host"):  # a browser always sends one
        return True
    return _is_own_name(headers["Host"], settings.host, settings.allowed_hosts)


@lru_cache(maxsize=64)
def _is_own_name(authority: str, listening_on: str, allowed: tuple[str, ...]) -> bool:
    name = host_name(authority)
    if not name:
        return False
    if _is_address(name) or "." not in name or name.endswith(PRIVATE_DOMAINS):
        return True
    return name in (MACHINE_NAME, listening_on.lower()) or _matches(name, allowed)


def is_allowed_origin(headers: Mapping[str, str], settings: Settings) -> bool:
    if "Origin" not in headers or is_same_origin(headers):
        return True
    origin = headers["Origin"].lower()
    scheme, _, authority = origin.partition("://")
    name = host_name(authority)
    if scheme in ("http", "https") and (is_loopback(name) or name.endswith(".localhost")):
        return True
    return scheme in APP_SCHEMES or _matches(origin, settings.allowed_origins)


def is_same_origin(headers: Mapping[str, str]) -> bool:
    """Say whether the page in `Origin` came from the address that it is calling."""
    # Only a browser sets this header, and it stays right behind a proxy that rewrites Host.
    if headers.get("Sec-Fetch-Site") == "same-origin":
        return True
    try:
        origin = urlsplit(headers.get("Origin", ""))
        own = urlsplit(f"//{headers.get('Host', '')}")
        usual = 443 if origin.scheme == "https" else 80
        return bool(origin.hostname) and (origin.hostname, origin.port or usual) == (own.hostname, own.port or usual)
    except ValueError:
        return False


def cors_headers(headers: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return the headers that let a page read one of Milepost's own answers, if that page may use Milepost."""
    if "Origin" not in headers:
        return {}
    if not settings.guarded and not (is_own_host(headers, settings) and is_allowed_origin(headers, settings)):
        return {}
    return {
        "Access-Control-Allow-Origin": "*",
        "Access-Control-Expose-Headers": "retry-after, x-request-id",
        "Vary": "Origin",
    }


def host_name(authority: str) -> str:
    """Return the name or address in `HOST[:PORT]`, or nothing if that is malformed."""
    found = HOST.fullmatch(authority.lower())
    return (found["address"] or found["name"]).removesuffix(".") if found else ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _matches(text: str, patterns: Iterable[str]) -> bool:
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), text) for pattern in patterns)
