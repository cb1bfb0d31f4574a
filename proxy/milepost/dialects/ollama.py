"""Ollama's own /api/chat and /api/generate."""

import json
from dataclasses import replace
from typing import Any

from milepost.dialects import chat, completions, request
from milepost.dialects.dialect import WARM_TOKENS, Dialect, Reply, warm_body
from milepost.dialects.replies import count, has_any, marks
from milepost.dialects.request import Chat, Content, Json, Message, Raw, Uninterpretable, string, unknown

# A request with another template, or another size of context, shares nothing with what was cached.
_TEMPLATE_OPTIONS = ("think", "template", "suffix")
_CHAT = request.body_fields("messages", "tools", "options", *_TEMPLATE_OPTIONS)
_GENERATE = request.body_fields("prompt", "system", "images", "context", "raw", "options", *_TEMPLATE_OPTIONS)
_OPTIONS = request.body_fields("num_ctx")
_RENAMED = ("images", "thinking", "tool_name")


def read_chat(body: Json) -> Chat:
    return _chat(body, _unknown(body, _CHAT))


def _chat(body: Json, found: str) -> Chat:
    content = Content()
    messages = [_message(message, content) for message in request.objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")  # it loads or unloads a model
    return Chat(messages, request.objects(body.get("tools"), "tools"), _options(body), content.has_media, unknown=found)


def read_generate(body: Json) -> Chat | Raw:
    prompt, found = string(body, "prompt"), _unknown(body, _GENERATE)
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(earlier := body.get("context"), list) and earlier:
        return Raw(completions.read({"prompt": [*earlier, prompt]}).parts, verbatim=False, unknown=found)
    if body.get("raw") is True and not body.get("images"):
        return Raw([prompt], unknown=found)
    system = [{"role": "system", "content": string(body, "system")}] if body.get("system") else []
    question = {"role": "user", "content": prompt, "images": body.get("images")}
    return _chat({**body, "messages": [*system, question]}, found)


def _unknown(body: Json, known: frozenset[str]) -> str:
    return unknown(body, known) + unknown(body.get("options"), _OPTIONS, "options")


def _message(source: Json, content: Content) -> Message:
    images = source.get("images")
    markers = "".join(map(content.media, images)) if isinstance(images, list) else ""
    renamed = {
        **{name: value for name, value in source.items() if name not in _RENAMED},
        "content": markers + string(source, "content"),
        "reasoning_content": source.get("thinking"),
        "name": source.get("tool_name"),
    }
    return chat.read_message(renamed, content)


def _options(body: Json) -> dict[str, Any]:
    options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
    if context_length := request.child(body, "options").get("num_ctx"):
        options["num_ctx"] = context_length
    return options


def _warm_fields(fields: Json) -> dict[str, Any]:
    body = warm_body(fields, limit="", history="" if "prompt" in fields else "messages")
    return body | {"options": {**request.child(body, "options"), "num_predict": WARM_TOKENS}}


def _read_usage(reply: Reply, document: Json, _: dict[str, int]) -> None:
    if document.get("done") is not True:
        return
    reply.finished = True
    reply.prompt_tokens = count(document, "prompt_eval_count")  # the whole prompt, on a hit too
    reply.cached_tokens = count(document, "prompt_eval_cached_count")  # only in newer releases
    reply.output_tokens = count(document, "eval_count")
    nanoseconds = document.get("prompt_eval_duration")
    if type(nanoseconds) is int and 0 <= nanoseconds < 1e18:
        reply.prefill_seconds = nanoseconds / 1e9


def _has_output(event: Json) -> bool:
    message = request.child(event, "message") or event  # /api/generate has no message
    return has_any(message, "content", "response", "thinking", "tool_calls")


OLLAMA_CHAT = Dialect(
    name="ollama-chat",
    read=read_chat,
    warm_fields=_warm_fields,
    reply_marks=marks(rb'done"\s*:\s*true'),
    reply_fields=("done", "prompt_eval_count", "prompt_eval_cached_count", "prompt_eval_duration", "eval_count"),
    read_usage=_read_usage,
    has_output=_has_output,
    error=lambda status, message, code: json.dumps({"error": message}).encode(),
    error_event=None,  # nothing can be added to its lines of JSON
    other_paths=("/api/",),
)
OLLAMA_GENERATE = replace(OLLAMA_CHAT, name="ollama-generate", read=read_generate)
