"""What makes two prompts match, and that their keys never change."""

import copy
import json
import os
import subprocess
import sys

import pytest
from xxhash import xxh3_64_hexdigest

from milepost.dialects import ROUTED
from milepost.dialects.request import MEDIA_TOKENS
from rig.tools import ROOT
from tests.support.conversations import BODIES, CHAT, CHAT_BODY, COMPLETIONS, MESSAGES, MESSAGES_BODY, prose, talk


def picture(url):
    return talk([{"type": "text", "text": prose("look", 100)}, {"type": "image_url", "image_url": {"url": url}}])


SAMPLES = {
    **{path: (path, body) for path, body in BODIES.items()},
    "long": ("/v1/chat/completions", talk(prose("a", 3000), cache_salt="s", chat_template_kwargs={"b": 1, "a": 2})),
    "media": ("/v1/chat/completions", picture("data:image/png;base64,AAAA")),
    "ids": ("/v1/completions", {"prompt": list(range(1500))}),
}
# Replicas share keys, and they outlive a release. A change here orphans every stored chain and saved checkpoint.
PINNED = {
    "structural": {
        "/v1/chat/completions": "96016275e6643b77",
        "/v1/messages": "96016275e6643b77",
        "/v1/responses": "96016275e6643b77",
        "/v1/completions": "ff43c3c4c5055bcc",
        "long": "0a47750429ebf9d5",
        "media": "f8ab50f5be89a941",
        "ids": "a32bea33a2e37a18",
    },
    "tokens": {
        "/v1/chat/completions": "a86923aff36e4045",
        "/v1/messages": "a86923aff36e4045",
        "/v1/responses": "a86923aff36e4045",
        "/v1/completions": "b2349d27a6fecdf0",
        "long": "09f40e153e8ac71b",
        "media": "5e5e868a421b356b",
        "ids": "ac0a3a2061714b82",
    },
}


async def digests(identifier):
    found = {}
    for name, (path, body) in SAMPLES.items():
        identity = await identifier.identify(ROUTED[path], body)
        found[name] = xxh3_64_hexdigest(identity.prompt.keys + repr(list(identity.message_hashes)).encode())
    return found


@pytest.mark.parametrize(("mode", "kind"), [("estimate", "structural"), ("tiktoken", "structural"), ("hf", "tokens")])
async def test_keys_are_those_of_earlier_releases(load, mode, kind):
    assert await digests(await load(mode)) == PINNED[kind]


def test_keys_are_the_same_in_another_process():
    script = (
        "import asyncio, json; from milepost.prompts import Identifier; from tests.prompts.test_keys import digests;"
        "print(json.dumps(asyncio.run(digests(Identifier('estimate', 'tiny', None, None)))))"
    )
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, check=True).stdout
    assert json.loads(output) == PINNED["structural"]


@pytest.fixture(params=["estimate", "hf"])
async def prompt(request, load):
    identifier = await load(request.param)

    async def of(body, dialect=CHAT, **options):
        return (await identifier.identify(dialect, body, **options)).prompt

    return of


async def test_a_turn_starts_with_all_of_the_one_before(prompt):
    first, second = await prompt(talk("Hello")), await prompt(talk("Hello", "Hi", "Go on"))
    assert second.common(first) == first.tokens
    assert (
        0
        < second.system_end
        == first.system_end
        < second.first_turn_end
        == first.last_message_end
        < second.last_message_end
        < second.tokens
    )
    assert list(second.boundaries)[:2] == [first.system_end, first.last_message_end]


async def test_one_conversation_has_the_same_keys_in_every_dialect(prompt):
    assert len({(await prompt(body, ROUTED[path])).keys for path, body in list(BODIES.items())[:3]}) == 1


async def test_salts_tenants_and_models_share_nothing(prompt, load):
    plain, salted = await prompt(CHAT_BODY), await prompt({**CHAT_BODY, "cache_salt": "a"})
    assert salted.common(await prompt({**CHAT_BODY, "cache_salt": "a"})) == salted.tokens
    assert salted.common(plain) == salted.common(await prompt({**CHAT_BODY, "cache_salt": "b"})) == 0
    assert plain.common(await prompt(CHAT_BODY, tenant="t")) == 0
    one, other = [await (await load("estimate", model=model)).identify(CHAT, CHAT_BODY) for model in "ab"]
    assert one.prompt.common(other.prompt) == 0


async def test_sampling_and_cache_control_are_left_out(prompt):
    marked = copy.deepcopy(MESSAGES_BODY) | {"temperature": 2, "stream": True}
    marked["messages"][-1]["content"][-1]["cache_control"] = marked["tools"][0]["cache_control"] = {"type": "ephemeral"}
    assert (await prompt(marked, MESSAGES)).keys == (await prompt(MESSAGES_BODY, MESSAGES)).keys


async def test_the_order_of_a_schemas_keys_counts(prompt):
    one, other = [
        await prompt(talk("Hi", tools=[{"function": {"name": "f", "parameters": dict.fromkeys(names, 1)}}]))
        for names in ("ab", "ba")
    ]
    assert one.common(other) < one.system_end


@pytest.mark.parametrize("dialect", [CHAT, COMPLETIONS], ids=["chat", "raw"])
async def test_prompts_that_share_most_of_one_long_text_match_that_far(prompt, dialect):
    texts = [prose("a", 4000) + prose(name, 1000) for name in "bc"]
    one, other = [await prompt(talk(text) if dialect is CHAT else {"prompt": text}, dialect) for text in texts]
    assert 0.75 < one.common(other) / one.tokens < 0.83


async def test_pictures_are_opaque_and_diverge_where_they_stand(prompt):
    small, large = await prompt(picture("data:AAAA")), await prompt(picture("data:" + "B" * 100_000))
    assert small.tokens == large.tokens
    assert 0 <= small.tokens - small.common(large) - MEDIA_TOKENS < 12


async def test_dropped_reasoning_ends_the_match_where_the_template_is_known(load):
    identifier = await load("hf")

    async def turns(**fields):
        bodies = [{**CHAT_BODY, **fields, "messages": CHAT_BODY["messages"][:count]} for count in (4, 6)]
        return [(await identifier.identify(CHAT, body)).prompt for body in bodies]

    loop, question = await turns()
    assert loop.first_turn_end < question.common(loop) < loop.first_turn_end + 8
    loop, question = await turns(chat_template_kwargs={"preserve_thinking": True})
    assert question.common(loop) == loop.tokens


async def test_message_hashes_survive_a_new_system_prompt_and_are_the_same_in_every_mode(load):
    monday = await (await load("estimate")).identify(CHAT, talk("Hello", system="Monday"))
    tuesday = await (await load("hf")).identify(CHAT, talk("Hello", "Hi", "Go on", system="Tuesday"))
    assert (len(tuesday.message_hashes), tuesday.message_hashes[:1]) == (3, monday.message_hashes)
