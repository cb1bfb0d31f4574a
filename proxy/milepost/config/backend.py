"""What a user can say about one backend."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Policy = Literal["lru", "log", "spread"]


@dataclass(frozen=True, slots=True)
class BackendSettings:
    """One `[[backend]]` table. None means: ask the engine, learn it, or use the engine's default."""

    url: str  # with a scheme, without a trailing slash or /v1
    name: str  # host:port unless given
    engine: Literal["auto", "llama.cpp", "strata", "swiftlm", "vllm", "sglang", "ollama", "mlx-lm", "openai"] = "auto"
    key: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    models: tuple[str, ...] = ()  # names to serve besides those that the backend lists
    tenants: tuple[str, ...] = ()  # the only ones that may use it; they share its cache unless the engine has a salt
    slots: int | None = None  # requests that it runs at once
    model_kind: Literal["auto", "attention", "hybrid", "window"] = "auto"
    window: int | None = None  # a sliding window's length in tokens
    prefill_rate: float | None = None  # tokens a second, until measured

    # llama.cpp, under its own flag names
    cache_ram: int | None = None  # MiB; 0 is off and -1 unlimited
    kv_unified: bool | None = None
    cache_idle_slots: bool = True
    ctx_checkpoints: int = 32
    checkpoint_min_step: int = 8192
    checkpoint_every_n_tokens: int = 8192
    batch_size: int = 2048
    ubatch_size: int = 512
    slot_prompt_similarity: float | None = None

    # Strata, under its own flag names
    prompt_cache: int = 6
    prompt_cache_every: int = 16384
    prompt_cache_root: int = 2048
    prompt_cache_policy: Policy = "lru"
    prompt_cache_tail: bool = False
    prefill: int = 2048
    conversation_cache_mib: int = 0
    conversation_cache_slots: int = 4
    conversation_cache_min_tokens: int = 0

    # SwiftLM, and mlx-lm
    prompt_cache_entries: int = 1
    prompt_cache_size: int = 10

    # vLLM and SGLang, where the server does not say
    block_size: int = 16
    cache_tokens: int | None = None
    kv_events: bool = True
    kv_events_port: int | None = None
    kv_events_replay_port: int | None = None

    # other servers
    cache: Literal["paged", "entries", "chain"] = "paged"
