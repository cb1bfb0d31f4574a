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
from milepost.fleet.stalls import Evidence, Wait, allowance, stall_reason
from milepost.scheduler.choice import NullStore
from tests.support.client import until
from tests.support.prompts import prompt
from tests.support.scripted import Scripted, answer, hang, like_llama, proxying, replying, sending
from tests.support.wire import DONE, chat, delta, prose

QUICK = {"probe_interval": 0.02, "probe_timeout": 0.1}
STALL = 0.2


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", STALL)
    monkeypatch.setattr(stalls, "ASK_SECONDS", 0)
    monkeypatch.setattr(stalls, "SLOWEST_PREFILL", 200)
    monkeypatch.setattr("milepost.fleet.health.RETRY_SOON", 0.02)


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
    monkeypatch.setattr("milepost.gateway.choosing.SHORTAGE_PAUSE", 0.01)
    async with proxying(Scripted(), probe_interval=0.01) as milepost:
        short = True
        request = milepost.start(chat())
        await until(lambda: failed.count("GET") > 4 and failed.count("POST"))
        short = False
        assert (await request).status == 200
        monkeypatch.setattr("milepost.gateway.choosing.SHORTAGE_SECONDS", 0)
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


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("script", [hang, sending(delta("a"), hang)], ids=["in prefill", "in mid-answer"])
async def test_a_backend_that_freezes_with_a_request_is_left_out_until_it_thaws(script):
    async with proxying(x := Scripted(), y := Scripted(), **QUICK) as milepost:
        x.then(script)
        stuck = milepost.start(chat(prose("long"), stream=True))
        await until(lambda: x.calls)
        routes = freeze(x)
        await milepost.health_reaches(X="down")
        await asyncio.gather(*(milepost.post(chat(prose("long"))) for _ in range(3)))
        assert (len(y.calls), stuck.done()) == (3, False)
        x.routes = routes
        await milepost.health_reaches(X="up")


@pytest.mark.usefixtures("impatient")
async def test_a_request_on_an_engine_that_stays_frozen_is_ended_so_that_its_client_can_retry(monkeypatch):
    monkeypatch.setattr(stalls, "GIVE_UP_SECONDS", STALL)
    idle = replying([])
    async with proxying(x := llama(idle), llama(idle), client_timeout=0.4, **QUICK) as milepost:
        x.then(hang)
        stuck = milepost.start(chat())
        await until(lambda: x.calls)
        freeze(x)
        assert ((await stuck).status, (await stuck).error["code"]) == (504, "backend_stalled")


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
            await asyncio.sleep(4 * STALL)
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


def test_a_slot_may_be_busy_for_ten_minutes_on_one_batch_but_not_for_ever():
    evidence, waits = Evidence(), [Wait(0, 1)]
    evidence.note_activity(Activity(True, counters=1), 5)
    assert stall_reason(evidence, waits, 600) is None
    assert stall_reason(evidence, waits, 1000)
    evidence.note_activity(Activity(True, counters=2), 1000)
    assert stall_reason(evidence, waits, 1600) is None


def test_requests_that_were_given_up_count_against_a_backend_unless_an_older_one_held_them_back():
    evidence = Evidence(hung=2, hung_since=10)
    assert stall_reason(evidence, [Wait(20, math.inf)], 30)
    assert stall_reason(evidence, [Wait(5, 600), Wait(20, math.inf)], 30) is None
    evidence.note_progress(21)
    assert stall_reason(evidence, [Wait(20, math.inf)], 60) is None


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
