import asyncio

import pytest

from rig.tools import chat_template
from rig.vllm_server import VllmServer


@pytest.fixture(scope="session")
def shared_vllm(tmp_path_factory):
    template = chat_template("Qwen-Qwen2.5-7B-Instruct")  # unlike the model's own, it writes tools
    flags = ("--dtype=float32", "--max-model-len=4096", "--chat-template", template)
    server = VllmServer("attention", *flags, folder=tmp_path_factory.mktemp("vllm"), cache="5M", events=True)
    asyncio.run(server.start())
    yield server
    asyncio.run(server.stop())


@pytest.fixture
async def vllm(shared_vllm):
    """One real vLLM for all the tests, with an empty cache of 5,120 tokens."""
    await shared_vllm.reset_prefix_cache()
    return shared_vllm
