"""Read the address of Redis: one server, a Sentinel group or a Cluster.

    redis[s][+sentinel|+cluster]://[[USER:]PASSWORD@]HOST[:PORT][,…][/GROUP][/DATABASE][?NAME=VALUE]

Only a Sentinel group has a GROUP. `valkey` may stand for `redis`.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Literal
from urllib.parse import parse_qsl, unquote

from milepost.config.errors import nearest

Topology = Literal["standalone", "sentinel", "cluster"]

SCHEMES: dict[str, Topology] = {
    "redis": "standalone",
    "redis+sentinel": "sentinel",
    "redis+cluster": "cluster",
    "rediss": "standalone",
    "rediss+sentinel": "sentinel",
    "rediss+cluster": "cluster",
}
PARAMETERS = ("ca-file", "cert-file", "key-file", "sentinel-password")
HOST_NAME = re.compile(r"[\w.-]+")
REDIS_PORT = 6379
SENTINEL_PORT = 26379
MAX_PORT = 65535


@dataclass(frozen=True, slots=True)
class RedisAddress:
    """Where Redis is, and how to log in to it. Printing one shows no password."""

    nodes: tuple[tuple[str, int], ...]  # hosts with their ports
    topology: Topology = "standalone"
    tls: bool = False
    group: str = ""  # the name by which the sentinels know the primary
    database: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    sentinel_password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self.nodes)


def read_redis_url(raw: object) -> RedisAddress:
    """Parse a Redis URL. The ValueError for a bad one never quotes it: it may hold a password."""
    if not isinstance(raw, str) or not raw.strip():
        raise ValueError("expected a URL such as redis://127.0.0.1:6379")
    url = raw.strip()
    if "://" not in url:
        url = f"redis://{url}"
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme; did you mean {nearest(scheme, SCHEMES)}://?")
    topology = SCHEMES[scheme]

    credentials, _, rest = rest.rpartition("@")
    location, _, query = rest.partition("?")
    hosts, *path = location.rstrip("/").split("/")
    username, password = _read_credentials(credentials)
    nodes = _read_nodes(hosts, topology)
    group = ""
    if topology == "sentinel":
        if not path:
            raise ValueError("name the primary, as in redis+sentinel://HOST:26379/mymaster")
        group = unquote(path.pop(0))
    return RedisAddress(
        nodes=nodes,
        topology=topology,
        tls=scheme.startswith("rediss"),
        group=group,
        database=_read_database(path, topology),
        username=username or None,
        password=password or None,
        **_read_parameters(query),
    )


def _read_credentials(credentials: str) -> tuple[str, str]:
    """Return the username and the password. Text with no colon is a password."""
    if ":" not in credentials:
        return "", unquote(credentials)
    username, _, password = credentials.partition(":")
    return unquote(username), unquote(password)


def _read_nodes(hosts: str, topology: Topology) -> tuple[tuple[str, int], ...]:
    default_port = REDIS_PORT
    if topology == "sentinel":
        default_port = SENTINEL_PORT
    nodes = tuple(_read_node(host.strip(), default_port) for host in hosts.split(","))
    if len(nodes) > 1 and topology == "standalone":
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    return nodes


def _read_node(text: str, default_port: int) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):  # the colons of [::1] set off no port
        host = text
        port = str(default_port)
    if not host or not port.isdecimal() or not 0 < int(port) <= MAX_PORT:
        raise ValueError("expected HOST or HOST:PORT")
    return _read_host(host), int(port)


def _read_host(host: str) -> str:
    """Return a name or an IPv4 address as it is, and an IPv6 address without its brackets."""
    if HOST_NAME.fullmatch(host):
        return host
    if host.startswith("[") and host.endswith("]"):
        with suppress(ValueError):
            return str(IPv6Address(host[1:-1]))
    raise ValueError("expected HOST or HOST:PORT, with an IPv6 address in brackets, as in [::1]")


def _read_database(path: list[str], topology: Topology) -> int:
    """Return the database's number, given what is left of the URL's path."""
    if not path:
        return 0
    if len(path) > 1 or not path[0].isdecimal():
        raise ValueError("expected a database's number after the host")
    database = int(path[0])
    if database and topology == "cluster":
        raise ValueError("a cluster has only database 0")
    return database


def _read_parameters(query: str) -> dict[str, str]:
    """Return a query's parameters, under the names of the fields of `RedisAddress`."""
    given = dict(parse_qsl(query))
    for name in given:
        if name not in PARAMETERS:
            raise ValueError(f"unknown parameter; did you mean {nearest(name, PARAMETERS)}?")
    return {name.replace("-", "_"): value for name, value in given.items()}
