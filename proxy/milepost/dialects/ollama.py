"""Ollama's own /api/chat and /api/generate."""

import json
from dataclasses import replace
from typing import Any

from milepost.dialects import chat
from milepost.dialects.completions import texts_and_ids
from milepost.dialects.dialect import WARM_TOKENS, Dialect, Reply, warm_body
from milepost.dialects.known_fields import body_fields, digest_unknown
from milepost.dialects.parsing import ContentBuilder, objects, string
from milepost.dialects.replies import count_in, has_any, marks
from milepost.dialects.request import Chat, Json, Message, Raw, Uninterpretable, child

_TEMPLATE_OPTIONS = ("think", "template", "suffix")
_CHAT_FIELDS = body_fields("messages", "tools", "options", *_TEMPLATE_OPTIONS)
_GENERATE_FIELDS = body_fields(
    "prompt",
    "system",
    "images",
    "context",
    "raw",
    "options",
    *_TEMPLATE_OPTIONS,
)
_OPTIONS_FIELDS = body_fields("num_ctx")
_OWN_MESSAGE_FIELDS = ("images", "thinking", "tool_name")  # chat form has these in other fields


def read_chat(body: Json) -> Chat:
    """Return a request to /api/chat in chat form. Raises Uninterpretable."""
    return _as_chat(body, _digest_body(body, _CHAT_FIELDS))


def read_generate(body: Json) -> Chat | Raw:
    """Return a request to /api/generate: raw if it skips the template, and otherwise as a chat."""
    prompt = string(body, "prompt")
    unknown = _digest_body(body, _GENERATE_FIELDS)
    if not prompt:
        raise Uninterpretable("there is no prompt")
    earlier_ids = body.get("context")
    if isinstance(earlier_ids, list) and earlier_ids:
        return Raw(texts_and_ids([*earlier_ids, prompt]), verbatim=False, unknown=unknown)
    if body.get("raw") is True and not body.get("images"):
        return Raw([prompt], unknown=unknown)

    messages: list[Message] = []
    if body.get("system"):
        messages.append({"role": "system", "content": string(body, "system")})
    messages.append({"role": "user", "content": prompt, "images": body.get("images")})
    return _as_chat({**body, "messages": messages}, unknown)


def _as_chat(body: Json, unknown: str) -> Chat:
    builder = ContentBuilder()
    sources = objects(body.get("messages"), "messages")
    messages = [_read_message(source, builder) for source in sources]
    if not messages:
        raise Uninterpretable("there are no messages")  # it loads or unloads a model
    tools = objects(body.get("tools"), "tools")
    return Chat(messages, tools, _read_options(body), builder.has_media, unknown=unknown)


def _digest_body(body: Json, known: frozenset[str]) -> str:
    """Return a digest of the unknown fields of a body and of its `options`."""
    unknown = digest_unknown(body, known)
    return unknown + digest_unknown(body.get("options"), _OPTIONS_FIELDS, "options")


def _read_message(source: Json, builder: ContentBuilder) -> Message:
    images = source.get("images")
    markers = ""
    if isinstance(images, list):
        markers = "".join(map(builder.marker, images))
    renamed = {name: value for name, value in source.items() if name not in _OWN_MESSAGE_FIELDS}
    renamed["content"] = markers + string(source, "content")
    renamed["reasoning_content"] = source.get("thinking")
    renamed["name"] = source.get("tool_name")
    return chat.read_message(renamed, builder)


def _read_options(body: Json) -> dict[str, Any]:
    """Return the template's options and the context's size, since a change to either is a miss."""
    options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
    if context_length := child(body, "options").get("num_ctx"):
        options["num_ctx"] = context_length
    return options


def _warm_fields(fields: Json) -> dict[str, Any]:
    history = "messages"
    if "prompt" in fields:
        history = ""
    body = warm_body(fields, limit="", history=history)
    body["options"] = {**child(body, "options"), "num_predict": WARM_TOKENS}
    return body


def _read_usage(reply: Reply, document: Json, _: dict[str, int]) -> None:
    if document.get("done") is not True:
        return
    reply.finished = True
    reply.prompt_tokens = count_in(document, "prompt_eval_count")  # the whole prompt, on a hit too
    reply.cached_tokens = count_in(document, "prompt_eval_cached_count")  # only in newer releases
    reply.output_tokens = count_in(document, "eval_count")
    nanoseconds = document.get("prompt_eval_duration")
    if type(nanoseconds) is int and 0 <= nanoseconds < 1e18:
        reply.prefill_seconds = nanoseconds / 1e9


def _has_output(event: Json) -> bool:
    message = child(event, "message") or event  # /api/generate has no message
    return has_any(message, "content", "response", "thinking", "tool_calls")


OLLAMA_CHAT = Dialect(
    name="ollama-chat",
    read=read_chat,
    warm_fields=_warm_fields,
    reply_marks=marks(rb'done"\s*:\s*true'),
    reply_fields=(
        "done",
        "prompt_eval_count",
        "prompt_eval_cached_count",
        "prompt_eval_duration",
        "eval_count",
    ),
    read_usage=_read_usage,
    has_output=_has_output,
    error=lambda status, message, code: json.dumps({"error": message}).encode(),
    error_event=None,  # nothing can be added to its lines of JSON
    other_paths=("/api/",),
)
OLLAMA_GENERATE = replace(OLLAMA_CHAT, name="ollama-generate", read=read_generate)
