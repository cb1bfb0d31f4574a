"""Engines that tokenise whole requests, as simulated."""

import aiohttp
import pytest

from milepost.sim.model import tokenize
from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.engines.template import render
from tests.support.conversations import CHAT, CHAT_BODY, COMPLETIONS, prose, talk


class Routes:
    def __init__(self, http, props):
        self.http, self.props = http, props

    async def post(self, path, body):
        async with self.http.post(path, data=body, raise_for_status=True) as response:
            return await response.json()


VLLM = {"text_field": "prompt", "detokenize_options": {}}
SGLANG = {"text_field": "text", "detokenize_options": {"skip_special_tokens": False}}


@pytest.fixture(params=[(VLLM, VllmEngine), (SGLANG, SglangEngine)], ids=["vllm", "sglang"])
async def identifier(request, load):
    route, kind = request.param
    async with kind(PagedCache()) as engine, aiohttp.ClientSession(engine.url) as http:
        async with http.get("/v1/models") as response:
            model = (await response.json())["data"][0]["id"]
        yield await load("auto", Routes(http, {"tokenize": route, "model": model}))


async def test_a_chat_gets_the_engines_tokens(identifier):
    identity = await identifier.identify(CHAT, CHAT_BODY)
    assert (identifier.mode, identity.exact) == ("engine", True)
    assert identity.token_ids().tolist() == list(tokenize(render(CHAT_BODY)))


async def test_a_turn_matches_all_of_the_one_before_and_knows_where_its_messages_start(identifier):
    history = [prose("a", 300), "Yes.", "Go on."]
    first, second = [(await identifier.identify(CHAT, talk(*history[:count]))).prompt for count in (1, 3)]
    assert second.common(first) == first.tokens
    assert second.boundaries == [
        first.system_end,
        first.last_message_end,
        second.boundaries[2],
        second.last_message_end,
    ]
    assert (second.system_end, second.first_turn_end) == (first.system_end, first.last_message_end)


async def test_a_text_and_its_ids_are_one_prompt(identifier):
    text = await identifier.identify(COMPLETIONS, {"prompt": prose("a", 100)})
    ids = await identifier.identify(COMPLETIONS, {"prompt": text.token_ids().tolist()})
    assert text.token_ids().tolist() == list(tokenize(prose("a", 100)))
    assert ids.prompt.keys == text.prompt.keys


async def test_a_messages_unknown_field_counts_from_that_message(identifier):
    history = [prose("a", 300), "Yes.", prose("b", 300), "No.", "Why?"]

    async def turn(count, value):
        body = talk(*history[:count])
        body["messages"][3]["novel"] = value
        return await identifier.identify(CHAT, body)

    one, other, later = await turn(3, 1), await turn(3, 2), await turn(5, 1)
    assert 0 <= one.prompt.common(other.prompt) - one.user_starts[1] <= 8
    assert (later.prompt.common(one.prompt), one.exact) == (one.prompt.tokens, False)
