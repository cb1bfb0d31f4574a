"""Decide who may use Milepost. `gateway/callers.py` says whose a key is.

Where clients need no key, that is a question of web pages. Any page that a user opens can send
requests to a port on that user's machine or network. It names itself in `Origin`. With DNS
rebinding it needs none, but then its own domain is in `Host`. A backend cannot refuse either, since
Milepost gives it a new `Host` and the backend's own key.
"""

import hmac
import re
import socket
from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from milepost.config import Settings
from milepost.config.settings import is_loopback
from milepost.core.errors import ProxyError, quoted

# Nobody can register a name under these in the public DNS.
PRIVATE_DOMAINS = (
    ".localhost",
    ".local",
    ".localdomain",
    ".internal",
    ".lan",
    ".home",
    ".home.arpa",
    ".svc",
)
# Desktop applications send these, and no web page can.
APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
HOST = re.compile(
    r"(?:\[(?P<address>[0-9a-f:.]+)(?:%[\w.-]+)?\]"  # an IPv6 address, perhaps with a zone
    r"|(?P<name>[\w.-]+))"  # or a name, or an IPv4 address
    r"(?::\d*)?",  # and perhaps a port
    re.ASCII,
)
MACHINE_NAME = socket.gethostname().lower()


# Keys. Every key is always compared, so the time taken tells nothing.


def has_any_key(headers: Mapping[str, str], settings: Settings) -> bool:
    """Tell whether a caller shows a key of the settings, other than a user's."""
    keys = [settings.api_key, settings.admin_key, settings.metrics_key]
    keys += [tenant.key for tenant in settings.tenants]
    matches = [has_key(headers, key) for key in keys if key]
    return any(matches)


def has_key(headers: Mapping[str, str], key: str) -> bool:
    """Tell whether a caller shows a key."""
    matches = [
        hmac.compare_digest(offered.encode(errors="surrogateescape"), key.encode())
        for offered in offered_keys(headers)
    ]
    return any(matches)


def offered_keys(headers: Mapping[str, str]) -> tuple[str, str]:
    """Return a caller's bearer token and its `x-api-key`. Either may be empty."""
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    bearer = ""
    if scheme.lower() == "bearer":
        bearer = token.strip()
    return bearer, headers.get("x-api-key", "")


# Web pages


def check_site(headers: Mapping[str, str], settings: Settings, *, page: bool) -> None:
    """Refuse what a foreign page has sent.

    `page` says that the path is a web UI's, to which any site may link.
    """
    check_host(headers, settings)
    check_origin(headers, settings)
    if "Origin" in headers or headers.get("Sec-Fetch-Site") not in ("cross-site", "same-site"):
        return
    # Another site's image, script or form names no origin.
    mode = headers.get("Sec-Fetch-Mode")
    is_embedded = mode == "no-cors"
    navigates_to_api = mode == "navigate" and not page
    if is_embedded or navigates_to_api:
        message = "Without --api-key, Milepost takes no requests that other sites embed."
        raise ProxyError(403, "foreign_origin", message)


def check_host(headers: Mapping[str, str], settings: Settings) -> None:
    """Refuse a request whose `Host` may be a stranger's domain, rebound to this machine."""
    if not is_own_host(headers, settings):
        host = quoted(headers["Host"])
        message = f"Milepost does not answer as {host} without a key. Add it with --allow-host."
        raise ProxyError(403, "foreign_host", message)


def check_origin(headers: Mapping[str, str], settings: Settings) -> None:
    """Refuse a request from a page whose `Origin` is not allowed."""
    if not is_allowed_origin(headers, settings):
        origin = quoted(headers["Origin"])
        message = (
            f"Milepost takes no calls from {origin} without a key. Add it with --allow-origin."
        )
        raise ProxyError(403, "foreign_origin", message)


def is_own_host(headers: Mapping[str, str], settings: Settings) -> bool:
    """Tell whether `Host` is an address, or a name that no stranger can point at Milepost."""
    if not headers.get("Host"):  # a browser always sends one
        return True
    return _is_own_name(headers["Host"], settings.host, settings.allowed_hosts)


@lru_cache(maxsize=64)
def _is_own_name(authority: str, listening_on: str, allowed: tuple[str, ...]) -> bool:
    name = host_name(authority)
    if not name:
        return False
    is_private = "." not in name or name.endswith(PRIVATE_DOMAINS)
    if is_private or _is_address(name):
        return True
    return name in (MACHINE_NAME, listening_on.lower()) or _matches(name, allowed)


def is_allowed_origin(headers: Mapping[str, str], settings: Settings) -> bool:
    """Tell whether a request is from no page, a local page or app, or one of --allow-origin."""
    if "Origin" not in headers or is_same_origin(headers):
        return True
    origin = headers["Origin"].lower()
    scheme, _, authority = origin.partition("://")
    if scheme in ("http", "https"):
        name = host_name(authority)
        if is_loopback(name) or name.endswith(".localhost"):
            return True
    return scheme in APP_SCHEMES or _matches(origin, settings.allowed_origins)


def is_same_origin(headers: Mapping[str, str]) -> bool:
    """Tell whether the page in `Origin` came from the address that it is calling."""
    # Only a browser sets this header, and it stays right behind a proxy that rewrites Host.
    if headers.get("Sec-Fetch-Site") == "same-origin":
        return True
    try:
        origin = urlsplit(headers.get("Origin", ""))
        own = urlsplit(f"//{headers.get('Host', '')}")
        if not origin.hostname or origin.hostname != own.hostname:
            return False
        default_port = 443 if origin.scheme == "https" else 80
        return (origin.port or default_port) == (own.port or default_port)
    except ValueError:
        return False


def cors_headers(headers: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return the headers that let a page read Milepost's own answer, if it may use Milepost."""
    if "Origin" not in headers:
        return {}
    if not settings.guarded:
        is_allowed = is_own_host(headers, settings) and is_allowed_origin(headers, settings)
        if not is_allowed:
            return {}
    return {
        "Access-Control-Allow-Origin": "*",
        "Access-Control-Expose-Headers": "retry-after, x-request-id",
        "Vary": "Origin",
    }


def host_name(authority: str) -> str:
    """Return the name or address in `HOST[:PORT]`, or an empty string if that is malformed."""
    found = HOST.fullmatch(authority.lower())
    if not found:
        return ""
    name: str = found["address"] or found["name"]
    return name.removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _matches(text: str, patterns: Iterable[str]) -> bool:
    """Tell whether a text matches one of the patterns, in which `*` stands for anything."""
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), text) for pattern in patterns)
