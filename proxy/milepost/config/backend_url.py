"""Read a backend's URL as people type it, and bring it to one form."""

import ipaddress
import re
from urllib.parse import SplitResult, quote, urlsplit

from milepost.config.errors import nearest, quoted
from milepost.config.kinds import Kind, expected

DEFAULT_PORTS = {"http": 80, "https": 443}
DNS = "dns+"  # before a scheme: each address of the host is a backend
EXAMPLE = "a URL such as http://127.0.0.1:8080"

_API_SUFFIX = re.compile(r"/v1(/chat/completions)?$")
_STRAY_CHARACTER = re.compile(r"[ ,\\]")
# As in http:host, http:/host or http//host. With a digit next, `http` is a host with a port.
_MISTYPED_SCHEME = re.compile(r"https?(:/?|//)(?![/\d])", re.IGNORECASE)


def read_url(raw: object) -> str:
    """Return the URL with a scheme, and without a default port, a trailing slash or /v1."""
    if isinstance(raw, str) and raw.strip().lower().startswith(f"{DNS}http"):
        return DNS + read_url(raw.strip()[len(DNS) :])
    parts = _split(raw)
    if parts.scheme not in DEFAULT_PORTS:
        guess = nearest(parts.scheme, DEFAULT_PORTS)
        raise ValueError(f"{quoted(raw)} has an unknown scheme; did you mean {guess}?")

    authority = _host(parts, raw)
    port = _port(parts, raw)
    if port != DEFAULT_PORTS[parts.scheme]:
        authority += f":{port}"
    path = _API_SUFFIX.sub("", parts.path.rstrip("/")).rstrip("/")
    return f"{parts.scheme}://{authority}{quote(path, safe='/%:+,=')}"


def default_name(url: str) -> str:
    """Return `host:port`, the name of a backend that has been given none."""
    parts = urlsplit(url.removeprefix(DNS))
    if parts.port:
        return parts.netloc
    return f"{parts.netloc}:{DEFAULT_PORTS[parts.scheme]}"


def _split(raw: object) -> SplitResult:
    """Split a URL into its parts, after refusing the usual mistakes. The scheme may be left out."""
    if not isinstance(raw, str):
        raise expected(EXAMPLE, raw)
    url = raw.strip()
    if "@" in url:
        raise ValueError(
            "a URL must not hold credentials; set `key` in a [[backend]] table of the config file"
        )
    if "?" in url or "#" in url:
        raise expected("a URL with no query or fragment", raw)
    if url.isdecimal():
        raise ValueError(f"{quoted(url)} is not a URL; did you mean 127.0.0.1:{url[:5]}?")
    if not url.isprintable() or _STRAY_CHARACTER.search(url) or _MISTYPED_SCHEME.match(url):
        raise expected(EXAMPLE, raw)

    if "://" not in url:
        url = f"http://{url}"
    try:
        return urlsplit(url)
    except ValueError:
        raise expected(EXAMPLE, raw) from None


def _host(parts: SplitResult, raw: object) -> str:
    """Return a URL's host in ASCII, or its IPv6 address in brackets."""
    is_bracketed = parts.netloc.startswith("[")
    if parts.netloc.count(":") > 1 and not is_bracketed:
        raise expected(f"{EXAMPLE}, or http://[::1]:8080 for IPv6", raw)
    try:
        if is_bracketed:
            return f"[{ipaddress.IPv6Address(parts.hostname or '')}]"
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise expected(EXAMPLE, raw) from None
    if not re.fullmatch(r"[\w.-]+", host):
        raise expected(EXAMPLE, raw)
    return host


def _port(parts: SplitResult, raw: object) -> int:
    """Return a URL's port, or its scheme's default."""
    try:
        port = parts.port
    except ValueError:  # it is no number, or out of range
        port = 0
    if port == 0:
        raise expected("a port from 1 to 65535", raw)
    return port or DEFAULT_PORTS[parts.scheme]


URL = Kind("URL", read_url)
