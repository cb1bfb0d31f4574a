"""Checks the value of `--tokenizer`."""

import re
from difflib import get_close_matches
from pathlib import Path

_FORMS = {
    form.partition(":")[0]: form for form in ("auto", "engine", "estimate", "hf:NAME_OR_PATH", "tiktoken:NAME_OR_PATH")
}
_ENCODINGS = ("o200k_base", "o200k_harmony", "cl100k_base", "p50k_base", "p50k_edit", "r50k_base", "gpt2")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_tokenizer(spec: str) -> None:
    """Raises ValueError for what can be seen to be wrong without loading anything."""
    kind, colon, name = spec.partition(":")
    if kind not in _FORMS:
        near = get_close_matches(kind.lower(), _FORMS, n=1)
        advice = f"did you mean {_FORMS[near[0]]}?" if near else f"choose from {', '.join(_FORMS.values())}"
        raise ValueError(f"unknown tokenizer {spec!r}; {advice}")
    takes_name = ":" in _FORMS[kind]
    if (takes_name and not name) or (colon and not takes_name):
        raise ValueError(f"tokenizer {spec!r} should be written {_FORMS[kind]}")
    if kind == "hf":
        _check_hf(name)
    elif kind == "tiktoken" and name not in _ENCODINGS and not _path(name).is_file():
        near = get_close_matches(name, _ENCODINGS, n=1) or [_ENCODINGS[0]]
        raise ValueError(f"{name!r} is neither a tiktoken encoding nor a file; did you mean tiktoken:{near[0]}?")


def _check_hf(name: str) -> None:
    path = _path(name)
    if path.is_dir() and not (path / "tokenizer.json").is_file():
        raise ValueError(f"the folder {name!r} holds no tokenizer.json")
    if not path.exists() and (name.endswith(".json") or not _HUB_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is neither an existing path nor a hub name such as Qwen/Qwen3-8B")


def _path(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:  # no such user
        return Path(name)
