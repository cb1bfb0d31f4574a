"""The one table of `llama-server`'s flags, under each of their spellings and variables."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from milepost.engines.launch import Flag

VARIABLE_PREFIX = "LLAMA_ARG_"

# The model
MODEL = Flag(("-m", "--model"), "LLAMA_ARG_MODEL")
REPOSITORY = Flag(("-hf", "-hfr", "--hf-repo"), "LLAMA_ARG_HF_REPO")
DOWNLOADS = (
    REPOSITORY,
    Flag(("-hff", "--hf-file"), "LLAMA_ARG_HF_FILE"),
    Flag(("-mu", "--model-url"), "LLAMA_ARG_MODEL_URL"),
    Flag(("-dr", "--docker-repo"), "LLAMA_ARG_DOCKER_REPO"),
)
PROJECTOR = Flag(("-mm", "--mmproj"), "LLAMA_ARG_MMPROJ")
PROJECTOR_URL = Flag(("-mmu", "--mmproj-url"), "LLAMA_ARG_MMPROJ_URL")
PRESETS = Flag(("--models-preset",), "LLAMA_ARG_MODELS_PRESET")

# How clients reach it
HOST = Flag(("--host",), "LLAMA_ARG_HOST")
PORT = Flag(("--port",), "LLAMA_ARG_PORT")
API_PREFIX = Flag(("--api-prefix",), "LLAMA_ARG_API_PREFIX")
CORS_ORIGINS = Flag(("--cors-origins",), "LLAMA_ARG_CORS_ORIGINS")
OPEN_TOOLS = Flag(
    ("--allow-unauthenticated-tools",), "LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS", switch=True
)
CONNECT = Flag(("--connect",), "LLAMA_ARG_CONNECT", switch=True)
KEY = Flag(("--api-key",), "LLAMA_API_KEY")
KEY_FILE = Flag(("--api-key-file",), "LLAMA_ARG_API_KEY_FILE")
CERTIFICATE = Flag(("--ssl-cert-file",), "LLAMA_ARG_SSL_CERT_FILE")
CERTIFICATE_KEY = Flag(("--ssl-key-file",), "LLAMA_ARG_SSL_KEY_FILE")

# Its slots and caches
SLOT_SAVE_PATH = Flag(("--slot-save-path",), "LLAMA_ARG_SLOT_SAVE_PATH")
PARALLEL = Flag(("-np", "--parallel"), "LLAMA_ARG_N_PARALLEL")
CACHE_RAM = Flag(("-cram", "--cache-ram"), "LLAMA_ARG_CACHE_RAM")
KV_UNIFIED = Flag(
    ("-kvu", "--kv-unified"),
    "LLAMA_ARG_KV_UNIFIED",
    switch=True,
    negations=("-no-kvu", "--no-kv-unified"),
)
CACHE_IDLE_SLOTS = Flag(
    ("--cache-idle-slots",),
    "LLAMA_ARG_CACHE_IDLE_SLOTS",
    switch=True,
    negations=("--no-cache-idle-slots",),
)
CHECKPOINTS = Flag(
    ("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints"),
    "LLAMA_ARG_CTX_CHECKPOINTS",
)
CHECKPOINT_STEP = Flag(("-cms", "--checkpoint-min-step"), "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT")

BATCH = Flag(("-b", "--batch-size"), "LLAMA_ARG_BATCH")
UBATCH = Flag(("-ub", "--ubatch-size"), "LLAMA_ARG_UBATCH")
SWA_FULL = Flag(("--swa-full",), "LLAMA_ARG_SWA_FULL", switch=True)


class Shorthand(NamedTuple):
    """Flags such as `--fim-qwen-3b-default`, each of which names a model and sets other flags.

    The engine's `--help` does not say what they set.
    """

    flags: re.Pattern[str]
    sets: Mapping[Flag, int]


SHORTHANDS = (
    Shorthand(
        re.compile(r"--embd-gemma-default"), {PORT: 8011, BATCH: 2048, UBATCH: 2048, PARALLEL: 32}
    ),
    Shorthand(re.compile(r"--fim-qwen-.+-(default|spec)"), {PORT: 8012, BATCH: 1024, UBATCH: 1024}),
    Shorthand(
        re.compile(r"--gpt-oss-.+-default"), {PORT: 8013, BATCH: 32768, UBATCH: 2048, PARALLEL: 2}
    ),
    Shorthand(re.compile(r"--vision-gemma-.+-default"), {PORT: 8014}),
)

# The flag behind each of `LlamaOptions`, by the option's key.
OPTIONS: Mapping[str, Flag] = {
    "cache-ram": CACHE_RAM,
    "kv-unified": KV_UNIFIED,
    "cache-idle-slots": CACHE_IDLE_SLOTS,
    "ctx-checkpoints": CHECKPOINTS,
    "checkpoint-min-step": CHECKPOINT_STEP,
    "checkpoint-every-n-tokens": Flag(("-cpent", "--checkpoint-every-n-tokens")),
    "batch-size": BATCH,
    "ubatch-size": UBATCH,
    "swa-full": SWA_FULL,
    "slot-prompt-similarity": Flag(("-sps", "--slot-prompt-similarity")),
}
# The engine's defaults for the options that Milepost has to guess unless it sees the command line.
DEFAULTS: Mapping[str, float] = {"cache-ram": 8192, "slot-prompt-similarity": 0.1}
DEFAULT_BATCH = 2048
DEFAULT_UBATCH = 512

# Patterns for the flags and variables that leave the computed state as it is. They match a
# `plain_name` without its leading "no-".
_HARMLESS = (
    # Where the model comes from. Its files speak for it.
    "m model mu model-url dr docker-repo hf[rft]? hf-(repo|file|token) offline models-.*",
    # The server
    "a alias tags host port reuse-port api-.* ssl-.* cors-.* (static-)?path (web)?ui(-.*)?",
    "tools(-.*)? mcp-.* ag agent allow-.* connect(-.*)? to timeout sse-.* metrics props slots",
    "endpoint-.* media-.* sleep-idle-seconds warmup slot-save-path v lv verbose verbosity log-.*",
    "perf",
    # The size of the context, batches and caches
    "c ctx-size kv-unified-per-slot fit[tc]? fit-.* b batch(-size)? ub ubatch(-size)? cb nocb",
    "cont-batching cram cache-(ram|idle-slots|prompt) ctxcp (ctx|swa)-checkpoints cms cpent",
    "checkpoint-.* sps slot-prompt-similarity",
    # Where and how fast it computes, which changes only the rounding
    "t tb threads(-.*)? cpu-.* prio(-.*)? poll(-.*)? numa mlock mmap (load|lazy)-mode lm lzm dev",
    "device rpc ngl (n-)?gpu-layers sm split-mode ts tensor-split mg main-gpu ot override-tensor",
    "n?cmoe n-cpu-.* moe-cache-.* n?kvo .*-offload check-tensors",
    # What makes a prompt's tokens, which are compared themselves
    "jinja chat-template(-.*)? rea reasoning(-.*)? think(-.*)? skip-chat-parsing prefill-assistant",
    # Sampling
    "n (n-)?predict s seed samplers? sampl.*-seq temp(erature)? top-.* min-p typical(-p)? xtc-.*",
    "repeat-.* .*-penalty dry-.* adaptive-.* dynatemp-.* mirostat(-.*)? l logit-bias ignore-eos",
    "grammar(-file)? jf? json-schema(-file)? bs backend-sampling",
    "(spec-)?draft(-[np])?(-m(ax|in)|-split)? spec-ngram-.*",
)
_ANY_HARMLESS = re.compile("|".join(" ".join(_HARMLESS).split()))


def plain_name(name: str) -> str:
    """Return one name for a flag and its variable: `ctx-size` for `LLAMA_ARG_CTX_SIZE` too."""
    return name.removeprefix(VARIABLE_PREFIX).lstrip("-").replace("_", "-").lower()


def is_harmless(name: str) -> bool:
    """Tell whether the flag with this `plain_name` is known to leave the computed state alone."""
    return _ANY_HARMLESS.fullmatch(name.removeprefix("no-")) is not None


def has_automatic_slots(parallel: str | None) -> bool:
    """Tell whether the engine picks the number of slots, given the value of `PARALLEL`.

    They then share one KV pool, whatever `KV_UNIFIED` says.
    """
    return not parallel or parallel.startswith("-")
