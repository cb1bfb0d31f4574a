"""Requests, events and answers as each dialect words them."""

import json

DONE = b"data: [DONE]\n\n"


def chat(content="Hello", **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"model": "mock", "messages": messages, **fields}


def prose(topic, words=2000):
    return " ".join(f"{topic}{number}" for number in range(words))


def event(document, name=None):
    return (
        f"event: {name}\n" if name else ""
    ).encode() + f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def delta(text, finish=None):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}
    return event({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "choices": [choice]})


def usage(prompt, cached):
    details = None if cached is None else {"cached_tokens": cached}
    return {"prompt_tokens": prompt, "completion_tokens": 1, "prompt_tokens_details": details}


def chat_events(text, counts=None):
    closing = [event({"object": "chat.completion.chunk", "choices": [], "usage": counts})] if counts else []
    return [delta(text), delta("", "stop"), *closing, DONE]


def completion_events(text):
    return [
        event({"object": "text_completion", "choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}),
        DONE,
    ]


def _named(*documents):
    return [event(document, document["type"]) for document in documents]


def message_events(text):
    counts = {"input_tokens": 5, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": counts}
    return _named(
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    )


def stored_response(text, name):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    return {"id": name, "object": "response", "status": "completed", "output": [item]}


def response_events(text, name="resp_1"):
    response = stored_response(text, name)
    (item,), where = response["output"], {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return _named(
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        {"type": "response.content_part.added", **where, "part": {**item["content"][0], "text": ""}},
        {"type": "response.output_text.delta", **where, "delta": text, "logprobs": [], "sequence_number": 3},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response, "sequence_number": 5},
    )
