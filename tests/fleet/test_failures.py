"""A backend that fails what others serve is left out, and a request that is itself at fault takes none out."""

import asyncio
import signal

import pytest

from milepost.fleet import failures, stalls
from milepost.fleet.failures import MAX_STRIKES, Failure, Standing
from rig.engines import PagedCache, SglangEngine
from rig.simulated import rigged
from tests.support.admin import findings
from tests.support.client import client_of, until
from tests.support.scripted import (
    Scripted,
    answer,
    die,
    hang,
    headers_only,
    loop_time_passes,
    proxying,
    replying,
    sending,
)
from tests.support.wire import chat, chat_events, delta, event, prose

ERROR = {"error": {"code": 500, "message": "Compute error.", "type": "server_error"}}
FAULTS = {
    "500": replying(ERROR, 500),
    "a gateway's 502": replying(b"Bad gateway", 502),
    "an error as the first event": sending(event(ERROR)),
    "the same, after the headers": sending(headers_only, lambda _call: asyncio.sleep(0.01), event(ERROR)),
    "a dropped connection": die,
}


async def crowd(milepost, requests, at_once=4, **fields):
    """Sends that many new conversations, every other one streamed."""

    async def client(first):
        numbers = range(first, requests, at_once)
        return [await milepost.post(chat(prose(f"c{n}-", 30), stream=n % 2 == 0, **fields)) for n in numbers]

    return [result for results in await asyncio.gather(*map(client, range(at_once))) for result in results]


def failed(results):
    return [result for result in results if result.status != 200 or b'"error"' in result.body]


def only_streams(script):
    return lambda call: script(call) if call.fields["stream"] else call.reply(ERROR, 500)


@pytest.mark.parametrize("fault", FAULTS)
async def test_with_one_of_three_backends_failing_everything_no_request_fails_and_a_finding_says_why(
    monkeypatch, fault
):
    monkeypatch.setattr(failures, "FIRST_REST_SECONDS", 600)
    async with proxying(x := Scripted(), Scripted(), Scripted()) as milepost:
        x.script = only_streams(FAULTS[fault])
        assert failed(await crowd(milepost, 200)) == []
        assert await milepost.health() == {"X": "down", "Y": "up", "Z": "up"}
        finding = (await findings(milepost))["backend_failing"]
    assert (finding["backend"], "other backends serve" in finding["title"]) == ("X", True)
    assert len(x.calls) < 20


async def test_with_one_of_three_real_engines_frozen_no_request_fails_and_a_finding_says_why(monkeypatch, llama):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 1)
    engines = await asyncio.gather(*(llama("attention", "-c", 2048, "-np", 2) for _ in range(3)))
    backends = [Scripted() for _ in engines]
    for backend, engine in zip(backends, engines, strict=True):
        backend.port = engine.port  # so it is not started
    async with proxying(*backends, probe_interval=0.1, probe_timeout=1) as milepost:
        engines[0].process.send_signal(signal.SIGSTOP)
        try:
            assert failed(await crowd(milepost, 200, model="tiny", max_tokens=1)) == []
            assert (await findings(milepost))["backend_down"]["backend"] == "X"
        finally:
            engines[0].process.send_signal(signal.SIGCONT)
        await milepost.health_reaches(X="up")


async def test_a_backend_that_was_left_out_is_tried_again_at_no_clients_cost_and_taken_back(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_REST_SECONDS", 0)
    async with proxying(x := Scripted(), Scripted(), probe_interval=600) as milepost:
        x.script = FAULTS["500"]
        assert failed(await crowd(milepost, 20)) == []
        tried = len(x.calls)
        assert (await milepost.post({"input": "a", "background": True}, "/v1/responses")).backend == "Y"
        assert ((await milepost.post(chat("a trial"))).backend, len(x.calls)) == ("Y", tried + 1)
        x.script = answer
        assert (await milepost.post(chat("another"))).backend == "X"
        assert (await milepost.health(), await findings(milepost)) == ({"X": "up", "Y": "up"}, {})


async def test_a_backend_that_was_left_out_serves_at_once_when_it_is_the_last(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_REST_SECONDS", 600)
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=600) as milepost:
        x.script = FAULTS["500"]
        await crowd(milepost, 20)
        await milepost.health_reaches(X="down")
        x.script = answer
        await y.stop()
        assert (await milepost.post(chat())).backend == "X"


@pytest.mark.parametrize("fault", FAULTS)
async def test_requests_that_every_backend_fails_take_none_out(fault):
    backends = [Scripted() for _ in range(3)]
    async with proxying(*backends) as milepost:
        for backend in backends:
            backend.script = only_streams(FAULTS[fault])
        assert len(failed(await crowd(milepost, 12))) == 12
        assert set((await milepost.health()).values()) == {"up"}


async def test_a_request_that_every_backend_fails_gets_the_last_ones_own_answer():
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        x.script = y.script = replying(b'{"error": "as it came"}', 500)
        result = await milepost.post(chat())
    assert (result.status, result.body, len(x.calls), len(y.calls)) == (500, b'{"error": "as it came"}', 1, 1)


async def test_an_error_that_took_long_is_tried_on_only_one_more_backend(monkeypatch):
    monkeypatch.setattr("milepost.gateway.phases.relay.SLOW_ERROR_SECONDS", 0)
    backends = [Scripted() for _ in range(3)]
    async with proxying(*backends) as milepost:
        for backend in backends:
            backend.script = FAULTS["500"]
        assert (await milepost.post(chat())).status == 500
    assert [len(backend.calls) for backend in backends] == [1, 1, 0]


@pytest.mark.parametrize(("broken", "health"), [(1, "down"), (2, "up")], ids=["one backend", "every backend"])
async def test_errors_in_mid_answer_leave_a_backend_out_only_if_another_gives_none(monkeypatch, broken, health):
    monkeypatch.setattr(failures, "FIRST_REST_SECONDS", 600)
    backends, seen = [Scripted(), Scripted()], asyncio.Event()
    async with proxying(*backends) as milepost:
        await crowd(milepost, 8)
        for backend in backends[:broken]:
            backend.script = sending(delta("a"), seen, event(ERROR))
        for number in range(16):
            async with milepost.open(chat(prose(f"m{number}-", 30), stream=True)) as response:
                await response.content.readany()
                seen.set()
                await response.read()
                seen.clear()
            await loop_time_passes(milepost, 0.01)
        assert await milepost.health() == {"X": health, "Y": "up"}


async def test_a_route_that_one_backend_lacks_moves_and_takes_it_not_out():
    async with proxying(x := Scripted(), Scripted()) as milepost:
        x.script = replying(ERROR, 501)
        for number in range(4 * MAX_STRIKES):
            assert (await milepost.post({"input": f"{number}"}, "/v1/embeddings")).backend == "Y"
        assert len(x.calls) >= MAX_STRIKES
        assert await milepost.health() == {"X": "up", "Y": "up"}


async def test_an_error_in_mid_answer_is_relayed_and_the_clients_retry_goes_elsewhere():
    body = chat(prose("warm"), stream=True)
    async with proxying(x := Scripted(), Scripted()) as milepost:
        x.then(answer, sending(delta("a"), seen := asyncio.Event(), event(ERROR)))
        await milepost.post(body)
        async with milepost.open(body) as response:
            assert await response.content.readany() == delta("a")
            seen.set()
            assert await response.read() == event(ERROR)
        assert (await milepost.post(body)).body == b"".join(chat_events("Y"))


async def test_a_backend_that_answers_probes_and_loses_requests_is_left_out_after_they_have_moved(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(stalls, "SLOWEST_PREFILL", 1000)
    async with proxying(x := Scripted(), Scripted(), probe_interval=0.02) as milepost:
        x.script = hang
        assert (await milepost.post(chat(stream=True))).backend == "Y"
        probes = len(x.probes)
        await until(lambda: len(x.probes) > probes + 6)
        assert (await milepost.health())["X"] == "down"


def test_only_different_requests_with_none_served_between_them_leave_a_backend_out():
    standing = Standing()
    for request in (1, 1, 1, 2):
        standing.note_strike(request, Failure(0, "status 500", "/v1/messages"), 0)
    standing.note_served("/v1/messages", True, 1)
    standing.note_strike(3, Failure(0.5, "status 500", "/v1/messages"), 2)  # it has served one since
    for request in (4, 5):
        standing.note_strike(request, Failure(2, "status 500", "/v1/messages"), 2)
    standing.note_served("/v1/messages/count_tokens", False, 3)
    assert standing.reason is None
    standing.note_strike(6, Failure(4, "status 500", "/v1/messages"), 4)
    assert "status 500" in standing.reason
    assert [standing.is_due(now) for now in (8, 9)] == [False, True]
    standing.begin_trial(9)
    assert [standing.is_due(now) for now in (18, 19)] == [False, True]


@pytest.fixture
def soon_stale(monkeypatch):
    monkeypatch.setattr("milepost.engines.sglang.engine.STALE_SECONDS", 0.1)
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(stalls, "ASK_SECONDS", 0)


@pytest.mark.usefixtures("soon_stale")
@pytest.mark.parametrize(
    ("running", "health_timeout"),
    [(None, 0), (None, 20), (0, 20), (1, 20)],
    ids=["idle, and /health fails", "idle, and /health waits", "a request comes later", "in a request"],
)
async def test_an_sglang_whose_scheduler_stops_is_left_out_although_it_repeats_its_last_load(running, health_timeout):
    stopped, sound = SglangEngine(PagedCache()), SglangEngine(PagedCache())
    stopped.health_timeout, quick = health_timeout, {"probe_interval": 0.02, "probe_timeout": 0.2}
    async with rigged(stopped, sound, **quick) as rig, client_of(rig.proxy.url) as milepost:
        stopped.scheduler_runs = False
        if running is not None:
            sound.other_load = (50, 50)  # so that it is not chosen first
            await rig.probe()
            stopped.other_load = (running, 0)
            assert (await milepost.post(chat(model="sim"))).backend == "B"
        await milepost.health_reaches(A="down")
        stopped.scheduler_runs = True
        await milepost.health_reaches(A="up")


@pytest.mark.usefixtures("soon_stale")
async def test_an_idle_sglang_that_writes_no_snapshot_stays_in(log):
    engine = SglangEngine(PagedCache())
    engine.writes_snapshots = False
    async with rigged(engine, probe_interval=0.02):
        await until(lambda: engine.health_checks > 4)
    assert not [line for line in log if line.get("health") == "down"]
