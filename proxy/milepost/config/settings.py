"""The settings of `milepost serve`, and those of a `[[backend]]` table that all engines share.

To add one, declare it here and run `make settings`, which rewrites the tables in the docs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from milepost.config import kinds
from milepost.config.backend_url import URL
from milepost.config.engine_link import EngineLink
from milepost.config.kinds import (
    DIRECTORY,
    FILE,
    INPUT_FILE,
    SECONDS,
    SECONDS_OR_ZERO,
    SECRET,
    SIZE,
    Kind,
    choice,
    integer,
    text,
)
from milepost.config.option import Option, options_of, setting
from milepost.config.redis_url import RedisAddress, read_redis_url
from milepost.prompts import check_tokenizer

MIB = 1024**2
GIB = 1024**3
USER_NAME = re.compile(r"[A-Za-z0-9_.@+-]{1,64}")


@dataclass(frozen=True, slots=True)
class Tenant:
    """A client that has a key and a cache of its own."""

    name: str
    key: str = field(repr=False)


def _name_and_key(raw: object) -> tuple[str, str]:
    """Split NAME=KEY. Several of them in one value are refused, or they would pass for one key."""
    if not isinstance(raw, str):
        return "", ""
    name, _, key = raw.partition("=")
    if re.search(r"[,;][\w.@+/-]+=[^=]", key):
        raise ValueError("expected one NAME=KEY; give the next in a flag or an item of its own")
    return name.strip(), key.strip()


def read_tenant(raw: object) -> Tenant:
    """Read a tenant from NAME=KEY. The error never quotes it, since it holds a key."""
    name, key = _name_and_key(raw)
    if not re.fullmatch(r"[\w.@-]{1,64}", name, re.ASCII) or not key:
        raise ValueError("expected NAME=KEY, with a name of letters, digits and . _ @ -")
    return Tenant(name, kinds.read_secret(key))


@dataclass(frozen=True, slots=True)
class User:
    """A person who has a key, and shares a cache with the others of the same tenant, or of none."""

    name: str
    key: str = field(repr=False)
    tenant: str = ""


def read_user(raw: object) -> User:
    """Read a user from NAME=KEY or TENANT/NAME=KEY. The error never quotes it."""
    full_name, key = _name_and_key(raw)
    tenant, slash, name = full_name.rpartition("/")
    has_bad_tenant = bool(slash) and not USER_NAME.fullmatch(tenant)
    if has_bad_tenant or not USER_NAME.fullmatch(name) or not key:
        names = "names of letters, digits and . _ @ + -"
        raise ValueError(f"expected NAME=KEY or TENANT/NAME=KEY, with {names}")
    return User(name, kinds.read_secret(key), tenant)


def read_user_header(raw: object) -> str:
    """Read the name of the header that names a user. Its values are logged, so it holds no key."""
    name = kinds.read_text(raw)
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise kinds.expected("a header's name, such as X-Forwarded-User", raw)
    if name.lower() in ("authorization", "proxy-authorization", "x-api-key", "cookie"):
        raise ValueError(f"{name} holds a key, and users' names are logged")
    return name


def read_alias(raw: object) -> tuple[str, str]:
    """Read NAME=MODEL, and return the two."""
    name, _, model = (part.strip() for part in kinds.read_text(raw).partition("="))
    if not name or not model:
        raise kinds.expected("NAME=MODEL, such as claude-*=qwen", raw)
    return name, model


def read_tokenizer(raw: object) -> str:
    """Read a tokenizer's spec, such as `auto` or `hf:NAME`."""
    spec = kinds.read_text(raw)
    check_tokenizer(spec)
    return spec


@dataclass(frozen=True, slots=True)
class BackendSettings:
    """One `[[backend]]` table. None means: ask the engine, learn it, or take its default."""

    url: str = setting("", URL, "Where the server listens.", unset="required")
    name: str = setting(
        "",
        Kind("NAME", kinds.read_header_value),
        "Its name in `x-milepost-backend` and the log; printable ASCII.",
        unset="`host:port`",
    )
    engine: str = setting(
        "auto",
        text("NAME"),
        "The [kind of server](engines.md), or `openai` for any other compatible one. `auto` "
        "asks the server.",
    )
    key: str | None = setting(None, SECRET, "The key to send it.")
    ca_file: Path | None = setting(
        None, INPUT_FILE, "PEM certificates to trust for HTTPS.", unset="the system's"
    )
    models: tuple[str, ...] = setting(
        (), text("NAME"), "Model names to serve besides those that it lists."
    )
    tenants: tuple[str, ...] = setting(
        (),
        text("NAME"),
        "The only [tenants](admin.md#tenants) that may use it. Unless its engine has a salt, "
        "they share its cache.",
    )
    slots: int | None = setting(
        None,
        integer(1),
        "Requests that it runs at once, if it does not say, as with SwiftLM and Ollama.",
        unset="as it reports",
    )
    model_kind: str = setting(
        "auto",
        choice(("auto", "attention", "hybrid", "window")),
        "`attention` can rewind to any token; `hybrid` and `window` resume only at checkpoints. "
        "`auto` learns it.",
    )
    window: int | None = setting(None, integer(1), "A sliding window's length in tokens.")
    prefill_rate: float | None = setting(
        None,
        kinds.RATE,
        "Tokens prefilled a second at the start of a prompt, until measured.",
        unset="measured",
    )

    # The fields below are not keys of the table.
    part: str = ""  # for one of a server's `BackendInfo.parts`, which is a backend of its own
    # Where Milepost starts the engine: the user's own command, and the way to the engine.
    command: tuple[str, ...] = field(default=(), repr=False)
    link: EngineLink | None = field(default=None, repr=False)
    # For one address of a `dns+` URL: that URL's name and port, which its certificate must match.
    host: str = ""
    # The values of the keys that engines declare, by their fields' names.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Settings:
    """The settings of `milepost serve`.

    All parts of a running proxy share one, which a reload changes in place. So read a setting
    where it is used, and keep no copy.
    """

    backends: tuple[BackendSettings, ...] = setting(
        (),
        URL,
        "An inference server. See [Backend URLs](#backend-urls).",
        key="backend",
        unset="required",
    )
    host: str = setting(
        "127.0.0.1",
        text("ADDRESS"),
        "The address to listen on. Any but loopback draws a warning unless clients need a key.",
    )
    port: int = setting(8800, integer(0, 65535), "The port to listen on; `0` takes a free one.")
    tls_cert: Path | None = setting(
        None, INPUT_FILE, "Serve [HTTPS](deployment.md#tls) with this PEM certificate chain."
    )
    tls_key: Path | None = setting(
        None, INPUT_FILE, "Its private key, unencrypted.", unset="in the certificate's file"
    )
    tokenizer: str = setting(
        "auto",
        Kind("SPEC", read_tokenizer),
        "How prompts are [counted](#tokenizers): auto, engine, estimate, hf:NAME_OR_PATH or "
        "tiktoken:NAME_OR_PATH.",
    )
    strategy: str = setting(
        "soonest",
        choice(("soonest", "longest-prefix")),
        "How a backend is chosen. `soonest` weighs the wait, the prefill and what would "
        "be displaced. `longest-prefix` looks only at reuse, and breaks ties by load.",
    )
    steer: str = setting(
        "hints",
        choice(("off", "hints", "store")),
        "How far Milepost may direct an engine's cache. `off` only chooses the backend. `hints` "
        "may also add documented fields to a request, such as llama.cpp's `id_slot`, read that "
        "engine's `/slots`, send it a prompt of one token, and "
        "[prefill in the user's pause](api.md#the-users-pause). "
        "`store` also [saves and restores checkpoints](store.md).",
    )
    state_dir: Path | None = setting(
        None,
        DIRECTORY,
        "Where Milepost keeps what outlives it.",
        unset="`$XDG_STATE_HOME/milepost`",
    )
    redis: RedisAddress | None = setting(
        None,
        Kind("URL", read_redis_url),
        "Share state with other [replicas](deployment.md#replicas) through this Redis or Valkey.",
    )
    redis_prefix: str = setting(
        "milepost", Kind("NAME", kinds.read_redis_prefix), "Keeps deployments on one Redis apart."
    )
    redis_timeout: float = setting(
        0.5, SECONDS, "The longest wait for Redis before going on without it."
    )
    claim_period: float = setting(10.0, SECONDS, "How long a dead replica's slots stay claimed.")
    api_key: str | None = setting(
        None,
        SECRET,
        "The key that clients must send. Prefer the variable or the file: other users of the "
        "machine can see flags.",
    )
    admin_key: str | None = setting(
        None,
        SECRET,
        "The key to the [admin API](admin.md#access). It must differ from every client's.",
        unset="made if clients need a key",
    )
    metrics_key: str | None = setting(
        None,
        SECRET,
        "A key for Prometheus, which opens [each user's metrics](users.md#metrics) and nothing "
        "else.",
        unset="they need the admin key",
    )
    allowed_origins: tuple[str, ...] = setting(
        (),
        kinds.ORIGIN,
        "A [web page](api.md#web-pages) that may call without a key. `*` stands for any text.",
        key="allow-origin",
    )
    allowed_hosts: tuple[str, ...] = setting(
        (),
        kinds.HOST_NAME,
        "A [public name](api.md#web-pages) to answer to without a key. `*` stands for any text.",
        key="allow-host",
    )
    tenants: tuple[Tenant, ...] = setting(
        (),
        Kind("NAME=KEY", read_tenant),
        "A client key with [its own cache](admin.md#tenants).",
        key="tenant",
    )
    users: tuple[User, ...] = setting(
        (),
        Kind("NAME=KEY", read_user),
        "A [person's key](users.md), which shares the cache with colleagues. `TENANT/NAME=KEY` "
        "puts the person in a tenant.",
        key="user",
    )
    require_key: bool = setting(
        False,
        kinds.BOOLEAN,
        "Clients need a key although no setting gives one, since all are "
        "[made at run time](users.md#make-and-revoke-keys).",
    )
    user_header: str | None = setting(
        None,
        Kind("NAME", read_user_header),
        "The header in which [a gateway](users.md#behind-a-gateway) names the user.",
    )
    aliases: tuple[tuple[str, str], ...] = setting(
        (),
        Kind("NAME=MODEL", read_alias),
        "Another [name for a model](api.md#model-names). `*` in it stands for any text.",
        key="alias",
    )
    repairs: tuple[str, ...] = setting(
        (),
        choice(("attribution-line", "system-prompt", "tool-order")),
        "[Steady](admin.md#repairs) a part of prompts that keeps changing.",
        key="repair",
    )
    record: Path | None = setting(
        None, FILE, "Append a trace for [`milepost simulate`](simulate.md); it holds no prompts."
    )
    max_body: int = setting(64 * MIB, SIZE, "The largest request body, after decoding.")
    passes: tuple[str, ...] = setting(
        (),
        kinds.ROUTE,
        "Forward a route that is otherwise [refused or filtered](api.md#routes), such as `/slots`.",
        key="pass",
    )
    max_chains: int = setting(10_000, integer(1), "Conversations remembered for each backend.")
    connect_timeout: float = setting(
        3.0,
        SECONDS,
        "The longest wait for a connection to a backend. Milepost's own lag does not count.",
    )
    idle_timeout: float = setting(
        0.0,
        SECONDS_OR_ZERO,
        "The longest silence from a backend; `0` is no limit. It must outlast your longest "
        "prefill and your longest unstreamed reply.",
    )
    queue_timeout: float = setting(
        0.0,
        SECONDS_OR_ZERO,
        "The longest that a request waits in Milepost for a slot or a model; `0` is no limit.",
    )
    admission_wait: float = setting(
        15.0,
        SECONDS_OR_ZERO,
        "The longest that a conversation [waits for room](scheduling.md#admission) in a full "
        "cache; `0` is no wait.",
    )
    backend_wait: float = setting(
        0.0,
        SECONDS_OR_ZERO,
        "The longest that a request waits while no backend is up. `milepost run` makes "
        "it 30 minutes.",
    )
    client_timeout: float = setting(
        120.0,
        SECONDS,
        "How long a client may [stall its request](api.md#limits) or leave its answer unread.",
    )
    drain_delay: float | None = setting(
        None,
        SECONDS_OR_ZERO,
        "How long Milepost [goes on serving](api.md#shutdown) after SIGTERM, while balancers "
        "notice that it is unready.",
        unset="`10` with `--redis`, else `0`",
    )
    drain_timeout: float | None = setting(
        None,
        SECONDS_OR_ZERO,
        "How long requests may [go on](api.md#shutdown) after that, or after SIGINT.",
        unset="`300` after SIGTERM with `--redis`, else `25`",
    )
    heartbeat: float = setting(
        15.0,
        SECONDS_OR_ZERO,
        "The silence after which a streaming client gets a [heartbeat](api.md#heartbeats); "
        "`0` is never.",
    )
    max_queue: int = setting(
        16_384, integer(0), "Requests that may [wait](api.md#waiting) for a free slot."
    )
    max_buffered: int = setting(
        GIB, SIZE, "The most that all request bodies in progress may [take up](api.md#limits)."
    )
    probe_interval: float = setting(2.0, SECONDS, "The time between health probes.")
    probe_timeout: float = setting(
        3.0, SECONDS, "The longest wait for a probe's answer. Milepost's own lag does not count."
    )
    log_level: str = setting(
        "info",
        choice(("debug", "info", "warning", "error")),
        "The least severe level that is logged.",
    )
    log_format: str = setting(
        "auto",
        choice(("auto", "console", "json")),
        "`auto` is `console` on a terminal, and `json` otherwise.",
    )
    otlp_endpoint: str | None = setting(
        None,
        URL,
        "Send [spans](monitoring.md#traces) to this OTLP/HTTP receiver, such as "
        "`http://127.0.0.1:4318`.",
    )
    checkpoint_dir: Path | None = setting(
        None,
        DIRECTORY,
        "The engines' `--slot-save-path`, where Milepost can reach it too. It then stores each "
        "token once, checks the files, keeps them private and deletes dropped ones.",
    )
    ram_dir: Path | None = setting(
        None,
        DIRECTORY,
        "A folder in RAM that is the engines' `--slot-save-path`, which gives `milepost serve` "
        "[the RAM tier](tiers.md#under-milepost-serve). `--checkpoint-dir` is then its disk tier.",
    )
    prompt_cache_policy: str = setting(
        "log", kinds.POLICY, "Which saved checkpoints of a conversation stay."
    )
    prompt_cache: int = setting(
        6, integer(0), "Saved checkpoints for each conversation; `0` saves none."
    )
    prompt_cache_every: int | None = setting(
        None,
        integer(0),
        "The spacing, in tokens, that `log` and `spread` thin to.",
        unset="1/16 of a slot's context, up to 8,192 or the widest gap in the file",
    )
    prompt_cache_tail: bool = setting(
        False,
        kinds.BOOLEAN,
        "Also keep the checkpoints that lay shortly before earlier prompts' ends.",
    )
    prompt_cache_entries: int = setting(
        64,
        integer(),
        "Conversations with saved checkpoints. A value below 1 logs a warning and becomes 1.",
        raised_to=1,
    )
    prompt_cache_budget: int = setting(20 * GIB, SIZE, "The most that all saved files may take up.")
    prompt_cache_writes: int | None = setting(
        None,
        SIZE,
        "The most that one backend may write in an hour.",
        unset="400 GB a day for each disk",
    )

    @property
    def guarded(self) -> bool:
        """Tell whether clients need a key, which is then Milepost's own and no backend's."""
        return self.api_key is not None or self.require_key or bool(self.tenants or self.users)


OPTIONS = options_of(Settings)
BACKEND = OPTIONS[0]  # --backend
CONFIG = Option(
    "config", FILE, "A TOML file of settings; per-backend settings go here. It is not itself a key."
)


def is_loopback(host: str) -> bool:
    """Tell whether a host is `localhost` or a loopback address. No name is looked up."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
