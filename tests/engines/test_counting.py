"""The counts and tokens of vLLM and SGLang are learnt behind the request."""

import asyncio
from array import array

import pytest
from aiohttp import web

from milepost.dialects import ROUTED
from milepost.prompts import Identifier, counts
from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.engines.caches.base import Task
from rig.engines.publisher import Publisher
from rig.simulated import ANSWER, conversation, rigged, say
from tests.support.admin import admin, findings
from tests.support.client import until

TURNS = conversation(1_000, [500] * 4, "agent")
RENDER = "/v1/chat/completions/render"
STRICT_TOOL = {"type": "function", "function": {"name": "ls", "parameters": {}, "strict": False}}


async def settled(rig):
    """Waits until Milepost has the engine's tokens and all its events."""
    engine, publisher = rig.proxy.context.fleet.backends["A"].engine, rig.engines["A"].publisher
    await until(lambda: engine.follows_events)
    await until(lambda: not rig.proxy.context.counting and engine.feed.log.next == publisher.sent)


def is_close(served):
    """An earlier turn's output can complete one more block than its prompt did."""
    return abs(served.predicted - served.reused) <= 16


def evict(engine, tokens):
    """Fills that much of the cache with work that Milepost does not see."""
    task = Task((len(engine.cache.blocks), *range(tokens)))
    engine.cache.end(task, engine.cache.begin(task), ())


@pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])
async def test_without_events_the_engine_is_asked_for_no_tokens_unless_an_answer_has_no_usage(kind):
    async with rigged(engine := kind(PagedCache())) as rig:
        served = [await rig.chat(messages) for messages in TURNS[:2]]
        assert engine.calls[RENDER] + engine.calls["/tokenize"] == 0
        served.append(await rig.chat(TURNS[2], stream=True))
        await until(lambda: engine.calls[RENDER] + engine.calls["/tokenize"] == 1)
    assert all(map(is_close, served))


async def test_no_request_waits_for_a_tokenizer_that_hangs_and_the_calls_do_not_pile_up():
    async with rigged(engine := VllmEngine(PagedCache(), publisher=Publisher())) as rig:
        await settled(rig)
        engine.tokenizer_free.clear()
        async with asyncio.timeout(5):
            served = [await rig.chat(messages) for messages in TURNS]
        assert 0 < len(rig.proxy.context.counting) < len(TURNS)
        engine.tokenizer_free.set()
        await settled(rig)
    assert all(map(is_close, served))


@pytest.mark.parametrize("scale_out", [True, False])
async def test_events_show_an_eviction_for_a_request_that_llama_cpp_would_render_otherwise(scale_out):
    engine = VllmEngine(PagedCache(3_000), publisher=Publisher(), scale_out=scale_out)
    async with rigged(engine) as rig:
        await settled(rig)
        await rig.chat(TURNS[0], tools=[STRICT_TOOL])
        evict(engine, 2_500)
        await settled(rig)
        explained = await admin(rig.proxy, "POST", "explain", {"messages": TURNS[1], "tools": [STRICT_TOOL]})
        served = await rig.chat(TURNS[1], tools=[STRICT_TOOL])
    assert 0 < served.predicted == served.reused < 1_000
    assert (explained["exact"], explained["prompt_tokens"]) == (True, served.tokens)


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
async def test_sglangs_events_show_an_eviction_of_a_streamed_conversation(options):
    async with rigged(engine := SglangEngine(PagedCache(3_000), publisher=Publisher())) as rig:
        await settled(rig)
        await rig.chat(TURNS[0], stream=True, **options)
        await settled(rig)
        evict(engine, 2_500)
        await settled(rig)
        served = await rig.chat(TURNS[1], stream=True, **options)
    assert 0 < served.predicted == served.reused < 1_000


async def test_a_tokenizer_that_refuses_is_a_finding_until_it_answers_again():
    class Shut(SglangEngine):
        is_shut = True

        async def _tokenize(self, request):
            return web.Response(status=501) if self.is_shut else await super()._tokenize(request)

    async with rigged(engine := Shut(PagedCache(), publisher=Publisher())) as rig:
        said = []
        for messages in TURNS[:2]:
            await settled(rig)
            await rig.chat(messages)
            await settled(rig)
            said.append("/tokenize answers 501" in str(await findings(rig.proxy)))
            engine.is_shut = False
    assert said == [True, False]


async def test_conversations_share_a_system_prompt_on_vllm_whatever_their_attribution_lines():
    def chat(version):
        line = f"x-anthropic-billing-header: cc_version={version}; cc_entrypoint=cli;\n"
        return [{"role": "system", "content": line + TURNS[0][0]["content"]}, say("user", 50, version)]

    async with rigged(VllmEngine(PagedCache())) as rig:
        served = [await rig.chat(chat(version)) for version in ("2.1.a", "2.1.b")]
    assert served[1].predicted > 0.9 * served[1].reused > 800


async def test_a_template_that_drops_earlier_reasoning_is_foreseen_once_it_has_been_seen():
    async with rigged(VllmEngine(PagedCache(), publisher=Publisher())) as rig:
        chat, questions = [say("system", 500, "system")], []
        for turn in range(3):
            await settled(rig)
            questions.append(await rig.chat(chat := [*chat, say("user", 100, turn)]))
            await settled(rig)
            thought = {**ANSWER, "reasoning_content": say("assistant", 300, turn)["content"]}
            await rig.chat(chat := [*chat, thought, say("tool", 300, f"result {turn}")])
            chat.append(ANSWER)
    assert questions[1].predicted > questions[1].reused + 500
    assert is_close(questions[2])


async def test_a_block_that_a_greedy_retry_copied_outlasts_the_copy():
    prompt = {"path": "/v1/completions", "prompt": list(range(3, 3 + 896))}  # its last block is prefilled each time
    async with rigged(engine := VllmEngine(PagedCache(2_000), publisher=Publisher())) as rig:
        for _ in range(2):
            await rig.chat([], **prompt)
        assert engine.cache.spares
        evict(engine, 1_103)
        assert not engine.cache.spares
        await settled(rig)
        served = await rig.chat([], **prompt | {"prompt": list(range(3, 1_000))})
    assert served.predicted == served.reused == 896


async def test_after_a_gap_the_mirror_speaks_until_the_index_has_healed_and_proved_itself():
    engine = VllmEngine(PagedCache(4_000), publisher=Publisher(replays=False))
    turns = conversation(1_000, [200] * 5, "agent")
    async with rigged(engine) as rig:
        await settled(rig)
        await engine.publisher.subscribed()
        engine.publisher.muted = True
        await rig.chat(turns[0])
        engine.publisher.muted = False
        served = []
        for number, messages in enumerate(turns[1:]):
            if number >= 2:
                evict(engine, 4_000 - served[-1].tokens + 400)
                await settled(rig)
            served.append(await rig.chat(messages))
            await settled(rig)
    assert [*map(is_close, served)] == [True, True, False, True], served


async def test_events_that_predict_worse_than_the_mirror_are_not_heeded():
    async with rigged(engine := VllmEngine(PagedCache(), publisher=Publisher())) as rig:
        await settled(rig)
        engine.cache.announce = lambda events: engine.publisher.publish([])
        served = []
        for messages in TURNS:
            served.append(await rig.chat(messages))
            await settled(rig)
    assert [*map(is_close, served)] == [True, False, True, True]


async def test_sglangs_events_do_not_overstate_what_a_hybrid_can_resume_from():
    engine = SglangEngine(PagedCache(hybrid=True), publisher=Publisher())
    announce = engine.cache.announce
    engine.cache.announce = lambda events: announce([each for each in events if not each.get("group_idx")])
    async with rigged((engine, {"model_kind": "hybrid"})) as rig:
        served = []
        for messages in (TURNS[0], TURNS[1], [TURNS[0][0], say("user", 500, "branch")]):
            await settled(rig)
            served.append(await rig.chat(messages))
    assert [(each.predicted, each.reused) for each in served] == [(0, 0), (1_488, 1_488), (0, 0)]


class HiddenTemplate:
    props = {"tokenize": {"drops_attribution": False}}  # noqa: RUF012


async def test_ids_that_the_usage_contradicts_are_dropped_for_that_conversation_alone():
    identifier, chats = Identifier("auto", "sim", HiddenTemplate(), None), [[say("user", 500, name)] for name in "ab"]

    def identify(messages):
        return identifier.identify(ROUTED["/v1/chat/completions"], {"messages": messages})

    for messages, reported in zip(chats, (500, 510), strict=True):
        identity = await identify(messages)
        identifier.observe_ids(identity, array("I", range(500)))
        identifier.observe(identity, reported)
    again = [await identify(messages) for messages in chats]
    assert [(each.prompt.tokens, len(each.token_ids())) for each in again] == [(500, 500), (510, 0)]


async def test_the_oldest_counts_make_room(monkeypatch):
    monkeypatch.setattr(counts, "_CAPACITY_BYTES", 4_000)
    identifier, bodies = Identifier("auto", "sim", HiddenTemplate(), None), [[say("user", 500, name)] for name in "ab"]
    for wanted in ([True, True], [True, False]):
        identities = [await identifier.identify(ROUTED["/v1/chat/completions"], {"messages": each}) for each in bodies]
        assert [each.wants_ids for each in identities] == wanted
        for each in identities:
            identifier.observe_ids(each, array("I", range(500)))
