"""Where messages start in the prompts of real templates."""

import re
from itertools import pairwise

import aiohttp
import pytest

from rig.servers import LlamaServer
from rig.tool_loops import Loop
from rig.tools import chat_template
from tests.prompts.test_real_engine import Routes
from tests.support.conversations import CHAT, COMPLETIONS

LOOP = Loop.made_up(3, "seed", system=100, result=100)
END_OF_TEXT = [[2, 100]]  # some of the engine's parsers refuse random words


def with_a_second_question():
    body = LOOP.body("chat", 2)
    body["messages"] += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Now the next."}]
    return body


@pytest.mark.real
@pytest.mark.parametrize(
    ("template", "count"),
    [
        ("Qwen3.5-4B", 2),  # writes results as a user's turn, and the engine tells them apart
        ("Qwen-Qwen3-0.6B", 4),  # does the same, and the engine does not
        ("google-gemma-4-31B-it", 2),
        ("NVIDIA-Nemotron-Nano-v2", 4),
        ("LFM2.5-8B-A1B", 0),
    ],
)
async def test_user_starts_are_where_the_engine_takes_checkpoints(load, tmp_path, template, count):
    flags = ("-np", 1, "-lv", 4, "--checkpoint-min-step", 0, "--chat-template-file", chat_template(template))
    body = with_a_second_question() | {"max_tokens": 1, "logit_bias": END_OF_TEXT}
    async with LlamaServer("hybrid", *flags, folder=tmp_path) as server, aiohttp.ClientSession(server.url) as http:
        engine = Routes(http, await (await http.get("/props")).json())
        identity = await (await load("engine", engine)).identify(CHAT, body)
        tokens = (await engine.ask("/v1/chat/completions", body))["usage"]["prompt_tokens"]
    taken = [int(at) for at in re.findall(r"created context checkpoint.*?n_tokens = (\d+)", server.log())]
    assert (identity.prompt.tokens, taken[-1]) == (tokens, tokens - 4)
    assert identity.user_starts == [at for at in taken if tokens - at not in (4, 516)]
    assert len(identity.user_starts) == count


@pytest.mark.real
@pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])
@pytest.mark.parametrize(
    "template", ["google-gemma-4-31B-it", "openai-gpt-oss-120b", "Qwen3.5-4B", "meta-llama-Llama-3.3-70B-Instruct"]
)
async def test_a_tool_loop_keeps_its_system_end_and_its_last_message_ends_near_each_prompts_end(
    load, with_template, template, special
):
    identifier = await load(with_template(template, special))
    turns = [(await identifier.identify(CHAT, LOOP.body("chat", done))).prompt for done in range(4)]
    first, slack = turns[0], 40 if special else 90  # `last_message_end` is the end of a whole block
    assert 100 < first.system_end < first.tokens - 100
    for before, after in pairwise(turns):
        assert before.tokens - slack < before.last_message_end <= after.common(before)
        assert (after.system_end, after.first_turn_end) == (first.system_end, turns[1].first_turn_end)
        assert first.last_message_end <= after.first_turn_end < first.tokens
        assert {after.system_end, after.first_turn_end} <= set(after.boundaries)
    if special:
        assert len({turn.chain for turn in turns}) == 1
        asked = await identifier.identify(CHAT, with_a_second_question())
        assert asked.user_starts == [first.system_end, asked.prompt.boundaries[-2]]


@pytest.mark.parametrize("mode", ["estimate", "hf"])
async def test_a_raw_prompt_has_no_user_starts(load, mode):
    identity = await (await load(mode)).identify(COMPLETIONS, {"prompt": "Rules<|im_start|>user\nHi"})
    assert not identity.user_starts
