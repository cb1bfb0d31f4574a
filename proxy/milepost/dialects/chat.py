"""OpenAI's Chat Completions. Other dialects start from its messages, usage and errors."""

import json
from functools import partial
from typing import Any

from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.known_fields import (
    TEMPLATE_OPTIONS,
    body_fields,
    digest,
    digest_unknown,
    item_fields,
    note_unknown,
    template_options,
)
from milepost.dialects.parsing import (
    ContentBuilder,
    ToolReference,
    compact_json,
    function_call,
    function_tool,
    objects,
    string,
    without_cache_control,
)
from milepost.dialects.replies import count_in, has_any, marks, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Json, Message, Uninterpretable, child

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

_BODY_FIELDS = body_fields("messages", "tools", *TEMPLATE_OPTIONS)
_MESSAGE_FIELDS = item_fields(
    "role",
    "content",
    "reasoning_content",
    "reasoning",
    "name",
    "tool_call_id",
    "tool_calls",
)
_TOOL_FIELDS = item_fields("type", "function", "defer_loading")
_FUNCTION_FIELDS = item_fields("name", "description", "parameters", "defer_loading", "strict")
_CALL_FIELDS = item_fields("type", "function")
_CALLED_FUNCTION_FIELDS = item_fields("name", "arguments")
_TEXT_PART_FIELDS = {
    kind: item_fields("type", kind, "signature") for kind in ("text", "refusal", "thinking")
}
_TOOL_REFERENCE_FIELDS = item_fields("type", "name")

# The fields of a `delta` that hold what the model made.
_OUTPUT_FIELDS = (
    "content",
    "reasoning_content",
    "reasoning",
    "refusal",
    "tool_calls",
    "function_call",
    "audio",
)
# The names of the prompt's count and the output's: in Chat Completions, and in Responses.
_USAGE_NAMES = (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"))


def read(body: Json) -> Chat:
    """Return what a template can see of a Chat Completions request. Raises Uninterpretable."""
    builder = ContentBuilder()
    sources = objects(body.get("messages"), "messages")
    messages = [read_message(source, builder) for source in sources]
    if not messages:
        raise Uninterpretable("there are no messages")

    unknown = digest_unknown(body, _BODY_FIELDS)
    skipped = ""
    tools = []
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        function = tool.get("function")
        if not isinstance(function, dict):
            tools.append(without_cache_control(tool))
            continue
        tools.append(function_tool({"defer_loading": tool.get("defer_loading"), **function}))
        unknown += digest_unknown(tool, _TOOL_FIELDS, index)
        unknown += digest_unknown(function, _FUNCTION_FIELDS, ("function", index))
        skipped += digest(function.get("strict"), index)

    options = template_options(body)
    return Chat(messages, tools, options, builder.has_media, unknown=unknown, skipped=skipped)


def read_message(source: Json, builder: ContentBuilder) -> Message:
    """Return a message with only what a template can see, and a digest of its unknown fields."""
    role = string(source, "role")
    if not role:
        raise Uninterpretable("a message has no role")
    content = source.get("content")
    message: Message = {"role": role, "content": content}
    if not isinstance(content, str):
        parts = [
            _read_part(part, index, message, builder)
            for index, part in enumerate(objects(content, "content"))
        ]
        message["content"] = builder.content(parts)
    has_only_role_and_content = len(source) == 2 and "content" in source
    if has_only_role_and_content:
        return message

    for field in ("reasoning_content", "name", "tool_call_id"):
        if value := string(source, field):
            message[field] = value
    # This is vLLM's name for `reasoning_content`. llama.cpp ignores it, so it is not renamed.
    reasoning = source.get("reasoning")
    if isinstance(reasoning, str) and reasoning:
        message["reasoning"] = reasoning
    if calls := objects(source.get("tool_calls"), "tool_calls"):
        message["tool_calls"] = [
            _read_call(call, index, message) for index, call in enumerate(calls)
        ]
    note_unknown(message, digest_unknown(source, _MESSAGE_FIELDS))
    return message


def _read_part(part: Json, index: int, message: Message, builder: ContentBuilder) -> str:
    """Return a part's text, tool or media marker, and note its unknown fields in `message`."""
    kind = string(part, "type")
    if kind in _TEXT_PART_FIELDS:
        note_unknown(message, digest_unknown(part, _TEXT_PART_FIELDS[kind], index))
        return string(part, kind)
    if kind == "tool_reference":
        note_unknown(message, digest_unknown(part, _TOOL_REFERENCE_FIELDS, index))
        return ToolReference(string(part, "name"))
    media = part.get(kind)  # it is usually in the field that the type names, such as `image_url`
    if not media:
        return builder.marker(without_cache_control(part))
    note_unknown(message, digest_unknown(part, item_fields("type", kind), index))
    return builder.marker(media)


def _read_call(call: Json, index: int, message: Message) -> dict[str, Any]:
    """Return a call of a tool, and note its unknown fields in `message`."""
    call_id = string(call, "id")
    function = call.get("function")
    if not isinstance(function, dict):  # a custom tool's call
        kind = string(call, "type")
        return function_call(call_id, kind, compact_json(without_cache_control(call)))
    unknown = digest_unknown(call, _CALL_FIELDS, ("call", index))
    unknown += digest_unknown(function, _CALLED_FUNCTION_FIELDS, ("function", index))
    note_unknown(message, unknown)
    return function_call(call_id, string(function, "name"), function.get("arguments", ""))


def read_usage(reply: Reply, document: Json, _: dict[str, int]) -> None:
    """Update a reply from OpenAI's `usage`, whose prompt tokens include the cached ones."""
    choices = document.get("choices")
    if not isinstance(choices, list):
        choices = [document]  # a salvaged document is flat
    for choice in choices:
        if isinstance(choice, dict) and choice.get("finish_reason"):
            reply.finished = True
    read_timings(reply, document)
    usage = child(document, "usage")
    for prompt_name, output_name in _USAGE_NAMES:
        details = child(usage, f"{prompt_name}_details")
        reply.prompt_tokens = count_in(usage, prompt_name, reply.prompt_tokens)
        reply.cached_tokens = count_in(details, "cached_tokens", reply.cached_tokens)
        reply.output_tokens = count_in(usage, output_name, reply.output_tokens)


def has_output(event: Json) -> bool:
    """Tell whether an event has output in a choice's `delta` or, as in Completions, its `text`."""
    for choice in objects_in(event, "choices"):
        if has_any(choice, "text") or has_any(child(choice, "delta"), *_OUTPUT_FIELDS):
            return True
    return False


def _read_said(document: Json) -> Said:
    choices = objects_in(document, "choices")
    if not choices:
        return Said()
    message = child(choices[0], "delta") or child(choices[0], "message")
    return Said(text_in(message, "content"), has_any(message, "tool_calls", "function_call"))


def _error(status: int, message: str, code: str) -> bytes:
    default_type = "server_error"
    if status < 500:
        default_type = "invalid_request_error"
    error_type = _ERROR_TYPES.get(status, default_type)
    error = {"message": message, "type": error_type, "param": None, "code": code}
    return json.dumps({"error": error}).encode()


CHAT = Dialect(
    name="chat",
    read=read,
    history="messages",
    warm_fields=partial(warm_body, history="messages"),
    reply_marks=marks(rb'finish_reason"\s*:\s*"'),
    reply_fields=("usage", "timings", "finish_reason"),
    read_usage=read_usage,
    has_output=has_output,
    read_said=_read_said,
    error=_error,
    error_event=lambda error: f"data: {json.dumps({'error': error})}\n\n".encode(),
)
