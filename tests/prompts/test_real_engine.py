"""Counts and token ids against a real llama-server."""

import asyncio

import aiohttp
import pytest

from milepost.dialects import ROUTED
from milepost.prompts import EngineRefused, EngineUnavailable
from rig.servers import LlamaServer
from tests.prompts.conftest import TEMPLATE
from tests.support.conversations import (
    BODIES,
    CHAT,
    CHAT_BODY,
    COMPLETIONS,
    MESSAGES,
    MESSAGES_BODY,
    RESPONSES_BODY,
    prose,
    talk,
)

pytestmark = pytest.mark.real

FOUND = [
    {"type": "text", "text": "Found"},
    {"type": "tool_reference", "tool_name": "later"},
    {"type": "text", "text": "one."},
]
WITH_TOOL_SEARCH = {
    **MESSAGES_BODY,
    "messages": [
        *MESSAGES_BODY["messages"][:2],
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": FOUND}]},
    ],
    "tools": [*MESSAGES_BODY["tools"], {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}],
}


class Routes:
    def __init__(self, http, props):
        self.http, self.props = http, props
        self.calls, self.failure = [], None

    async def post(self, path, body):
        self.calls.append((path, len(body)))
        if self.failure:
            raise self.failure
        async with self.http.post(path, data=body) as response:
            if response.status != 200:
                raise EngineRefused(path)
            return await response.json()

    async def ask(self, path, body):
        async with self.http.post(path, json=body) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def read(self, path, body):
        """Returns how many tokens the engine had in a request's prompt, and which: its slot shows their text."""
        usage = (await self.ask(path, body))["usage"]
        count = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        async with self.http.get("/slots") as response:
            (slot,) = await response.json()
        return count, (await self.ask("/tokenize", {"content": slot["prompt"], "add_special": True}))["tokens"]


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "template.jinja").write_text(TEMPLATE)
    old = getattr(request, "param", None) == "old"
    server = LlamaServer("attention", "-np", "1", "--chat-template-file", "template.jinja", folder=folder, old=old)
    server.env["LLAMA_SERVER_SLOTS_DEBUG"] = "1"
    asyncio.run(server.start())
    yield server
    asyncio.run(server.stop())


@pytest.fixture
async def engine(server):
    async with aiohttp.ClientSession(server.url) as http, http.get("/props") as response:
        yield Routes(http, await response.json())


def in_a_tool_loop(body):
    """Cut after the tool's result, where the reasoning is still part of the prompt."""
    return {**body, **{field: body[field][:-2] for field in ("messages", "input") if field in body}}


@pytest.mark.parametrize("mode", ["engine", "hf"])
@pytest.mark.parametrize("server", ["today", "old"], indirect=True)
async def test_every_dialect_gets_the_engines_own_tokens(load, engine, mode):
    identifier = await load(mode, engine)
    requests = [
        *((path, cut(body)) for path, body in BODIES.items() for cut in (dict, in_a_tool_loop)),
        ("/v1/chat/completions", {**CHAT_BODY, "chat_template_kwargs": {"preserve_thinking": False}}),
        ("/v1/chat/completions", {**CHAT_BODY, "chat_template_kwargs": {"preserve_reasoning": False}}),
        ("/v1/messages", WITH_TOOL_SEARCH),
        ("/v1/messages", {**MESSAGES_BODY, "output_config": {"effort": "high"}}),
        ("/v1/responses", {**RESPONSES_BODY, "tools": [{**RESPONSES_BODY["tools"][0], "defer_loading": True}]}),
        ("/v1/chat/completions", talk("<|endoftext|> <|fim_prefix|> <|im_start|>user 雨\r\n\t ", max_tokens=1)),
        ("/v1/chat/completions", talk(prose("long", 1200), system="", max_tokens=1)),
        ("/v1/completions", {"prompt": [1, 4093, "text", 198], "max_tokens": 1}),
    ]
    for path, body in requests:
        count, ids = await engine.read(path, body)
        for _ in range(2):  # the engine renders a shape of request once, and is then left out
            identity = await identifier.identify(ROUTED[path], body)
            assert (identity.exact, identity.prompt.tokens) == (True, count), body
            assert identity.token_ids().tolist() == ids, body
    assert (identifier.mode, identifier.failures) == (mode, 0)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_template_options_in_extra_params_are_obeyed(load, engine, path):
    identifier = await load("engine", engine)
    body = {**BODIES[path], "extra_params": {"chat_template_kwargs": {"preserve_thinking": False}, "seed": 1}}
    identity, usual = [await identifier.identify(ROUTED[path], each) for each in (body, BODIES[path])]
    assert identity.token_ids().tolist() == (await engine.read(path, body))[1] != usual.token_ids().tolist()


async def test_what_llama_cpp_is_known_to_skip_leaves_its_keys_and_counts_alone(load, engine):
    thinking = {**MESSAGES_BODY, "thinking": {"type": "adaptive"}}
    for mode in ("engine", "estimate"):
        identifier = await load(mode, engine)
        one, other = [await identifier.identify(MESSAGES, body) for body in (MESSAGES_BODY, thinking)]
        assert (other.prompt.keys, other.exact) == (one.prompt.keys, mode == "engine")


async def test_a_reply_to_be_continued_is_exact_only_where_the_engine_renders_it(load, engine):
    body = talk("Hello", "Well, I", max_tokens=1)
    by_engine, by_hf = [await (await load(mode, engine)).identify(CHAT, body) for mode in ("engine", "hf")]
    assert by_engine.token_ids().tolist() == (await engine.read("/v1/chat/completions", body))[1]
    assert (by_engine.exact, by_hf.exact) == (True, False)


async def test_auto_takes_the_engine_and_agrees_with_hf_on_keys(load, engine):
    auto, hf = await load("auto", engine), await load("hf", engine)
    assert auto.mode == "engine"
    assert (await auto.identify(CHAT, CHAT_BODY)).prompt.keys == (await hf.identify(CHAT, CHAT_BODY)).prompt.keys


async def test_a_turn_sends_the_engine_only_its_new_text(load, engine):
    identifier, history = await load("engine", engine), [prose("a", 4000), "Yes.", "Go on."]
    await identifier.identify(CHAT, talk(*history))
    engine.calls.clear()
    await identifier.identify(CHAT, talk(*history, "No.", "Why not?"))
    [(path, size)] = engine.calls
    assert path == "/tokenize"
    assert size < 200


async def test_a_growing_raw_prompt_sends_only_its_end(load, engine):
    identifier, text = await load("engine", engine), prose("a", 20_000)
    await identifier.identify(COMPLETIONS, {"prompt": text})
    engine.calls.clear()
    identity = await identifier.identify(COMPLETIONS, {"prompt": text + " and more"})
    assert sum(size for _, size in engine.calls) < 5000
    assert identity.token_ids().tolist() == (await engine.ask("/tokenize", {"content": text + " and more"}))["tokens"]


@pytest.mark.parametrize("template", ["{% for m in messages %}{{ m.content }}{% endfor %}", "{% unknown %}"])
async def test_a_template_that_we_render_differently_is_left_to_the_engine(load, engine, template):
    engine.props["chat_template"] = template
    identifier = await load("engine", engine)
    count, _ = await engine.read("/v1/chat/completions", CHAT_BODY)
    assert [(await identifier.identify(CHAT, CHAT_BODY)).prompt.tokens for _ in range(2)] == [count] * 2


async def test_a_wrong_count_leaves_later_requests_as_they_were(load, engine):
    identifier = await load("engine", engine)
    await identifier.identify(CHAT, talk("One"))
    identifier.observe(await identifier.identify(CHAT, talk("Two")), 999)
    engine.calls.clear()
    assert (await identifier.identify(CHAT, talk("Two"))).exact
    assert engine.calls == []


@pytest.mark.parametrize("failure", [EngineUnavailable("down"), EngineRefused("500")])
async def test_an_outage_orphans_nothing(load, engine, failure):
    identifier, history = await load("engine", engine), [prose("a", 400), "Yes.", "Go on.", "No.", "Why not?"]
    before = await identifier.identify(CHAT, talk(*history[:1]))
    engine.failure = failure
    during = await identifier.identify(CHAT, talk(*history[:3]))
    engine.failure = None
    after = await identifier.identify(CHAT, talk(*history))
    assert (during.exact, after.exact, identifier.failures) == (False, True, 1)
    assert during.prompt.common(before.prompt) == after.prompt.common(before.prompt) == before.prompt.tokens


async def test_a_burst_keeps_within_the_engines_spare_threads(load, engine):
    identifier, post, under_way = await load("engine", engine), engine.post, [0]

    async def counted(path, body):
        under_way.append(under_way[-1] + 1)
        answer = await post(path, body)
        under_way.append(under_way[-1] - 1)
        return answer

    engine.post = counted
    identities = await asyncio.gather(*(identifier.identify(CHAT, talk(f"Question {n}")) for n in range(30)))
    assert all(identity.exact for identity in identities)
    assert max(under_way) == 3


async def test_an_engine_that_was_down_at_the_start_is_asked_again(load, engine):
    engine.failure = EngineUnavailable("down")
    identifier = await load("auto", engine)
    assert identifier.mode == "estimate"
    engine.failure = None
    await identifier.load()
    assert (await identifier.identify(CHAT, CHAT_BODY)).exact
