"""The real mlx-lm, its simulation and Milepost's mirror of it agree."""

import random

import aiohttp
import pytest

from rig.agents import say
from rig.engines import MlxEngine, TypedCache
from rig.mlx_server import MlxServer
from tests.support.admin import admin

ENTRIES = 6
MESSAGE = 60  # tokens; any two places at which a turn could resume are a message apart


@pytest.mark.real
@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_all_three_resume_from_the_same_message_as_agents_push_each_other_out(
    kind, launch, milepost_process, tmp_path
):
    real = await launch(MlxServer(kind, "--prompt-cache-size", ENTRIES, folder=tmp_path, has_hub_cache=False))
    config = tmp_path / "milepost.toml"
    config.write_text(f'[[backend]]\nurl = "{real.url}"\nprompt-cache-size = {ENTRIES}\nmodel-kind = "{kind}"\n')
    proxy, rng, rows = await milepost_process("--config", config), random.Random(3), []
    assert (await admin(proxy, "GET", f"backends/{real.name}"))["engine"] == "mlx-lm"
    chats = [[say("system", MESSAGE, rng), say("user", MESSAGE, rng)] for _ in range(3)]

    async with MlxEngine(TypedCache(ENTRIES, trimmable=kind == "attention")) as sim, aiohttp.ClientSession() as http:
        for _ in range(12):
            chat = rng.choice(chats)
            body = {"model": "default_model", "messages": chat, "max_tokens": 1}
            await http.post(f"{sim.url}/v1/chat/completions", json=body, raise_for_status=True)
            response = await http.post(f"{proxy.url}/v1/chat/completions", json=body, raise_for_status=True)
            cached = (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
            rows.append((cached, sim.served[-1].cached_tokens, int(response.headers["x-milepost-predicted-reuse"])))
            chat += [say("assistant", 5, rng), say(rng.choice(["user", "tool", "tool"]), MESSAGE, rng)]

    assert all(abs(simulated - cached) < MESSAGE / 2 for cached, simulated, _ in rows), rows
    # One miss teaches the mirror that this client does not send the output back.
    assert sum(abs(predicted - cached) > MESSAGE / 2 for cached, _, predicted in rows) <= 1, rows
    assert max(rows)[0] > 3 * MESSAGE
