"""OpenAI's Responses, brought to chat form as llama.cpp does it.

The body's `input` is a list of *items*. The reasoning, text and calls of one reply are separate
items there, but one message to a template. Items that llama.cpp refuses are still read, since other
engines accept them.
"""

from functools import partial
from typing import Any

from milepost.dialects import chat
from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.event_stream import named_event
from milepost.dialects.known_fields import (
    TEMPLATE_OPTIONS,
    body_fields,
    digest,
    digest_unknown,
    item_fields,
    note_unknown,
    read_extra_params,
    template_options,
)
from milepost.dialects.parsing import (
    ContentBuilder,
    compact_json,
    function_call,
    function_tool,
    objects,
    string,
    without_cache_control,
)
from milepost.dialects.replies import has_any, marks, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Json, Message, Uninterpretable, child

_MAX_ID_CHARACTERS = 256
_LAST_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")
_TEXT_PART_TYPES = ("input_text", "output_text", "text", "reasoning_text")
_SKIPPED_TOOL_TYPES = (  # llama.cpp leaves these out of the prompt
    "apply_patch",
    "code_interpreter",
    "custom",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "namespace",
    "shell",
    "tool_search",
    "web_search",
    "web_search_preview",
)

_BODY_FIELDS = body_fields(
    "instructions",
    "input",
    "tools",
    "reasoning",
    "text",
    "extra_params",
    *TEMPLATE_OPTIONS,
)
_REASONING_OPTIONS = frozenset({"effort", "summary", "generate_summary"})
_TEXT_OPTIONS = frozenset({"format", "verbosity"})
_TOOL_FIELDS = item_fields("type", "name", "description", "parameters", "defer_loading", "strict")
_MESSAGE_FIELDS = item_fields("type", "role", "content", "phase")
_CALL_FIELDS = item_fields("type", "call_id", "name", "namespace", "arguments")
_CALL_OUTPUT_FIELDS = item_fields("type", "call_id", "output")
_REASONING_FIELDS = item_fields("type", "content", "summary", "encrypted_content")
_TEXT_FIELDS = item_fields("type", "text")
_REFUSAL_FIELDS = item_fields("type", "refusal")
_IMAGE_FIELDS = item_fields("type", "image_url", "detail")


def read(body: Json) -> Chat:
    """Return a Responses request in chat form. Raises Uninterpretable."""
    builder = ContentBuilder()
    messages = _read_messages(body, builder)

    extra_options, unknown = read_extra_params(body)
    unknown += digest_unknown(body, _BODY_FIELDS)
    unknown += digest_unknown(body.get("text"), _TEXT_OPTIONS, "text")
    unknown += digest_unknown(body.get("reasoning"), _REASONING_OPTIONS, "reasoning")

    skipped = ""
    tools = []
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        if tool.get("type") == "function":
            tools.append(function_tool(tool))
            unknown += digest_unknown(tool, _TOOL_FIELDS, index)
            skipped += digest(tool.get("strict"), index)
        elif tool.get("type") in _SKIPPED_TOOL_TYPES:
            skipped += digest(without_cache_control(tool), index)
        else:
            unknown += digest(without_cache_control(tool), index)

    options = template_options(body)
    if effort := child(body, "reasoning").get("effort"):
        options["reasoning_effort"] = effort
    options |= extra_options
    return Chat(
        messages,
        tools,
        options,
        media=builder.has_media,
        continues=string(body, "previous_response_id") or None,
        unknown=unknown,
        skipped=skipped,
    )


def _read_messages(body: Json, builder: ContentBuilder) -> list[Message]:
    messages: list[Message] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": string(body, "instructions")})
    items = body.get("input")
    if isinstance(items, str):
        messages.append({"role": "user", "content": items})
    elif not items:
        raise Uninterpretable("there is no input")
    else:
        for item in objects(items, "input"):
            _add_item(item, messages, builder)
    # Only now has each message all of its parts.
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = builder.content(message["content"])
    return messages


def _add_item(item: Json, messages: list[Message], builder: ContentBuilder) -> None:
    """Add an item to the messages: as a new one, or as part of the reply that they end with."""
    kind = item.get("type")
    role = string(item, "role")
    if role:
        if role == "assistant":
            message = _open_reply(messages)
        else:
            message = {"role": role, "content": []}
            messages.append(message)
        message["content"] += _read_parts(item.get("content"), message, builder)
        note_unknown(message, digest_unknown(item, _MESSAGE_FIELDS))
    elif kind == "function_call":
        _add_call(item, _open_reply(messages))
    elif kind == "function_call_output":
        messages.append(_read_call_output(item, builder))
    elif kind == "reasoning":
        _add_reasoning(item, _open_reply(messages), builder)
    else:
        messages.append({"role": "tool", "content": compact_json(without_cache_control(item))})


def _open_reply(messages: list[Message]) -> Message:
    """Return the assistant's message that ends the messages, after adding one if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _add_call(item: Json, reply: Message) -> None:
    calls = reply.setdefault("tool_calls", [])
    note_unknown(reply, digest_unknown(item, _CALL_FIELDS, ("call", len(calls))))
    arguments = item.get("arguments", "")
    calls.append(function_call(string(item, "call_id"), string(item, "name"), arguments))


def _read_call_output(item: Json, builder: ContentBuilder) -> Message:
    output = item.get("output")
    message: Message = {"role": "tool", "content": output, "tool_call_id": string(item, "call_id")}
    if not isinstance(output, str):
        message["content"] = _read_parts(output, message, builder)
    note_unknown(message, digest_unknown(item, _CALL_OUTPUT_FIELDS))
    return message


def _add_reasoning(item: Json, reply: Message, builder: ContentBuilder) -> None:
    note_unknown(reply, digest_unknown(item, _REASONING_FIELDS, "reasoning"))
    if thoughts := _read_parts(item.get("content"), reply, builder):
        reply["reasoning_content"] = str(thoughts[0])
        return
    # An engine that takes an item with no content may render what stands in for the reasoning.
    for field in ("summary", "encrypted_content"):
        if stand_in := item.get(field):
            note_unknown(reply, digest(stand_in))


def _read_parts(content: Any, message: Message, builder: ContentBuilder) -> list[str]:
    """Return the text or media marker of each part, and note their unknown fields in `message`."""
    if isinstance(content, str):
        return [content]
    parts = []
    for index, part in enumerate(objects(content, "content")):
        if part.get("type") in _TEXT_PART_TYPES:
            parts.append(string(part, "text"))
            known = _TEXT_FIELDS
        elif part.get("type") == "refusal":
            parts.append(string(part, "refusal"))
            known = _REFUSAL_FIELDS
        elif part.get("image_url"):
            parts.append(builder.marker(part["image_url"]))
            known = _IMAGE_FIELDS
        else:
            parts.append(builder.marker(without_cache_control(part)))
            known = frozenset(part)  # the marker covers every field
        note_unknown(message, digest_unknown(part, known, index))
    return parts


def _is_part_of_reply(item: Any) -> bool:
    """Tell whether an item is one of those that run together into one assistant message."""
    if not isinstance(item, dict):
        return False
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _read_usage(reply: Reply, document: Json, counts: dict[str, int]) -> None:
    response = child(document, "response") or document  # an event wraps what a whole response is
    event_type = document.get("type")
    if event_type == "response.failed" or response.get("status") == "failed":
        reply.failed = True
    if reply.failed or event_type in _LAST_EVENT_TYPES:
        reply.finished = True
    if reply.response_id is None:
        response_id = response.get("id")
        if isinstance(response_id, str) and len(response_id) <= _MAX_ID_CHARACTERS:
            reply.response_id = response_id
    read_timings(reply, document)
    chat.read_usage(reply, response, counts)


def _has_output(event: Json) -> bool:
    """Tell whether an event has a delta of any kind, or opens a call, whose name is output."""
    return has_any(event, "delta") or has_any(child(event, "item"), "name")


def _read_said(document: Json) -> Said:
    """Read a whole response, which a stream's last event holds too."""
    response = child(document, "response") or document
    items = objects_in(response, "output")
    messages = [item for item in items if item.get("type") == "message"]
    parts = [part for message in messages for part in objects_in(message, "content")]
    text = "".join(text_in(part, "text") for part in parts)
    calls_tool = any(item.get("type") not in ("message", "reasoning") for item in items)
    return Said(text, calls_tool)


def _error_event(error: Json) -> bytes:
    """Return an event with the error twice: Codex reads the inner, and the SDKs the outer."""
    code = error.get("code")
    if not isinstance(code, str):
        code = error.get("type")
    inner = {"code": code, "message": error.get("message")}
    response = {"object": "response", "status": "failed", "output": [], "error": inner}
    return named_event({"type": "response.failed", "response": response, "error": error})


RESPONSES = Dialect(
    name="responses",
    read=read,
    history="input",
    system="instructions",
    text_part="input_text",
    joins_next=_is_part_of_reply,
    adapters=lambda body: child(body, "extra_params").get("lora", body.get("lora")),
    warm_fields=partial(
        warm_body,
        limit="max_output_tokens",
        history="input",
        item={"type": "message"},
    ),
    reply_marks=marks(rb'response\.(?:created|queued|completed|incomplete|failed)"'),
    reply_fields=("usage", "timings", "type", "id"),
    read_usage=_read_usage,
    has_output=_has_output,
    read_said=_read_said,
    heartbeat=named_event({"type": "keepalive"}),  # Codex's idle timer ignores comments
    # The SDKs' `responses.stream()` raises on any event before `response.created`.
    sdk_takes_early_heartbeat=False,
    error=chat.CHAT.error,
    error_event=_error_event,
)
