"""Check the value of `--tokenizer`, and suggest what a mistaken one may have meant."""

import re
from difflib import get_close_matches
from pathlib import Path

_FORMS_BY_KIND = {
    "auto": "auto",
    "engine": "engine",
    "estimate": "estimate",
    "hf": "hf:NAME_OR_PATH",
    "tiktoken": "tiktoken:NAME_OR_PATH",
}
_TIKTOKEN_ENCODINGS = (
    "o200k_base",
    "o200k_harmony",
    "cl100k_base",
    "p50k_base",
    "p50k_edit",
    "r50k_base",
    "gpt2",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_tokenizer(spec: str) -> None:
    """Raise ValueError for a `--tokenizer` that can be seen to be wrong without loading it."""
    kind, colon, name = spec.partition(":")
    if kind not in _FORMS_BY_KIND:
        raise ValueError(f"unknown tokenizer {spec!r}; {_advice_for_kind(kind)}")
    form = _FORMS_BY_KIND[kind]
    takes_name = ":" in form
    lacks_name = takes_name and not name
    has_stray_name = colon and not takes_name
    if lacks_name or has_stray_name:
        raise ValueError(f"tokenizer {spec!r} should be written {form}")
    if kind == "hf":
        _check_hf(name)
    elif kind == "tiktoken":
        _check_tiktoken(name)


def _advice_for_kind(kind: str) -> str:
    similar = get_close_matches(kind.lower(), _FORMS_BY_KIND, n=1)
    if similar:
        return f"did you mean {_FORMS_BY_KIND[similar[0]]}?"
    return f"choose from {', '.join(_FORMS_BY_KIND.values())}"


def _check_hf(name: str) -> None:
    path = _expanded(name)
    if path.is_dir() and not (path / "tokenizer.json").is_file():
        raise ValueError(f"the folder {name!r} holds no tokenizer.json")
    is_hub_name = _HUB_NAME.fullmatch(name) and not name.endswith(".json")
    if not path.exists() and not is_hub_name:
        problem = f"{name!r} is neither an existing path nor a hub name such as Qwen/Qwen3-8B"
        raise ValueError(problem)


def _check_tiktoken(name: str) -> None:
    if name in _TIKTOKEN_ENCODINGS or _expanded(name).is_file():
        return
    suggestions = get_close_matches(name, _TIKTOKEN_ENCODINGS, n=1) or _TIKTOKEN_ENCODINGS
    problem = f"{name!r} is neither a tiktoken encoding nor a file"
    raise ValueError(f"{problem}; did you mean tiktoken:{suggestions[0]}?")


def _expanded(name: str) -> Path:
    """Return a path with `~` expanded, or as it is if it names a user who does not exist."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        return Path(name)
