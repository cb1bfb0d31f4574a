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
from milepost.cli.flags import ADMIN_KEY, admin_key, read_flags
from milepost.cli.settings import read_admin_settings
from milepost.config.backend_url import URL
from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, DIRECTORY, FILE, integer
from milepost.config.option import Option, Source
from milepost.config.settings import is_loopback
from milepost.logs import escape

WHERE = Option("url", URL, "where Milepost listens")
PORT = Option("port", integer(1, 65535), "its port, in place of the one in --url")
JSON = Option("json", BOOLEAN, "print the admin API's own answers")
STATE_DIR = Option("state-dir", DIRECTORY, "the state folder with the admin key that Milepost made")
TLS_CERT = Option("tls-cert", FILE, "its certificate: use HTTPS, and trust that one alone")
CONFIG = Option("config", FILE, "its config file, for its admin-key, state-dir or tls-cert")

DEFAULTS = {"url": "http://127.0.0.1:8800"}
PARTS = {
    "stats": "stats",
    "backends": "backends?limit=1000",
    "chains": "chains?limit=10",
    "queue": "queue?limit=10",
    "misses": "requests?reread=true&limit=10",
}
TIMEOUT_SECONDS = 15
TRACK = 32  # characters


def run(arguments: Sequence[str]) -> int:
    description = "Show a running Milepost's backends, chains, misses and findings."
    options = (WHERE, PORT, ADMIN_KEY, STATE_DIR, TLS_CERT, CONFIG, JSON)
    given = read_flags(arguments, options, prog="milepost status", description=description)
    flags = Source({**DEFAULTS, "json": False, **given}, lambda option: option.flag, [])
    url, key = flags.read(WHERE), admin_key(flags)
    if PORT.key in given:
        url = str(yarl.URL(url).with_port(flags.read(PORT)))
    certificate = flags.read(TLS_CERT) if TLS_CERT.key in given else None
    if is_this_machine(url):  # a key that was not given for this call is sent to no other host
        own = read_admin_settings(given, os.environ)
        key = key or own.admin_key or (find_key(own.state_dir) if own.state_dir else None)
        certificate = own.tls_cert
    if certificate:
        url = str(yarl.URL(url).with_scheme("https"))
    found = asyncio.run(_fetch(url, key, _pinned(certificate) if certificate else True))
    if flags.read(JSON):
        print(json.dumps(found, indent=2))
    else:
        _show(Console(highlight=False, markup=False, emoji=False), found)
    return 0


def is_this_machine(url: str) -> bool:
    """Say whether a URL names loopback, or gives an address of one of this machine's interfaces."""
    host = urlsplit(url).hostname or ""
    if is_loopback(host):
        return True
    try:
        family, kind, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, kind) as trial:
            trial.bind(address)  # which works only for one's own address, and sends nothing
    except (OSError, UnicodeError):
        return False
    return True


def _pinned(path: Path) -> aiohttp.Fingerprint:
    """Trust the first certificate of a file, whoever signed it. It may not name the address that is called."""
    try:
        text = path.read_text(errors="replace")
        first = text[text.index(ssl.PEM_HEADER) : text.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
        return aiohttp.Fingerprint(hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).digest())
    except OSError as error:
        raise ConfigError(f"--tls-cert: cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"--tls-cert: {path} holds no PEM certificate") from None


async def _fetch(url: str, key: str | None, trust: aiohttp.Fingerprint | bool) -> dict[str, Any]:
    found, headers = {}, {"Authorization": f"Bearer {key}"} if key else {}
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as http:
            for name, path in PARTS.items():
                async with http.get(f"{url}/admin/{path}", allow_redirects=False, ssl=trust) as response:
                    body = found[name] = await response.json()
                if response.status == 401:
                    raise ConfigError(f"{url} needs its admin key; give --admin-key, or its --state-dir")
                if response.status == 403:
                    raise ConfigError(str(body["error"]["message"]))
                if ("timeline" if name == "stats" else "items") not in body:
                    raise LookupError(name)
    except (aiohttp.ClientConnectorCertificateError, aiohttp.ServerFingerprintMismatch):
        raise ConfigError(f"{url} has a certificate that is not trusted; give it as --tls-cert") from None
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectorSSLError):
        raise ConfigError(f"{url} closed the connection; give --tls-cert if, and only if, it serves HTTPS") from None
    except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
        raise ConfigError(f"{url} does not answer like Milepost; check --url") from None
    except (aiohttp.ClientError, TimeoutError):
        raise ConfigError(f"nothing answers at {url}; start `milepost serve`, or give --url") from None
    return found


def _show(console: Console, found: dict[str, Any]) -> None:
    stats = found["stats"]
    console.print(
        f"{stats['requests']:,} requests, {_percent(stats['reuse'])} of prompt tokens reused, "
        f"prediction error {_percent(stats['prediction_error'])}.\n"
        f"Milepost's own gain over a direct connection: about {stats['tokens_saved']:,} tokens "
        f"and {stats['seconds_saved']:,.0f} s.\n"
        f"Version: {stats['version']}. Steering: {stats['steer']}. State: {stats['state']}. "
        f"Replicas: {stats['replicas']}. Waiting: {stats['waiting']}."
    )
    backends = [_backend_row(backend) for backend in found["backends"]["items"]]
    _table(console, ("Backend", "State", "Engine", "Models", "Running", "Tokens/s"), backends)
    waiting = [_waiting_row(each) for each in found["queue"]["items"]]
    _table(console, ("Waiting", "For", "On", "Seconds"), waiting)
    longest = max((chain["tokens"] for chain in found["chains"]["items"]), default=0) or 1
    chains = [_chain_row(chain, longest) for chain in found["chains"]["items"]]
    _table(console, ("Chain (* pinned)", "| checkpoint, o saved", "Tokens", "Held by"), chains)
    _table(console, ("Cause", "Misses"), [(cause.replace("_", " "), count) for cause, count in stats["misses"].items()])
    _table(console, ("Recent miss", "Why"), [(miss["id"], miss["explanation"]) for miss in found["misses"]["items"]])
    findings = [
        (f"{each['backend'] or str(each['count']) + ' times'}: {each['title']}", each["fix"])
        for each in stats["findings"]
    ]
    _table(console, ("Finding", "Fix"), findings)


def _backend_row(backend: dict[str, Any]) -> Sequence[object]:
    models, rate = ", ".join(backend["models"]), f"{backend['prefill_rate'] or 0:,.0f}"
    return backend["name"], backend["state"], backend["engine"] or "", models, backend["in_flight"], rate


def _waiting_row(waiting: dict[str, Any]) -> Sequence[object]:
    return waiting["id"] or "", waiting["reason"].replace("_", " "), waiting["backend"], f"{waiting['seconds']:.1f}"


def _chain_row(chain: dict[str, Any], longest: int) -> Sequence[object]:
    """Return a chain's row, with its checkpoints and files marked on a line that is as long as the chain."""
    cells = ["-"] * (chain["tokens"] * (TRACK - 1) // longest + 1)
    for mark, positions in (("|", chain["checkpoints"]), ("o", [file["position"] for file in chain["saved"]])):
        for position in positions:
            cells[min(position * (TRACK - 1) // longest, len(cells) - 1)] = mark
    holders = " ".join(holder["backend"] for holder in chain["holders"])
    return chain["id"] + "*" * chain["pinned"], "".join(cells), f"{chain['tokens']:,}", holders


def _table(console: Console, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        table = Table(*headings, box=box.SIMPLE_HEAD)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*(escape(str(cell)) for cell in row))
        console.print(table)


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
