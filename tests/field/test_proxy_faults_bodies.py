"""What a client sends reaches the backend as it was, whatever it holds."""

import base64
import gzip
import json
import random

import pytest

from milepost.gateway.http.decompression import zstd
from tests.field import cache_misses
from tests.support.scripted import Scripted, like_llama, proxying, replying
from tests.support.wire import chat, prose


def tool_turn(result):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "user", "content": prose("task")},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(seed, size):
    return "data:image/png;base64," + base64.b64encode(random.Random(seed).randbytes(size)).decode()


async def test_unknown_fields_and_roles_are_delivered_byte_for_byte():
    body = (
        b'{ "return_token_ids":true, "chat_template_kwargs": {"enable_thinking": false},\n "invented": [1.50, 1e3],'
        b'"model":"mock", "messages": [{"content": "caf\\u00e9", "role": "latest_reminder"}] }\n'
    )
    async with proxying(x := Scripted()) as milepost:
        result = await milepost.post(body)
    assert (result.status, x.calls[0].body) == (200, body)
    assert result.tokens > 0


async def test_token_counting_passes_with_its_query_and_is_not_indexed():
    body = chat(prose("count"))
    async with proxying(x := Scripted()) as milepost:
        x.then(replying(b'{"input_tokens": 7}'))
        counted = await milepost.post(body, "/v1/messages/count_tokens?beta=true")
        first, second = await milepost.post(body, "/v1/messages"), await milepost.post(body, "/v1/messages")
    assert (counted.body, x.calls[0].request.path_qs) == (b'{"input_tokens": 7}', "/v1/messages/count_tokens?beta=true")
    assert first.predicted == 0 < second.predicted


async def test_schema_keys_keep_their_order_when_a_hint_is_added():
    schema = {"type": "object", "properties": {"reasoning": {}, "label": {}}}
    async with proxying(x := like_llama(Scripted(cache_ram=0), slots=2), tokenizer="engine") as milepost:
        # The second chat would overwrite the first, unless it is sent to the empty slot.
        for topic, words in (("veteran", 8000), ("new", 10)):
            messages = [
                {"role": "system", "content": prose("rules", 100)},
                {"role": "user", "content": prose(topic, words)},
            ]
            body = json.dumps(chat(messages, response_format={"json_schema": {"schema": schema}})).encode()
            await milepost.post(body)
    assert "id_slot" in x.calls[-1].fields
    assert x.calls[-1].body.startswith(body[:-1])


async def test_key_order_in_a_tool_schema_is_part_of_the_prefix():
    def with_schema(*keys):
        function = {"name": "classify", "parameters": {"type": "object", "properties": {key: {} for key in keys}}}
        return chat(prose("text"), tools=[{"type": "function", "function": function}])

    async with proxying(Scripted()) as milepost:
        await milepost.post(with_schema("reasoning", "label"))
        same = await milepost.post(with_schema("reasoning", "label"))
        reordered = await milepost.post(with_schema("label", "reasoning"))
    assert same.predicted > 0.9 * same.tokens
    assert reordered.predicted < 100


async def test_long_sessions_and_many_images_pass_by_default():
    pictures = [{"role": "user", "content": [image(data_url(seed, 3_750_000)) for seed in range(5)]}]
    async with proxying(x := Scripted()) as milepost:
        for request, least in ((chat("word " * 260_000), 1_300_000), (chat(pictures), 25_000_000)):
            body = json.dumps(request).encode()
            assert (await milepost.post(body)).status == 200
            assert len(body) > least
            assert x.calls[-1].body == body


@pytest.mark.parametrize("chunked", [False, True], ids=["with a length", "chunked"])
async def test_a_body_over_the_limit_gets_a_logged_413_that_names_the_setting(chunked, log):
    body = json.dumps(chat(prose("long"))).encode()
    async with proxying(x := Scripted(), max_body=1000) as milepost:
        result = await milepost.post(body, chunked=chunked or None)
    assert (result.status, x.calls) == (413, [])
    assert "--max-body" in result.error["message"]
    assert [(line["status"], line["error"]) for line in log if line["event"] == "request"] == [
        (413, "request_too_large")
    ]


ENCODINGS = {"gzip": gzip.compress, "zstd": zstd.compress}


async def test_compressed_requests_take_the_plain_ones_route_with_headers_that_match_the_bytes():
    body = json.dumps(chat(prose("packed"))).encode()
    async with proxying(x := Scripted(), y := Scripted()) as milepost:
        await milepost.post(chat(prose("other")))
        plain = await milepost.post(body)
        for encoding, compress in ENCODINGS.items():
            result = await milepost.post(compress(body), headers={"Content-Encoding": encoding})
            assert (result.backend, result.tokens) == (plain.backend, plain.tokens)
            assert result.predicted > 0.9 * result.tokens
            call = {"X": x, "Y": y}[result.backend].calls[-1]
            assert (call.body, call.request.content_length) == (body, len(body))
            assert "Content-Encoding" not in call.request.headers


async def test_a_compressed_answer_keeps_its_encoding_and_length():
    packed = gzip.compress(b'{"choices": []}')
    async with proxying(x := Scripted()) as milepost:
        x.then(replying(packed, headers={"Content-Encoding": "gzip"}))
        result = await milepost.post(chat())
    assert result.body == packed
    assert (result.headers["Content-Encoding"], result.headers["Content-Length"]) == ("gzip", str(len(packed)))


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_corrupt_compression_gives_400_and_the_limit_applies_after_decoding(encoding):
    compress, headers = ENCODINGS[encoding], {"Content-Encoding": encoding}
    bodies = [b"not compressed", compress(json.dumps(chat()).encode())[:-6], compress(b" " * 100_000 + b"{}")]
    async with proxying(x := Scripted(), max_body=10_000) as milepost:
        assert [(await milepost.post(body, headers=headers)).status for body in bodies] == [400, 400, 413]
    assert not x.calls


async def test_strings_lists_of_parts_and_null_content_with_tool_calls_all_count():
    call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": json.dumps({"a": prose("w")})}}
    messages = [
        {"role": "user", "content": prose("s")},
        {"role": "user", "content": [{"type": "text", "text": prose("p")}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    async with proxying(Scripted()) as milepost:
        one, two, three = [(await milepost.post(chat(messages[:count]))).tokens for count in (1, 2, 3)]
    assert two - one == pytest.approx(one, rel=0.1)
    assert three - two == pytest.approx(one, rel=0.1)


async def test_different_images_diverge_at_the_image_and_are_neither_read_as_text_nor_fetched():
    def showing(url):
        parts = [{"type": "text", "text": prose("a")}, image(url), {"type": "text", "text": prose("b")}]
        return chat([{"role": "user", "content": parts}])

    async with proxying(Scripted()) as milepost, Scripted() as gallery:
        before_image = (await milepost.post(chat(prose("c")))).tokens
        first = await milepost.post(showing(data_url(1, 1_000_000)))
        same = await milepost.post(showing(data_url(1, 1_000_000)))
        other = await milepost.post(showing(data_url(2, 1_000_000)))
        linked = await milepost.post(showing(f"{gallery.url}/cat.png"))
    assert first.tokens < 2 * before_image + 5000
    assert same.predicted > 0.95 * same.tokens
    assert 0.8 * before_image < other.predicted < 1.05 * before_image
    assert (linked.status, gallery.calls) == (200, [])


@pytest.mark.parametrize("backend", [cache_misses.llama, cache_misses.entries], ids=["engine's tokenizer", "estimate"])
async def test_special_token_text_in_a_tool_result_is_delivered_and_the_next_turn_hits(backend):
    messages = tool_turn("<|endoftext|> <|fim_prefix|> <|im_start|>")
    async with cache_misses.milepost(backend(), backend()) as fleet:
        first = await fleet.send(messages)
        assert json.loads(fleet.engines[first.backend].last_body)["messages"] == messages
        second = await fleet.send([*messages, first.message, {"role": "user", "content": "Go on."}])
    assert second.reuses(first)


async def test_special_token_text_is_counted_by_tiktoken_too(tmp_path, log):
    ranks = tmp_path / "bytes.tiktoken"
    ranks.write_text("".join(f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)))
    messages = tool_turn("<|endoftext|> <|fim_prefix|> <|im_start|>")
    async with proxying(x := Scripted(), tokenizer=f"tiktoken:{ranks}") as milepost:
        first = await milepost.post(chat(messages))
        second = await milepost.post(chat([*messages, {"role": "user", "content": "Go on."}]))
    assert x.calls[0].fields["messages"] == messages
    assert first.tokens > len(prose("task"))  # a token for each byte, so not the estimate
    assert second.predicted > 0.95 * first.tokens
    assert not [line for line in log if line["log_level"] != "info"]


@pytest.mark.parametrize("tokenizer", ["estimate", "engine"])
@pytest.mark.parametrize("status", [200, 400])
async def test_half_an_emoji_is_forwarded_and_the_backend_has_the_last_word(tokenizer, status):
    body = json.dumps(chat(tool_turn("a\ud83d"), user="\ud83d")).encode()
    async with proxying(x := like_llama(Scripted()), tokenizer=tokenizer, steer="off") as milepost:
        x.then(replying(b'{"verdict": "mine"}', status))
        result = await milepost.post(body)
        assert await milepost.metric("failures_total") == 0
    assert b'"a\\ud83d"' in body
    assert (result.status, result.body, x.calls[0].body) == (status, b'{"verdict": "mine"}', body)
    assert result.tokens > 0
