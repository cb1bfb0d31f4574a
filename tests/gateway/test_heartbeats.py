"""Long waits, as the official SDKs and Codex experience them."""

import asyncio
import os
from contextlib import suppress

import aiohttp
import anthropic
import openai
import pytest

from milepost.gateway.phases.relay import relay
from rig.clients.programs import Codex
from tests.support.client import until
from tests.support.scripted import Scripted, answer, crash, die, hang, headers_only, proxying, replying, sending
from tests.support.wire import DONE, chat, chat_events, delta, prose, response_events

SILENCE = 0.05
IDLE_LIMIT = 1.0  # of the clients
COMMENT = b": waiting\n\n"
HELLO = [{"role": "user", "content": "Hello"}]
SDK_ERRORS = (openai.APIError, anthropic.APIError)


def openai_client(url, **options):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=IDLE_LIMIT, **options)


async def sdk_chat(url):
    async with openai_client(url) as client, client.chat.completions.stream(model="mock", messages=HELLO) as stream:
        return (await stream.get_final_completion()).choices[0].message.content


async def sdk_completions(url):
    async with openai_client(url) as client:
        stream = await client.completions.create(model="mock", prompt="Hello", stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])


async def sdk_responses(url):
    async with openai_client(url) as client, client.responses.stream(model="mock", input="Hello") as stream:
        return (await stream.get_final_response()).output_text


async def sdk_messages(url):
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0, timeout=IDLE_LIMIT) as client,
        client.messages.stream(model="mock", messages=HELLO, max_tokens=5) as stream,
    ):
        return await stream.get_final_text()


EVERY_SDK = pytest.mark.parametrize("sdk_call", [sdk_chat, sdk_completions, sdk_responses, sdk_messages])
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def pause(seconds=6 * SILENCE):
    return lambda _call: asyncio.sleep(seconds)


async def beats(response, beat=COMMENT, count=2):
    assert await response.content.readexactly(count * len(beat)) == count * beat


@EVERY_SDK
async def test_an_sdk_outwaits_its_own_idle_limit_with_one_upstream_request(sdk_call):
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(pause(1.5 * IDLE_LIMIT), answer))
        assert await sdk_call(milepost.url) == "X"
    assert len(x.calls) == 1


async def test_without_heartbeats_an_sdk_gives_up_at_its_idle_limit():
    async with proxying(x := Scripted(), heartbeat=0) as milepost:
        x.then(hang)
        with pytest.raises(anthropic.APITimeoutError):
            await sdk_messages(milepost.url)


async def test_a_prompt_answer_has_its_own_status_and_routing_headers():
    async with proxying(x := Scripted()) as milepost:
        x.then(replying({}, 400))
        refused, served = await milepost.post(chat(stream=True)), await milepost.post(chat(stream=True))
    assert refused.status == 400
    assert (served.backend, served.body) == ("X", b"".join(chat_events("X")))


async def test_a_client_in_the_queue_gets_early_headers_and_pings_and_then_its_answer():
    async with proxying(x := Scripted(slots=1), heartbeat=SILENCE) as milepost:
        x.then(sending(finish := asyncio.Event(), answer))
        milepost.start(chat("first"))
        await until(lambda: x.calls)
        async with milepost.open(chat(stream=True), "/v1/messages", headers={"x-request-id": "mine"}) as response:
            await beats(response, b'event: ping\ndata: {"type": "ping"}\n\n')
            assert len(x.calls) == 1
            finish.set()
            assert b"message_stop" in await response.read()
    assert (response.status, response.content_type) == (200, "text/event-stream")
    assert (response.headers["x-request-id"], response.headers["X-Accel-Buffering"]) == ("mine", "no")
    assert not [name for name in response.headers if name.lower().startswith("x-milepost")]


async def test_heartbeats_cover_whatever_comes_between_the_choice_and_the_relay(monkeypatch):
    async def prepare_slowly(*arguments, **options):
        await prepared.wait()
        return await run(*arguments, **options)

    prepared, run = asyncio.Event(), relay
    monkeypatch.setattr("milepost.gateway.handler.relay", prepare_slowly)
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost, milepost.open(chat(stream=True)) as response:
        await beats(response)
        assert not x.calls
        prepared.set()
        assert (await response.read()).replace(COMMENT, b"") == b"".join(chat_events("X"))


async def test_a_responses_client_gets_data_although_the_backend_sends_its_own_comments():
    async def pinging(call):
        while not finish.is_set():
            await call.send(b":\n\n")
            await asyncio.sleep(SILENCE / 5)
        await answer(call)

    finish = asyncio.Event()
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(pinging)
        async with milepost.open({"input": "Hello", "stream": True}, "/v1/responses") as response:
            async with asyncio.timeout(10):
                await response.content.readuntil(b'data: {"type": "keepalive"}\n\n')
            finish.set()
            assert b"response.completed" in await response.read()


async def test_the_sdk_accepts_the_data_heartbeats_that_codex_gets():
    async with (
        proxying(x := Scripted(), heartbeat=SILENCE) as milepost,
        openai_client(milepost.url, default_headers={"X-Stainless-Lang": openai.omit}) as client,
    ):
        x.then(sending(pause(), answer))
        events = [event async for event in await client.responses.create(model="mock", input="Hi", stream=True)]
    assert events[0].type == "keepalive"
    assert events[-1].response.output_text == "X"


async def test_the_sdks_stream_helper_accepts_data_heartbeats_once_the_response_is_created():
    created, *rest = response_events("late")
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost, openai_client(milepost.url) as client:
        x.then(sending(created, pause(), *rest))
        async with client.responses.stream(model="mock", input="Hello") as stream:
            assert "keepalive" in [event.type async for event in stream]
            assert (await stream.get_final_response()).output_text == "late"


@pytest.mark.real
async def test_codex_outwaits_its_idle_timeout_without_reconnecting(tmp_path):
    program = Codex.package.install()
    async with proxying(x := Scripted(), heartbeat=0.5) as milepost:
        x.script = sending(pause(6), *response_events("The only answer."))
        (tmp_path / "config.toml").write_text(
            'model = "mock"\nmodel_provider = "local"\ncheck_for_update_on_startup = false\n'
            "[analytics]\nenabled = false\n[features]\nplugins = false\napps = false\n"
            f'[model_providers.local]\nname = "local"\nbase_url = "{milepost.url}/v1"\nwire_api = "responses"\n'
            "stream_idle_timeout_ms = 2000\nstream_max_retries = 1\n"
        )
        codex = await asyncio.create_subprocess_exec(
            *(program, "exec", "--skip-git-repo-check", "Hello"),
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CODEX_HOME": str(tmp_path)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            said, progress = await asyncio.wait_for(codex.communicate(), 60)
        finally:
            with suppress(ProcessLookupError):
                codex.terminate()
    assert (codex.returncode, said.strip()) == (0, b"The only answer."), progress.decode()
    assert [call.request.path for call in x.calls] == ["/v1/responses"]


@pytest.mark.parametrize("cut", [3, 20, -1], ids=["in the field's name", "in the data", "before the blank line"])
async def test_a_heartbeat_never_lands_inside_an_event(cut):
    first = delta("a")
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(first[:cut], pause(), first[cut:], pause(), DONE))
        body = (await milepost.post(chat(stream=True))).body
    assert first + COMMENT in body
    assert body.replace(COMMENT, b"") == first + DONE


async def test_the_sdk_accepts_heartbeats_after_an_event_with_an_id():
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(b"id: 1\n" + delta("a"), pause(), *chat_events("b")))
        assert await sdk_chat(milepost.url) == "ab"


async def test_an_unstreamed_answer_gets_no_heartbeat():
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(pause(), replying(b"{}", 400)))
        result = await milepost.post(chat())
    assert (result.status, result.body) == (400, b"{}")


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
async def test_ndjson_gets_no_heartbeat(path):
    async def lines(call):
        await pause()(call)
        await call.reply(b'{"done": true}\n', headers={"Content-Type": "application/x-ndjson"})

    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(lines)
        assert (await milepost.post(chat(stream=True, prompt="Hello"), path)).body == b'{"done": true}\n'


@pytest.mark.parametrize(
    "failure",
    [[crash], [replying({}, 503)], [headers_only, crash], [b":\n\n", crash]],
    ids=["dies", "busy", "headers", "ping"],
)
async def test_after_early_headers_another_backend_can_still_take_the_request(failure):
    async with proxying(x := Scripted(), Scripted(), heartbeat=SILENCE) as milepost:
        x.script = sending(fail := asyncio.Event(), *failure)
        async with milepost.open(chat(stream=True)) as response:
            await beats(response)
            fail.set()
            body = await response.read()
    assert body.replace(COMMENT, b"").removeprefix(b":\n\n") == b"".join(chat_events("Y"))


async def test_after_early_headers_and_an_event_a_death_is_final():
    async with proxying(x := Scripted(), y := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(pause(), delta("a"), die))
        with pytest.raises(aiohttp.ClientPayloadError):
            await milepost.post(chat(stream=True))
    assert not y.calls


@EVERY_SDK
async def test_after_early_headers_the_backends_refusal_reaches_the_sdk_as_an_error(sdk_call, log):
    error = {"code": 400, "type": "exceed_context_size_error", "message": "The prompt is too long."}
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.then(sending(pause(), replying({"error": error}, 400)))
        with pytest.raises(SDK_ERRORS, match="The prompt is too long") as raised:
            await sdk_call(milepost.url)
    assert "exceed_context_size_error" in str(raised.value.body)
    assert [(line["status"], line["error"]) for line in log if line["event"] == "request"] == [(400, "backend_error")]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (replying(b"Bad gateway", 502), "502: Bad gateway"),
        (replying({}), "did not answer with a stream"),
        (die, "no answer"),
    ],
    ids=["plain text", "not a stream", "nothing"],
)
async def test_after_early_headers_no_failure_looks_like_an_empty_answer(script, message):
    async with proxying(x := Scripted(), heartbeat=SILENCE) as milepost:
        x.script = sending(pause(), script)
        with pytest.raises(openai.APIError, match=message):
            await sdk_chat(milepost.url)


@EVERY_SDK
async def test_a_wait_that_runs_out_reaches_the_sdk_as_an_error(sdk_call):
    async with proxying(x := Scripted(slots=1), heartbeat=SILENCE, queue_timeout=6 * SILENCE) as milepost:
        x.then(hang)
        milepost.start(chat("first"))
        await until(lambda: x.calls)
        with pytest.raises(SDK_ERRORS, match="--queue-timeout"):
            await sdk_call(milepost.url)


async def test_a_client_that_retries_anyway_cancels_its_old_copy_and_returns_to_the_same_backend():
    body = chat(prose("slow"), stream=True)
    async with proxying(x := Scripted(slots=1), y := Scripted(slots=1), heartbeat=SILENCE) as milepost:
        x.then(sending(finish := asyncio.Event(), replying({}, 400)))
        y.then(hang)
        other = milepost.start(chat("keeps X busy, so that a tie cannot pass for affinity"))
        await until(lambda: x.calls)
        async with milepost.open(body, "/v1/messages") as response:
            await response.content.readuntil(b"ping")
            finish.set()
            await other
        await until(lambda: y.calls[0].abandoned)
        await milepost.post(body, "/v1/messages")
    assert (len(x.calls), len(y.calls)) == (1, 2)


@pytest.mark.parametrize(("kind", "allowed"), [("application/json", "http://app.test"), ("text/plain", None)])
async def test_early_headers_admit_only_a_page_that_passed_a_preflight(kind, allowed):
    headers = {"Origin": "http://app.test", "Content-Type": kind}
    async with proxying(x := Scripted(), heartbeat=SILENCE, allowed_origins=("http://app.test",)) as milepost:
        x.then(hang)
        async with milepost.open(chat(stream=True), headers=headers) as response:
            assert response.headers.get("Access-Control-Allow-Origin") == allowed
