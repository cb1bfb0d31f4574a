"""The address of Redis: one server, a Sentinel group or a Cluster."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qsl, unquote

from milepost.config.errors import nearest

Topology = Literal["standalone", "sentinel", "cluster"]

SCHEMES = [f"{base}{topology}" for base in ("redis", "rediss") for topology in ("", "+sentinel", "+cluster")]
PARAMETERS = ("ca-file", "cert-file", "key-file", "sentinel-password")
PORT, SENTINEL_PORT = 6379, 26379


@dataclass(frozen=True, slots=True)
class RedisAddress:
    nodes: tuple[tuple[str, int], ...]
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
    """Parse the URL. Raises ValueError, which never quotes the URL: that may hold a password."""
    if not isinstance(raw, str) or not raw.strip():
        raise ValueError("expected a URL such as redis://127.0.0.1:6379")
    scheme, _, rest = (raw.strip() if "://" in raw else f"redis://{raw.strip()}").partition("://")
    scheme = scheme.lower().replace("valkey", "redis")
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme; did you mean {nearest(scheme, SCHEMES)}://?")
    topology: Topology = "sentinel" if "sentinel" in scheme else "cluster" if "cluster" in scheme else "standalone"
    credentials, _, rest = rest.rpartition("@")
    username, _, password = credentials.partition(":") if ":" in credentials else ("", "", credentials)
    location, _, query = rest.partition("?")
    hosts, *path = location.rstrip("/").split("/")
    nodes = tuple(_node(host, SENTINEL_PORT if topology == "sentinel" else PORT) for host in hosts.split(","))
    if len(nodes) > 1 and topology == "standalone":
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    if topology == "sentinel" and not path:
        raise ValueError("name the primary, as in redis+sentinel://HOST:26379/mymaster")
    group = unquote(path.pop(0)) if topology == "sentinel" else ""
    if len(path) > 1 or (path and not path[0].isdecimal()):
        raise ValueError("expected a database's number after the host")
    database = int(path[0]) if path else 0
    if database and topology == "cluster":
        raise ValueError("a cluster has only database 0")
    tls, secret = scheme.startswith("rediss"), unquote(password) or None
    return RedisAddress(nodes, topology, tls, group, database, unquote(username) or None, secret, **_parameters(query))


def _node(text: str, usual: int) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(usual)
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("expected HOST or HOST:PORT")
    return host.strip("[]"), int(port)


def _parameters(query: str) -> dict[str, str]:
    given = dict(parse_qsl(query))
    for name in given.keys() - set(PARAMETERS):
        raise ValueError(f"unknown parameter; did you mean {nearest(name, PARAMETERS)}?")
    return {name.replace("-", "_"): value for name, value in given.items()}
