"""What a backend sends reaches the client as it was, as it comes, and only whole if it was whole."""

import asyncio

import aiohttp
import pytest

from tests.support.client import until
from tests.support.scripted import Scripted, answer, die, hang, proxying, replying, sending
from tests.support.wire import DONE, chat, chat_events, delta, prose, usage


def requests(log):
    return [line for line in log if line["event"] == "request"]


async def test_a_stream_may_outlast_the_connect_and_idle_limits_while_it_keeps_talking():
    async def slowly(call):
        for _ in range(15):
            await call.send(delta("."))
            await asyncio.sleep(0.1)
        await call.send(DONE)

    async with proxying(x := Scripted(), connect_timeout=0.5, idle_timeout=1.0) as milepost:
        x.then(slowly)
        assert (await milepost.post(chat(stream=True))).body == delta(".") * 15 + DONE


async def test_the_idle_limit_ends_a_silent_stream_as_an_error():
    async with proxying(x := Scripted(), idle_timeout=0.3) as milepost:
        x.then(sending(delta("."), hang))
        with pytest.raises(aiohttp.ClientPayloadError):
            await milepost.post(chat(stream=True))
        await until(lambda: x.calls[0].abandoned)


async def test_each_event_arrives_before_the_next_is_sent_and_nginx_is_told_not_to_buffer():
    steps = [(delta(str(number)), asyncio.Event()) for number in range(5)]
    async with proxying(x := Scripted()) as milepost:
        x.then(sending(*(part for step in steps for part in step), DONE))
        async with milepost.open(chat(stream=True)) as response:
            for sent, received in steps:
                assert await response.content.readexactly(len(sent)) == sent
                received.set()
            assert await response.read() == DONE
    assert response.headers["X-Accel-Buffering"] == "no"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
async def test_a_stream_cut_at_every_byte_keeps_its_bytes_and_its_usage(newline, log):
    stream = b"".join(chat_events("里程碑 🪧👩‍🚀", usage(1000, 900))).replace(b"\n", newline)
    received, arrived = bytearray(), asyncio.Event()

    async def byte_by_byte(call):
        for byte in stream:
            await call.send(bytes([byte]))
            await arrived.wait()  # or the kernel would join them again
            arrived.clear()

    async with proxying(x := Scripted()) as milepost:
        x.then(byte_by_byte)
        async with milepost.open(chat(stream=True)) as response:
            async for chunk in response.content.iter_any():
                received += chunk
                arrived.set()
    assert received == stream
    assert requests(log)[0]["cached_tokens"] == 900


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
async def test_a_line_of_two_megabytes_keeps_its_bytes_and_the_usage(newline, log):
    stream = b"".join(chat_events("碑" * 700_000, usage(1000, 900))).replace(b"\n", newline)
    async with proxying(x := Scripted()) as milepost:
        x.then(sending(stream))
        assert (await milepost.post(chat(stream=True))).body == stream
    assert requests(log)[0]["cached_tokens"] == 900


async def test_a_backends_pings_pass_and_do_not_hide_the_usage(log):
    stream = b"".join(b":\n\n" + each for each in chat_events("Hi", usage(1000, 900)))
    async with proxying(x := Scripted()) as milepost:
        x.then(sending(stream))
        assert (await milepost.post(chat(stream=True))).body == stream
    assert requests(log)[0]["cached_tokens"] == 900


@pytest.mark.parametrize("ending", [[die], [], [b'data: {"cho', die]], ids=["killed", "clean EOF", "in an event"])
async def test_a_backend_that_dies_after_three_events_never_looks_finished(ending, log):
    received = b""
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        x.then(sending(delta("a"), delta("b"), delta("c"), seen := asyncio.Event(), *ending))
        async with milepost.open(chat(stream=True)) as response:
            received = await response.content.readexactly(3 * len(delta("a")))
            seen.set()
            with pytest.raises(aiohttp.ClientPayloadError):  # noqa: PT012
                async for chunk in response.content.iter_any():
                    received += chunk
    assert b"[DONE]" not in received
    assert (len(x.calls), y.calls) == (1, [])
    assert requests(log)[0]["error"] == "backend_died"


async def test_behind_a_balancer_that_speaks_http_1_0_a_dead_backend_shows_as_an_error_event():
    async with proxying(x := Scripted()) as milepost, aiohttp.ClientSession(version=aiohttp.HttpVersion10) as old:
        x.then(sending(delta("a"), die))
        async with old.post(f"{milepost.url}/v1/chat/completions", json=chat(stream=True)) as response:
            assert (await response.read()).startswith(delta("a") + b'data: {"error"')


async def test_a_backend_that_refuses_the_connection_is_passed_over():
    async with proxying(x := Scripted(), Scripted(), probe_interval=60) as milepost:
        await x.stop()
        result = await milepost.post(chat(stream=True))
        assert await milepost.metric("retries_total", backend="X") == 1
    assert (result.backend, result.body) == ("Y", b"".join(chat_events("Y")))


async def test_a_request_that_kills_its_backends_is_not_sent_to_the_whole_fleet():
    async def crash(call):
        crashes.append(asyncio.create_task(call.backend.stop()))
        await hang(call)

    crashes, fleet = [], [Scripted() for _ in range(3)]
    async with proxying(*fleet, probe_interval=60) as milepost:
        for backend in fleet:
            backend.script = crash
        result = await milepost.post(chat())
        await asyncio.gather(*crashes)
    assert (result.status, [len(backend.calls) for backend in fleet]) == (502, [1, 1, 0])


async def test_a_pooled_socket_that_closes_on_reuse_costs_one_retry_on_the_same_backend():
    body = chat(prose("warm"))
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=60) as milepost:
        x.then(answer, die)
        await milepost.post(body)
        retried = await milepost.post(body)
        later = await milepost.post(body)
        assert await milepost.health() == {"X": "up", "Y": "up"}
    first, dropped, again, _ = x.calls
    assert first.socket is dropped.socket is not again.socket
    assert (retried.status, y.calls) == (200, [])
    assert later.predicted > 0.9 * later.tokens


async def test_150_streams_are_open_at_once_and_probes_still_get_through():
    async with proxying(x := Scripted(), y := Scripted(), probe_interval=0.05) as milepost:
        x.script = y.script = sending(delta("a"), finish := asyncio.Event(), DONE)
        streams = [milepost.start(chat(f"{number}", stream=True)) for number in range(150)]
        await until(lambda: len(x.calls) + len(y.calls) == 150)
        probes = len(x.probes)
        await until(lambda: len(x.probes) > probes + 4)
        assert await milepost.health() == {"X": "up", "Y": "up"}
        finish.set()
        assert {result.body for result in await asyncio.gather(*streams)} == {delta("a") + DONE}


async def test_missing_zero_and_positive_counts_are_unknown_miss_and_hit(log):
    async with proxying(x := Scripted()) as milepost:

        async def send(topic, cached):
            x.then(replying({"choices": [], "usage": usage(tokens, cached)}))
            return await milepost.post(chat(prose(topic)))

        tokens = (await milepost.post(chat(prose("a")))).tokens
        await milepost.post(chat(prose("b")))
        await send("a", None)
        await send("b", 0)
        await send("a", 900)
    assert [line["cache"] for line in requests(log)[2:]] == ["unknown", "miss", "hit"]


async def test_a_client_that_did_not_ask_for_usage_gets_no_extra_chunk():
    async def obedient(call):
        await call.send(*chat_events("Hi", usage(10, 0) if "stream_options" in call.fields else None))

    async with proxying(x := Scripted()) as milepost:
        x.then(obedient)
        assert (await milepost.post(chat(stream=True))).body == b"".join(chat_events("Hi"))
