"""Ollama's own /api/chat and /api/generate."""

from collections.abc import Mapping
from typing import Any

from milepost.dialects import chat, completions
from milepost.dialects.media import Content
from milepost.dialects.request import Chat, Message, Raw, Uninterpretable, objects, string

# A request with another template, or another size of context, shares nothing with what was cached.
_TEMPLATE_OPTIONS = ("think", "template", "suffix")


def read_chat(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages = [_message(message, content) for message in objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")  # it loads or unloads a model
    return Chat(messages, objects(body.get("tools"), "tools"), _options(body), content.has_media)


def read_generate(body: Mapping[str, Any]) -> Chat | Raw:
    prompt = string(body, "prompt")
    if not prompt:
        raise Uninterpretable("there is no prompt")
    if isinstance(earlier := body.get("context"), list) and earlier:
        return Raw(completions.read({"prompt": [*earlier, prompt]}).parts, verbatim=False)
    if body.get("raw") is True and not body.get("images"):
        return Raw([prompt])
    system = [{"role": "system", "content": string(body, "system")}] if body.get("system") else []
    return read_chat({**body, "messages": [*system, {"role": "user", "content": prompt, "images": body.get("images")}]})


def _message(source: Mapping[str, Any], content: Content) -> Message:
    images = source.get("images")
    markers = "".join(map(content.media, images)) if isinstance(images, list) else ""
    renamed = {
        **source,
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
