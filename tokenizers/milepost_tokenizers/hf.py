"""Load a model's own tokenizer.json and chat template, from a folder or the Hugging Face hub."""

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

_MAX_INLINE_CHARACTERS = 16_384  # less is tokenised about as soon as a thread could be woken
# Turning the ids into Python's own holds the interpreter's lock, so it is done a little at a time.
_MAX_BATCH_CHARACTERS = 1 << 16


class HfTokenizer:
    """The tokenizer in a tokenizer.json, run in this process."""

    def __init__(self, file: Path, executor: Executor | None, bos: str = "") -> None:
        """Load a file. `bos` is put before every prompt, unless the file sees to that itself."""
        self._compiled = Tokenizer.from_file(str(file)).compile()
        self._executor = executor
        self._bos_ids = self._encode_one(bos)

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """Return each text's own tokens, with nothing added. Long texts go to a thread."""
        if sum(map(len, texts)) < _MAX_INLINE_CHARACTERS:
            return self._encode_all(texts, parse_special)
        loop = asyncio.get_running_loop()
        results = []
        for batch in batches(texts, _MAX_BATCH_CHARACTERS):
            work = loop.run_in_executor(self._executor, self._encode_all, batch, parse_special)
            results += await work
        return results

    async def encode_prompt(self, text: str) -> "array[int]":
        """Return a text's tokens with whatever the model puts around a prompt, such as BOS."""
        ids = self._encode_one(text, add_special=True)
        if ids[: len(self._bos_ids)] == self._bos_ids:
            return ids
        return self._bos_ids + ids

    def _encode_all(self, texts: Sequence[str], parse_special: bool) -> "list[array[int]]":
        return [self._encode_one(text, parse_special) for text in texts]

    def _encode_one(
        self,
        text: str,
        parse_special: bool = True,
        add_special: bool = False,
    ) -> "array[int]":
        encoding = self._compiled.encode(
            text,
            add_special_tokens=add_special,
            encode_special_tokens=not parse_special,
            padding=None,
            truncation=None,
        )
        return array("I", encoding.ids)


def load(
    name: str,
    executor: Executor | None,
    build: Build,
) -> tuple[HfTokenizer, ChatTemplate | None]:
    """Return a model's tokenizer, and its template unless it is a base model.

    `name` is a tokenizer.json, a folder or a name on the hub. This blocks, and may download.
    """
    path = Path(name).expanduser()
    tokenizer_file: Path | None
    if path.is_file():
        location = str(path.parent)
        tokenizer_file = path
    else:
        location = name
        tokenizer_file = _find_file(location, "tokenizer.json")
    if tokenizer_file is None:
        raise FileNotFoundError("tokenizer.json")

    config = {}
    config_file = _find_file(location, "tokenizer_config.json")
    if config_file is not None:
        config = json.loads(config_file.read_bytes())
    bos = _token_text(config, "bos_token")
    eos = _token_text(config, "eos_token")

    template = None
    sources = _template_sources(location, config)
    if sources.get("default"):
        tool_source = sources.get("tool_use")
        template = ChatTemplate(sources["default"], bos, eos, tool_source=tool_source, build=build)
    added_bos = ""
    if config.get("add_bos_token"):
        added_bos = bos
    return HfTokenizer(tokenizer_file, executor, added_bos), template


def _template_sources(location: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's templates by their names. A file of its own outranks the configuration."""
    template_file = _find_file(location, "chat_template.jinja")
    if template_file is not None:
        return {"default": template_file.read_text(encoding="utf-8")}
    configured = config.get("chat_template")
    if isinstance(configured, list):
        return {named["name"]: named["template"] for named in configured}
    return {"default": configured}


def _find_file(location: str, filename: str) -> Path | None:
    """Return one of a model's files from a folder or the hub, or None if the model has none."""
    folder = Path(location).expanduser()
    if folder.is_dir():
        if (folder / filename).is_file():
            return folder / filename
        return None

    from huggingface_hub import hf_hub_download  # slow to import, and a folder has no need of it
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(location, filename))
    except EntryNotFoundError:
        return None


def _token_text(config: Mapping[str, Any], field: str) -> str:
    """Return the text of a special token, which a configuration gives bare or in an object."""
    token = config.get(field) or ""
    if isinstance(token, dict):
        return str(token["content"])
    return str(token)
