"""The settings of `milepost serve`."""

from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Literal

from milepost.config.backend import BackendSettings, Policy
from milepost.config.redis_url import RedisAddress

MIB = 1024**2
GIB = 1024**3


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    key: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Settings:
    backends: tuple[BackendSettings, ...]
    host: str = "127.0.0.1"
    port: int = 8800  # 0 takes a free one
    tokenizer: str = "auto"
    strategy: Literal["soonest", "longest-prefix"] = "soonest"
    steer: Literal["off", "hints", "store"] = "hints"
    state_dir: Path | None = None  # None keeps nothing; the command line gives $XDG_STATE_HOME/milepost
    redis: RedisAddress | None = None
    redis_prefix: str = "milepost"
    redis_timeout: float = 0.5
    claim_period: float = 10.0  # how long a dead replica's claims last
    checkpoint_dir: Path | None = None
    prompt_cache_policy: Policy = "log"
    prompt_cache: int = 6
    prompt_cache_every: int | None = None  # a sixteenth of the slot's context, up to 8,192
    prompt_cache_tail: bool = False
    prompt_cache_entries: int = 64
    prompt_cache_budget: int = 20 * GIB
    prompt_cache_writes: int | None = None  # an hour, for each backend; None is the daily limit for each disk
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()  # lower case; `*` stands for anything
    allowed_hosts: tuple[str, ...] = ()
    tenants: tuple[Tenant, ...] = ()
    repairs: tuple[str, ...] = ()
    record: Path | None = None
    max_body: int = 64 * MIB
    passes: tuple[str, ...] = ()  # --pass PATH
    max_chains: int = 10_000  # conversations remembered for each backend
    connect_timeout: float = 3.0
    idle_timeout: float = 0.0  # longest silence from a backend; 0 is no limit
    queue_timeout: float = 1800.0
    client_timeout: float = 120.0  # longest that a client may stall its upload, or leave its answer unread
    drain_timeout: float = 25.0  # within the 30 s that Kubernetes allows by default
    heartbeat: float = 15.0  # silence after which a streaming client gets one; 0 sends none
    max_queue: int = 16_384
    max_buffered: int = GIB  # request bodies, all together
    probe_interval: float = 2.0
    probe_timeout: float = 3.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "console", "json"] = "auto"

    @property
    def guarded(self) -> bool:
        """Clients need a key, which is then Milepost's own and no backend's."""
        return self.api_key is not None or bool(self.tenants)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
