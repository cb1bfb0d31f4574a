"""Each dialect's requests, reduced to a chat or a raw prompt."""

import copy
import random
from contextlib import suppress

import pytest

from milepost.dialects import ROUTED, Raw, Uninterpretable
from milepost.dialects.request import MARKER
from tests.support.conversations import BODIES, CHAT, CHAT_BODY, COMPLETIONS, MESSAGES, RESPONSES, talk


def text(words):
    return {"type": "text", "text": words}


def test_a_chat_keeps_its_calls_reasoning_and_parts():
    messages = CHAT.read(CHAT_BODY).messages
    assert messages == [{**message, "content": message["content"] or ""} for message in CHAT_BODY["messages"]]


def test_only_fields_that_reach_a_template_are_options():
    chat = CHAT.read(talk("Hi", temperature=1, reasoning_effort="low", chat_template_kwargs=None))
    assert chat.options == {"reasoning_effort": "low"}


def test_parsing_a_chat_keeps_an_unknown_role():
    assert (
        CHAT.read({"messages": [{"role": "latest_reminder", "content": "x"}]}).messages[0]["role"] == "latest_reminder"
    )


def test_media_becomes_a_marker_between_its_texts():
    parts = [text("a"), text("b"), {"type": "image_url", "image_url": {"url": "data:AAAA"}}, text("c")]
    chat = CHAT.read(talk(parts))
    assert chat.media
    assert MARKER.sub("*", chat.messages[-1]["content"]) == "a\nb*c"


def test_text_that_reads_like_a_marker_is_text():
    parts = [text("<__media_0123456789abcdef__>")]
    assert CHAT.read(talk([{"type": "image_url", "image_url": "x"}], "Yes", parts)).messages[-1]["content"] == parts


def test_claude_codes_stamp_is_levelled_in_the_system_prompt_only():
    line = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    chat = MESSAGES.read({"system": [text(line), text("Rules")], "messages": [{"role": "user", "content": line}]})
    assert [message["content"] for message in chat.messages] == [line.replace("1a2b3", "fffff") + "Rules", line]


def test_a_users_words_come_before_the_tool_results_of_their_turn():
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("one"), text("two")]}
    assert MESSAGES.read({"messages": [{"role": "user", "content": [result, text("Next")]}]}).messages == [
        {"role": "user", "content": [text("Next")]},
        {"role": "tool", "content": "onetwo", "tool_call_id": "c"},
    ]


def test_the_items_of_a_response_are_one_message():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    [reply] = RESPONSES.read({"input": [thought, {"role": "assistant", "content": "So"}, call, call]}).messages
    assert (reply["reasoning_content"], reply["content"], len(reply["tool_calls"])) == ("Hm", [text("So")], 2)


def test_a_responses_request_names_the_response_that_it_continues():
    chat = RESPONSES.read({"input": "More", "previous_response_id": "r1", "reasoning": {"effort": "high"}})
    assert (chat.continues, chat.options) == ("r1", {"reasoning_effort": "high"})


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [("a", ["a"]), (["a"], ["a"]), ([1, 2], [[1, 2]]), ([[1, 2]], [[1, 2]]), ([1, "a", 2, 3], [[1], "a", [2, 3]])],
)
def test_a_completion_is_text_or_ids_or_both(prompt, parts):
    assert COMPLETIONS.read({"prompt": prompt}) == Raw(parts)


def test_an_infill_is_read_in_order_but_not_verbatim():
    body = {"input_extra": [{"filename": "f", "text": "x"}], "input_prefix": "a", "input_suffix": "z"}
    assert ROUTED["/infill"].read(body) == Raw(["f\nx", "a", "z"], verbatim=False)


@pytest.mark.parametrize("prompt", ["", None, ["a", "b"], [[1], [2]], [-1], [2**40], [True], 5])
def test_a_batch_or_nonsense_is_not_one_prompt(prompt):
    with pytest.raises(Uninterpretable):
        COMPLETIONS.read({"prompt": prompt})


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("path", BODIES)
def test_any_json_is_read_or_called_uninterpretable_and_never_changed(path):
    rng, read = random.Random(1), 0
    for _ in range(400):
        body = copy.deepcopy(BODIES[path])
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice([None, 1, True, "", "x", [], [None], [[]], {}, [{}], {"type": []}])
        before = copy.deepcopy(body)
        with suppress(Uninterpretable):
            read += bool(ROUTED[path].read(body))
        assert body == before
    assert 0 < read < 400, "the changes must make both readable and unreadable bodies"
