"""Bursts, slow clients and shutdown."""

import asyncio
import json
import signal

import aiohttp
import pytest

from milepost.state.ledger import Ledger
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, answer, hang, proxying, sending
from tests.support.wire import DONE, chat, delta, prose


async def queue_up(milepost, *labels):
    """The first letter of a label is its client's key."""
    requests = []
    for label in labels:
        waiting = await milepost.metric("waiting")
        requests.append(milepost.start(chat(label), headers={"Authorization": f"Bearer {label[0]}"}))
        await milepost.metric_reaches("waiting", waiting + 1)
    return requests


async def occupy(milepost, backend, body=None):
    """Gives the event that frees the slot."""
    backend.then(sending(finish := asyncio.Event(), answer))
    milepost.start(body or chat("holder"))
    await until(lambda: backend.calls)
    return finish


def order(backend):
    return [call.fields["messages"][0]["content"] for call in backend.calls[1:]]


async def test_past_the_queues_bound_a_request_gets_429_and_the_rest_are_served_in_order():
    async with proxying(x := Scripted(slots=1), max_queue=3) as milepost:
        finish = await occupy(milepost, x)
        waiting = await queue_up(milepost, "a1", "a2", "a3")
        refused = await milepost.post(chat("a4"), "/v1/messages", headers={"Authorization": "Bearer a"})
        finish.set()
        await asyncio.gather(*waiting)
    assert (refused.status, refused.headers["Retry-After"], refused.error["type"]) == (429, "2", "rate_limit_error")
    assert order(x) == ["a1", "a2", "a3"]


async def test_one_clients_burst_neither_shuts_another_out_nor_keeps_it_waiting():
    async with proxying(x := Scripted(slots=1), max_queue=5) as milepost:
        finish = await occupy(milepost, x)
        *burst, last = await queue_up(milepost, "a1", "a2", "a3", "a4", "a5")
        modest = milepost.start(chat("b1"), headers={"Authorization": "Bearer b"})
        assert (await last).status == 429
        finish.set()
        await asyncio.gather(*burst, modest)
    assert order(x) == ["a1", "a2", "b1", "a3", "a4"]


async def test_a_freed_slot_wakes_only_the_request_that_can_take_it(monkeypatch):
    decide, decisions = Ledger.decide, []
    monkeypatch.setattr(Ledger, "decide", lambda *given, **more: decisions.append(given) or decide(*given, **more))
    monkeypatch.setattr("milepost.state.queue.RETHINK", 600)
    async with proxying(x := Scripted(slots=1)) as milepost:
        finish = await occupy(milepost, x)
        waiting = await queue_up(milepost, *(f"a{number}" for number in range(8)))
        decisions.clear()
        finish.set()
        await asyncio.gather(*waiting)
    assert len(decisions) == len(waiting)


async def test_a_wait_ends_with_503_and_retry_after():
    async with proxying(x := Scripted(slots=1), queue_timeout=0.1) as milepost:
        await occupy(milepost, x)
        result = await milepost.post(chat())
    assert (result.status, result.headers["Retry-After"], result.error["code"]) == (503, "2", "queue_timeout")


@pytest.mark.parametrize("compress", [None, "gzip"])
async def test_bodies_share_a_budget_that_is_given_back(compress):
    large = chat("word " * 12_000)
    async with proxying(x := Scripted(), max_buffered=100_000) as milepost:
        finish = await occupy(milepost, x, large)
        refused, small = await milepost.post(large, compress=compress), await milepost.post(chat())
        finish.set()
        await asyncio.gather(*milepost.tasks)
        alone = await milepost.post(chat("word " * 40_000), compress=compress)
    assert (refused.status, refused.headers["Retry-After"], refused.error["code"]) == (503, "2", "overloaded")
    assert (small.status, alone.status) == (200, 200)


async def test_a_stalled_upload_gets_408_and_a_slow_one_is_served():
    body = json.dumps(chat(prose("slow"))).encode()

    async def stalled():
        yield body[:100]
        await asyncio.Event().wait()

    async def slow():
        for start in range(0, len(body), len(body) // 12):
            yield body[start : start + len(body) // 12]
            await asyncio.sleep(0.1)

    async with proxying(x := Scripted(), client_timeout=0.6) as milepost:
        refused, served = await asyncio.gather(milepost.post(stalled()), milepost.post(slow()))
    assert (refused.status, refused.error["code"]) == (408, "upload_timeout")
    assert (served.status, [call.body for call in x.calls]) == (200, [body])


async def test_a_client_that_waits_for_a_silent_backend_has_not_stalled():
    async with proxying(x := Scripted(), client_timeout=0.1) as milepost:
        x.then(sending(delta("a"), lambda _: asyncio.sleep(0.5), DONE))
        assert (await milepost.post(chat(stream=True))).body == delta("a") + DONE


class Flood:
    EVENT, EVENTS = delta("x" * 100_000), 600

    def __init__(self):
        self.sent = 0

    async def __call__(self, call):
        for _ in range(self.EVENTS):
            await call.send(self.EVENT)
            self.sent += 1
        await call.send(DONE)

    async def halted(self):
        before = None
        while before != self.sent:
            before = self.sent
            await asyncio.sleep(0.3)


async def test_a_slow_reader_holds_the_backend_back_and_loses_nothing():
    async with proxying(x := Scripted()) as milepost:
        x.then(flood := Flood())
        async with milepost.open(chat(stream=True)) as response:
            await flood.halted()
            assert flood.sent < Flood.EVENTS / 2  # what the sockets' buffers hold
            assert await response.read() == Flood.EVENT * Flood.EVENTS + DONE


async def test_a_reader_that_stops_for_good_gives_up_its_slot(log):
    async with proxying(x := Scripted(slots=1), client_timeout=0.3) as milepost:
        x.then(Flood())
        async with milepost.open(chat(stream=True)):
            assert (await milepost.post(chat())).status == 200
            await until(lambda: x.calls[0].abandoned)
    assert next(line for line in log if line["event"] == "request")["error"] == "client_stalled"


async def terminate(process, milepost):
    process.process.send_signal(signal.SIGTERM)
    async with asyncio.timeout(20):
        while (readiness := await milepost.get("/readyz")).status == 200:  # noqa: ASYNC110 - another process
            await asyncio.sleep(0.01)
    assert (readiness.status, json.loads(readiness.body)["status"]) == (503, "draining")


async def test_sigterm_fails_readiness_refuses_new_work_and_lets_streams_finish(milepost_process):
    async with Scripted() as x:
        process = await milepost_process("--backend", x.url, "--tokenizer", "estimate", "--drain-timeout", "1h")
        x.then(sending(delta("a"), finish := asyncio.Event(), delta("b"), DONE))
        async with client_of(process.url) as milepost, milepost.open(chat(stream=True)) as response:
            await terminate(process, milepost)
            refused = await milepost.post(chat())
            assert (await milepost.get("/healthz")).status == 200
            finish.set()
            assert await response.read() == delta("a") + delta("b") + DONE
            await until(lambda: not process.alive)
    assert (refused.status, refused.headers["Retry-After"], refused.error["code"]) == (503, "2", "shutting_down")
    assert process.process.returncode == 0


async def test_a_request_that_outlasts_the_shutdown_drain_ends_as_an_error(milepost_process):
    async with Scripted() as x:
        process = await milepost_process("--backend", x.url, "--tokenizer", "estimate", "--drain-timeout", "0.5")
        x.then(hang, sending(delta("a"), hang))
        async with client_of(process.url) as milepost:
            unanswered = milepost.start(chat())
            await until(lambda: x.calls)
            async with milepost.open(chat(stream=True)) as response:
                process.process.send_signal(signal.SIGTERM)
                with pytest.raises(aiohttp.ClientPayloadError):
                    await response.read()
            assert (await unanswered).error["code"] == "shutting_down"
            await until(lambda: not process.alive)
        await until(lambda: all(call.abandoned for call in x.calls))
    assert process.process.returncode == 0
    assert "Traceback" not in process.log()
