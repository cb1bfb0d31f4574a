"""A backend's health follows from what it shows, and never from Milepost's own troubles."""

import asyncio
import errno
import itertools
import math
import time

import aiohttp
import pytest

from milepost.core.plan import Plan, Scrub
from milepost.core.request import RoutingRequest
from milepost.engines.base import Activity
from milepost.engines.generic import Generic
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.fleet import stalls
from milepost.fleet.stalls import Liveness, Probe, Unanswered, Wait, allowance, find_stall
from milepost.scheduler.choice import NullStore
from tests.support.admin import findings
from tests.support.client import until
from tests.support.prompts import prompt
from tests.support.scripted import Scripted, answer, hang, like_llama, loop_time_passes, proxying, replying, sending
from tests.support.wire import DONE, chat, chat_events, delta, prose

QUICK = {"probe_interval": 0.02, "probe_timeout": 0.1}
STALL = 0.2


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", STALL)
    monkeypatch.setattr(stalls, "ASK_SECONDS", 0)
    monkeypatch.setattr(stalls, "SLOWEST_PREFILL", 200)
    monkeypatch.setattr("milepost.fleet.health.RETRY_INTERVAL", 0.02)


def llama(slots):
    """A current llama.cpp whose /slots is answered by that script."""
    backend = like_llama(Scripted())
    backend.routes |= {"/props": replying({"total_slots": 2, "model_ftype": "F16"}), "/slots": slots}
    return backend


def freeze(backend):
    """Gives the routes that it answered."""
    routes, backend.routes, backend.script = backend.routes, dict.fromkeys(backend.routes, hang), hang
    return routes


def went_down(log):
    return [line["backend"] for line in log if line.get("health") == "down"]


def failing_connections(monkeypatch, fails):
    """`fails()` runs before each new connection, and may raise or wait."""
    connect = aiohttp.TCPConnector._wrap_create_connection

    async def wrapped(self, *arguments, req, **options):
        if type(self) is not aiohttp.TCPConnector:  # Milepost's, and not the test's client
            await fails(req)
        return await connect(self, *arguments, req=req, **options)

    monkeypatch.setattr(aiohttp.TCPConnector, "_wrap_create_connection", wrapped)
    monkeypatch.setattr("milepost.engines.client.KEEPALIVE", 0.0001)


async def test_lag_that_outlasts_the_connect_timeout_costs_no_retry(monkeypatch):
    async def lag(request):
        if request.method == "POST":
            time.sleep(0.3)  # noqa: ASYNC251 - that is the lag

    failing_connections(monkeypatch, lag)
    async with proxying(Scripted(), connect_timeout=0.2) as milepost:
        assert (await milepost.post(chat())).status == 200
        assert await milepost.metric("retries_total") == 0


async def test_lag_that_outlasts_the_probe_timeout_leaves_the_backend_up(log):
    async def lag(call):
        time.sleep(0.35)  # noqa: ASYNC251 - it shares Milepost's loop
        await call.reply({})

    x = Scripted()
    x.routes["/v1/models"] = lag
    async with proxying(x, probe_timeout=0.3):
        assert went_down(log) == []


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL])
async def test_a_want_of_descriptors_or_ports_delays_a_request_and_is_no_backends_fault(monkeypatch, log, number):
    async def fail(request):
        if short:
            failed.append(request.method)
            raise aiohttp.ClientConnectorError(request.connection_key, OSError(number, "none left"))

    short, failed = False, []
    failing_connections(monkeypatch, fail)
    monkeypatch.setattr("milepost.gateway.failures.retrying.SHORTAGE_PAUSE", 0.01)
    async with proxying(Scripted(), probe_interval=0.01) as milepost:
        short = True
        request = milepost.start(chat())
        await until(lambda: failed.count("GET") > 4 and failed.count("POST"))
        short = False
        assert (await request).status == 200
        monkeypatch.setattr("milepost.gateway.failures.retrying.SHORTAGE_TIMEOUT", 0)
        await asyncio.sleep(0.01)
        short = True
        assert (await milepost.post(chat())).error["code"] == "overloaded"
    assert went_down(log) == []


async def test_a_connection_that_times_out_is_tried_again_and_takes_no_backend_out(monkeypatch, log):
    async def overflow(request):
        if request.method == "POST" and next(tries) == 0:
            await asyncio.Event().wait()

    tries = itertools.count()
    failing_connections(monkeypatch, overflow)
    async with proxying(Scripted(), connect_timeout=0.15) as milepost:
        assert (await milepost.post(chat())).status == 200
    assert went_down(log) == []


async def test_one_probe_that_times_out_takes_no_backend_out(monkeypatch, log):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.01)
    async with proxying(x := Scripted(), probe_interval=0.02, probe_timeout=0.2):
        healthy, x.routes["/health"] = x.routes["/health"], hang
        x.probes.clear()
        await until(lambda: any(probe.request.path == "/health" for probe in x.probes))
        x.routes["/health"] = healthy
        await until(lambda: len(x.probes) > 4)
    assert went_down(log) == []


async def test_a_backend_that_is_down_is_tried_when_it_is_the_last():
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=60) as milepost:
        await asyncio.gather(x.stop(), y.stop())
        assert (await milepost.post(chat())).status // 100 == 5
        await y.start()
        assert (await milepost.post(chat())).backend == "Y"


def backend_x(milepost):
    return milepost.proxy.context.fleet.backends["X"]


@pytest.mark.usefixtures("impatient")
async def test_a_backend_that_freezes_in_mid_answer_is_left_out_until_it_thaws():
    async with proxying(x := Scripted(), y := Scripted(), **QUICK) as milepost:
        x.then(sending(delta("a"), hang))
        async with milepost.open(chat(prose("long"), stream=True)) as stuck:
            await stuck.content.readany()
            routes = freeze(x)
            await milepost.health_reaches(X="down")
            await asyncio.gather(*(milepost.post(chat(prose("long"))) for _ in range(3)))
            assert (len(y.calls), x.calls[0].abandoned) == (3, False)
            x.routes = routes
            await milepost.health_reaches(X="up")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("script", [hang, sending(b":\n\n", hang)], ids=["no headers", "headers and a ping"])
async def test_a_request_of_which_the_client_has_seen_nothing_moves_off_a_backend_that_freezes(script):
    async with proxying(x := llama(hang), llama(replying([])), **QUICK) as milepost:
        x.then(script)
        request = milepost.start(chat(prose("long"), stream=True))
        await until(lambda: x.calls)
        freeze(x)
        assert (await request).body.endswith(b"".join(chat_events("Y")))
        assert (await findings(milepost))["backend_down"]["backend"] == "X"


@pytest.mark.usefixtures("impatient")
async def test_a_vllm_whose_scheduler_stops_is_left_out_although_it_repeats_its_last_metrics():
    x = told("vllm", "/metrics", b'vllm:num_requests_running 1\nvllm:generation_tokens_total{engine="0"} 7.0\n')
    x.told["prefill_rate"] = 1e6
    async with proxying(x, **QUICK) as milepost:
        x.script = hang
        milepost.start(chat())
        await milepost.health_reaches(X="down")


def stop_the_work_loop(backend):
    backend.routes["/slots"] = hang


def hang_in_a_step(backend):
    backend.routes["/slots"] = replying([{"is_processing": True, "next_token": [{"n_decoded": 7}]}])


async def pinging(call):
    await call.send(delta("a"))
    while True:
        await call.send(b":\n\n")
        await asyncio.sleep(0.02)


@pytest.fixture
def quick_to_kill(monkeypatch, impatient):
    monkeypatch.setattr(stalls, "MUTE_FROZEN_SECONDS", 2 * STALL)
    monkeypatch.setattr(stalls, "FROZEN_SECONDS", 2 * STALL)


@pytest.mark.usefixtures("quick_to_kill")
@pytest.mark.parametrize("fault", [freeze, stop_the_work_loop, hang_in_a_step])
async def test_the_requests_on_the_only_backend_end_when_it_is_frozen(fault):
    async with proxying(x := llama(replying([{"is_processing": True}])), **QUICK) as milepost:
        x.then(hang, pinging)
        unbegun = milepost.start(chat())
        await until(lambda: x.calls)
        async with milepost.open(chat("another", stream=True)) as begun:
            fault(x)
            with pytest.raises(aiohttp.ClientPayloadError):
                await begun.read()
        assert ((await unbegun).status, (await unbegun).error["code"]) == (504, "backend_stalled")
        assert backend_x(milepost).frozen.is_set()
        assert "backend_frozen" in await findings(milepost)


@pytest.mark.usefixtures("quick_to_kill")
async def test_a_request_on_a_frozen_engine_is_served_once_that_has_been_restarted():
    async with proxying(x := llama(replying([])), backend_wait=60, **QUICK) as milepost:
        routes = freeze(x)
        request = milepost.start(chat())
        await until(backend_x(milepost).frozen.is_set)
        await x.stop()
        milepost.proxy.note_engine_exit()
        x.routes, x.script = routes, answer
        await x.start()
        assert (await request).status == 200
        assert not backend_x(milepost).frozen.is_set()


@pytest.mark.usefixtures("quick_to_kill")
@pytest.mark.parametrize("number", [errno.ECONNREFUSED, errno.EHOSTUNREACH], ids=["port closed", "network broken"])
async def test_a_request_that_hangs_on_a_backend_which_takes_no_new_connection_moves(monkeypatch, number):
    async def fail(request):
        if x.calls and request.url.port == x.port:
            raise aiohttp.ClientConnectorError(request.connection_key, OSError(number, "no way"))

    x = Scripted()
    failing_connections(monkeypatch, fail)
    async with proxying(x, Scripted(), **QUICK) as milepost:
        x.script = hang
        assert (await milepost.post(chat())).backend == "Y"


@pytest.mark.usefixtures("quick_to_kill")
@pytest.mark.parametrize("script", [replying({}, 503), hang], ids=["says so", "says nothing"])
async def test_an_engine_that_is_loading_is_never_taken_for_frozen(script):
    async with proxying(x := llama(replying([])), **QUICK) as milepost:
        x.routes["/v1/models"] = script
        if script is hang:
            await until(lambda: x.probes[-1].abandoned)
            milepost.proxy.note_engine_exit()
        await loop_time_passes(milepost, 5 * STALL)
        assert not backend_x(milepost).frozen.is_set()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("script", [hang, sending(delta("a"), hang)], ids=["in prefill", "in mid-answer"])
async def test_cancelled_requests_are_no_evidence_against_a_backend(monkeypatch, log, script):
    monkeypatch.setattr(stalls, "SLOWEST_PREFILL", 0.01)
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=0.02) as milepost:
        x.script = y.script = script
        for number in range(2):
            request = milepost.start(chat(prose("long"), stream=True))
            await until(lambda number=number: len(x.calls + y.calls) > number)
            await loop_time_passes(milepost, 0.5)
            request.cancel()
        await loop_time_passes(milepost, 2 * STALL)
    assert went_down(log) == []


@pytest.mark.parametrize(
    ("path", "script"),
    [("/health", hang), ("/health", replying({}, 500)), ("/v1/models", hang)],
    ids=["health hangs", "health fails", "models hang"],
)
async def test_the_only_backend_is_tried_whatever_its_health(path, script):
    async with proxying(x := Scripted(), backend_wait=1800, **QUICK) as milepost:
        x.routes[path] = script
        await until(lambda: not backend_x(milepost).usable)
        assert [(await milepost.post(chat())).status, (await milepost.get("/")).status] == [200, 200]


@pytest.mark.usefixtures("quick_to_kill")
async def test_an_engine_is_not_taken_for_frozen_while_a_save_holds_it_even_if_the_client_has_left(monkeypatch):
    monkeypatch.setattr(NullStore, "plan", lambda *_arguments: Plan((Scrub(0),)))
    async with proxying(x := llama(hang), probe_interval=0.02, probe_timeout=0.2) as milepost:
        x.script = hang
        request = milepost.start(chat())
        await until(lambda: backend_x(milepost).evidence.activity.counters is Unanswered.DURING_STEP)
        request.cancel()
        await loop_time_passes(milepost, 5 * STALL)
        assert not backend_x(milepost).frozen.is_set()


async def test_a_backend_that_says_that_it_is_loading_is_waited_for():
    async with proxying(x := Scripted(), backend_wait=1800, **QUICK) as milepost:
        healthy = x.routes["/health"]
        x.routes["/health"] = x.script = replying({}, 503)
        await milepost.health_reaches(X="loading")
        request = milepost.start(chat())
        await until(lambda: x.calls)
        x.routes["/health"], x.script = healthy, answer
        assert (await request).status == 200


@pytest.mark.parametrize("backend_wait", [0, 1800])
async def test_a_backend_that_has_come_back_serves_without_waiting_for_the_next_probe(monkeypatch, backend_wait):
    monkeypatch.setattr("milepost.fleet.health.RETRY_INTERVAL", 600)
    async with proxying(Scripted(), probe_interval=600, backend_wait=backend_wait) as milepost:
        milepost.proxy.note_engine_exit()
        assert (await milepost.post(chat())).status == 200


@pytest.mark.usefixtures("quick_to_kill")
@pytest.mark.parametrize(("props", "health"), [({"system_prompt": "", "model_name": "m"}, "up"), ({}, "busy")])
async def test_an_engine_whose_health_route_waits_for_the_batch_stays_in(log, props, health):
    x = like_llama(Scripted())
    x.routes |= {"/props": replying({"total_slots": 1} | props), "/slots": hang}
    async with proxying(x, probe_interval=0.02, probe_timeout=0.3) as milepost:
        x.script = hang
        milepost.start(chat(prose("long"), stream=True))
        await until(lambda: x.calls)
        x.routes["/health"] = hang
        await loop_time_passes(milepost, 8 * STALL)
        await milepost.health_reaches(X=health)
    assert went_down(log) == []


@pytest.mark.usefixtures("impatient")
async def test_a_request_whose_own_steps_hang_on_a_frozen_backend_is_served_by_another(monkeypatch):
    def plan_a_step(_store, backend, *_arguments):
        return Plan((Scrub(0),)) if backend.name == "X" else None

    monkeypatch.setattr(NullStore, "plan", plan_a_step)
    monkeypatch.setattr(Generic, "driver", lambda engine, *_: LlamaDriver(engine.client))
    async with proxying(x := Scripted(), Scripted(), **QUICK) as milepost:
        freeze(x)
        assert (await milepost.post(chat())).backend == "Y"
    assert x.calls[-1].request.path == "/completion"  # the scrub, and never the request


@pytest.mark.usefixtures("impatient")
async def test_a_request_whose_tokens_a_frozen_backend_was_to_count_is_served_by_another():
    async with proxying(x := like_llama(Scripted()), like_llama(Scripted()), tokenizer="engine", **QUICK) as milepost:
        await milepost.post(chat())
        freeze(x)
        assert (await milepost.post(chat(prose("new")))).backend == "Y"


def with_metrics(running):
    backend = llama(replying({"error": "no --slots"}, 501))
    backend.routes["/metrics"] = replying(b"llamacpp:requests_processing %d\n" % running)
    return backend


def told(engine, path, document):
    backend = Scripted(engine=engine)
    backend.routes[path] = replying(document)
    backend.routes |= {"/kv_event_sources": replying({}), "/server_info": replying({})}
    return backend


WORKING = {
    "llama.cpp's slots": lambda: (llama(replying([{"is_processing": True, "id_task": 1}])), {}),
    "llama.cpp's metrics": lambda: (with_metrics(1), {}),
    "vLLM": lambda: (told("vllm", "/metrics", b"vllm:num_requests_running 1\n"), {}),
    "SGLang": lambda: (told("sglang", "/v1/loads", {"loads": [{"num_running_reqs": 1}]}), {}),
    "SwiftLM": lambda: (told("swiftlm", "/health", {"stats": {"requests_active": 1}}), {}),
    "Strata": lambda: (told("strata", "/v1/status", {"activity": {"in_flight": 1}}), {}),
    "a long prompt": lambda: (Scripted(), chat(prose("long"))),
    "an unstreamed answer": lambda: (Scripted(), {"stream": False}),
}
STUCK = {
    "idle slots": lambda: (llama(replying([{"is_processing": False}])), chat(prose("long"))),
    "idle by its metrics": lambda: (with_metrics(0), chat(prose("long"))),
    "slots that hang": lambda: (llama(hang), chat(prose("long"))),
    "a short prompt": lambda: (Scripted(), {}),
}


@pytest.mark.usefixtures("impatient")
async def test_a_silent_backend_stays_in_while_it_shows_work_or_its_request_explains_the_silence():
    async def health_in_prefill(backend, fields):
        async with proxying(backend, probe_interval=0.02) as milepost:
            backend.script = hang
            milepost.start(chat(stream=True) | fields)
            await until(lambda: backend.calls)
            await loop_time_passes(milepost, 4 * STALL)
            return (await milepost.health())["X"]

    healths = await asyncio.gather(*(health_in_prefill(*make()) for make in WORKING.values()))
    assert dict(zip(WORKING, healths, strict=True)) == dict.fromkeys(WORKING, "up")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("case", STUCK)
async def test_a_backend_that_answers_probes_and_shows_no_work_is_left_out_until_it_answers(case):
    x, fields = STUCK[case]()
    async with proxying(x, **QUICK) as milepost:
        x.then(sending(thaw := asyncio.Event(), answer))
        request = milepost.start(chat(stream=True) | fields)
        await milepost.health_reaches(X="down")
        thaw.set()
        assert (await request).body.endswith(DONE)
        await milepost.health_reaches(X="up")


@pytest.mark.usefixtures("impatient")
async def test_a_client_that_stops_reading_does_not_make_its_backend_look_stuck():
    async def flood(call):
        for _ in range(600):
            await call.send(delta("x" * 100_000))

    async with proxying(x := Scripted(), probe_interval=0.02) as milepost:
        x.then(flood)
        async with milepost.open(chat(stream=True)):
            await asyncio.sleep(4 * STALL)
            assert await milepost.health() == {"X": "up"}


def verdict(evidence, now, *, waits=(Wait(0, 1),), always_answers=True, rate=None):  # noqa: B008
    stall = find_stall(evidence, list(waits), now, always_answers=always_answers, prefill_rate=rate)
    return stall and ("frozen" if stall.frozen else "stalled")


@pytest.mark.parametrize(
    ("activity", "rate", "verdicts"),
    [
        (Activity(True, 1), None, {1700: None, 1900: "frozen"}),
        (Activity(True, 1), 3, {10_000: None}),
        (Activity(True, 1), 4000, {10: None, 20: "stalled", 130: "frozen"}),
        (Activity(True, 1, generating=True), None, {10: None, 20: "stalled", 130: "frozen"}),
        (Activity(False, Unanswered.UNEXPLAINED), None, {100: "stalled", 130: "frozen"}),
        (Activity(None, Unanswered.DURING_STEP), 4000, {1700: "stalled", 1900: "frozen"}),
    ],
    ids=["unknown speed", "slow", "fast", "generating", "a dead loop", "a long save"],
)
def test_counters_may_stand_still_for_as_long_as_one_step_can_take(activity, rate, verdicts):
    evidence = Liveness()
    evidence.note_activity(activity, 0)
    assert {now: verdict(evidence, now, rate=rate) for now in verdicts} == verdicts


def test_an_image_may_take_far_longer_than_the_measured_rate_says():
    evidence = Liveness()
    evidence.note_activity(Activity(True, 1), 0)
    assert verdict(evidence, 600, waits=[Wait(0, math.inf, plain=False)], rate=4000) is None


def test_a_server_that_computes_on_its_http_thread_is_allowed_the_pauses_that_it_has_come_back_from():
    evidence = Liveness()
    for asked, probe in ((0, Probe.MUTE), (5, Probe.MUTE)):
        evidence.note_probe(asked, probe)
    assert verdict(evidence, 50, always_answers=False) == "stalled"
    for asked, probe in ((50, Probe.ANSWERED), (100, Probe.MUTE), (105, Probe.MUTE)):
        evidence.note_probe(asked, probe)
    assert [verdict(evidence, 160, always_answers=answers) for answers in (False, True)] == [None, "frozen"]


@pytest.mark.parametrize(
    ("fields", "rate", "seconds"),
    [
        ({"stream": True}, None, 600),
        ({"stream": True}, 4, 6000),
        ({"max_tokens": 50}, None, 650),
        ({"stream": True, "tools": [{}]}, None, math.inf),
    ],
)
def test_a_request_explains_the_silence_that_a_very_slow_machine_would_need(fields, rate, seconds):
    assert allowance(fields, RoutingRequest(prompt(range(6000)), max_output=fields.get("max_tokens")), rate) == seconds
