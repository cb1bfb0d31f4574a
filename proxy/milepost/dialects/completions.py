"""Prompts with no chat template: OpenAI's Completions, and llama.cpp's /completion and /infill."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from milepost.dialects.media import marker
from milepost.dialects.request import Raw, Uninterpretable, objects, string


def read(body: Mapping[str, Any]) -> Raw:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]  # a batch of one
    if isinstance(prompt, dict):
        text, files = string(prompt, "prompt_string"), prompt.get("multimodal_data")
        if isinstance(files, list) and files:
            # The text names the places of its media with a marker of the server's choosing, so the files go first.
            return Raw(["".join(map(marker, files)) + text], media=True, verbatim=False)
        prompt = text
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(prompt, str):
        return Raw([prompt])
    return Raw(_mixed(prompt))


def read_infill(body: Mapping[str, Any]) -> Raw:
    """The parts in the engine's usual order. It adds separators and trims them to its batch size."""
    parts = [
        f"{string(chunk, 'filename')}\n{string(chunk, 'text')}"
        for chunk in objects(body.get("input_extra"), "input_extra")
    ]
    parts += [string(body, "input_prefix") + string(body, "prompt"), string(body, "input_suffix")]
    if not any(parts):
        raise Uninterpretable("there is no prompt")
    return Raw([part for part in parts if part], verbatim=False)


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
