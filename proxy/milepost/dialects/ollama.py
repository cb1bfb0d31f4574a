"""Ollama's own /api/chat and /api/generate."""

from collections.abc import Mapping
from typing import Any

from milepost.dialects import chat, completions
from milepost.dialects.fields import body_fields, unknown
from milepost.dialects.media import Content
from milepost.dialects.request import Chat, Message, Raw, Uninterpretable, objects, string

# A request with another template, or another size of context, shares nothing with what was cached.
_TEMPLATE_OPTIONS = ("think", "template", "suffix")
_CHAT = body_fields("messages", "tools", "options", *_TEMPLATE_OPTIONS)
_GENERATE = body_fields("prompt", "system", "images", "context", "raw", "options", *_TEMPLATE_OPTIONS)
_OPTIONS = body_fields("num_ctx")
_RENAMED = ("images", "thinking", "tool_name")


def read_chat(body: Mapping[str, Any]) -> Chat:
    return _chat(body, _unknown(body, _CHAT))


def _chat(body: Mapping[str, Any], found: str) -> Chat:
    content = Content()
    messages = [_message(message, content) for message in objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")  # it loads or unloads a model
    return Chat(messages, objects(body.get("tools"), "tools"), _options(body), content.has_media, unknown=found)


def read_generate(body: Mapping[str, Any]) -> Chat | Raw:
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


def _unknown(body: Mapping[str, Any], known: frozenset[str]) -> str:
    return unknown(body, known) + unknown(body.get("options"), _OPTIONS, "options")


def _message(source: Mapping[str, Any], content: Content) -> Message:
    images = source.get("images")
    markers = "".join(map(content.media, images)) if isinstance(images, list) else ""
    renamed = {
        **{name: value for name, value in source.items() if name not in _RENAMED},
        "content": markers + string(source, "content"),
        "reasoning_content": source.get("thinking"),
        "name": source.get("tool_name"),
    }
    return chat.read_message(renamed, content)


def _options(body: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
    if isinstance(running := body.get("options"), dict) and running.get("num_ctx"):
        options["num_ctx"] = running["num_ctx"]
    return options
