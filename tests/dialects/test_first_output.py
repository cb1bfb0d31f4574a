"""A prefill ends with the first event that has output, whatever an engine sends before it."""

import json

import pytest

from milepost.dialects import ROUTED, ReplyWatcher


def chunk(**delta):
    return {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}


def block(kind, **fields):
    return {"type": "content_block_start", "index": 0, "content_block": {"type": kind, **fields}}


def block_delta(kind, **fields):
    return {"type": "content_block_delta", "index": 0, "delta": {"type": kind, **fields}}


def item(kind, **fields):
    return {"type": "response.output_item.added", "item": {"type": kind, **fields}}


ECHOED = {"id": "resp_1", "instructions": "Rules", "metadata": {"delta": "x"}, "tools": [{"name": "ls"}]}
OPENINGS = {
    "/v1/chat/completions": [
        chunk(role="assistant", content=""),
        chunk(content=None, tool_calls=[]) | {"prompt_progress": {"total": 900, "processed": 512}},
        {"choices": []},
        {"choices": [None]},
    ],
    "/v1/completions": [{"choices": [{"text": ""}]}],
    "/completion": [{"content": "", "stop": False, "prompt_progress": {"total": 900}}],
    "/v1/messages": [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 900}}},
        {"type": "ping"},
        block("text", text=""),
        block("thinking", thinking=""),
        block_delta("text_delta", text=""),
    ],
    "/v1/responses": [
        {"type": "response.created", "response": ECHOED},
        {"type": "response.in_progress", "response": ECHOED},
        {"type": "keepalive"},
        item("message", role="assistant", content=[]),
        {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}},
        {"type": "response.output_text.delta", "delta": ""},
    ],
    "/api/chat": [{"message": {"role": "assistant", "content": ""}, "done": False}],
    "/api/generate": [{"response": "", "done": False}],
}
OUTPUTS = [
    ("/v1/chat/completions", chunk(content=" ")),
    ("/v1/chat/completions", chunk(reasoning_content="So")),
    ("/v1/chat/completions", chunk(reasoning="So")),
    ("/v1/completions", {"choices": [{"text": "Hi"}]}),
    ("/completion", {"content": "Hi", "stop": False}),
    ("/v1/messages", block_delta("text_delta", text="Hi")),
    ("/v1/messages", block_delta("thinking_delta", thinking="So")),
    ("/v1/messages", block("tool_use", id="call_1", name="ls", input={})),
    ("/v1/responses", {"type": "response.output_text.delta", "delta": "Hi"}),
    ("/v1/responses", {"type": "response.reasoning_text.delta", "delta": "So"}),
    ("/v1/responses", item("function_call", name="ls", arguments="")),
    ("/api/chat", {"message": {"role": "assistant", "content": "", "thinking": "So"}, "done": False}),
    ("/api/generate", {"response": "Hi", "done": False}),
]


def framed(path, *events):
    if path.startswith("/api/"):
        return "".join(f"{json.dumps(event)}\n" for event in events).encode()
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events).encode()


def opened(path):
    watcher = ReplyWatcher(ROUTED[path], streamed=True)
    watcher.feed(framed(path, *OPENINGS[path]), 1.0)
    return watcher


@pytest.mark.parametrize(("path", "output"), OUTPUTS)
def test_the_first_token_is_the_first_event_with_output(path, output):
    watcher = opened(path)
    assert watcher.reply.first_output is None

    data = framed(path, OPENINGS[path][-1], output)
    watcher.feed(data[:-9], 2.0)
    watcher.feed(data[-9:], 3.0)
    watcher.feed(data, 4.0)
    assert (watcher.reply.first_output, watcher.reply.first_token) == (3.0, 3.0)


@pytest.mark.parametrize(
    ("path", "event"),
    [
        ("/v1/chat/completions", chunk(tool_calls=[{"index": 0}])),
        ("/v1/messages", {"type": "message_stop"}),
        ("/v1/responses", {"type": "response.completed", "response": {}}),
    ],
)
def test_a_held_call_or_an_empty_reply_shows_that_the_prefill_is_over_but_not_since_when(path, event):
    watcher = opened(path)
    watcher.feed(framed(path, event), 2.0)
    assert (watcher.reply.first_output, watcher.reply.first_token) == (2.0, None)


def test_a_chat_s_id_is_known_before_its_output():
    assert opened("/v1/chat/completions").reply.completion_id == "chatcmpl-1"
