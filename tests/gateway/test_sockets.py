"""WebSockets."""

import aiohttp
import pytest
from aiohttp import web

from milepost.config import User
from tests.support.client import client_of
from tests.support.scripted import Scripted, proxying

REALTIME = "/v1/realtime"
KEY = {"Authorization": "Bearer key"}


async def echo(call):
    socket = call.response = web.WebSocketResponse(protocols=["realtime"])
    await socket.prepare(call.request)
    await socket.send_str(await socket.receive_str())
    await socket.send_bytes(await socket.receive_bytes())
    await socket.close(code=4001)


async def refusal(milepost, path, **options):
    with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
        await milepost.http.ws_connect(milepost.url + path, **options)
    return raised.value.status


async def test_a_socket_goes_to_its_models_backend_without_mileposts_key_and_is_counted_until_it_closes():
    (y := Scripted("voice", key="own")).script = echo
    protocols = ["realtime", "openai-insecure-api-key.key"]
    async with proxying(Scripted(), y, api_key="key", admin_key="admin", aliases=(("gpt-*", "voice"),)) as milepost:
        url = f"{milepost.url}{REALTIME}?model=gpt-realtime&intent=transcription"
        async with milepost.http.ws_connect(url, headers=KEY, protocols=protocols) as socket:
            assert await milepost.metric("in_flight", backend="Y") == 1
            await socket.send_str("text")
            await socket.send_bytes(b"\0")
            assert [message.data async for message in socket] == ["text", b"\0"]
        assert (socket.protocol, socket.close_code) == ("realtime", 4001)
        await milepost.metric_reaches("in_flight", 0, backend="Y")
    sent = y.calls[0].request
    assert dict(sent.query) == {"model": "voice", "intent": "transcription"}
    assert (sent.headers["Authorization"], sent.headers["Sec-WebSocket-Protocol"]) == ("Bearer own", "realtime")


async def test_a_socket_needs_the_key_and_codexs_attempt_gets_426():
    async with proxying(x := Scripted(), api_key="key", admin_key="admin") as milepost:
        assert await refusal(milepost, REALTIME) == 401
        assert await refusal(milepost, "/v1/responses", headers=KEY) == 426
        assert await refusal(milepost, "/") == 403
    assert x.calls == []


async def test_a_socket_is_closed_at_its_next_message_once_its_key_is_gone():
    (x := Scripted()).script = echo
    async with proxying(x, users=(User("ann", "key"),)) as milepost:
        async with milepost.http.ws_connect(milepost.url + REALTIME, headers=KEY) as socket:
            await socket.send_str("text")
            assert await socket.receive_str() == "text"
            milepost.proxy.update(users=(User("ann", "new"),))
            await socket.send_bytes(b"\0")
            assert [message.data async for message in socket] == []
        await milepost.metric_reaches("in_flight", 0)
    assert socket.close_code == aiohttp.WSCloseCode.POLICY_VIOLATION


async def test_a_foreign_page_can_open_no_socket():
    async with proxying(x := Scripted()) as milepost:
        assert await refusal(milepost, REALTIME, origin="https://example.com") == 403
    assert x.calls == []


async def test_the_real_server_says_the_same_through_milepost_and_a_client_that_leaves_frees_it(
    llama, milepost_process
):
    engine = await llama("attention", "-c", 512)
    said = []
    for server in (engine, await milepost_process(engine)):
        async with client_of(server.url) as client:
            async with client.http.ws_connect(server.url + REALTIME) as socket:
                said.append({**await socket.receive_json(), "event_id": None})
            if server is not engine:
                await client.metric_reaches("in_flight", 0)
    assert said[0] == said[1]
