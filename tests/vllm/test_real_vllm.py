import random

from openai import AsyncOpenAI

from rig.agents import say

TOOLS = [{"type": "function", "function": {"name": "list_files", "parameters": {"type": "object", "properties": {}}}}]


async def test_vllm_reports_a_repeated_chat_as_cached_until_its_cache_is_reset(vllm, milepost_process):
    proxy = await milepost_process(vllm)
    chat = {"model": "tiny", "messages": [say("user", 600, random.Random(1))], "tools": TOOLS, "max_tokens": 4}

    async with AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as client:
        first = (await client.chat.completions.create(**chat)).usage
        before = await vllm.tokens_read()
        second = (await client.chat.completions.create(**chat)).usage
        prefilled = await vllm.tokens_read() - before
        await vllm.reset_prefix_cache()
        third = (await client.chat.completions.create(**chat)).usage

    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens > second.prompt_tokens / 2
    assert prefilled == second.prompt_tokens - second.prompt_tokens_details.cached_tokens
    assert third.prompt_tokens_details.cached_tokens == 0
