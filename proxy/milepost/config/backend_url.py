"""A backend's URL as people type it, brought to one form."""

import ipaddress
import re
from urllib.parse import SplitResult, quote, urlsplit

from milepost.config.errors import nearest, quoted
from milepost.config.kinds import Kind, expected

DEFAULT_PORTS = {"http": 80, "https": 443}
DNS = "dns+"  # before a scheme: each address of the host is a backend
EXAMPLE = "a URL such as http://127.0.0.1:8080"


def read_url(raw: object) -> str:
    """Give the URL with a scheme, and without a default port, a trailing slash or /v1."""
    if isinstance(raw, str) and raw.strip().lower().startswith(f"{DNS}http"):
        return DNS + read_url(raw.strip()[len(DNS) :])
    parts = _split(raw)
    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError(f"{quoted(raw)} has an unknown scheme; did you mean {nearest(parts.scheme, DEFAULT_PORTS)}?")
    host, port = _host(parts, raw), _port(parts, raw)
    authority = host if port == DEFAULT_PORTS[parts.scheme] else f"{host}:{port}"
    prefix = re.sub(r"/v1(/chat/completions)?$", "", parts.path.rstrip("/")).rstrip("/")
    return f"{parts.scheme}://{authority}{quote(prefix, safe='/%:+,=')}"


def default_name(url: str) -> str:
    parts = urlsplit(url.removeprefix(DNS))
    return parts.netloc if parts.port else f"{parts.netloc}:{DEFAULT_PORTS[parts.scheme]}"


def _split(raw: object) -> SplitResult:
    if not isinstance(raw, str):
        raise expected(EXAMPLE, raw)
    url = raw.strip()
    if "@" in url:
        raise ValueError("a URL must not hold credentials; set `key` in a [[backend]] table of the config file")
    if "?" in url or "#" in url:
        raise expected("a URL with no query or fragment", raw)
    if url.isdecimal():
        raise ValueError(f"{quoted(url)} is not a URL; did you mean 127.0.0.1:{url[:5]}?")
    if not url.isprintable() or re.search(r"[ ,\\]", url) or re.match(r"https?(:/?|//)(?![/\d])", url, re.IGNORECASE):
        raise expected(EXAMPLE, raw)
    try:
        return urlsplit(url if "://" in url else f"http://{url}")
    except ValueError:
        raise expected(EXAMPLE, raw) from None


def _host(parts: SplitResult, raw: object) -> str:
    if parts.netloc.count(":") > 1 and not parts.netloc.startswith("["):
        raise expected(f"{EXAMPLE}, or http://[::1]:8080 for IPv6", raw)
    try:
        if parts.netloc.startswith("["):
            return f"[{ipaddress.IPv6Address(parts.hostname or '')}]"
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise expected(EXAMPLE, raw) from None
    if not re.fullmatch(r"[\w.-]+", host):
        raise expected(EXAMPLE, raw)
    return host


def _port(parts: SplitResult, raw: object) -> int:
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise expected("a port from 1 to 65535", raw)
    return port or DEFAULT_PORTS[parts.scheme]


URL = Kind("URL", read_url)
