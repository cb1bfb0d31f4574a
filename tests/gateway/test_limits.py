"""Limits on connections, uploads and what a body holds."""

import asyncio
import gzip
import json
import resource
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from milepost.core.errors import ProxyError
from milepost.gateway.http import body_limits, decompression
from milepost.gateway.http.server import raise_file_limit
from milepost.gateway.http.traffic import has_room
from milepost.gateway.phases import read as reading
from milepost.prompts.bodies import Bodies
from milepost_tokenizers.steps import finish
from tests.support.client import PATIENCE, until
from tests.support.scripted import Scripted, answer, hang, proxying, sending
from tests.support.wire import chat

HALF_A_HEADER = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
WHOLE_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def opened(milepost, data=b""):
            reader, writer = await asyncio.open_connection("127.0.0.1", URL(milepost.url).port)
            stack.callback(writer.close)
            writer.write(data)
            return reader, writer

        yield opened


async def drip(reader, writer, data):
    """Sends it again and again, until an answer or the end comes. Gives that."""
    reading = asyncio.ensure_future(reader.read(1000))
    async with asyncio.timeout(PATIENCE):
        while not (await asyncio.wait([reading], timeout=0.02))[0]:
            writer.write(data)
    return b"" if reading.exception() else reading.result()


async def test_headers_that_never_end_are_cut_off_while_idle_and_busy_connections_stay(connect):
    async with proxying(x := Scripted(), client_timeout=0.2) as milepost:
        x.then(sending(finish := asyncio.Event(), answer))
        busy = milepost.start(chat())
        idle, second = await connect(milepost, WHOLE_REQUEST), await connect(milepost, WHOLE_REQUEST)
        for reader, _ in (idle, second):
            await reader.read(1000)
        second[1].write(HALF_A_HEADER)
        ends = await asyncio.gather(
            drip(*await connect(milepost), b""),
            drip(*await connect(milepost, HALF_A_HEADER), b""),
            drip(*await connect(milepost, HALF_A_HEADER + b"X-Long: "), b"a"),
            drip(*second, b""),
        )
        assert ends == [b""] * 4
        finish.set()
        idle[1].write(WHOLE_REQUEST)
        assert ((await busy).status, b" 200 " in await idle[0].read(1000)) == (200, True)


async def test_connections_without_a_request_give_way_when_descriptors_run_short(connect, monkeypatch):
    monkeypatch.setattr("milepost.gateway.http.server.raise_file_limit", lambda: 64 + 4)
    monkeypatch.setattr("milepost.gateway.http.server.MIN_WAIT", 0.05)
    monkeypatch.setattr("milepost.gateway.http.server.MAX_TICK", 0.02)
    async with proxying(x := Scripted()) as milepost:
        x.then(hang)
        busy = milepost.start(chat())
        await until(lambda: x.calls)
        readers = [(await connect(milepost, HALF_A_HEADER))[0] for _ in range(6)]
        await until(lambda: sum(reader.at_eof() for reader in readers) >= 4)
        assert ([reader.at_eof() for reader in readers], busy.done()) == ([True] * 4 + [False] * 2, False)


async def test_serving_raises_the_soft_limit_on_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        async with proxying(Scripted()):
            assert 1024 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] == raise_file_limit()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize(
    ("start", "each", "longest"),
    [(b"", b" ", 1000), (b" " * 2_000_000, b" ", 1000), (b"", b" " * 2000, 3)],
    ids=["a drip", "a drip after a fast start", "steady and endless"],
)
async def test_an_upload_that_drags_on_gets_408(connect, monkeypatch, start, each, longest):
    monkeypatch.setattr("milepost.gateway.http.traffic.MAX_UPLOAD_TIMEOUTS", longest)
    monkeypatch.setattr("milepost.gateway.http.server.SHUTDOWN_GRACE", 0.01)
    async with proxying(Scripted(), client_timeout=0.15) as milepost:
        head = HALF_A_HEADER + b"Content-Type: application/json\r\nContent-Length: 60000000\r\n\r\n"
        assert b" 408 " in await drip(*await connect(milepost, head + start), each)


async def test_one_client_cannot_take_all_of_the_buffer():
    large = chat("word " * 6000)
    async with proxying(x := Scripted(), max_buffered=100_000) as milepost:
        x.then(hang)
        milepost.start(large, headers={"Authorization": "Bearer a"})
        await until(lambda: x.calls)
        statuses = [(await milepost.post(large, headers={"Authorization": f"Bearer {key}"})).status for key in "ab"]
    assert statuses == [503, 200]


def test_large_bodies_leave_room_for_small_ones_and_so_does_one_clients_flood_of_small_ones():
    assert not has_room(5000, others=87_000, own=0, capacity=100_000)
    assert has_room(50, others=87_500, own=50_000, capacity=100_000)
    assert not has_room(50, others=75_000, own=75_000, capacity=100_000)


def with_unused(items):
    return json.dumps(chat()).encode()[:-1] + b',"unused":%s}' % items


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda: b"[%s0]" % (b"[[]]," * 300_000), "objects and arrays"),
        (lambda: b"[%s0]" % (b"0," * 2_100_000), "values"),
        (lambda: b"{%s}" % b",".join([b'"a":0'] * 600_000), "fields"),
        (lambda: b"[" * 1_100_000, "objects and arrays"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings"])
async def test_a_body_of_tiny_values_is_refused_with_the_limit_that_it_passed(make, what, path):
    async with proxying(x := Scripted()) as milepost:
        result = await milepost.post(gzip.compress(with_unused(make()), 1), path, headers={"Content-Encoding": "gzip"})
    assert (result.status, result.error["code"], x.calls) == (413, "request_too_complex", [])
    assert what in result.error["message"]


@pytest.mark.parametrize("levels", [2000, 100_000])
async def test_deep_nesting_is_refused(levels):
    async with proxying(Scripted()) as milepost:
        result = await milepost.post(with_unused(b"[" * levels + b"]" * levels))
    assert (result.status, "nested too deeply" in result.error["message"]) == (400, True)


async def test_json_inside_a_prompt_counts_as_text():
    async with proxying(Scripted()) as milepost:
        assert (await milepost.post(chat('{"a":[]},' * 250_000))).status == 200


@given(st.lists(st.text('\\"[]{},:a'), min_size=1, max_size=5), st.integers(1, 9))
def test_only_marks_outside_strings_count_wherever_the_pieces_are_cut(texts, piece):
    body = json.dumps([[text] for text in texts]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_limits, "_PIECE", piece)
        patch.setattr(body_limits, "MAX_CONTAINERS", len(texts) + 1)
        finish(body_limits.parsed_size(body))
        patch.setattr(body_limits, "MAX_CONTAINERS", len(texts))
        with pytest.raises(ProxyError):
            finish(body_limits.parsed_size(body))


async def test_a_long_body_is_charged_for_what_it_takes_once_parsed():
    async with proxying(x := Scripted(), max_buffered=20_000_000) as milepost:
        x.then(hang)
        milepost.start(chat())
        await until(lambda: x.calls)
        text, values = chat("a" * 1_200_000), with_unused(b"[%s0]" % (b"0," * 600_000))
        assert [(await milepost.post(body)).status for body in (text, values)] == [200, 503]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", decompression.zstd.compress)])
async def test_a_compressed_body_is_refused_before_it_has_swollen_past_the_budget(monkeypatch, encoding, compress):
    monkeypatch.setattr(decompression, "BATCH", 100_000)
    bomb = compress(b" " * 20_000_000)
    async with proxying(x := Scripted(), max_buffered=1_000_000) as milepost:
        x.then(hang)
        milepost.start(chat())
        await until(lambda: x.calls)
        tracemalloc.start()
        try:
            assert (await milepost.post(bomb, headers={"Content-Encoding": encoding})).status == 503
            assert tracemalloc.get_traced_memory()[1] < 10_000_000
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", decompression.zstd.compress)])
@given(frames=st.lists(st.text("ab", max_size=60), min_size=1, max_size=3), batch=st.integers(1, 9))
def test_frames_decode_whole_wherever_pieces_and_batches_end(encoding, compress, frames, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decompression, "BATCH", batch)
        patch.setattr(decompression, "PIECE", 3 * batch)
        *full, last = decompression.decode(b"".join(compress(frame.encode()) for frame in frames), encoding, 1000)
    assert b"".join([*full, last]) == "".join(frames).encode()
    assert all(len(each) >= batch > len(last) for each in full)


def test_a_huge_integer_is_read_as_a_float():
    assert reading.parse_json(b"[%s]" % (b"9" * 4000)) == [float("inf")]


async def test_a_body_of_countless_fields_is_left_to_the_plain_parser():
    assert await Bodies().parse(json.dumps(chat(**{f"field{n}": 0 for n in range(2000)})).encode()) is None
