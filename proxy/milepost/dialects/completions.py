"""Prompts with no chat template: OpenAI's Completions, and llama.cpp's /completion and /infill."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from milepost.dialects import chat, request
from milepost.dialects.dialect import Reply, warm_body
from milepost.dialects.replies import count, has_any, marks
from milepost.dialects.request import Content, Json, Raw, Uninterpretable, item_fields, string, unknown

_BODY = request.body_fields("prompt")
_PROMPT = item_fields("prompt_string", "multimodal_data")
_INFILL = request.body_fields("prompt", "input_extra", "input_prefix", "input_suffix")
_CHUNK = item_fields("filename", "text", "time")  # llama.vim stamps each chunk with its time


def read(body: Json) -> Raw:
    prompt, found = body.get("prompt"), unknown(body, _BODY)
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]  # a batch of one
    if isinstance(prompt, dict):
        found += unknown(prompt, _PROMPT, "prompt")
        text, files = string(prompt, "prompt_string"), prompt.get("multimodal_data")
        if isinstance(files, list) and files:
            # The text names the places of its media with a marker of the server's choosing, so the files go first.
            return Raw(["".join(map(Content().media, files)) + text], media=True, verbatim=False, unknown=found)
        prompt = text
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(prompt, str):
        return Raw([prompt], unknown=found)
    return Raw(_mixed(prompt), unknown=found)


def read_infill(body: Json) -> Raw:
    """Returns the parts in the engine's usual order. The engine adds separators and trims them to its batch size."""
    chunks = request.objects(body.get("input_extra"), "input_extra")
    found = unknown(body, _INFILL) + "".join(unknown(chunk, _CHUNK, index) for index, chunk in enumerate(chunks))
    parts = [f"{string(chunk, 'filename')}\n{string(chunk, 'text')}" for chunk in chunks]
    parts += [string(body, "input_prefix") + string(body, "prompt"), string(body, "input_suffix")]
    if not any(parts):
        raise Uninterpretable("there is no prompt")
    return Raw([part for part in parts if part], verbatim=False, unknown=found)


def _mixed(prompt: Any) -> list[str | list[int]]:
    """Returns the texts and runs of token ids in a list. A list with no token id is a batch, and not one prompt."""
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


def _read_usage(reply: Reply, document: Json, counts: dict[str, int]) -> None:
    """Reads llama.cpp's counts, then OpenAI's. `tokens_cached` is the slot's final length, so it is never read."""
    reply.finished |= document.get("stop") is True
    reply.prompt_tokens = count(document, "tokens_evaluated", reply.prompt_tokens)
    reply.output_tokens = count(document, "tokens_predicted", reply.output_tokens)
    chat.read_usage(reply, document, counts)


def _has_output(event: Json) -> bool:
    """Look for output in llama.cpp's form, then in OpenAI's."""
    return has_any(event, "content") or chat.has_output(event)


COMPLETIONS = replace(
    chat.CHAT,
    name="completions",
    read=read,
    history="",
    warm_fields=warm_body,
    reply_marks=marks(rb'finish_reason"\s*:\s*"|stop"\s*:\s*true'),
    reply_fields=(*chat.CHAT.reply_fields, "stop"),
    read_usage=_read_usage,
    has_output=_has_output,
)
NATIVE = replace(COMPLETIONS, name="native", warm_fields=partial(warm_body, limit="n_predict"))
INFILL = replace(NATIVE, name="infill", read=read_infill)
