import random

import pytest

from rig.engines import MlxEngine, TypedCache
from rig.simulated import ANSWER, rigged, say


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_predictions_follow_the_engine_as_conversations_push_each_other_out(kind):
    rng, served = random.Random(4), []
    chats = [[say("system", 1_000, number % 2)] for number in range(7)]
    engine = MlxEngine(TypedCache(5, trimmable=kind == "attention"))
    async with rigged((engine, {"prompt_cache_size": 5, "model_kind": kind})) as rig:
        for step in range(80):
            chat = rng.choice(chats)
            chat.append(say("user", 400, step))
            served.append(await rig.chat(chat, stream=bool(step % 2), stream_options={"include_usage": True}))
            chat.append(ANSWER)
    assert {each.read < 500 for each in served[20:]} == {True, False}
    assert [each for each in served if each.error > 0.03] == []
