"""What each dialect provides besides its parser."""

import json
from dataclasses import replace

import pytest

from milepost.dialects import ROUTED, ReplyWatcher, add_fields, dialect_for, expected_stream
from milepost.dialects.replies import marks
from tests.support.conversations import CHAT, MESSAGES, RESPONSES

RULES = {"role": "system", "content": "Rules"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [RULES]}),
        ("/v1/messages", {"system": "Rules"}),
        ("/v1/responses", {"instructions": "Rules"}),
        ("/api/chat", {"messages": [RULES]}),
    ],
)
def test_a_system_prompt_alone_is_warmed_with_a_user_after_it(path, fields):
    chat = ROUTED[path].read(ROUTED[path].warm_fields(fields))
    assert ([message["role"] for message in chat.messages], chat.unknown) == (["system", "user"], "")


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/v1/completions", {"max_tokens": 2}),
        ("/completion", {"n_predict": 2}),
        ("/api/generate", {"options": {"num_predict": 2}}),
    ],
)
def test_a_warm_request_is_unstreamed_and_has_only_its_own_dialects_limit(path, limit):
    fields = {"prompt": "Once", "stream": True, "max_tokens": 500, "n_predict": 500}
    assert ROUTED[path].warm_fields(fields) == {"prompt": "Once", "stream": False, **limit}


def test_an_unrouted_path_gets_the_errors_of_the_api_that_it_belongs_to():
    paths = ("/v1/messages/count_tokens", "/api/tags", "/v1/embeddings")
    assert [dialect_for(path) for path in paths] == [MESSAGES, ROUTED["/api/chat"], CHAT]


def test_an_official_sdk_gets_no_responses_event_before_the_backends_first():
    events = expected_stream(RESPONSES, {"stream": True}, sdk=True, now=0)
    assert events.beat(10, silence=5).startswith(b":")
    events.note(b"data: {}\n\n")
    assert events.beat(11, silence=5) is None
    assert events.beat(20, silence=5).startswith(b"event: keepalive")


def test_a_new_dialect_brings_its_own_usage_heartbeat_and_error():
    def read_usage(reply, document, _):
        reply.prompt_tokens, reply.finished = document["spent"], True

    toy = replace(
        CHAT, reply_marks=marks(b'spent"'), read_usage=read_usage, heartbeat=b"tick", error_event=lambda _: b"oops"
    )
    watcher, events = ReplyWatcher(toy, streamed=True), expected_stream(toy, {"stream": True}, sdk=False, now=0)
    watcher.feed(b'data: {"word":"a"}\n\ndata: {"spent":7}\n\n')
    assert (watcher.reply.prompt_tokens, watcher.reply.finished) == (7, True)
    assert (events.beat(10, silence=5), events.failure({})) == (b"tick", b"oops")


@pytest.mark.parametrize("body", [b"{}", b" { \n} \n", b'{"a":{}}', b'{"id_slot":0 }\r\n'])
def test_an_added_field_wins_in_an_object_of_any_spacing(body):
    assert json.loads(add_fields(body, {"id_slot": 1})) == json.loads(body) | {"id_slot": 1}
