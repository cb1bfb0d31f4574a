"""Ollama's routes, and what a request to one of them asks of the model's runner."""

import re

from milepost.engines.base import Fields, ModelUse
from milepost.engines.routes import OLLAMA_API, STANDARD, TOKENS_ONLY, Routes

# Ollama's own routes for prompts, each with the field that has the prompt.
PROMPT_FIELDS = {"/api/chat": "messages", "/api/generate": "prompt"}
COMPATIBLE_PATHS = {"/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"}
PATHS = OLLAMA_API | COMPATIBLE_PATHS
ROUTES = Routes(
    STANDARD | OLLAMA_API,
    listings=("/api/version", "/api/tags", "/api/ps"),
    manages=frozenset({"/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"}),
)

# Ollama starts a runner again for a request that has other values of these.
RUNNER_OPTIONS = (
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "use_mmap",
    "num_thread",
    "draft_num_predict",
)

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"(?:{_TERM.pattern})+")
MAX_DURATION_LENGTH = 64


def use_of(path: str, fields: Fields) -> ModelUse:
    """Return what a request does with a model that is in memory."""
    if path in TOKENS_ONLY:
        return ModelUse.NONE
    if path not in PROMPT_FIELDS or fields.get(PROMPT_FIELDS[path]):
        return ModelUse.RUNS
    if keep_alive_seconds(fields.get("keep_alive")) == 0:
        return ModelUse.UNLOADS
    return ModelUse.LOADS


def runs_prompt(path: str, fields: Fields) -> bool:
    """Tell whether a request has a runner prefill a prompt, and generate."""
    takes_prompts = path in PROMPT_FIELDS or path in COMPATIBLE_PATHS
    return takes_prompts and use_of(path, fields) is ModelUse.RUNS


def load_fields(path: str, fields: Fields) -> Fields:
    """Return the fields by which a bare load starts the runner that a request would.

    `keep_alive` is left to the request itself, since a short one would end the runner before it.
    """
    if path not in PROMPT_FIELDS:  # the other routes ignore them
        return {}
    return {name: fields[name] for name in ("options", "shift") if name in fields}


def runner_wanted(path: str, fields: Fields) -> str:
    """Return a text that is equal for any two requests which one runner of a model can serve."""
    given = load_fields(path, fields)
    options = given.get("options")
    if not isinstance(options, dict):
        options = {}
    return repr([given.get("shift"), *map(options.get, RUNNER_OPTIONS)])


def keep_alive_seconds(value: object) -> float | None:
    """Read a `keep_alive`, such as 0 or "1h30m". Return None if it is unset, endless or wrong."""
    text = str(value)
    if len(text) > MAX_DURATION_LENGTH:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
