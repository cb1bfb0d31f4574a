"""Prompts with no chat template: OpenAI's Completions, and llama.cpp's /completion and /infill."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from milepost.dialects.fields import body_fields, item_fields, unknown
from milepost.dialects.media import marker
from milepost.dialects.request import Raw, Uninterpretable, objects, string

_BODY = body_fields("prompt")
_PROMPT = item_fields("prompt_string", "multimodal_data")
_INFILL = body_fields("prompt", "input_extra", "input_prefix", "input_suffix")
_CHUNK = item_fields("filename", "text", "time")  # llama.vim stamps each chunk with its time


def read(body: Mapping[str, Any]) -> Raw:
    prompt, found = body.get("prompt"), unknown(body, _BODY)
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]  # a batch of one
    if isinstance(prompt, dict):
        found += unknown(prompt, _PROMPT, "prompt")
        text, files = string(prompt, "prompt_string"), prompt.get("multimodal_data")
        if isinstance(files, list) and files:
            # The text names the places of its media with a marker of the server's choosing, so the files go first.
            return Raw(["".join(map(marker, files)) + text], media=True, verbatim=False, unknown=found)
        prompt = text
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(prompt, str):
        return Raw([prompt], unknown=found)
    return Raw(_mixed(prompt), unknown=found)


def read_infill(body: Mapping[str, Any]) -> Raw:
    """The parts in the engine's usual order. It adds separators and trims them to its batch size."""
    chunks = objects(body.get("input_extra"), "input_extra")
    found = unknown(body, _INFILL) + "".join(unknown(chunk, _CHUNK, index) for index, chunk in enumerate(chunks))
    parts = [f"{string(chunk, 'filename')}\n{string(chunk, 'text')}" for chunk in chunks]
    parts += [string(body, "input_prefix") + string(body, "prompt"), string(body, "input_suffix")]
    if not any(parts):
        raise Uninterpretable("there is no prompt")
    return Raw([part for part in parts if part], verbatim=False, unknown=found)


def _mixed(prompt: Any) -> list[str | list[int]]:
    """A list is one prompt if it holds a token id, and a batch if it does not."""
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else set()
    if int not in kinds or not kinds <= {int, str}:
        raise Uninterpretable("the prompt is a batch, or neither text nor tokens")
    parts: list[str | list[int]] = []
    for kind, group in groupby(prompt, type):
        run = list(group)
        if kind is str:
            parts.extend(run)
        elif min(run) >= 0 and max(run) < 2**31:
            parts.append(run)
        else:
            raise Uninterpretable("a token id is out of range")
    return parts
