"""The same requests go to a real llama-server and to the simulated one, which must do the same with them."""

import random
import struct
from itertools import pairwise

import aiohttp
import pytest

from rig.agents import say
from rig.engines import LlamaEngine, SlotCache
from rig.engines.caches.base import Task
from rig.engines.llama import Slots

MIB = 1024**2
# These are the sizes in the prompt cache of a token, and of hybrid-scale's recurrent state.
ATTENTION_TOKEN_BYTES = 524
SCALE_TOKEN_BYTES, SCALE_STATE_BYTES = 280, 85_400
ONE_MIB_OF_ATTENTION = {"host_tokens": MIB // ATTENTION_TOKEN_BYTES}
ONE_MIB_OF_SCALE = {
    "hybrid": True,
    "host_tokens": MIB // SCALE_TOKEN_BYTES,
    "state_tokens": SCALE_STATE_BYTES / SCALE_TOKEN_BYTES,
}


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield session


async def call(http, server, path, body=None):
    async with http.request("GET" if body is None else "POST", server.url + path, json=body) as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def outcome(http, server, request):
    """Send a completion, and return all that a proxy can see of it."""
    completion = await call(http, server, "/completion", {"n_predict": 0, **request})
    return {
        "id_slot": completion["id_slot"],
        "cache_n": completion["timings"]["cache_n"],
        "prompt_n": completion["timings"]["prompt_n"],
        "tokens_predicted": completion["tokens_predicted"],
        "lengths": [slot.get("n_prompt_tokens") for slot in await call(http, server, "/slots")],
    }


async def compare(http, real, cache, requests):
    """Check that both servers do the same with each request, and return the outcomes."""
    outcomes = []
    async with LlamaEngine(cache) as simulated:
        for number, request in enumerate(requests):
            outcomes.append(await outcome(http, real, request))
            assert await outcome(http, simulated, request) == outcomes[-1], f"request {number}"
    return outcomes


def text(token, length):
    return [1000 + token] * length


def scrub(slot):
    """Return the request that makes the engine move a slot to its prompt cache."""
    return {"prompt": [5], "cache_prompt": False, "id_slot": slot}


def traffic(rng):
    """Yield four conversations over one system prompt that grow, branch, repeat and are interrupted."""

    def fresh(length):
        return rng.choices(range(1000, 9000), k=length)

    system = fresh(100)
    chats = [system] * 4
    for _ in range(60):
        number, luck = rng.randrange(len(chats)), rng.random()
        named = {"id_slot": rng.randrange(4)} if rng.random() < 0.3 else {}
        if luck < 0.08:
            yield scrub(rng.randrange(3))
        elif luck < 0.16:
            yield {"prompt": fresh(rng.randint(2, 200)), **named}
        elif luck < 0.24:
            yield {"prompt": chats[number], "cache_prompt": luck < 0.22, **named}
        else:
            dropped = rng.choice((0, 0, 0, 0, 2, 30, 300, 600))
            kept = max(len(system), len(chats[number]) - dropped)
            chats[number] = chats[number][:kept] + fresh(rng.choice((3, 10, 60, 200, 600)))
            yield {"prompt": chats[number], **named}


@pytest.mark.parametrize(
    ("kind", "flags", "likeness"),
    [
        ("attention", "--cache-ram 0 --kv-unified", {"unified": True}),
        ("attention", "--cache-ram 1", ONE_MIB_OF_ATTENTION),
        ("hybrid", "--cache-ram 1024 --kv-unified", {"hybrid": True, "host_tokens": 10**6, "unified": True}),
        ("hybrid-scale", "--cache-ram 1", ONE_MIB_OF_SCALE),
    ],
    ids=["no prompt cache", "a small prompt cache", "a unified pool", "checkpoints that fill the prompt cache"],
)
async def test_the_simulated_and_the_real_llama_cpp_choose_the_same_slot_and_reuse_the_same_tokens(
    llama, http, kind, flags, likeness
):
    real = await llama(kind, "-np", "3", "-c", "12288", *flags.split())
    await compare(http, real, SlotCache(3, **likeness), traffic(random.Random(1)))


async def test_a_named_slot_uses_the_prompt_cache_unless_it_is_empty(llama, http):
    real = await llama("attention", "-np", "3", "--cache-ram", "1")
    requests = [
        {"prompt": text(1, 100)},
        scrub(0),
        {"prompt": text(1, 110), "id_slot": 1},
        {"prompt": text(1, 120), "id_slot": 0},
        # Most of the slot would stay, but that is under a tenth of the prompt, so the engine looks for better.
        {"prompt": text(1, 5) + text(2, 3), "id_slot": 2},
        {"prompt": text(1, 130), "id_slot": 2},
    ]
    outcomes = await compare(http, real, SlotCache(3, **ONE_MIB_OF_ATTENTION), requests)
    assert [seen["cache_n"] for seen in outcomes] == [0, 0, 0, 100, 0, 120]


async def test_the_prompt_cache_skips_an_oversize_entry_and_makes_room_before_it_is_searched(llama, http):
    real = await llama("attention", "-np", "1", "--cache-ram", "1")
    prompts = [text(1, 1100), text(2, 2100), text(1, 1110), text(2, 2110), text(3, 1100), text(1, 1120)]
    requests = [{"prompt": prompt} for prompt in prompts]
    outcomes = await compare(http, real, SlotCache(**ONE_MIB_OF_ATTENTION), requests)
    assert [seen["cache_n"] for seen in outcomes] == [0, 0, 1100, 0, 0, 0]


async def test_a_slot_that_an_entry_covers_is_not_copied_and_cache_prompt_false_reuses_nothing(llama, http):
    real = await llama("attention", "-np", "2", "--cache-ram", "1")
    requests = [
        {"prompt": text(1, 900)},
        {"prompt": text(2, 600)},
        scrub(1),
        {"prompt": text(1, 700), "cache_prompt": False},
        # A copy of slot 0's 700 tokens would now evict an entry.
        scrub(1),
        {"prompt": text(1, 910), "id_slot": 1},
        {"prompt": text(2, 610), "id_slot": 1},
    ]
    outcomes = await compare(http, real, SlotCache(2, **ONE_MIB_OF_ATTENTION), requests)
    assert [seen["cache_n"] for seen in outcomes] == [0, 0, 0, 0, 0, 900, 600]


async def saved_checkpoints(http, server):
    """Return the positions of slot 0's checkpoints, from the list at the end of its file."""
    await call(http, server, "/slots/0?action=save", {"filename": "slot"})
    _, found, listed = (server.folder / "slot").read_bytes().partition(b"SCKP\1\0\0\0")
    positions, offset = [], 4
    while found and offset < len(listed):
        positions.append(struct.unpack_from("<q", listed, offset)[0])
        offset += 16
        for _ in range(3):
            offset += 8 + struct.unpack_from("<Q", listed, offset)[0]
    return tuple(positions)


async def chat_task(http, server, messages):
    """Return the task that a chat is, in the real model's tokens."""
    prompt = (await call(http, server, "/apply-template", {"messages": messages}))["prompt"]
    tokens = (await call(http, server, "/tokenize", {"content": prompt, "with_pieces": True}))["tokens"]
    pairs = enumerate(pairwise(token["piece"] for token in tokens))
    user_starts = tuple(position for position, pair in pairs if pair == ("<|im_start|>", "user"))
    return Task(tuple(token["id"] for token in tokens), user_starts=user_starts)


def chats(rng):
    """Yield a conversation that starts with a past, grows by user and tool messages, and is edited."""
    messages = [say("system", 150, rng)]
    for length in (250, 60, 400, 250, 900):
        messages += [say("user", length, rng), say("assistant", 3, rng)]
    for turn in range(24):
        if turn % 8 == 7:
            del messages[-rng.choice((2, 6, 10)) :]
        messages.append(say(rng.choice(("user", "user", "tool")), rng.choice((5, 20, 40, 200, 560)), rng))
        yield messages
        if turn % 10 == 4:
            yield messages
        messages.append(say("assistant", 3, rng))


@pytest.mark.parametrize(("limit", "min_step"), [(32, 8192), (6, 300), (2, 0), (0, 8192)])
async def test_the_simulated_and_the_real_llama_cpp_take_and_evict_checkpoints_at_the_same_positions(
    llama, http, tmp_path, limit, min_step
):
    flags = f"-np 1 --cache-ram 0 --ctx-checkpoints {limit} --checkpoint-min-step {min_step}"
    real = await llama("hybrid", *flags.split(), "--slot-save-path", tmp_path)
    cache = SlotCache(hybrid=True, ctx_checkpoints=limit, checkpoint_min_step=min_step)
    longest = 0
    for messages in chats(random.Random(1)):
        completion = await call(http, real, "/v1/chat/completions", {"messages": messages, "max_tokens": 0})
        task = await chat_task(http, real, messages)
        Slots(cache).end(task, start := Slots(cache).begin(task), ())
        checkpoints = await saved_checkpoints(http, real)
        assert (start.cached, cache.slots[0].history.checkpoints) == (completion["timings"]["cache_n"], checkpoints)
        longest = max(longest, len(checkpoints))
        if not limit:
            break
    assert longest >= limit - 1


async def test_a_long_raw_prompt_gets_no_periodic_checkpoints(llama, http, tmp_path):
    real = await llama("hybrid", "-np", "1", "--checkpoint-min-step", "256", "--slot-save-path", tmp_path)
    cache = SlotCache(hybrid=True, checkpoint_min_step=256)
    await call(http, real, "/completion", {"prompt": text(1, 3000), "n_predict": 0})
    Slots(cache).begin(Task(tuple(text(1, 3000))))
    assert cache.slots[0].history.checkpoints == await saved_checkpoints(http, real) == (2484, 2996)


async def test_the_simulated_and_the_real_llama_cpp_show_the_signs_of_todays_build_and_of_a_restart(llama, http):
    chat = {"messages": [{"role": "user", "content": "one two three"}], "max_tokens": 0}
    async with LlamaEngine(SlotCache(2)) as simulated:
        for server in (await llama("attention", "-np", "2"), simulated):
            before = await call(http, server, "/props")
            count = (await call(http, server, "/v1/chat/completions/input_tokens", chat))["input_tokens"]
            usage = (await call(http, server, "/v1/chat/completions", chat))["usage"]
            used, unused = await call(http, server, "/slots")
            assert before["model_ftype"]
            assert (usage["prompt_tokens"], usage["completion_tokens"], used["n_prompt_tokens"]) == (count, 1, count)
            assert "id_task" in used
            assert not {"id_task", "n_prompt_tokens"} & set(unused)
            assert (await call(http, server, "/props"))["media_marker"] == before["media_marker"]
            async with http.post(f"{server.url}/slots/0?action=erase", json={}) as refusal:
                assert (refusal.status, (await refusal.json())["error"]["type"]) == (501, "not_supported_error")

            await server.restart()
            assert (await call(http, server, "/props"))["media_marker"] != before["media_marker"]
            assert not any("n_prompt_tokens" in slot for slot in await call(http, server, "/slots"))
            async with http.get(f"{server.url}/metrics") as metrics:
                assert "llamacpp:prompt_tokens_total 0\n" in await metrics.text()
