"""A model's own tokenizer.json and chat template, from a folder or the Hugging Face hub."""

import asyncio
import json
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from milepost_tokenizers.steps import batches
from milepost_tokenizers.template import Build, ChatTemplate

_INLINE_CHARACTERS = 16_384  # less text than this is tokenised about as soon as a thread could be woken
_BATCH_CHARACTERS = 1 << 16  # turning the ids into Python's own holds the interpreter's lock, so a little at a time


class HfTokenizer:
    def __init__(self, file: Path, executor: Executor | None, bos: str = "") -> None:
        """`bos` starts every prompt, if the file's own post-processor does not see to that."""
        self._compiled = Tokenizer.from_file(str(file)).compile()
        self._executor = executor
        self._bos = self._ids(bos)

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        if sum(map(len, texts)) < _INLINE_CHARACTERS:
            return self._each(texts, parse_special)
        results = []
        for batch in batches(texts, _BATCH_CHARACTERS):
            results += await asyncio.get_running_loop().run_in_executor(
                self._executor, self._each, batch, parse_special
            )
        return results

    async def encode_prompt(self, text: str) -> "array[int]":
        ids = self._ids(text, add_special=True)
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _each(self, texts: Sequence[str], parse_special: bool) -> "list[array[int]]":
        return [self._ids(text, parse_special) for text in texts]

    def _ids(self, text: str, parse_special: bool = True, add_special: bool = False) -> "array[int]":
        encoding = self._compiled.encode(
            text, add_special_tokens=add_special, encode_special_tokens=not parse_special, padding=None, truncation=None
        )
        return array("I", encoding.ids)


def load(name: str, executor: Executor | None, build: Build) -> tuple[HfTokenizer, ChatTemplate | None]:
    """Returns the tokenizer, and the template unless it is a base model. It blocks, and may download."""
    path = Path(name).expanduser()
    file = path if path.is_file() else _find(name, "tokenizer.json")
    if file is None:
        raise FileNotFoundError("tokenizer.json")
    place = str(path.parent) if path.is_file() else name
    config_file, template_file = _find(place, "tokenizer_config.json"), _find(place, "chat_template.jinja")
    config = json.loads(config_file.read_bytes()) if config_file else {}
    bos, eos = _token(config, "bos_token"), _token(config, "eos_token")

    stated = template_file.read_text(encoding="utf-8") if template_file else config.get("chat_template")
    sources = {one["name"]: one["template"] for one in stated} if isinstance(stated, list) else {"default": stated}
    source = sources.get("default")
    template = ChatTemplate(source, bos, eos, tool_source=sources.get("tool_use"), build=build) if source else None
    return HfTokenizer(file, executor, bos if config.get("add_bos_token") else ""), template


def _find(place: str, filename: str) -> Path | None:
    folder = Path(place).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None

    from huggingface_hub import hf_hub_download  # slow to import, and a folder has no need of it
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(place, filename))
    except EntryNotFoundError:
        return None


def _token(config: Mapping[str, Any], field: str) -> str:
    token = config.get(field) or ""
    return str(token["content"] if isinstance(token, dict) else token)
