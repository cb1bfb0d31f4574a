"""A body that starts like an earlier one is identified from that one's results, and to the same effect."""

import asyncio
import copy
import json
import random
from itertools import product

import pytest

from milepost.dialects import Uninterpretable
from milepost.prompts.bodies import Bodies
from milepost_tokenizers import steps
from tests.support.conversations import BODIES, CHAT, MESSAGES, RESPONSES, prose, talk

WORDS = ["the", "rain", "é", "雨", "🌧", '"', "\\", "\n", "},{", '"}]', "<|im_start|>", "<|im_", "end|>", "user"]
WORDS += ["<__media_0123456789abcdef__>"]


def text(rng):
    return "".join(word + rng.choice(["", " "]) for word in rng.choices(WORDS, k=rng.choice([0, 1, 5, 20, 90])))


def chat_item(rng):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": text(rng)})}}
    return rng.choice(
        [
            {"role": rng.choice(["user", "assistant", "system"]), "content": text(rng)},
            {"role": "user", "content": [{"type": "text", "text": text(rng)} for _ in range(2)]},
            {"role": "assistant", "content": None, "reasoning_content": text(rng), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": text(rng)},
        ]
        * 8
        + [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": text(rng)}}]}]
    )


def messages_item(rng):
    blocks = [
        {"type": "text", "text": text(rng)},
        {"type": "thinking", "thinking": text(rng)},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": rng.choice([1, 1.0, True, 10**30])}},
        {"type": "tool_result", "tool_use_id": "c", "content": text(rng)},
    ] * 10 + [{"type": "image", "source": {"data": text(rng)}}]
    return {"role": rng.choice(["user", "assistant"]), "content": rng.choices(blocks, k=rng.randrange(4))}


def responses_item(rng):
    return rng.choice(
        [
            {"role": rng.choice(["user", "assistant", "developer"]), "content": text(rng)},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text(rng)}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": json.dumps({"a": text(rng)})},
            {"type": "function_call_output", "call_id": "c", "output": text(rng)},
        ]
    )


DIALECTS = {
    "chat": (CHAT, "/v1/chat/completions", "messages", chat_item),
    "messages": (MESSAGES, "/v1/messages", "messages", messages_item),
    "responses": (RESPONSES, "/v1/responses", "input", responses_item),
}


def changed(body, field, item, rng):
    """Mostly the next turn; sometimes an edit, a branch, a retry or another setting."""
    body = copy.deepcopy(body)
    items = body[field]
    match rng.randrange(24):
        case 0:
            items[rng.randrange(len(items))] = item(rng)
        case 1:
            del items[rng.randrange(len(items)) + 1 :]
        case 2:
            body["tools"] = rng.choice(
                [[], [{"type": "function", "name": rng.choice("ab"), "x": rng.choice([1, True])}]]
            )
        case 3:
            body[rng.choice(["cache_salt", "system", "instructions"])] = text(rng)
        case 4:
            body["chat_template_kwargs"] = {"preserve_thinking": rng.choice([True, False])}
        case 5:
            items[-1] = {**items[-1], "cache_control": {"type": "ephemeral"}}
        case 6:
            body["max_tokens"] = rng.choice([1, 12, 123])
        case 7 | 8:
            items.append({**item(rng), "novel": rng.choice("ab")})
        case 9:
            body[rng.choice(["novel", "thinking"])] = rng.choice([None, {"type": "a"}, {"type": "b"}])
        case 10:
            body.pop(rng.choice([name for name in body if name != field] or [""]), None)
        case 11:
            body[rng.choice(["user", "metadata", "add_generation_prompt"])] = rng.choice([1, 10, True, False])
        case _:
            items += [item(rng) for _ in range(rng.choice([1, 2, 2, 5]))]
    return body


def as_llama_cpp_reads_it(digits):
    return int(digits) if int(digits) < 2**64 else float(digits)


async def described(identifier, dialect, body):
    try:
        identity = await identifier.identify(dialect, body)
    except Uninterpretable:
        return None, None
    prompt = identity.prompt
    marks = (prompt.system_end, prompt.first_turn_end, prompt.last_message_end, list(prompt.boundaries))
    return identity, (
        prompt.keys,
        prompt.ends,
        marks,
        identity.message_hashes,
        list(identity.user_starts),
        identity.exact,
        identity.media,
        identity.token_ids(),
    )


@pytest.mark.real
@pytest.mark.parametrize(
    ("mode", "name"), [*product(["estimate", "hf"], DIALECTS), ("tiktoken", "chat"), ("google-gemma-4-31B-it", "chat")]
)
async def test_every_turn_gets_the_identity_that_a_plain_parse_gives(load, with_template, mode, name):
    if mode.startswith("google"):
        mode = with_template(mode, special=True)
    dialect, path, field, item = DIALECTS[name]
    fast, plain, bodies = await load(mode), await load(mode), Bodies(shortest=0)
    shared = 0
    for seed in range(6):
        rng = random.Random(seed)
        style = {"ensure_ascii": bool(seed % 2), "indent": 1 if seed % 3 == 0 else None}
        recent = [BODIES[path]]
        for _ in range(25):
            recent = [*recent[-2:], changed(rng.choice([*recent, *recent[-1:] * 6]), field, item, rng)]
            data = json.dumps(recent[-1], **style).encode()
            body, fields = await bodies.parse(data), json.loads(data, parse_int=as_llama_cpp_reads_it)
            assert repr(dict(body)) == repr(fields)
            shared += body.shared(field) > 0
            (one, found), (other, expected) = (
                await described(fast, dialect, body),
                await described(plain, dialect, fields),
            )
            assert found == expected
            if one and seed > 2 and rng.random() < 0.2:
                reported = rng.randrange(1, 2 * one.prompt.tokens + 2)
                fast.observe(one, reported)
                plain.observe(other, reported)
    assert shared > 110


async def test_a_body_is_parsed_exactly_if_it_is_valid_however_it_was_damaged():
    rng, bodies = random.Random(1), Bodies(shortest=0)
    sound = '{"n": 12, "messages": [{"a": "é"}, 12, [1], "x", 3 ], "tools": [{"b": [] }], "s": "t"}'.encode()
    valid = 0
    for _ in range(4000):
        (await bodies.parse(sound)).keep("notes", 0)
        at = rng.randrange(len(sound) + 1)
        data = (
            sound[:at]
            + rng.choice([b"", *(bytes([byte]) for byte in b'{}[],:" 1\\\xff\x0c')])
            + sound[at + rng.randrange(3) :]
        )
        try:
            expected = json.loads(data.decode())
        except ValueError:
            expected = None
        valid += expected is not None
        assert await bodies.parse(data) == (expected if b'"messages"' in data else None), data
    assert valid > 400


@pytest.mark.parametrize(
    "data",
    [b'{"messages":[]}', b'{"messages":[1],"messages":[2]}', b'{"messages":["\xc3\xa9\\ud83d"]}', b' {"input":"a"} '],
)
async def test_odd_but_valid_bodies_are_parsed(data):
    assert await Bodies(shortest=0).parse(data) == json.loads(data)


@pytest.mark.parametrize("data", [b'["messages"]', b'{"messages":' + b"[" * 100_000, b'{"prompt":"a"}'])
async def test_other_bodies_are_left_to_the_plain_parser(data):
    assert await Bodies(shortest=0).parse(data) is None


def turn(name, messages):
    return json.dumps(talk(*(prose(f"{name}{index}", 200) for index in range(messages)))).encode()


@pytest.mark.parametrize("mode", ["estimate", "hf"])
async def test_the_work_of_a_turn_does_not_grow_with_its_history(load, mode, monkeypatch):
    identifier, bodies, pauses = await load(mode), Bodies(shortest=0), []
    monkeypatch.setattr(steps, "SLICE_SECONDS", -1)  # every step pauses, and so can be counted

    async def pause(_):
        pauses[-1] += 1

    monkeypatch.setattr(steps.asyncio, "sleep", pause)
    for messages in (201, 203):
        pauses.append(0)
        await identifier.identify(CHAT, await bodies.parse(turn("a", messages)))
    assert pauses[0] > 10 * pauses[1] > 0


async def test_other_tasks_run_while_a_long_body_is_identified(load, monkeypatch):
    identifier = await load("estimate")
    monkeypatch.setattr(steps, "SLICE_SECONDS", -1)
    work, ticks = asyncio.ensure_future(identifier.identify(CHAT, json.loads(turn("a", 101)))), 0
    while not work.done():
        await asyncio.sleep(0)
        ticks += 1
    assert ticks > 100


async def test_a_conversation_is_kept_once_and_beside_others_with_its_system_prompt(load):
    identifier, bodies = await load("estimate"), Bodies(shortest=0)
    for messages in range(1, 40, 2):
        latest = [await bodies.parse(turn(name, messages)) for name in "abc"]
        for body in latest:
            await identifier.identify(CHAT, body)
    assert [body.shared("messages") for body in latest] == [38] * 3
    assert bodies.weight == sum(body.weight for body in latest)


async def test_the_oldest_bodies_make_room_and_a_giant_is_not_kept(load):
    identifier, bodies = await load("estimate"), Bodies(capacity=200_000, shortest=0)
    for name in [*"abcdefghijklmnop", "giant"]:
        await identifier.identify(CHAT, await bodies.parse(turn(name, 101 if name == "giant" else 9)))
        assert bodies.weight <= 200_000
    assert (await bodies.parse(turn("p", 11))).shared("messages") == 10
    assert (await bodies.parse(turn("a", 11))).shared("messages") == 1


async def test_many_small_values_weigh_what_they_take_in_memory():
    data = json.dumps({"messages": [[[]] * 10_000]}, separators=(",", ":")).encode()
    assert (await Bodies(shortest=0).parse(data)).weight > 15 * len(data)
