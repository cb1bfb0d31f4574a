"""Clients that leave and backends that refuse or stall leave no false load, health or credit behind."""

import asyncio
import random

import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, answer, die, hang, headers_only, like_llama, proxying, replying, sending
from tests.support.wire import chat, delta, prose


@pytest.mark.parametrize(
    ("stream", "script"),
    [(True, hang), (True, sending(headers_only, hang)), (True, sending(delta("a"), hang)), (False, hang)],
    ids=["prefill before headers", "prefill after headers", "mid-stream", "unstreamed"],
)
async def test_a_client_that_leaves_takes_its_upstream_request_with_it(stream, script):
    async with proxying(x := Scripted()) as milepost:
        x.then(script)
        request = milepost.start(chat(stream=stream))
        await until(lambda: x.calls)
        await milepost.metric_reaches("in_flight", 1)
        request.cancel()
        await until(lambda: x.calls[0].abandoned)
        assert await milepost.metric("in_flight") == 0


async def test_a_request_whose_client_left_the_queue_is_never_sent():
    async with proxying(x := Scripted(slots=1)) as milepost:
        x.then(sending(finish := asyncio.Event(), answer))
        milepost.start(chat("first"))
        await until(lambda: x.calls)
        queued = milepost.start(chat("abandoned"))
        await milepost.metric_reaches("waiting", 1)
        queued.cancel()
        await milepost.metric_reaches("waiting", 0)
        finish.set()
        await milepost.post(chat("last"))
    assert [call.fields for call in x.calls] == [chat("first"), chat("last")]


async def test_200_mixed_aborts_errors_and_retries_leave_no_load():
    fates = {
        "served": answer,
        "refused": replying({}, 400),
        "failed": replying({}, 500),
        "busy": replying({}, 503),
        "dropped": die,
        "cut": sending(delta("a"), die),
        "left in prefill": hang,
        "left in the stream": sending(delta("a"), hang),
    }
    chance = random.Random(4)

    async def suffer(number):
        fate = chance.choice(list(fates))
        request = milepost.start(chat(f"{number}", fate=fate, stream=chance.random() < 0.7))
        if fate.startswith("left"):
            await asyncio.sleep(chance.random() / 20)
            request.cancel()
        await asyncio.wait([request])

    async with proxying(x := Scripted(slots=3), y := Scripted(), probe_interval=0.05) as milepost:
        x.script = y.script = lambda call: fates[call.fields["fate"]](call)
        for batch in range(10):
            await asyncio.gather(*(suffer(20 * batch + number) for number in range(20)))
        await milepost.metric_reaches("in_flight", 0)
        await milepost.metric_reaches("waiting", 0)
        assert await milepost.metric("retries_total") > 0
        assert await milepost.metric("failures_total") == 0
    assert {call.fields["fate"] for call in x.calls + y.calls} == set(fates)


async def test_health_checks_leave_the_load_alone():
    async with proxying(x := Scripted(), probe_interval=0.02) as milepost:
        x.script = hang
        for number in range(3):
            milepost.start(chat(f"{number}"))
        await until(lambda: len(x.calls) == 3)
        probes = len(x.probes)
        await until(lambda: len(x.probes) > probes + 10)
        assert await milepost.metric("in_flight") == 3


async def test_over_length_prompts_are_the_clients_fault_and_not_the_backends():
    verdict = b'{"error": {"code": 400, "type": "exceed_context_size_error",  "n_ctx": 512}}'
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        x.script = y.script = replying(verdict, 400)
        for _ in range(20):
            result = await milepost.post(chat(prose("long")))
            assert (result.status, result.body, result.predicted) == (400, verdict, 0)
        assert len(x.calls) + len(y.calls) == 20
        assert await milepost.health() == {"X": "up", "Y": "up"}
        x.script = y.script = answer
        assert (await milepost.post(chat())).status == 200


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_backend_keeps_its_health_and_its_index(status):
    async with proxying(x := Scripted()) as milepost:
        x.then(answer, *[replying(b"{}", status, {"Retry-After": "7"})] * 5)
        _, *busy, later = [await milepost.post(chat(prose("warm"))) for _ in range(7)]
    assert {(result.status, result.headers["Retry-After"]) for result in busy} == {(status, "7")}
    assert later.status == 200
    assert later.predicted > 0.9 * later.tokens


async def test_probes_that_stall_during_a_prefill_mean_busy_and_cost_neither_the_request_nor_the_index():
    async with proxying(x := Scripted(), probe_interval=0.02, probe_timeout=0.2) as milepost:
        x.then(answer, sending(finish := asyncio.Event(), answer))
        await milepost.post(chat(prose("warm")))
        reading = milepost.start(chat(prose("long")))
        await until(lambda: len(x.calls) == 2)
        healthy, x.routes["/health"] = x.routes["/health"], hang
        await until(lambda: sum(probe.abandoned for probe in x.probes) > 4)
        assert await milepost.health() == {"X": "busy"}
        assert (await milepost.get("/readyz")).status == 200

        x.routes["/health"] = healthy
        finish.set()
        assert (await reading).status == 200
        later = await milepost.post(chat(prose("warm")))
    assert later.predicted > 0.9 * later.tokens


async def test_probes_that_stall_with_no_work_to_explain_it_mean_down():
    async with proxying(x := Scripted(), probe_interval=0.02, probe_timeout=0.2) as milepost:
        x.routes["/health"] = hang
        await milepost.health_reaches(X="down")
        assert (await milepost.get("/readyz")).status == 503


async def test_an_idle_engine_is_neither_polled_for_slots_nor_made_to_generate():
    async with proxying(x := like_llama(Scripted(), slots=2), probe_interval=0.02):
        await until(lambda: len(x.probes) > 30)
    paths = [call.request.path for call in x.probes + x.calls]
    assert paths.count("/slots/0") <= 1  # at start-up, to learn whether it can save
    assert set(paths) - {"/slots/0"} == {"/health", "/v1/models", "/props"}
