"""The spans that the official SDK sends, as a receiver decodes them."""

import asyncio
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from milepost.config.errors import ConfigError
from milepost.gateway import handler, tracing
from rig.engines import ChainCache, StrataEngine
from rig.simulated import conversation, rigged
from tests.support.client import until
from tests.support.scripted import Scripted, proxying, replying, sending
from tests.support.wire import chat

PHASES = ["read", "identify", "choose", "prepare", "relay", "learn"]
ROOT = "POST /v1/chat/completions"
TRACE, PARENT = "ab" * 16, "cd" * 8
SECRET = "swordfish"
FAILED = 2  # a status code of OTLP


@pytest.fixture(autouse=True)
def patient_flush(monkeypatch):
    monkeypatch.setattr(tracing, "FLUSH_TIMEOUT", 120)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "120")


@asynccontextmanager
async def receiving():
    async with Scripted() as receiver:
        receiver.script = replying(b"")
        yield receiver


def batches(receiver):
    assert {call.request.path for call in receiver.calls} == {"/v1/traces"}
    return [item for call in receiver.calls for item in ExportTraceServiceRequest.FromString(call.body).resource_spans]


def spans(receiver):
    found = [span for batch in batches(receiver) for scope in batch.scope_spans for span in scope.spans]
    return sorted(found, key=lambda span: span.start_time_unix_nano)


def attributes(holder):
    return {item.key: item.value.string_value or item.value.int_value for item in holder.attributes}


def children(parent, among):
    return [span for span in among if span.parent_span_id == parent.span_id]


async def test_a_request_continues_its_clients_trace_through_the_phases_and_on_to_the_engine(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "gateway")
    async with receiving() as receiver, proxying(server := Scripted(), otlp_endpoint=receiver.url) as milepost:
        await milepost.post(chat(), headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "mine"})
    sent = spans(receiver)
    (root,) = [span for span in sent if span.name == ROOT]
    phases = {span.name: span for span in children(root, sent)}
    assert (root.trace_id.hex(), root.parent_span_id.hex(), sorted(phases)) == (TRACE, PARENT, sorted(PHASES))
    assert attributes(root).items() >= {"milepost.request_id": "mine", "http.response.status_code": 200}.items()
    assert attributes(phases["choose"])["milepost.backend"] == "X"
    assert server.calls[0].request.headers["traceparent"] == f"00-{TRACE}-{phases['relay'].span_id.hex()}-01"
    assert attributes(batches(receiver)[0].resource)["service.name"] == "gateway"


async def test_no_span_holds_a_prompt_a_key_a_path_or_an_errors_message(monkeypatch):
    async def fail(*_):
        raise ValueError(SECRET)

    headers = {"x-api-key": SECRET, "tracestate": f"a={SECRET}", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    async with (
        receiving() as receiver,
        proxying(x := Scripted(), Scripted(), otlp_endpoint=receiver.url, api_key=SECRET) as milepost,
    ):
        x.then(replying({"error": SECRET}, 503))
        assert (await milepost.post(chat(SECRET), headers=headers)).status == 200
        await milepost.post(chat(SECRET) | {"model": SECRET}, f"/v1/chat/completions?{SECRET}", headers=headers)
        await milepost.post(chat(), f"/{SECRET}", headers=headers)
        with monkeypatch.context() as patch:
            patch.setattr("milepost.gateway.phases.relay._send", fail)
            assert (await milepost.post(chat(), headers=headers)).status == 500
    failures = {(span.name, attributes(span)["error.type"]) for span in spans(receiver) if span.status.code == FAILED}
    assert failures >= {("relay", "NotServed"), ("relay", "ValueError"), (ROOT, "internal_error")}
    assert not any(SECRET.encode() in call.body for call in receiver.calls)


async def test_saves_and_restores_are_spans_of_a_plan():
    one, other = conversation(3_000, [3_000] * 2, "one"), conversation(3_000, [3_000] * 2, "other")
    engine = (StrataEngine(ChainCache(), files={}), {"prefill_rate": 100})
    async with receiving() as receiver, rigged(engine, steer="store", otlp_endpoint=receiver.url) as rig:
        store = rig.proxy.context.state.ledger.store
        await until(lambda: "A" in store.backends and store.backends["A"].capabilities.group)
        for messages in (one[0], other[0], one[1]):
            await rig.chat(messages)
    sent = spans(receiver)
    by_id = {span.span_id: span for span in sent}
    (restore,) = [span for span in sent if span.name == "restore"]
    plan = by_id[restore.parent_span_id]
    assert (plan.name, by_id[plan.parent_span_id].name) == ("plan", "prepare")
    assert attributes(plan)["milepost.backend"] == "A"
    assert attributes(next(span for span in sent if span.name == "save"))["milepost.bytes"] > 0


async def test_a_receiver_that_hangs_holds_up_no_request_and_no_stop(monkeypatch):
    monkeypatch.setattr(tracing, "FLUSH_TIMEOUT", 0.01)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    release = asyncio.Event()
    async with receiving() as receiver:
        receiver.script = sending(release, replying(b""))
        async with proxying(Scripted(), otlp_endpoint=receiver.url) as milepost:
            await milepost.post(chat())
            await until(lambda: receiver.calls)
            assert (await milepost.post(chat())).status == 200
        release.set()
        # The SDK's thread must not outlive its receiver, since it would log into another test.
        await until(lambda: not any("Otel" in thread.name for thread in threading.enumerate()))


async def test_nothing_is_wrapped_once_tracing_has_ended():
    before = dict(vars(handler))
    async with receiving() as receiver, proxying(Scripted(), otlp_endpoint=receiver.url):
        assert vars(handler) != before
    assert vars(handler) == before


def test_without_an_endpoint_neither_the_tracing_nor_its_sdk_is_loaded():
    script = """
import asyncio, sys
from milepost.app import serving
from milepost.config import Settings

async def main():
    async with serving(Settings(port=0, drain_timeout=0)):
        print("loaded:", sys.modules.keys() & {"opentelemetry.sdk", "milepost.gateway.tracing"})

asyncio.run(main())
"""
    assert "loaded: set()" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


async def test_an_endpoint_without_the_sdk_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "milepost.gateway.tracing", None)
    with pytest.raises(ConfigError, match=r"milepost\[otel\]"):
        async with proxying(Scripted(), otlp_endpoint="http://127.0.0.1:1"):
            pass
