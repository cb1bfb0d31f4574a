"""The front door: which routes pass, which headers cross, bad input and the log line."""

import json

import pytest
from yarl import URL

from milepost.prompts import Identifier
from tests.support.client import CHAT
from tests.support.scripted import Scripted, proxying, replying
from tests.support.wire import chat, usage

ORIGIN = {"Origin": "http://app.test"}


async def test_routes_that_control_an_engine_or_show_others_work_are_refused():
    refused = [("GET", "/slots"), ("GET", "/slots/"), ("GET", "/%73lots"), ("POST", "/slots/0?action=erase")]
    refused += [("GET", "/flush_cache"), ("POST", "/sleep"), ("POST", "/props"), ("PUT", "/invented")]
    async with proxying(x := Scripted()) as milepost:
        for method, path in refused:
            async with milepost.http.request(method, URL(milepost.url + path, encoded=True)) as response:
                assert response.status == 403, path
                assert "--pass" in (await response.json())["error"]["message"]
    assert not x.calls


async def test_pass_opens_one_route_and_what_is_below_it():
    async with proxying(x := Scripted(), passes=("/slots",)) as milepost:
        assert (await milepost.post({}, "/slots/0?action=erase")).status == 200
        assert (await milepost.post({}, "/slotsmore")).status == 403
        async with milepost.http.post(URL(f"{milepost.url}/slots/../sleep", encoded=True)) as response:
            assert response.status == 400
    assert [call.request.path_qs for call in x.calls] == ["/slots/0?action=erase"]


async def test_a_page_and_its_assets_come_from_one_backend_while_it_lives():
    async with proxying(x := Scripted(), Scripted()) as milepost:
        assert {(await milepost.get(path)).backend for path in ("/", "/bundle.js", "/props")} == {"X"}
        await x.stop()
        assert {(await milepost.get(path)).backend for path in ("/", "/bundle.js", "/props")} == {"Y"}


async def test_a_page_on_another_origin_gets_the_backends_policy_and_can_read_our_headers_and_errors():
    policy = {"Access-Control-Allow-Origin": "http://app.test"}
    async with proxying(x := Scripted(), api_key="door") as milepost:
        x.script = replying({}, headers=policy)
        preflight = await milepost.post(None, CHAT, "OPTIONS", headers=ORIGIN)
        served = await milepost.post(chat(), headers={**ORIGIN, "x-api-key": "door"})
        refused = await milepost.post(chat(), headers=ORIGIN)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (200, "http://app.test")
    assert "x-milepost-backend" in served.headers["Access-Control-Expose-Headers"]
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (401, "*")


async def test_end_to_end_headers_cross_and_hop_by_hop_ones_do_not():
    sent = {"anthropic-beta": "b" * 20_000, "Connection": "x-hop", "x-hop": "1", "x-request-id": "mine"}
    async with proxying(x := Scripted()) as milepost:
        x.then(replying({}, 307, {"Location": "/elsewhere", "Set-Cookie": "a=1", "Keep-Alive": "timeout=5"}))
        result = await milepost.post(chat(), headers=sent, allow_redirects=False)
    (call,) = x.calls
    assert [call.request.headers.get(name) for name in sent] == [sent["anthropic-beta"], None, None, "mine"]
    assert (result.status, result.headers["Set-Cookie"], result.headers["x-request-id"]) == (307, "a=1", "mine")
    assert "Keep-Alive" not in result.headers


async def test_a_client_that_expects_100_continue_gets_it():
    async with proxying(Scripted()) as milepost:
        assert (await milepost.post(chat(), expect100=True)).status == 200


@pytest.mark.parametrize(
    "body",
    [b"", b'{"messages": ', b'{"a": "\xff"}', b"[" * 200_000, b'{"n": ' + b"9" * 5000 + b"}"],
    ids=["empty", "cut short", "not UTF-8", "deep", "a huge number"],
)
async def test_a_body_that_is_not_json_gets_a_400_in_the_callers_dialect(body):
    async with proxying(x := Scripted()) as milepost:
        openai, anthropic = await milepost.post(body), await milepost.post(body, "/v1/messages")
    assert (openai.status, anthropic.status, x.calls) == (400, 400, [])
    assert openai.error["type"] == anthropic.error["type"] == "invalid_request_error"
    assert (json.loads(openai.body).get("type"), json.loads(anthropic.body)["type"]) == (None, "error")


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses", "/completion", "/infill"])
async def test_json_that_makes_no_sense_is_left_to_the_backend(path):
    odd = {"model": {}, "messages": 7, "input": 7, "prompt": {"a": 1}, "tools": "x", "stream": [], "id_slot": []}
    bodies = [b"[]", b"null", b"{}", json.dumps(odd).encode(), b'{"messages": ' + b"[" * 500 + b"]" * 500 + b"}"]
    async with proxying(x := Scripted()) as milepost:
        x.script = replying({}, 422)
        assert {(await milepost.post(body, path)).status for body in bodies} == {422}
    assert [call.body for call in x.calls] == bodies


async def fail(*_arguments, **_options):
    raise ValueError("quotes the prompt")


async def test_a_fault_in_identifying_is_counted_and_the_request_is_served(monkeypatch, log):
    monkeypatch.setattr(Identifier, "identify", fail)
    async with proxying(Scripted()) as milepost:
        assert (await milepost.post(chat())).status == 200
        assert await milepost.metric("failures_total", phase="identify") == 1
    assert "quotes the prompt" not in str(log)


async def test_an_unexpected_fault_in_the_handler_is_a_500_in_the_callers_dialect(monkeypatch, log, caplog):
    monkeypatch.setattr("milepost.gateway.handler.choose", fail)
    async with proxying(Scripted()) as milepost:
        result = await milepost.post(chat(), "/v1/messages")
    assert (result.status, result.error["type"]) == (500, "api_error")
    assert "quotes the prompt" not in f"{log}{caplog.text}"


async def test_each_request_logs_one_line_with_no_prompt_and_no_key(log):
    async with proxying(x := Scripted(key="backend-secret"), api_key="client-secret") as milepost:
        x.then(replying({"choices": [], "usage": usage(12, 8)}))
        result = await milepost.post(chat("my secret"), f"{CHAT}?key=secret", headers={"x-api-key": "client-secret"})
        await milepost.get("/healthz")
    (line,) = [line for line in log if line["event"] == "request"]
    expected = {"id": result.headers["x-request-id"], "path": CHAT, "status": 200, "backend": "X", "model": "mock"}
    expected |= {"prompt_tokens": result.tokens, "predicted_reuse": 0, "cached_tokens": 8}
    assert expected.items() <= line.items()
    assert "secret" not in str(log)
