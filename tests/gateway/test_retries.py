"""A request moves while its client has had nothing, unless it has effects. A client's retry avoids where it hung."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, answer, crash, die, hang, headers_only, loop_time_passes, proxying, sending
from tests.support.wire import chat, chat_events, prose


def work(_call):
    return asyncio.sleep(0.35)


@pytest.mark.parametrize("pooled", [False, True], ids=["new socket", "pooled socket"])
async def test_a_request_that_a_live_backend_drops_goes_to_another_and_not_back(monkeypatch, pooled):
    monkeypatch.setattr("milepost.engines.client.KEEPALIVE", 2 if pooled else 0.0001)
    async with proxying(x := Scripted(), Scripted(), probe_interval=60) as milepost:
        x.then(sending(work, die))
        assert ((await milepost.post(chat(prose("once")))).backend, len(x.calls)) == ("Y", 1)


async def test_a_request_that_the_only_backend_drops_and_outlives_is_sent_once():
    async with proxying(x := Scripted(), backend_wait=60) as milepost:
        x.then(sending(work, die))
        result = await milepost.post(chat())
    assert (result.status, result.error["code"], len(x.calls)) == (502, "backend_failed", 1)


async def test_a_stream_whose_headers_have_reached_the_client_can_still_move():
    async with proxying(x := Scripted(), Scripted()) as milepost:
        x.then(sending(headers_only, seen := asyncio.Event(), die))
        async with milepost.open(chat(stream=True)) as response:
            seen.set()
            assert await response.read() == b"".join(chat_events("Y"))


async def test_a_new_socket_that_is_closed_at_once_is_not_tried_twice(monkeypatch):
    monkeypatch.setattr("milepost.engines.client.KEEPALIVE", 0.0001)
    async with proxying(x := Scripted(), Scripted(), probe_interval=60) as milepost:
        x.script = die
        assert ((await milepost.post(chat())).backend, len(x.calls)) == ("Y", 1)


async def test_a_request_whose_backend_died_on_it_goes_to_another():
    async with proxying(x := Scripted(), Scripted(), probe_interval=60) as milepost:
        x.then(sending(work, crash))
        assert (await milepost.post(chat())).backend == "Y"


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/act", {}),
        ("PUT", "/act", {}),
        ("DELETE", "/act", None),
        ("POST", "/v1/responses", {"input": "a", "background": True}),
    ],
)
async def test_a_request_with_effects_is_sent_once_however_soon_its_socket_closes(method, path, body):
    async with proxying(x := Scripted(), y := Scripted(), passes=("/act",), probe_interval=60) as milepost:
        x.script = y.script = die
        assert (await milepost.post(body, path, method)).status == 502
    assert len(x.calls + y.calls) == 1


@pytest.mark.parametrize(
    ("path", "first", "retry"),
    [
        ("/v1/chat/completions", chat(seed=1), chat(seed=2)),
        ("/v1/messages", chat(stream=True), chat(stream=True)),
        ("/v1/embeddings", {"input": "a"}, {"input": "a"}),
    ],
)
async def test_a_clients_retry_of_a_request_that_hung_goes_elsewhere(monkeypatch, path, first, retry):
    monkeypatch.setattr("milepost.fleet.stalls.STALL_SECONDS", 0)
    monkeypatch.setattr("milepost.fleet.stalls.SLOWDOWN", 1e-9)
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=60) as milepost:
        for backend in (x, y):
            backend.then(hang)
            request = milepost.start(first, path)
            await until(lambda backend=backend: backend.calls)
            await loop_time_passes(milepost, 0.05)
            request.cancel()
            await until(lambda backend=backend: backend.calls[0].abandoned)
            if backend is x:
                first = retry
        x.script = answer
        assert (await milepost.post(retry, path)).backend == "X"  # it has hung on both, and is still served
