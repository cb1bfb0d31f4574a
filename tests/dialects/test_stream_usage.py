"""Asking for the usage of a stream whose client did not, and keeping it from that client."""

import pytest

from milepost.dialects.stream_usage import MAX_HELD_BYTES, UsageFilter, usage_fields
from tests.support.wire import DONE, chat_events, delta, event, usage

ASKED = {"stream_options": {"include_usage": True}}


def filtered(*chunks):
    usage_filter = UsageFilter()
    passed = [usage_filter.feed(chunk, is_last=False) for chunk in chunks]
    return b"".join(passed) + usage_filter.feed(b"", is_last=True)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        (None, ASKED),
        ({"include_usage": False}, ASKED),
        ({"include_obfuscation": False}, {"stream_options": {"include_obfuscation": False, "include_usage": True}}),
        ({"include_usage": True}, {}),
        ({"include_usage": "true"}, {}),
        ({"continuous_usage_stats": True}, {}),
        ([], {}),
    ],
)
def test_usage_is_asked_for_only_where_that_changes_nothing_else(options, added):
    assert usage_fields("chat", {"stream": True, "stream_options": options}) == added


def test_only_streams_of_chat_and_completions_need_asking():
    assert usage_fields("completions", {"stream": True}) == ASKED
    assert usage_fields("messages", {"stream": True}) == usage_fields("chat", {"stream": False}) == {}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_the_event_of_usage_is_taken_out_wherever_the_stream_is_cut(newline):
    said = '"usage": {}, "choices": []'
    stream = b"".join(chat_events(said, usage(70, 64))).replace(b"\n", newline)
    expected = b"".join(chat_events(said)).replace(b"\n", newline)
    assert {filtered(stream[:cut], stream[cut:]) for cut in range(len(stream))} == {expected}


@pytest.mark.parametrize(
    "events",
    [
        [event({"choices": [{"text": "a"}], "usage": usage(7, 0)}), *chat_events("b", usage(7, 0))],
        [event({"error": {"message": "no"}, "usage": usage(7, 0)}), DONE],
        [b'data: {"usage": {\n\n', DONE],
        [delta("a"), b"data: [DONE]"],
    ],
    ids=["an engine that always counts", "an error", "not JSON", "no last line break"],
)
def test_whatever_the_client_would_have_had_anyway_passes(events):
    assert filtered(*events) == b"".join(events)


def test_an_endless_event_is_not_collected():
    chunk = b"data: " + b"a" * MAX_HELD_BYTES
    assert UsageFilter().feed(chunk, is_last=False) == chunk
