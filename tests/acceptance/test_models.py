"""The made-up models, adapters and projector do on a real llama-server what other tests rely on."""

import aiohttp
import pytest

from rig.make_models import ARCHITECTURES, adapter_path, projector_path
from rig.models.projector import IMAGE_TOKENS
from rig.pictures import png_data_url

PROMPT = list(range(1000, 1040))


async def post(server, path, **body):
    async with aiohttp.ClientSession(raise_for_status=True) as http, http.post(server.url + path, json=body) as reply:
        return await reply.json()


async def save(server):
    """Return the file that slot 0 saves as."""
    await post(server, "/slots/0?action=save", filename="slot")
    return (server.folder / "slot").read_bytes()


@pytest.mark.parametrize("kind", ARCHITECTURES)
async def test_the_adapter_changes_the_answer_and_the_cached_state(llama, tmp_path, kind):
    server = await llama(kind, "-np", "1", "--lora", adapter_path(kind), "--slot-save-path", tmp_path)

    async def outcome(scale):
        request = {"prompt": PROMPT, "cache_prompt": False, "temperature": 0, "lora": [{"id": 0, "scale": scale}]}
        answer = (await post(server, "/completion", n_predict=4, **request))["content"]
        await post(server, "/completion", n_predict=0, **request)
        return answer, await save(server)

    plain, adapted, plain_again = [await outcome(scale) for scale in (0, 1, 0)]
    assert plain == plain_again
    assert adapted[0] != plain[0]
    assert adapted[1] != plain[1]


@pytest.mark.parametrize("kind", ARCHITECTURES)
async def test_with_the_projector_the_answer_depends_on_the_image(llama, kind):
    server = await llama(kind, "--mmproj", projector_path())

    async def send(*seeds):
        images = [{"type": "image_url", "image_url": {"url": png_data_url(seed)}} for seed in seeds]
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": "What is this?"}]}]
        reply = await post(
            server, "/v1/chat/completions", messages=messages, max_tokens=8, temperature=0, cache_prompt=False
        )
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

    first, other, again, no_image = await send(1), await send(2), await send(1), await send()
    assert first == again
    assert first[0] != other[0]
    assert first[1] >= no_image[1] + IMAGE_TOKENS


async def test_the_scale_models_recurrent_state_is_as_large_as_about_300_tokens(llama, tmp_path):
    """That is an eighth of the 2,400 tokens that a 27B hybrid's state is worth."""
    server = await llama("hybrid-scale", "-np", "1", "--ctx-checkpoints", "0", "--slot-save-path", tmp_path)
    sizes = []
    for length in (100, 200):
        await post(server, "/completion", prompt=[1000] * length, n_predict=0)
        sizes.append(len(await save(server)))
    token_bytes = (sizes[1] - sizes[0]) / 100
    state_bytes = sizes[0] - 100 * token_bytes
    assert 250 < state_bytes / token_bytes < 350
