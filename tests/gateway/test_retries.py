"""Milepost repeats no request that a backend has worked on, and a client's own retry avoids where it hung."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, answer, crash, die, hang, headers_only, proxying, sending
from tests.support.wire import chat, prose


def work(_call):
    return asyncio.sleep(0.35)


@pytest.mark.parametrize("pooled", [False, True], ids=["new socket", "pooled socket"])
async def test_a_request_that_a_backend_worked_on_and_dropped_is_not_sent_again(monkeypatch, pooled):
    monkeypatch.setattr("milepost.engines.client.KEEPALIVE", 2 if pooled else 0.0001)
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=60) as milepost:
        x.then(sending(work, die))
        result = await milepost.post(chat(prose("once")))
        assert (result.status, result.error["code"], len(x.calls), y.calls) == (502, "backend_failed", 1, [])
        assert (x.calls[0].socket is x.probes[-2].socket) == pooled
        assert (await milepost.post(chat(prose("once")))).backend == "Y"


async def test_a_backend_that_sent_headers_has_worked_on_the_request():
    async with proxying(x := Scripted(), y := Scripted(), heartbeat=0.05) as milepost:
        x.then(sending(work, headers_only, die))
        assert b"backend_failed" in (await milepost.post(chat(stream=True))).body
    assert (len(x.calls), y.calls) == (1, [])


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
    monkeypatch.setattr("milepost.fleet.stalls.HUNG_SECONDS", 0.02)
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        for backend in (x, y):
            backend.then(hang)
            request = milepost.start(first, path)
            await until(lambda backend=backend: backend.calls)
            await asyncio.sleep(0.15)
            request.cancel()
            await until(lambda backend=backend: backend.calls[0].abandoned)
            if backend is x:
                first = retry
        x.script = answer
        assert (await milepost.post(retry, path)).backend == "X"  # it has hung on both, and is still served
