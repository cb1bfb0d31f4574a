"""What a finished response said, read in each dialect."""

import json

import pytest

from milepost.dialects import ROUTED
from milepost.dialects.next_turn import final_text
from rig.clients.streams import WRITERS, Reply, ToolCall, event_stream

TEXT_AND_CALL = {
    "/v1/chat/completions": {"choices": [{"message": {"content": "Wait.", "tool_calls": [{"id": "1"}]}}]},
    "/v1/messages": {"content": [{"type": "text", "text": "Wait."}, {"type": "tool_use", "name": "read"}]},
    "/v1/responses": {"output": [{"type": "message", "content": [{"text": "Wait."}]}, {"type": "function_call"}]},
}


@pytest.mark.parametrize("route", WRITERS)
def test_a_stream_s_final_text_is_without_its_reasoning_and_a_call_has_none(route):
    def read(output):
        return final_text(ROUTED[route], event_stream(route, Reply("Hmm.", output)).encode(), streamed=True)

    assert read("Done.\u2028Bye.") == "Done.\u2028Bye."
    assert read(ToolCall("read", {})) == ""


@pytest.mark.parametrize("route", TEXT_AND_CALL)
def test_text_before_a_call_does_not_end_the_loop(route):
    assert final_text(ROUTED[route], json.dumps(TEXT_AND_CALL[route]).encode(), streamed=False) == ""


@pytest.mark.parametrize("route", WRITERS)
@pytest.mark.parametrize("body", [b"", b"[1]", b'{"choices":[1],"content":7,"output":[null],"delta":{"text":1}}'])
def test_a_response_of_any_other_shape_says_nothing(route, body):
    assert final_text(ROUTED[route], body, streamed=False) == ""
