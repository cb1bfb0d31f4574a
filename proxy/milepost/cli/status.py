"""`milepost status` prints what the dashboard shows."""

import asyncio
import json
import os
import socket
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import yarl

from milepost.admin.key_file import find_admin_key
from milepost.cli.admin_client import AdminClient, CallFailed, Fault, Json
from milepost.cli.flags import ADMIN_KEY, admin_key, flag_source, read_flags
from milepost.cli.running import find_running, run_at
from milepost.cli.settings import read_admin_settings
from milepost.cli.status_text import show
from milepost.cli.tables import plain_console
from milepost.config.backend_url import URL
from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, DIRECTORY, FILE, integer
from milepost.config.option import Option, Source
from milepost.config.settings import is_loopback

WHERE = Option("url", URL, "where Milepost listens, if not your latest `milepost run`")
PORT = Option("port", integer(1, 65535), "its port, in place of the one in --url")
JSON = Option("json", BOOLEAN, "print the admin API's own answers")
STATE_DIR = Option("state-dir", DIRECTORY, "the state folder with the admin key that Milepost made")
TLS_CERT = Option("tls-cert", FILE, "its certificate: use HTTPS, and trust that one alone")
CONFIG = Option("config", FILE, "its config file, for its admin-key, state-dir or tls-cert")

DEFAULTS = {"url": "http://127.0.0.1:8800"}
# The admin API's lists that are read, by their names in the output of --json.
LISTS = {
    "backends": "backends?limit=1000",
    "chains": "chains?limit=10",
    "running": "running?limit=10",
    "queue": "queue?limit=10",
    "failures": "failures?limit=5",
    "misses": "requests?reread=true&limit=10",
}
REMEDIES = {
    Fault.SILENT: "start Milepost, or give --url",
    Fault.UNTRUSTED: "give it as --tls-cert",
    Fault.CLOSED: "give --tls-cert if, and only if, it serves HTTPS",
    Fault.FOREIGN: "check --url",
    Fault.NEEDS_KEY: "give --admin-key, or its --state-dir",
}


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = read_flags(
        arguments,
        (WHERE, PORT, ADMIN_KEY, STATE_DIR, TLS_CERT, CONFIG, JSON),
        prog="milepost status",
        description="Show what a running Milepost has spared you, and what it is doing.",
    )
    flags = flag_source({**DEFAULTS, "json": False, **given})
    answers = asyncio.run(fetch(_client(flags, given)))
    if flags.read(JSON):
        print(json.dumps(answers, indent=2))
    else:
        show(plain_console(), answers)
    return 0


def _client(flags: Source, given: Mapping[str, object]) -> AdminClient:
    """Return the client for the Milepost that the flags mean, with what this machine has for it."""
    url = flags.read(WHERE)
    key = admin_key(flags)
    if PORT.key in given:
        url = str(yarl.URL(url).with_port(flags.read(PORT)))
    certificate = None
    if TLS_CERT.key in given:
        certificate = flags.read(TLS_CERT)

    runs = find_running(os.environ)
    own_run = next(iter(runs), None)
    if any(option.key in given for option in (WHERE, PORT, CONFIG, STATE_DIR)):
        own_run = run_at(runs, url)
    if own_run:
        url = own_run.url
        key = key or own_run.admin_key
        certificate = certificate or own_run.tls_cert
    elif is_this_machine(url):  # a key that was not given for this call is sent to no other host
        local = read_admin_settings(given, os.environ)
        key = key or find_admin_key(local)
        certificate = local.tls_cert
    if certificate:
        url = str(yarl.URL(url).with_scheme("https"))
    return AdminClient(url, key, certificate)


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


async def fetch(client: AdminClient) -> Json:
    """Return the stats, and each of `LISTS`. Raises a ConfigError that says what to change."""
    try:
        answers = {"stats": await client.stats()}
        for name, path in LISTS.items():
            answers[name] = await client.page(path)
    except CallFailed as failure:
        message = str(failure)
        if remedy := REMEDIES.get(failure.fault):
            message += f"; {remedy}"
        raise ConfigError(message) from None
    return answers
