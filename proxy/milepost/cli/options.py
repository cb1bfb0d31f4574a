"""Every setting. To add one: a field in `milepost.config`, a row here and a row in docs/settings.md.

Defaults and the lists of choices live in `milepost.config` alone.
"""

from typing import get_args, get_type_hints

from milepost.cli import kinds
from milepost.cli.backend_url import URL
from milepost.cli.kinds import (
    BOOLEAN,
    FILE,
    FRACTION,
    RATE,
    ROUTE,
    SECONDS,
    SECONDS_OR_ZERO,
    SECRET,
    SIZE,
    Kind,
    integer,
    text,
)
from milepost.cli.option import Option
from milepost.config import BackendSettings, Settings


def one_of(owner: type, field: str) -> Kind:
    """The choices of a field annotated with a `Literal`."""
    return kinds.choice(*get_args(get_type_hints(owner)[field]))


def read_tokenizer(raw: object) -> str:
    from milepost.identify.spec import check_tokenizer  # --help should not wait for the tokenizers

    spec = kinds.read_text(raw)
    check_tokenizer(spec)
    return spec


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
    Option("api-key", SECRET, "the key that clients must send"),
    Option("max-body", SIZE, "the largest request body, after decoding"),
    Option("pass", ROUTE, "forward a route that is otherwise refused; repeatable", many=True, stored_as="passes"),
    Option("max-chains", integer(1), "conversations remembered for each backend"),
    Option("connect-timeout", SECONDS, "the longest wait for a connection to a backend"),
    Option("idle-timeout", SECONDS_OR_ZERO, "the longest silence from a backend; 0 is no limit"),
    Option("queue-timeout", SECONDS, "the longest wait for a free slot"),
    Option("probe-interval", SECONDS, "the time between health probes"),
    Option("probe-timeout", SECONDS, "the longest wait for a probe's answer"),
    Option("log-level", one_of(Settings, "log_level"), "the least severe level that is logged"),
    Option("log-format", one_of(Settings, "log_format"), "auto is console on a terminal and json otherwise"),
)

# The keys of a [[backend]] table.
BACKEND_OPTIONS = (
    Option("url", URL, "where the server listens"),
    Option("name", Kind("NAME", kinds.read_header_value), "its name in headers and logs"),
    Option("engine", one_of(BackendSettings, "engine"), "what kind of server it is"),
    Option("key", SECRET, "the key to send it"),
    Option("ca-file", FILE, "certificates to trust for HTTPS"),
    Option("models", text("NAME"), "names to serve besides those that it lists", many=True),
    Option("slots", integer(1), "requests that it runs at once"),
    Option("model-kind", one_of(BackendSettings, "model_kind"), "whether the model can rewind"),
    Option("window", integer(1), "a sliding window's length in tokens"),
    Option("prefill-rate", RATE, "tokens read a second, until measured"),
    Option("cache-ram", integer(-1), "llama.cpp's host cache in MiB; 0 is off and -1 unlimited"),
    Option("kv-unified", BOOLEAN, "whether llama.cpp's slots share one pool"),
    Option("cache-idle-slots", BOOLEAN, "whether llama.cpp saves idle slots when a task starts"),
    Option("ctx-checkpoints", integer(0), "llama.cpp's checkpoints a slot"),
    Option("checkpoint-every-n-tokens", integer(-1), "the spacing of llama.cpp's periodic checkpoints"),
    Option("batch-size", integer(1), "llama.cpp's logical batch"),
    Option("ubatch-size", integer(1), "llama.cpp's physical batch"),
    Option("slot-prompt-similarity", FRACTION, "the share of a prompt that must match for llama.cpp to reuse a slot"),
    Option("cache", one_of(BackendSettings, "cache"), "how another server's cache works"),
    Option("block-size", integer(1), "tokens in a block of a paged cache"),
    Option("cache-tokens", integer(1), "the capacity of a paged cache"),
    Option("prompt-cache-entries", integer(), "conversations in a cache of entries", raised_to=1),
    Option("prompt-cache", integer(0), "checkpoints in a chain"),
    Option("prompt-cache-every", integer(0), "the spacing of a chain's periodic checkpoints"),
    Option("prompt-cache-policy", one_of(BackendSettings, "prompt_cache_policy"), "which checkpoints a chain keeps"),
    Option("prompt-cache-tail", BOOLEAN, "whether a chain takes an extra checkpoint near the prompt's end"),
)
