"""Conversations stay where they are warm, and spread out when they start."""

import asyncio
import json
import random
from collections import Counter
from functools import partial

import pytest

from rig.engines import Speed
from tests.field.cache_misses import entries, llama, milepost, paged, say, text


@pytest.mark.parametrize(
    "backend", [partial(entries, 2), partial(llama, "hybrid", 2), paged], ids=["entries", "llama.cpp", "paged"]
)
async def test_shuffled_chats_with_one_key_and_no_session_ids_each_stay_put(backend):
    order = [number for number in range(4) for _ in range(10)]
    random.Random(1).shuffle(order)
    prompts = []
    async with milepost(backend(), backend(), api_key="shared") as fleet:
        key = {"Authorization": "Bearer shared"}
        chats = [fleet.chat(f"chat {number}", say("system", 500, "rules"), headers=key) for number in range(4)]
        for chat in (chats[number] for number in order):
            await (chat.continues_warm(600) if chat.last else chat.turn(600))
            prompts.append(chat.messages[:-1])

        async with backend()[0] as x, backend()[0] as y:
            for number, messages in enumerate(prompts):
                async with fleet.http.post(
                    f"{(x, y)[number % 2].url}/v1/chat/completions", json={"messages": messages}
                ):
                    pass

    rotated = x.tokens_read + y.tokens_read
    print(f"tokens read: {fleet.tokens_read:,} through Milepost, {rotated:,} by round robin")
    assert fleet.tokens_read < 0.7 * rotated


@pytest.mark.parametrize(
    "backend",
    [
        partial(entries, 4),
        partial(llama, "attention", 4),
        partial(llama, "hybrid", 4),
        partial(paged, 20_000 + 4 * 5600),
    ],
    ids=["entries", "llama.cpp attention", "llama.cpp hybrid", "paged"],
)
async def test_a_shared_system_prompt_does_not_pull_every_chat_to_one_backend(backend):
    async with milepost(backend(), backend()) as fleet:
        chats = [fleet.chat(f"chat {number}", say("system", 20_000, "rules")) for number in range(8)]
        backends = [(await chat.turn(5000)).backend for chat in chats]

        assert Counter(backends) == {"X": 4, "Y": 4}
        for chat in chats * 2:
            await chat.continues_warm()


def marked(messages):
    """As Claude Code sends them: content in blocks, with `cache_control` on the newest alone."""
    blocks = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    blocks[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    return blocks


@pytest.mark.parametrize("backend", [llama, entries])
async def test_chats_that_agree_for_60k_tokens_each_find_their_own_backend(backend):
    first_messages = [say("system", 20_000, "rules"), say("user", 40_000, "repository"), say("assistant", 5, "ready")]
    chats = [[*first_messages, say("user", 10_000, f"task {number}")] for number in range(2)]
    async with milepost(backend(), backend()) as fleet:
        # Starting together, on engines slow enough for the two to overlap, is what puts them apart.
        for engine in fleet.engines.values():
            engine.model.speed = Speed(prefill=100_000)
        answers = await asyncio.gather(*(fleet.send(marked(chat)) for chat in chats))
        assert {answer.backend for answer in answers} == {"X", "Y"}

        for number in (1, 0, 0, 1):
            before = answers[number]
            chats[number] += [before.message, {"role": "user", "content": text(3000, f"after {before.length}")}]
            answers[number] = await fleet.send(marked(chats[number]))
            assert answers[number].reuses(before)
            assert json.loads(fleet.engines[before.backend].last_body)["messages"] == marked(chats[number])
