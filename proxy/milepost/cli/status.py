"""`milepost status` prints what the dashboard shows."""

import asyncio
import hashlib
import json
import os
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import yarl
from rich.console import Console

from milepost.admin.key_file import find_key
from milepost.cli.flags import ADMIN_KEY, admin_key, flag_source, read_flags
from milepost.cli.running import Running, find_running
from milepost.cli.settings import read_admin_settings
from milepost.cli.status_text import Json, show
from milepost.config.backend_url import URL
from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, DIRECTORY, FILE, integer
from milepost.config.option import Option
from milepost.config.settings import is_loopback

WHERE = Option("url", URL, "where Milepost listens, if not your latest `milepost run`")
PORT = Option("port", integer(1, 65535), "its port, in place of the one in --url")
JSON = Option("json", BOOLEAN, "print the admin API's own answers")
STATE_DIR = Option("state-dir", DIRECTORY, "the state folder with the admin key that Milepost made")
TLS_CERT = Option("tls-cert", FILE, "its certificate: use HTTPS, and trust that one alone")
CONFIG = Option("config", FILE, "its config file, for its admin-key, state-dir or tls-cert")

DEFAULTS = {"url": "http://127.0.0.1:8800"}
# The admin API's routes that are read, by their names in the output of --json.
PARTS = {
    "stats": "stats",
    "backends": "backends?limit=1000",
    "chains": "chains?limit=10",
    "running": "running?limit=10",
    "queue": "queue?limit=10",
    "failures": "failures?limit=5",
    "misses": "requests?reread=true&limit=10",
}
FETCH_TIMEOUT = 15  # seconds


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = read_flags(
        arguments,
        (WHERE, PORT, ADMIN_KEY, STATE_DIR, TLS_CERT, CONFIG, JSON),
        prog="milepost status",
        description="Show what a running Milepost has spared you, and what it is doing.",
    )
    flags = flag_source({**DEFAULTS, "json": False, **given})
    url = flags.read(WHERE)
    key = admin_key(flags)
    if PORT.key in given:
        url = str(yarl.URL(url).with_port(flags.read(PORT)))
    certificate = None
    if TLS_CERT.key in given:
        certificate = flags.read(TLS_CERT)

    has_address = any(option.key in given for option in (WHERE, PORT, CONFIG, STATE_DIR))
    own_run = _own_run(url, is_given=has_address)
    if own_run:
        url = own_run.url
        key = key or own_run.admin_key
        if certificate is None and own_run.tls_cert:
            certificate = Path(own_run.tls_cert)
    elif is_this_machine(url):  # a key that was not given for this call is sent to no other host
        local = read_admin_settings(given, os.environ)
        key = key or local.admin_key
        if not key and local.state_dir:
            key = find_key(local.state_dir)
        certificate = local.tls_cert
    trust: aiohttp.Fingerprint | bool = True  # the system's authorities
    if certificate:
        url = str(yarl.URL(url).with_scheme("https"))
        trust = fingerprint(certificate)

    answers = asyncio.run(fetch(url, key, trust))
    if flags.read(JSON):
        print(json.dumps(answers, indent=2))
    else:
        show(Console(highlight=False, markup=False, emoji=False), answers)
    return 0


def _own_run(url: str, *, is_given: bool) -> Running | None:
    """Find the user's `milepost run` at a URL that was given, or else their latest."""
    wanted = yarl.URL(url)
    for running in find_running(os.environ):
        address = yarl.URL(running.url)
        is_same_host = address.host == wanted.host or wanted.host == "localhost"
        if not is_given or (is_same_host and address.port == wanted.port):
            return running
    return None


def is_this_machine(url: str) -> bool:
    """Tell whether a URL names loopback, or has the address of one of this machine's interfaces."""
    host = urlsplit(url).hostname or ""
    if is_loopback(host):
        return True
    try:
        records = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST)
        family, kind, *_, address = records[0]
        with socket.socket(family, kind) as trial:
            trial.bind(address)  # which works only for one's own address, and sends nothing
    except (OSError, UnicodeError):
        return False
    return True


def trust_in(certificate: str | None) -> aiohttp.Fingerprint | bool:
    """Return how to check a Milepost's TLS: by its own certificate's file, or else as usual."""
    if certificate:
        return fingerprint(Path(certificate))
    return True


def fingerprint(path: Path) -> aiohttp.Fingerprint:
    """Return the fingerprint of a file's first certificate.

    That trusts it whoever signed it, and even if it does not name the address that is called.
    """
    try:
        text = path.read_text(errors="replace")
        start = text.index(ssl.PEM_HEADER)
        end = text.index(ssl.PEM_FOOTER)
        certificate = ssl.PEM_cert_to_DER_cert(text[start:end] + ssl.PEM_FOOTER)
        return aiohttp.Fingerprint(hashlib.sha256(certificate).digest())
    except OSError as error:
        raise ConfigError(f"--tls-cert: cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"--tls-cert: {path} holds no PEM certificate") from None


async def fetch(url: str, key: str | None, trust: aiohttp.Fingerprint | bool) -> Json:
    """Return the answer for each of `PARTS`. Raises a ConfigError that says what to change."""
    try:
        return await _fetch_parts(url, key, trust)
    except (aiohttp.ClientConnectorCertificateError, aiohttp.ServerFingerprintMismatch):
        message = f"{url} has a certificate that is not trusted; give it as --tls-cert"
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectorSSLError):
        message = f"{url} closed the connection; give --tls-cert if, and only if, it serves HTTPS"
    except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
        message = f"{url} does not answer like Milepost; check --url"
    except (aiohttp.ClientError, TimeoutError):
        message = f"nothing answers at {url}; start Milepost, or give --url"
    raise ConfigError(message)


async def _fetch_parts(url: str, key: str | None, trust: aiohttp.Fingerprint | bool) -> Json:
    """Call each route of `PARTS`. Raises LookupError for an answer that is not Milepost's."""
    headers = {}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    timeout = aiohttp.ClientTimeout(FETCH_TIMEOUT)
    answers = {}
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as http:
        for name, path in PARTS.items():
            route = f"{url}/admin/{path}"
            async with http.get(route, allow_redirects=False, ssl=trust) as response:
                body = await response.json()
            if response.status == 401:
                remedy = "give --admin-key, or its --state-dir"
                raise ConfigError(f"{url} needs its admin key; {remedy}")
            if response.status in (403, 503):
                raise ConfigError(str(body["error"]["message"]))
            expected_field = "items"
            if name == "stats":
                expected_field = "timeline"
            if expected_field not in body:
                raise LookupError(name)
            answers[name] = body
    return answers
