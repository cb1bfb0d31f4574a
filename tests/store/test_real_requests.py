"""The store with what real clients send and real servers are started with: adapters, images, drafts and sleep."""

import asyncio
import random
import re

import aiohttp
import pytest

from rig.agents import say
from rig.dialogues import dialogue, extended
from rig.make_models import adapter_path, model_path, projector_path
from rig.one_server import MOUNTED, ONE_SLOT, rig
from rig.pictures import png_data_url
from rig.same_answers import LEAST_NOISE, MARGIN, difference, first_token
from rig.servers import counter
from rig.tools import chat_template
from tests.support.resuming import resumed_limit

pytestmark = pytest.mark.real

CHAT, OTHER = dialogue(600, 2000, 3), dialogue(60, 700, 1, seed=3)
ON, OFF = [{"id": 0, "scale": 1.0}], [{"id": 0, "scale": 0.0}]


async def post(made, path, **body):
    async with aiohttp.request("POST", made.proxy.url + path, json={"model": "tiny", **body}) as response:
        return await response.json()


def warnings(made):
    return [line for line in made.proxy.log().splitlines() if '"warning"' in line]


async def test_conversations_with_adapters_are_stored_apart_and_the_others_are_unaffected(llama, tmp_path):
    flags = (*ONE_SLOT, "--lora", adapter_path("hybrid").absolute())
    cold, longer = await llama("hybrid", *flags), extended(CHAT, 100)
    async with rig("hybrid", tmp_path, flags, MOUNTED) as made, aiohttp.ClientSession() as http:
        for adapters in (ON, OFF):
            await made.send(CHAT, lora=adapters)
        await made.send(OTHER)
        answers = []
        for adapters in (ON, OFF):
            before = await made.engine.tokens_read()
            answers.append(await first_token(http, made.proxy.url, longer, lora=adapters, max_tokens=2))
            assert await made.engine.tokens_read() - before < resumed_limit(100)
            wanted = await first_token(http, cold.url, longer, lora=adapters, max_tokens=2)
            assert difference(answers[-1], wanted) <= MARGIN * LEAST_NOISE
        assert difference(*answers) > 10 * MARGIN * LEAST_NOISE
        assert (await made.send(extended(OTHER, 100))).read < resumed_limit(100)
        assert warnings(made) == []


async def test_adapters_that_a_route_ignores_are_not_taken_for_those_of_its_file(llama, tmp_path):
    flags = (*ONE_SLOT, "--lora", adapter_path("hybrid").absolute())
    cold, longer = await llama("hybrid", *flags), extended(CHAT, 100)
    async with rig("hybrid", tmp_path, flags, MOUNTED) as made, aiohttp.ClientSession() as http:
        made.route = "messages"
        await made.send(CHAT, lora=OFF)
        await made.send(OTHER)
        answers = [await first_token(http, url, longer, lora=OFF, max_tokens=2) for url in (made.proxy.url, cold.url)]
    assert difference(*answers) <= MARGIN * LEAST_NOISE


@pytest.mark.parametrize("kind", ["hybrid", "window"])
async def test_a_conversation_with_an_image_is_saved_and_restored_like_any_other(tmp_path, kind):
    def showing(seed):
        image = {"type": "image_url", "image_url": {"url": png_data_url(seed)}}
        return [
            *CHAT[:3],
            {"role": "user", "content": [image, {"type": "text", "text": CHAT[3]["content"]}]},
            *CHAT[4:],
        ]

    async with rig(kind, tmp_path, (*ONE_SLOT, "--mmproj", projector_path().absolute()), MOUNTED) as made:
        chat = showing(1)
        for seed in range(3):
            await made.send(dialogue(60, 700, 1, seed=10 + seed))
            read = (await made.send(chat := extended(chat, 500, seed))).read
            assert seed == 0 or read < resumed_limit(500)
        await made.send(OTHER)
        assert 590 < (await made.send(showing(2))).reused < 1_200
        assert warnings(made) == []


async def test_a_draft_model_s_state_survives_thinning(tmp_path):
    flags = (*ONE_SLOT, "--model-draft", model_path("hybrid").absolute(), "--spec-type", "draft-simple")
    async with rig("hybrid", tmp_path, flags, (*MOUNTED, "--prompt-cache", 3)) as made:
        for messages in (CHAT[:2], CHAT[:4], CHAT, OTHER):
            await made.send(messages, max_tokens=16)
        answer = await post(made, "/v1/chat/completions", messages=extended(CHAT, 100), max_tokens=32, temperature=0)
        assert await counter(made.proxy.url, "milepost_thinned_bytes_total") > 0
        assert warnings(made) == []
    timings = answer["timings"]
    assert timings["prompt_n"] < resumed_limit(100)
    assert timings["draft_n_accepted"] > 0.8 * timings["draft_n"] > 0


async def test_a_turn_just_after_the_engine_falls_asleep_is_restored(tmp_path):
    # No health probe comes in time to tell Milepost.
    flags = (*MOUNTED, "--probe-interval", 600)
    async with rig("hybrid", tmp_path, (*ONE_SLOT, "--sleep-idle-seconds", 4), flags) as made:
        await made.send(CHAT)
        async with aiohttp.ClientSession(made.engine.url) as http:
            while not (await (await http.get("/props")).json())["is_sleeping"]:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        answer = await post(made, "/v1/chat/completions", messages=extended(CHAT, 100), max_tokens=4)
        assert answer["timings"]["prompt_n"] < resumed_limit(100)
        assert warnings(made) == []


@pytest.mark.parametrize("fields", [{"id_slot": 1}, {"extra_params": {"id_slot": 1}}])
async def test_a_client_s_own_slot_is_respected_on_messages(tmp_path, fields):
    async with rig("hybrid", tmp_path, ("-np", 2, "--cache-ram", 0), MOUNTED) as made:
        made.route = "messages"
        first = await made.send(CHAT, **fields)
        await made.send(OTHER, **fields)
        last = await made.send(extended(CHAT, 100), **fields)
        async with aiohttp.request("GET", f"{made.engine.url}/slots") as response:
            assert (await response.json())[1]["n_prompt_tokens"] == last.prompt + 3
    assert (first.read, last.read < resumed_limit(100)) == (first.prompt, True)


async def test_usage_says_that_a_new_prompt_was_prefilled(tmp_path):
    async with rig("hybrid", tmp_path, flags=MOUNTED) as made:
        answer = await post(made, "/v1/chat/completions", messages=dialogue(1000, 6143, 6), max_tokens=4)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_claude_code_s_sessions_share_their_tools_and_usage_says_what_was_prefilled(tmp_path, stream):
    rng = random.Random(1)
    tools = [{"name": f"t{n}", "description": say("", 800, rng)["content"], "input_schema": {}} for n in range(4)]

    async def session(made, number):
        system = [f"You work in the folder /src/project-{number}.", say("", 1000, rng)["content"]]
        blocks = [{"type": "text", "text": text} for text in system]
        body = {"system": blocks, "tools": tools, "messages": [say("user", 50, rng)], "max_tokens": 4, "stream": stream}
        async with aiohttp.request("POST", f"{made.proxy.url}/v1/messages", json=body) as response:
            usage = re.search(r'"cache_read_input_tokens":(\d+),"input_tokens":(\d+)', await response.text())
        await made.send(OTHER)
        return int(usage[1]), int(usage[2])

    flags = (*ONE_SLOT, "--chat-template-file", chat_template("Qwen3.5-4B"))
    async with rig("hybrid", tmp_path, flags, MOUNTED) as made:
        first, second = await session(made, 1), await session(made, 2)
    assert (first[0], sum(first)) == (0, sum(second))
    assert second[0] > 4 * 800 - 516
