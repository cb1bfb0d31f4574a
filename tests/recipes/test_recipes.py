"""The recipes of docs/clients.md, with the real clients before a real llama-server. `make recipes` runs these."""

import asyncio

import pytest

from rig.clients.recipes import AGENTS, Workplace, recipe_server, take_prompts

pytestmark = pytest.mark.timeout(900)  # the first run installs the client
# It is long enough to push the last reply out of the sampler's sight, which would else cut the next one short.
QUESTION = "Which module lists the orders? Please keep your answer short, use plain words, and do not change any file."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = asyncio.run(recipe_server(tmp_path_factory.mktemp("recipes")).start())
    yield server
    asyncio.run(server.press_ctrl_c())


@pytest.mark.parametrize("name", AGENTS)
async def test_a_client_that_is_set_up_by_its_recipe_gets_the_engines_answer(server, name):
    take_prompts(server)
    await Workplace(AGENTS[name], server).take_turn(QUESTION)
    assert any(QUESTION in prompt for prompt in take_prompts(server))
