"""Requests whose system messages a chat template refuses."""

import asyncio
import json
from itertools import product

import pytest

from rig.paced import Pace
from rig.tools import chat_template
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, answer, like_llama, proxying, replying, sending

REFUSAL = replying({"error": {"message": "System message must be at the beginning."}}, 500)


def chat(*roles, **fields):
    return {"model": "mock", "messages": [{"role": role, "content": role} for role in roles], **fields}


def roles(call):
    return " ".join(message["role"] for message in call.fields["messages"])


async def refusing_late(call):
    await (REFUSAL if "user system" in roles(call) else answer)(call)


async def test_a_request_is_folded_only_after_it_was_refused_and_only_where_it_was():
    backend = like_llama(Scripted())
    backend.script = refusing_late
    async with proxying(backend, probe_interval=0.02) as milepost:
        for _ in range(2):
            assert (await milepost.post(chat("system", "system", "user", "system"))).status == 200
        (pool,) = milepost.proxy.context.fleet.pools
        like_llama(backend, template="another").script = answer
        await until(lambda: milepost.proxy.context.fleet.pools != [pool])
        await milepost.post(chat("user", "system"))
    expected = ["system system user system", "system system user"] * 2 + ["user system"]
    assert [roles(call) for call in backend.calls] == expected


@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_of_one_request_changes_no_other_that_the_template_accepts(stream):
    async def refusing_two(call):
        await (REFUSAL if roles(call).count("system") > 1 else answer)(call)

    backend = Scripted()
    backend.script = refusing_two
    accepted = chat("user", "system", "user", stream=stream)
    async with proxying(backend) as milepost:
        assert (await milepost.post(chat("system", "user", "system", stream=stream))).status == 200
        assert (await milepost.post(accepted)).status == 200
    assert backend.calls[2].body == json.dumps(accepted).encode()
    assert len(backend.calls) == 3


@pytest.mark.parametrize("template", ["Mistral-Small-3.2-24B-Instruct-2506", "google-gemma-2-2b-it"])
async def test_what_a_real_template_accepts_keeps_its_prompt_after_any_refusal(llama, milepost_process, template):
    engine = await llama("attention", "--chat-template-file", chat_template(template), pace=Pace(100_000, step_ms=1))
    proxy = await milepost_process(engine)
    shapes = [shape for length in (2, 3, 4) for shape in product(("system", "user", "assistant"), repeat=length)]
    bodies = [chat(*shape, max_tokens=1, verbose=True) for shape in shapes if "system" in shape[1:]]
    async with client_of(proxy.url) as milepost, client_of(engine.url) as direct:
        wanted = [await direct.post(body) for body in bodies]
        assert {200} < {result.status for result in wanted}
        for body in bodies:
            await milepost.post(body)
        for body, result in zip(bodies, wanted, strict=True):
            if result.status == 200:
                assert prompt_of(await milepost.post(body)) == prompt_of(result)


def prompt_of(result):
    return json.loads(result.body)["__verbose"]["prompt"]


async def test_a_refusal_after_a_heartbeat_is_mended_in_the_same_stream():
    backend, beaten = Scripted(), asyncio.Event()
    backend.then(sending(beaten, REFUSAL))
    async with proxying(backend, heartbeat=0.02) as milepost, milepost.open(chat("user", "system", stream=True)) as got:
        assert await got.content.readline() == b": waiting\n"
        beaten.set()
        rest = await got.read()
    assert b"[DONE]" in rest
    assert b"error" not in rest


async def test_a_fold_that_does_not_help_is_not_remembered_and_the_engines_reason_is_logged(log):
    backend = Scripted()
    backend.then(REFUSAL, REFUSAL, replying({"error": {"message": "Out of memory at 'user'"}}, 500))
    async with proxying(backend) as milepost:
        assert [(await milepost.post(chat("user", "system"))).status for _ in range(2)] == [500, 500]
    assert [roles(call) for call in backend.calls] == ["user system", "user", "user system"]
    reasons = [line["reason"] for line in log if line["event"] == "backend error"]
    assert reasons == ["System message must be at the beginning.", "Out of memory at …"]


async def test_qwens_own_template_answers_each_dialect_and_the_next_turn_resumes(llama, milepost_process):
    engine = await llama("hybrid", "-np", 1, "--chat-template-file", chat_template("Qwen3.5-4B"))
    proxy = await milepost_process(engine)
    async with client_of(proxy.url) as milepost, client_of(engine.url) as direct:
        for path, history in (("chat/completions", "messages"), ("messages", "messages"), ("responses", "input")):
            items = [
                {"type": "message", "role": role, "content": f"{path} {role} " * 60}
                for role in ("system", "system", "user", "system", "assistant", "user", "system")
            ]
            first = {"model": "tiny", "max_tokens": 1, "max_output_tokens": 1, history: items[:4]}
            assert (await direct.post(first, f"/v1/{path}")).status == 500
            opening = await milepost.post({**first, "stream": True}, f"/v1/{path}")
            before = await engine.tokens_read()
            following = await milepost.post({**first, history: items}, f"/v1/{path}")
            read = await engine.tokens_read() - before
            assert (opening.status, following.status) == (200, 200)
            assert read == following.tokens - following.predicted < following.tokens - 0.95 * opening.tokens
        counted = await milepost.post({"model": "tiny", "messages": items}, "/v1/messages/count_tokens")
    assert json.loads(counted.body)["input_tokens"] > 0
