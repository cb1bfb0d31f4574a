"""The top-level settings. To add one: a field in `Settings`, a row here and a row in docs/settings.md.

Defaults and the lists of choices live in `milepost.config` alone.
"""

import re

from milepost.config import Settings, Tenant, kinds
from milepost.config.backend_url import URL
from milepost.config.kinds import (
    BOOLEAN,
    DIRECTORY,
    FILE,
    HOST_NAME,
    ORIGIN,
    ROUTE,
    SECONDS,
    SECONDS_OR_ZERO,
    SECRET,
    SIZE,
    Kind,
    integer,
    one_of,
    text,
)
from milepost.config.option import Option
from milepost.config.redis_url import read_redis_url


def read_tokenizer(raw: object) -> str:
    from milepost.prompts.spec import check_tokenizer  # --help should not wait for the tokenizers

    spec = kinds.read_text(raw)
    check_tokenizer(spec)
    return spec


def read_prefix(raw: object) -> str:
    if not set(prefix := kinds.read_text(raw)).isdisjoint("{}"):  # it becomes the keys' hash tag
        raise kinds.expected("a name without braces", raw)
    return prefix


def read_tenant(raw: object) -> Tenant:
    name, _, key = raw.strip().partition("=") if isinstance(raw, str) else ("", "", "")
    if not re.fullmatch(r"[\w.@-]{1,64}", name, re.ASCII) or not key:
        raise ValueError("expected NAME=KEY, with a name of letters, digits and . _ @ -")
    return Tenant(name, kinds.read_secret(key))


REPAIRS = ("attribution-line", "tool-order")

CONFIG = Option("config", FILE, "a TOML file of settings; per-backend settings go here")
BACKEND = Option("backend", URL, "an inference server; repeat for each", many=True, stored_as="backends")

OPTIONS = (
    BACKEND,
    Option("host", text("ADDRESS"), "the address to listen on"),
    Option("port", integer(0, 65535), "the port to listen on; 0 takes a free one"),
    Option(
        "tokenizer",
        Kind("SPEC", read_tokenizer),
        "how prompts are counted: auto, engine, estimate, hf:NAME_OR_PATH or tiktoken:NAME_OR_PATH",
    ),
    Option("strategy", one_of(Settings, "strategy"), "how a backend is chosen"),
    Option("steer", one_of(Settings, "steer"), "how far Milepost may direct an engine's cache"),
    Option("state-dir", DIRECTORY, "where Milepost keeps what outlives it (default: $XDG_STATE_HOME/milepost)"),
    Option("redis", Kind("URL", read_redis_url), "share state with other replicas through this Redis or Valkey"),
    Option("redis-prefix", Kind("NAME", read_prefix), "keeps deployments on one Redis apart"),
    Option("redis-timeout", SECONDS, "the longest wait for Redis before going on without it"),
    Option("claim-period", SECONDS, "how long a dead replica's slots stay claimed"),
    Option("checkpoint-dir", DIRECTORY, "the engines' --slot-save-path, where it is mounted here too"),
    Option("prompt-cache-policy", one_of(Settings, "prompt_cache_policy"), "which saved checkpoints a chain keeps"),
    Option("prompt-cache", integer(0), "saved checkpoints in a chain"),
    Option("prompt-cache-every", integer(0), "the spacing that policies aim for (default: 1/16 of a slot, up to 8192)"),
    Option("prompt-cache-tail", BOOLEAN, "keep the engine's extra checkpoint near the prompt's end"),
    Option("prompt-cache-entries", integer(), "conversations with saved checkpoints", raised_to=1),
    Option("prompt-cache-budget", SIZE, "the most that saved checkpoints may take up"),
    Option(
        "prompt-cache-writes",
        SIZE,
        "the most that one backend may save in an hour (default: 400 GB a day for each disk)",
    ),
    Option("api-key", SECRET, "the key that clients must send"),
    Option("admin-key", SECRET, "the key to the admin API (default: one is made if clients need a key)"),
    Option("allow-origin", ORIGIN, "a web page that may call without a key; repeatable", True, "allowed_origins"),
    Option("allow-host", HOST_NAME, "a public name to answer to without a key; repeatable", True, "allowed_hosts"),
    Option("tenant", Kind("NAME=KEY", read_tenant), "a client key with its own cache; repeatable", True, "tenants"),
    Option(
        "repair", kinds.choice(*REPAIRS), "steady a part of prompts that keeps changing; repeatable", True, "repairs"
    ),
    Option("record", FILE, "append a trace for `milepost simulate`; it holds no prompts"),
    Option("max-body", SIZE, "the largest request body, after decoding"),
    Option("pass", ROUTE, "forward a route that is otherwise refused; repeatable", many=True, stored_as="passes"),
    Option("max-chains", integer(1), "conversations remembered for each backend"),
    Option("connect-timeout", SECONDS, "the longest wait for a connection to a backend"),
    Option("idle-timeout", SECONDS_OR_ZERO, "the longest silence from a backend; 0 is no limit"),
    Option("queue-timeout", SECONDS, "the longest wait for a free slot"),
    Option("client-timeout", SECONDS, "how long a client may stall its request or leave its answer unread"),
    Option("drain-timeout", SECONDS_OR_ZERO, "how long requests may go on after SIGTERM or SIGINT"),
    Option("heartbeat", SECONDS_OR_ZERO, "the silence after which a streaming client gets a heartbeat; 0 is never"),
    Option("max-queue", integer(0), "requests that may wait for a free slot"),
    Option("max-buffered", SIZE, "the most that all request bodies in progress may take up"),
    Option("probe-interval", SECONDS, "the time between health probes"),
    Option("probe-timeout", SECONDS, "the longest wait for a probe's answer"),
    Option("log-level", one_of(Settings, "log_level"), "the least severe level that is logged"),
    Option("log-format", one_of(Settings, "log_format"), "auto is console on a terminal and json otherwise"),
)
