"""`milepost status` prints what the dashboard shows."""

import asyncio
import hashlib
import json
import os
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import yarl
from rich import box
from rich.console import Console
from rich.table import Table

from milepost.admin.key_file import find_key
from milepost.cli.flags import ADMIN_KEY, admin_key, flag_source, read_flags
from milepost.cli.settings import read_admin_settings
from milepost.config.backend_url import URL
from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, DIRECTORY, FILE, integer
from milepost.config.option import Option
from milepost.config.settings import is_loopback
from milepost.logs import escape

WHERE = Option("url", URL, "where Milepost listens")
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
    "queue": "queue?limit=10",
    "misses": "requests?reread=true&limit=10",
}
FETCH_TIMEOUT = 15  # seconds
TRACK_WIDTH = 32  # characters in the drawing of the longest chain

Json = dict[str, Any]
Row = Sequence[object]


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = read_flags(
        arguments,
        (WHERE, PORT, ADMIN_KEY, STATE_DIR, TLS_CERT, CONFIG, JSON),
        prog="milepost status",
        description="Show a running Milepost's backends, chains, misses and findings.",
    )
    flags = flag_source({**DEFAULTS, "json": False, **given})
    url = flags.read(WHERE)
    key = admin_key(flags)
    if PORT.key in given:
        url = str(yarl.URL(url).with_port(flags.read(PORT)))
    certificate = None
    if TLS_CERT.key in given:
        certificate = flags.read(TLS_CERT)

    if is_this_machine(url):  # a key that was not given for this call is sent to no other host
        local = read_admin_settings(given, os.environ)
        key = key or local.admin_key
        if not key and local.state_dir:
            key = find_key(local.state_dir)
        certificate = local.tls_cert
    trust: aiohttp.Fingerprint | bool = True  # the system's authorities
    if certificate:
        url = str(yarl.URL(url).with_scheme("https"))
        trust = _fingerprint(certificate)

    answers = asyncio.run(_fetch(url, key, trust))
    if flags.read(JSON):
        print(json.dumps(answers, indent=2))
    else:
        _show(Console(highlight=False, markup=False, emoji=False), answers)
    return 0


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


def _fingerprint(path: Path) -> aiohttp.Fingerprint:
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


async def _fetch(url: str, key: str | None, trust: aiohttp.Fingerprint | bool) -> Json:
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
        message = f"nothing answers at {url}; start `milepost serve`, or give --url"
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
            if response.status == 403:
                raise ConfigError(str(body["error"]["message"]))
            expected_field = "items"
            if name == "stats":
                expected_field = "timeline"
            if expected_field not in body:
                raise LookupError(name)
            answers[name] = body
    return answers


def _show(console: Console, answers: Json) -> None:
    """Print a summary, and then each table that has any rows."""
    stats = answers["stats"]
    console.print(_summary(stats))

    backends = [_backend_row(backend) for backend in answers["backends"]["items"]]
    _table(console, ("Backend", "State", "Engine", "Models", "Running", "Tokens/s"), backends)

    waiting = [_waiting_row(request) for request in answers["queue"]["items"]]
    _table(console, ("Waiting", "For", "On", "Seconds"), waiting)

    chains = answers["chains"]["items"]
    longest = max([1, *(chain["tokens"] for chain in chains)])
    chain_rows = [_chain_row(chain, longest) for chain in chains]
    _table(console, ("Chain (* pinned)", "| checkpoint, o saved", "Tokens", "Held by"), chain_rows)

    causes = [(cause.replace("_", " "), count) for cause, count in stats["misses"].items()]
    _table(console, ("Cause", "Misses"), causes)

    misses = [(miss["id"], miss["explanation"]) for miss in answers["misses"]["items"]]
    _table(console, ("Recent miss", "Why"), misses)

    findings = [_finding_row(finding) for finding in stats["findings"]]
    _table(console, ("Finding", "Fix"), findings)


def _summary(stats: Json) -> str:
    return (
        f"{stats['requests']:,} requests, {_percent(stats['reuse'])} of prompt tokens reused, "
        f"prediction error {_percent(stats['prediction_error'])}.\n"
        f"Milepost's own gain over a direct connection: about {stats['tokens_saved']:,} tokens "
        f"and {stats['seconds_saved']:,.0f} s.\n"
        f"Version: {stats['version']}. Steering: {stats['steer']}. State: {stats['state']}. "
        f"Replicas: {stats['replicas']}. Waiting: {stats['waiting']}."
    )


def _backend_row(backend: Json) -> Row:
    engine = backend["engine"] or ""
    models = ", ".join(backend["models"])
    rate = backend["prefill_rate"] or 0
    return backend["name"], backend["state"], engine, models, backend["in_flight"], f"{rate:,.0f}"


def _waiting_row(request: Json) -> Row:
    reason = request["reason"].replace("_", " ")
    return request["id"] or "", reason, request["backend"], f"{request['seconds']:.1f}"


def _chain_row(chain: Json, longest: int) -> Row:
    name = chain["id"]
    if chain["pinned"]:
        name += "*"
    holders = " ".join(holder["backend"] for holder in chain["holders"])
    return name, _track(chain, longest), f"{chain['tokens']:,}", holders


def _track(chain: Json, longest: int) -> str:
    """Draw a chain as a line, to the scale of the `longest`, with its checkpoints and files."""

    def column(position: int) -> int:
        within_chain: int = min(position, chain["tokens"])
        return within_chain * (TRACK_WIDTH - 1) // longest

    cells = ["-"] * (column(chain["tokens"]) + 1)
    for position in chain["checkpoints"]:
        cells[column(position)] = "|"
    for file in chain["saved"]:
        cells[column(file["position"])] = "o"
    return "".join(cells)


def _finding_row(finding: Json) -> Row:
    subject = finding["backend"] or f"{finding['count']} times"
    return f"{subject}: {finding['title']}", finding["fix"]


def _table(console: Console, headings: Sequence[str], rows: Sequence[Row]) -> None:
    """Print a table, unless it is empty. Cells are escaped, since others' text is in them."""
    if not rows:
        return
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(escape(str(cell)) for cell in row))
    console.print(table)


def _percent(share: float | None) -> str:
    if share is None:
        return "n/a"
    return f"{share:.1%}"
