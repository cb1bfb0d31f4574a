"""A stored response lives on one backend, and whatever refers to it must go there."""

import json
import re

import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, answer, hang, proxying, replying
from tests.support.wire import chat

RESPONSES = "/v1/responses"


async def respond(milepost, previous=None, **fields):
    result = await milepost.post({"input": "Go on.", "previous_response_id": previous, **fields}, RESPONSES)
    return result, (found := re.search(rb"resp_\w+", result.body)) and found[0].decode()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_follow_ups_stay_with_the_response_however_loaded_its_backend_is(stream):
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        first, name = await respond(milepost, stream=stream)
        assert first.backend == "X"
        x.then(*[hang] * 5)
        for _ in range(5):
            milepost.start({"input": "Think.", "previous_response_id": name}, RESPONSES)
        await until(lambda: len(x.calls) == 6)
        assert (await milepost.post(chat())).backend == "Y"

        for _ in range(3):
            result, name = await respond(milepost, name, stream=stream)
            assert result.backend == "X"
        assert (await milepost.get(f"{RESPONSES}/{name}")).backend == "X"
    assert len(y.calls) == 1


async def test_a_follow_up_whose_backend_is_gone_gets_a_clear_error():
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=0.05) as milepost:
        _, name = await respond(milepost)
        await x.stop()
        await milepost.health_reaches(X="down")
        result, _ = await respond(milepost, name)
    assert (result.status, result.error["code"], y.calls) == (503, "response_backend_down", [])
    assert "backend X" in result.error["message"]


async def test_after_a_restart_an_unknown_response_id_is_tried_on_each_backend():
    missing = replying({"error": {"message": "not found"}}, 404)
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        x.script = y.script = missing
        y.then(answer)
        found, _ = await respond(milepost, "resp_from_before")
        lost, _ = await respond(milepost, "resp_nowhere")
    assert (found.status, found.backend) == (200, "Y")
    assert (lost.status, json.loads(lost.body)) == (404, {"error": {"message": "not found"}})
    assert len(x.calls) == len(y.calls) == 2
