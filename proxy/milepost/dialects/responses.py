"""OpenAI's Responses, brought to chat form as llama.cpp does it.

Items that llama.cpp refuses are still read, since other engines accept them.
"""

from functools import partial
from typing import Any

from milepost.dialects import chat, request
from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.replies import has_any, marks, named_event, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Content, Json, Message, Uninterpretable, item_fields, noted, string, unknown

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_LONGEST_ID = 256
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text")

_BODY = request.body_fields(
    "instructions", "input", "tools", "reasoning", "text", "extra_params", *request.TEMPLATE_OPTIONS
)
_REASONING_OPTIONS = frozenset({"effort", "summary", "generate_summary"})
_TEXT_OPTIONS = frozenset({"format", "verbosity"})
_TOOL = item_fields("type", "name", "description", "parameters", "defer_loading", "strict")
_SKIPPED_TOOLS = (
    *("apply_patch", "code_interpreter", "custom", "file_search", "image_generation", "local_shell", "mcp"),
    *("namespace", "shell", "tool_search", "web_search", "web_search_preview"),
)
_MESSAGE = item_fields("type", "role", "content", "phase")
_CALL = item_fields("type", "call_id", "name", "namespace", "arguments")
_OUTPUT = item_fields("type", "call_id", "output")
_REASONING = item_fields("type", "content", "summary", "encrypted_content")
_TEXT = item_fields("type", "text")
_REFUSAL = item_fields("type", "refusal")
_IMAGE = item_fields("type", "image_url", "detail")


def read(body: Json) -> Chat:
    content = Content()
    messages: list[Message] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": string(body, "instructions")})
    items = body.get("input")
    if isinstance(items, str):
        messages.append({"role": "user", "content": items})
    elif not items:
        raise Uninterpretable("there is no input")
    else:
        for item in request.objects(items, "input"):
            _add(item, messages, content)
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = content.of(message["content"])

    extra, found = request.extra_params(body)
    found += unknown(body, _BODY) + unknown(body.get("text"), _TEXT_OPTIONS, "text")
    found += unknown(body.get("reasoning"), _REASONING_OPTIONS, "reasoning")
    tools, in_tools, skipped = _tools(body)
    found += in_tools
    options = request.template_options(body)
    if effort := request.child(body, "reasoning").get("effort"):
        options["reasoning_effort"] = effort
    options |= extra
    continues = string(body, "previous_response_id") or None
    return Chat(messages, tools, options, media=content.has_media, continues=continues, unknown=found, skipped=skipped)


def _tools(body: Json) -> tuple[list[dict[str, Any]], str, str]:
    """Returns the functions, a digest of what is unknown in the tools, and one of what llama.cpp skips."""
    tools, found, skipped = [], "", ""
    for index, tool in enumerate(request.objects(body.get("tools"), "tools")):
        if tool.get("type") == "function":
            tools.append(request.function_tool(tool))
            found += unknown(tool, _TOOL, index)
            skipped += request.digest(tool.get("strict"), index)
        elif tool.get("type") in _SKIPPED_TOOLS:
            skipped += request.digest(request.unmarked(tool), index)
        else:
            found += request.digest(request.unmarked(tool), index)
    return tools, found, skipped


def _is_part_of_reply(item: Any) -> bool:
    """Tells whether an item is one of those that run together into one assistant message."""
    if not isinstance(item, dict):
        return False
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _add(item: Json, messages: list[Message], content: Content) -> None:
    kind, role = item.get("type"), string(item, "role")
    if role:
        if role != "assistant":
            messages.append({"role": role, "content": []})
        message = _reply(messages) if role == "assistant" else messages[-1]
        message["content"] += _parts(item.get("content"), message, content)
        noted(message, unknown(item, _MESSAGE))
    elif kind == "function_call":
        calls = _reply(messages).setdefault("tool_calls", [])
        noted(messages[-1], unknown(item, _CALL, ("call", len(calls))))
        calls.append(request.function_call(string(item, "call_id"), string(item, "name"), item.get("arguments", "")))
    elif kind == "function_call_output":
        message = {"role": "tool", "content": item.get("output"), "tool_call_id": string(item, "call_id")}
        if not isinstance(message["content"], str):
            message["content"] = _parts(message["content"], message, content)
        messages.append(noted(message, unknown(item, _OUTPUT)))
    elif kind == "reasoning":
        reply = noted(_reply(messages), unknown(item, _REASONING, "reasoning"))
        if thoughts := _parts(item.get("content"), reply, content):
            reply["reasoning_content"] = str(thoughts[0])
        else:  # an engine that takes such an item may render what stands in for the reasoning
            noted(
                reply,
                request.digest(item.get("summary") or None) + request.digest(item.get("encrypted_content") or None),
            )
    else:
        messages.append({"role": "tool", "content": request.compact(request.unmarked(item))})


def _reply(messages: list[Message]) -> Message:
    """Returns the open assistant message. Reasoning, text and calls are separate items here, but one to a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(value: Any, message: Message, content: Content) -> list[str]:
    """Returns the text of each part, and notes the parts' unknown fields in `message`."""
    if isinstance(value, str):
        return [value]
    parts = []
    for index, part in enumerate(request.objects(value, "content")):
        if part.get("type") in _TEXT_PARTS:
            text, known = string(part, "text"), _TEXT
        elif part.get("type") == "refusal":
            text, known = string(part, "refusal"), _REFUSAL
        elif part.get("image_url"):
            text, known = content.media(part["image_url"]), _IMAGE
        else:
            text, known = content.media(request.unmarked(part)), frozenset(part)
        parts.append(text)
        noted(message, unknown(part, known, index))
    return parts


def _read_usage(reply: Reply, document: Json, counts: dict[str, int]) -> None:
    response = request.child(document, "response") or document  # an event wraps the object that a whole response is
    reply.failed |= document.get("type") == "response.failed" or response.get("status") == "failed"
    reply.finished |= reply.failed or document.get("type") in _ENDINGS
    name = response.get("id")
    if reply.response_id is None and isinstance(name, str) and len(name) <= _LONGEST_ID:
        reply.response_id = name
    read_timings(reply, document)
    chat.read_usage(reply, response, counts)


def _has_output(event: Json) -> bool:
    """Tell whether an event has a delta of any kind, or opens a call, whose name the model has made."""
    return has_any(event, "delta") or has_any(request.child(event, "item"), "name")


def _read_said(document: Json) -> Said:
    """Read a whole response, which a stream's last event holds too."""
    items = objects_in(request.child(document, "response") or document, "output")
    messages = [item for item in items if item.get("type") == "message"]
    text = "".join(text_in(part, "text") for message in messages for part in objects_in(message, "content"))
    return Said(text, any(item.get("type") not in ("message", "reasoning") for item in items))


def _error_event(error: Json) -> bytes:
    """Returns an event that holds the error twice: Codex reads the inner one, and the SDKs raise on the outer."""
    code = error.get("code")
    inner = {"code": code if isinstance(code, str) else error.get("type"), "message": error.get("message")}
    response = {"object": "response", "status": "failed", "output": [], "error": inner}
    return named_event({"type": "response.failed", "response": response, "error": error})


RESPONSES = Dialect(
    name="responses",
    read=read,
    history="input",
    system="instructions",
    text_part="input_text",
    joins_next=_is_part_of_reply,
    adapters=lambda body: request.child(body, "extra_params").get("lora", body.get("lora")),
    warm_fields=partial(warm_body, limit="max_output_tokens", history="input", item={"type": "message"}),
    reply_marks=marks(rb'response\.(?:created|queued|completed|incomplete|failed)"'),
    reply_fields=("usage", "timings", "type", "id"),
    read_usage=_read_usage,
    has_output=_has_output,
    read_said=_read_said,
    heartbeat=named_event({"type": "keepalive"}),  # Codex's idle timer ignores comments
    sdk_takes_early_heartbeat=False,  # `responses.stream()` raises on any event before `response.created`
    error=chat.CHAT.error,
    error_event=_error_event,
)
