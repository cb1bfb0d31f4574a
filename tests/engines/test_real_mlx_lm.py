import random

import pytest
from openai import AsyncOpenAI

from rig.agents import say
from rig.mlx_server import MlxServer


@pytest.mark.real
@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_mlx_lm_reports_the_first_turn_as_cached_in_the_second(kind, launch, milepost_process, tmp_path):
    proxy = await milepost_process(await launch(MlxServer(kind, folder=tmp_path)))
    rng = random.Random(1)
    messages = [say("user", 200, rng)]

    async with AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as client:
        first = await client.chat.completions.create(model="default_model", messages=messages, max_tokens=4)
        messages += [{"role": "assistant", "content": first.choices[0].message.content}, say("user", 20, rng)]
        second = await client.chat.completions.create(model="default_model", messages=messages, max_tokens=4)

    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens > 200
