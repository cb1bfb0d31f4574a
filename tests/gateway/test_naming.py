"""Models' names: aliases, names that no backend lists, and names in forms."""

import asyncio
import io
import json

import aiohttp
import httpx
import pytest
import requests

from milepost.config.settings import read_alias
from rig.tools import find_program
from tests.support.client import client_of
from tests.support.scripted import Scripted, answer, like_llama, proxying, replying
from tests.support.wire import chat

ALIASES = tuple(map(read_alias, ("claude-*[1m]=small", "claude-*=large", "s*=large", "whisper-1=large")))
AUDIO = "/v1/audio/transcriptions"
SOUND = b'RIFF\r\nContent-Disposition: form-data; name="model"\r\n\r\nsmall\r\n'  # a decoy for whatever only searches


async def test_an_alias_reaches_its_model_under_the_real_name_and_never_hides_a_listed_one():
    async with proxying(x := Scripted("small"), y := Scripted("large"), aliases=ALIASES) as milepost:
        for name in ("claude-opus[1m]", "claude-haiku", "small"):
            await milepost.post(chat(model=name))
        assert json.loads((await milepost.get("/v1/models/claude-haiku")).body)["id"] == "large"
    assert [call.fields["model"] for call in x.calls + y.calls] == ["small", "small", "large"]
    assert b"claude" not in y.calls[0].body  # some servers read the first of two equal fields


async def test_an_engine_that_takes_any_name_gets_the_alias_as_it_was_sent():
    async with proxying(x := like_llama(Scripted()), Scripted("large"), aliases=(("gpt-*", "mock"),)) as milepost:
        await milepost.post(chat(model="gpt-5"))
    assert x.calls[0].fields["model"] == "gpt-5"


async def test_an_unlisted_name_is_served_by_the_backend_that_takes_it_whose_other_errors_are_relayed():
    x, y = Scripted("small"), Scripted("large")
    x.script = replying({"error": "could not find a model for nickname"}, 400)
    y.then(answer, replying({"error": "the prompt is too long"}, 400))
    async with proxying(x, y) as milepost:
        results = [await milepost.post(chat(model="nickname")) for _ in range(2)]
    assert [(result.status, result.backend) for result in results] == [(200, "Y"), (400, "Y")]


async def test_beside_a_real_embedding_server_an_unlisted_name_goes_by_its_route(llama, milepost_process):
    embedder = await llama("attention", "-a", "embedder", "--embeddings", "--pooling", "mean", "-c", 512)
    writer = await llama("attention", "-c", 512)
    async with client_of((await milepost_process(embedder, writer)).url) as milepost:
        written = await milepost.post(chat(model="claude-haiku", max_tokens=1), "/v1/messages")
        embedded = await milepost.post({"model": "text-embedding-3-small", "input": "a"}, "/v1/embeddings")
        others = [await milepost.post({"model": "tiny"}, path) for path in ("/tts", "/v1/systemone")]
    assert [(each.status, each.backend) for each in (written, embedded)] == [(200, writer.name), (200, embedder.name)]
    assert [each.backend for each in others] == [writer.name] * 2


async def with_aiohttp(url, model, _folder):
    form = aiohttp.FormData({"file": io.BytesIO(SOUND), "model": model})  # it gives a text part a Content-Type
    async with aiohttp.request("POST", url, data=form):
        pass


async def with_httpx(url, model, _folder):
    async with httpx.AsyncClient(trust_env=False) as http:
        await http.post(url, data={"model": model}, files={"file": SOUND})


async def with_requests(url, model, _folder):
    with requests.Session() as http:
        http.trust_env = False
        await asyncio.to_thread(http.post, url, files={"file": ("model", SOUND), "model": (None, model)})


async def with_curl(url, model, folder):
    (folder / "a.wav").write_bytes(SOUND)
    form = ["-F", f"file=@{folder / 'a.wav'}", "-F", f"model={model}"]
    await (await asyncio.create_subprocess_exec(find_program("curl"), "-s", "--noproxy", "*", *form, url)).wait()


async def with_node(url, model, _folder):
    script = "const [, url, model, sound] = process.argv, body = new FormData();"
    script += "body.append('file', new Blob([sound])); body.append('model', model); fetch(url, {method: 'POST', body})"
    await (await asyncio.create_subprocess_exec(find_program("node"), "-e", script, url, model, SOUND)).wait()


async def with_bare_names(url, model, _folder):
    """.NET quotes the boundary and not the name, and writes Content-Type first."""
    part = "--b\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name=model\r\n\r\n"
    headers = {"Content-Type": 'multipart/form-data; boundary="b"'}
    async with aiohttp.request("POST", url, data=f"{part}{model}\r\n--b--\r\n".encode(), headers=headers):
        pass


@pytest.mark.real
@pytest.mark.parametrize("send", [with_aiohttp, with_httpx, with_requests, with_curl, with_node, with_bare_names])
async def test_an_audio_form_reaches_its_models_backend_by_name_and_by_alias(send, tmp_path):
    async with proxying(x := Scripted("small"), y := Scripted("large"), aliases=ALIASES) as milepost:
        for model in ("large", "whisper-1"):
            await send(milepost.url + AUDIO, model, tmp_path)
    assert x.calls == []
    assert [b"\r\n\r\nlarge\r\n--" in call.body for call in y.calls] == [True, True]
