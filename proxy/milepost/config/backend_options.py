"""The keys of a [[backend]] table. To add one: a field in `BackendSettings`, a row here and one in docs/backends.md."""

from milepost.config import BackendSettings, kinds
from milepost.config.backend_url import URL
from milepost.config.kinds import BOOLEAN, FILE, FRACTION, RATE, SECRET, Kind, integer, one_of, text
from milepost.config.option import Option

BACKEND_OPTIONS = (
    Option("url", URL, "where the server listens"),
    Option("name", Kind("NAME", kinds.read_header_value), "its name in headers and logs"),
    Option("engine", one_of(BackendSettings, "engine"), "what kind of server it is"),
    Option("key", SECRET, "the key to send it"),
    Option("ca-file", FILE, "certificates to trust for HTTPS"),
    Option("models", text("NAME"), "names to serve besides those that it lists", many=True),
    Option("tenants", text("NAME"), "the only tenants that may use it", many=True),
    Option("slots", integer(1), "requests that it runs at once"),
    Option("model-kind", one_of(BackendSettings, "model_kind"), "whether the model can rewind"),
    Option("window", integer(1), "a sliding window's length in tokens"),
    Option("prefill-rate", RATE, "tokens read a second, until measured"),
    Option("cache-ram", integer(-1), "llama.cpp's prompt cache in MiB; 0 is off and -1 unlimited"),
    Option("kv-unified", BOOLEAN, "whether llama.cpp's slots share one pool"),
    Option("cache-idle-slots", BOOLEAN, "whether llama.cpp saves idle slots when a task starts"),
    Option("ctx-checkpoints", integer(0), "llama.cpp's checkpoints a slot"),
    Option("checkpoint-min-step", integer(0), "the spacing of llama.cpp's checkpoints at user messages"),
    Option("checkpoint-every-n-tokens", integer(-1), "the spacing of an older llama.cpp's periodic checkpoints"),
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
    Option("prompt-cache-root", integer(0), "the shortest system prompt that Strata takes a checkpoint after"),
    Option("prefill", integer(1), "tokens that Strata reads at a time"),
    Option("conversation-cache-mib", integer(0), "Strata's room for parked conversations; 0 is off"),
    Option("conversation-cache-slots", integer(0, 1024), "conversations that Strata parks"),
    Option("conversation-cache-min-tokens", integer(0), "the shortest conversation that Strata parks"),
    Option("prompt-cache-size", integer(1, 1024), "entries in mlx-lm's cache"),
    Option("kv-events", BOOLEAN, "whether to follow the KV events of vLLM or SGLang"),
    Option("kv-events-port", integer(1, 65535), "where the backend's host publishes KV events"),
    Option("kv-events-replay-port", integer(1, 65535), "where the backend's host replays KV events"),
)
