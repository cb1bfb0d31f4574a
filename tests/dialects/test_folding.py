"""Folding system messages, and reading engines' errors."""

import json

import pytest

from milepost.dialects import ROUTED
from milepost.dialects.errors import error_message, is_about_roles, safe_reason
from milepost.dialects.folding import folded, possible_folds
from milepost.dialects.request import replace_fields, texts

CHAT, MESSAGES, RESPONSES = (ROUTED[f"/v1/{name}"] for name in ("chat/completions", "messages", "responses"))


def said(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def seen(dialect, fields):
    """The folded request as a template gets it."""
    chat = dialect.read({**fields, **folded(dialect, fields, possible_folds(dialect, fields))})
    return [f"{message['role']}:{'|'.join(texts(message))}".replace("\n\n", "+") for message in chat.messages]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("developer:a developer:b user:c", "system:a+b user:c"),
        ("system:a user:b system:c system:d", "system:a user:b+c+d"),
        ("user:a assistant:b tool:c system:d", "user:a assistant:b tool:c+d"),
        ("user:a assistant:b developer:c system:d user:e", "user:a assistant:b user:c+d+e"),
        ("user:a assistant:b system:c assistant:d user:e", "user:a assistant:b user:c assistant:d user:e"),
    ],
)
def test_a_system_message_joins_its_neighbour_and_earlier_turns_stay(sent, expected):
    assert seen(CHAT, {"messages": said(*sent.split())}) == expected.split()


def test_a_system_message_after_a_tools_result_starts_no_turn_of_the_users():
    result = {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "c"}]}]}
    messages = [*said("system:t", "user:a", "assistant:b"), result, *said("system:d")]
    expected = ["system:s+t", "user:a", "assistant:b", "tool:c+d"]
    assert seen(MESSAGES, {"system": [{"type": "text", "text": "s"}], "messages": messages}) == expected
    items = [*messages[:3], {"type": "function_call_output", "output": "c"}, *said("developer:d")]
    assert seen(RESPONSES, {"instructions": "s", "input": items}) == expected


def test_a_message_folds_alike_as_a_string_and_as_a_part():
    plain = said("user:a", "system:b")
    parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in plain]
    assert seen(MESSAGES, {"messages": plain}) == seen(MESSAGES, {"messages": parts})


@pytest.mark.parametrize(
    "messages",
    [
        said("developer:a", "user:b"),
        [*said("user:a"), {"role": "system", "content": [{"type": "image_url", "image_url": {}}]}],
        [*said("user:a", "system:b"), 7],
        "text",
    ],
)
def test_nothing_is_folded_where_nothing_is_out_of_place_or_content_would_be_lost(messages):
    assert possible_folds(CHAT, {"messages": messages}) == []


def test_replacing_fields_keeps_the_bytes_of_all_that_stays():
    body = b'{"seed":1.50,"messages":[{"a": "\\u0041"},{"b":1}]}'
    fields = json.loads(body)
    changed = replace_fields(body, fields, {"messages": [fields["messages"][0], 2], "model": "m"})
    assert changed == b'{"seed":1.50,"messages":[{"a": "\\u0041"},2],"model":"m"}'


def test_fields_are_replaced_in_a_body_that_only_lenient_parsers_take():
    body = b'{"a":NaN,"b":"\\ud800","model":"x"}'
    assert replace_fields(body, json.loads(body), {"model": "m"}) == b'{"a": NaN, "b": "\\ud800", "model": "m"}'


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ({"error": {"message": "This model's context is 8 tokens"}}, "This model's context is 8 tokens"),
        ({"error": "ValueError: Unknown role: 4711"}, "Unknown role"),
        ({"message": "Cannot parse 'my pin, it's 4711' as a tool"}, "Cannot parse … as a tool"),
        ({"detail": 'Stopped at "4711'}, "Stopped at …"),
        ({"detail": [{"input": "4711"}]}, ""),
        ({"error": {"message": "Invalid input my café pin is 4711"}}, "Invalid input …"),
    ],
)
def test_an_errors_reason_leaves_out_what_it_quotes(error, reason):
    request = json.dumps({"prompt": "my café pin is 4711"}).encode()
    assert safe_reason(error_message(json.dumps(error).encode()), request) == reason


def test_an_error_that_only_quotes_a_role_is_not_about_roles():
    assert is_about_roles("After the optional system message, conversation roles must alternate")
    assert not is_about_roles('Failed to parse: {"role": "system"}')
