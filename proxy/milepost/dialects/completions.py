"""Prompts with no chat template: OpenAI's Completions, and llama.cpp's /completion and /infill."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from milepost.dialects import chat
from milepost.dialects.dialect import Reply, warm_body
from milepost.dialects.known_fields import body_fields, digest_unknown, item_fields
from milepost.dialects.parsing import ContentBuilder, objects, string
from milepost.dialects.replies import count_in, has_any, marks
from milepost.dialects.request import Json, Raw, Uninterpretable

_BODY_FIELDS = body_fields("prompt")
_PROMPT_FIELDS = item_fields("prompt_string", "multimodal_data")
_INFILL_FIELDS = body_fields("prompt", "input_extra", "input_prefix", "input_suffix")
_CHUNK_FIELDS = item_fields("filename", "text", "time")  # llama.vim stamps each chunk with its time


def read(body: Json) -> Raw:
    """Return a body's one prompt: a text, token ids, or a text with media.

    Raises Uninterpretable, for a batch of several prompts too.
    """
    prompt = body.get("prompt")
    unknown = digest_unknown(body, _BODY_FIELDS)
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]  # a batch of one
    if isinstance(prompt, dict):
        unknown += digest_unknown(prompt, _PROMPT_FIELDS, "prompt")
        text = string(prompt, "prompt_string")
        files = prompt.get("multimodal_data")
        if isinstance(files, list) and files:
            # The text shows their places by a marker of the server's choosing, so they go first.
            markers = "".join(map(ContentBuilder().marker, files))
            return Raw([markers + text], media=True, verbatim=False, unknown=unknown)
        prompt = text
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(prompt, str):
        return Raw([prompt], unknown=unknown)
    return Raw(texts_and_ids(prompt), unknown=unknown)


def read_infill(body: Json) -> Raw:
    """Return the parts of an /infill request, in the engine's usual order.

    They are not verbatim, because the engine adds separators and trims them to its batch size.
    """
    unknown = digest_unknown(body, _INFILL_FIELDS)
    parts = []
    for index, chunk in enumerate(objects(body.get("input_extra"), "input_extra")):
        unknown += digest_unknown(chunk, _CHUNK_FIELDS, index)
        parts.append(f"{string(chunk, 'filename')}\n{string(chunk, 'text')}")
    parts.append(string(body, "input_prefix") + string(body, "prompt"))
    parts.append(string(body, "input_suffix"))
    if not any(parts):
        raise Uninterpretable("there is no prompt")
    return Raw([part for part in parts if part], verbatim=False, unknown=unknown)


def texts_and_ids(prompt: Any) -> list[str | list[int]]:
    """Return the texts and the runs of token ids in a list. Raises Uninterpretable.

    A list with no token id is a batch, and not one prompt.
    """
    kinds: set[object] = set()
    if isinstance(prompt, list):
        kinds.update(map(type, prompt))
    if kinds not in ({int}, {int, str}):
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
    """Read llama.cpp's counts, then OpenAI's.

    `tokens_cached` is never read, because it is the slot's final length and not the reuse.
    """
    if document.get("stop") is True:
        reply.finished = True
    reply.prompt_tokens = count_in(document, "tokens_evaluated", reply.prompt_tokens)
    reply.output_tokens = count_in(document, "tokens_predicted", reply.output_tokens)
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
