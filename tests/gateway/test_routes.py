"""Only what an engine lists is forwarded, and no read loads a model or shows what is private."""

import json

import pytest
from yarl import URL

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.core.errors import ProxyError
from milepost.engines.routes import public_card
from milepost.gateway.routes.classify import Route, classify
from rig.make_models import model_path
from rig.servers import Server
from rig.tools import llama_server
from tests.support.client import client_of
from tests.support.scripted import Scripted, hang, like_llama, proxying, replying, sending
from tests.support.wire import chat

PROPS = {
    "total_slots": 1,
    "chat_template": "T",
    "model_path": "/home/secret/m.gguf",
    "connect_code": "secret",
    "added_next_year": "secret",
    "default_generation_settings": {"n_ctx": 8, "params": {}, "prompt": "secret"},
    "ui_settings": {"theme": "dark", "apiKey": "secret", "mcpServers": "secret"},
}


def outcome(method, path, passes=()):
    try:
        return classify(method, path, passes)
    except ProxyError as error:
        return error.status


def llama_showing(props, **told):
    backend = like_llama(Scripted(**told))
    backend.routes["/props"] = replying(props)
    return backend


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "DELETE", "OPTIONS"])
def test_a_route_that_no_engine_lists_is_refused(method):
    paths = ["/slots", "/SLOTS", "/%73lots", "/lora-adapters", "/tools", "/cors-proxy", "/models/load"]
    paths += ["/set_trace_level", "/slow_down", "/running"]
    paths += ["/weights_checker", "/server_info", "/v1/status", "/api/pull", "/invented", "/v1/files/a.js", "/a.json"]
    assert {path: outcome(method, path) for path in paths} == dict.fromkeys(paths, 403)


@pytest.mark.parametrize(
    "path",
    [
        "/%u0073lots",
        "/open/%u002e%u002e/slots",
        "/open/%252e%252e/slots",
        "/open/%ff",
        "/open/a%00",
        "/open/a%3Fb",
        "/open%2Fa",
        "/v1/responses/%u002e%u002e%u002fslots",
        "/v1%2Fresponses/a",
    ],
)
def test_a_path_that_engines_may_decode_differently_is_refused_even_under_pass(path):
    assert outcome("GET", path, ["/open"]) == 403


def test_a_path_that_every_engine_decodes_alike_is_matched_as_decoded():
    assert outcome("POST", "/v1/%63hat/completions/") == Route.ROUTED
    assert outcome("GET", "/v1/models/org%2Fname%2550") == Route.MODELS
    assert outcome("GET", "/open/org%2Fa%20b", ["/open"]) == Route.STABLE
    assert outcome("GET", "/open/%2e%2e%2fslots", ["/open"]) == 400


async def test_a_percent_escape_in_a_path_is_judged_as_it_was_sent():
    async with proxying(x := Scripted(), passes=("/open",)) as milepost:
        for path in ("/%u0073lots", "/open/%u002e%u002e/slots", "/v1%2Fresponses/a"):
            async with milepost.http.get(URL(milepost.url + path, encoded=True)) as response:
                assert response.status == 403, path
    assert not x.calls


async def test_a_route_goes_only_to_an_engine_that_lists_it_unless_it_is_passed():
    async with proxying(x := Scripted(engine="mlx-lm")) as milepost:
        refused = [await milepost.get("/props"), await milepost.get("/a.js"), await milepost.post({}, "/tokenize")]
        assert ([result.status for result in refused], x.calls) == ([403] * 3, [])
    async with proxying(Scripted(engine="mlx-lm"), passes=("/props", "/tokenize")) as milepost:
        assert (await milepost.get("/props")).status == (await milepost.post({}, "/tokenize")).status == 200
    async with proxying(Scripted(engine="mlx-lm"), llama_showing(PROPS)) as milepost:
        served = [await milepost.get("/props"), await milepost.get("/a/b.js"), await milepost.post({}, "/rerank")]
        assert {result.backend for result in served} == {"Y"}


async def test_a_server_of_unknown_kind_gets_no_read_that_could_name_a_model():
    async with proxying(x := Scripted()) as milepost:
        for path in ("/props?model=big", "/upstream/big/index.html", "/models/sse"):
            assert (await milepost.get(path)).status == 403, path
        assert (await milepost.post(b"model=big", "/ui/assets/a.js?model=big", "GET")).status == 200
    assert [(call.request.path_qs, call.body) for call in x.calls] == [("/ui/assets/a.js", b"")]


async def test_props_shows_what_a_web_ui_needs_and_nothing_private():
    async with proxying(x := llama_showing(PROPS)) as milepost:
        shown = await milepost.get("/props", headers={"Range": "bytes=9-", "Accept-Encoding": "gzip", "x-mine": "1"})
        sent = next(call.request.headers for call in x.probes if "x-mine" in call.request.headers)
        assert (sent.get("Range"), sent["Accept-Encoding"]) == (None, "identity")
        x.routes["/props"] = replying(b'"connect_code": "secret"}')
        withheld = await milepost.get("/props")
    assert json.loads(shown.body) == {
        "total_slots": 1,
        "chat_template": "T",
        "model_path": "m.gguf",
        "default_generation_settings": {"n_ctx": 8, "params": {}},
        "ui_settings": {"theme": "dark"},
    }
    assert (withheld.status, b"secret" in withheld.body) == (502, False)


async def test_pass_opens_the_whole_of_props():
    async with proxying(llama_showing(PROPS), passes=("/props",)) as milepost:
        assert json.loads((await milepost.get("/props")).body) == PROPS


async def test_only_a_listed_page_loads_without_the_key_and_it_names_no_backend():
    async with proxying(x := Scripted(), api_key="door", passes=("/upstream",)) as milepost:
        page = await milepost.get("/_app/immutable/a.js")
        for path in ("/props", "/upstream/big/a.js"):
            assert (await milepost.get(path)).status == 401, path
    assert (page.status, "x-milepost-backend" in page.headers, len(x.calls)) == (200, False, 1)


async def test_a_read_passes_over_a_busy_backend_and_streams_as_it_arrives():
    async with proxying(x := llama_showing(PROPS), y := llama_showing(PROPS)) as milepost:
        x.then(replying({}, 503))
        y.then(sending(b"data: 1\n\n", hang))
        async with milepost.open(None, "/models/sse", "GET") as response:
            assert await response.content.readline() == b"data: 1\n"


@pytest.mark.real
async def test_no_read_loads_a_model_on_a_real_router_or_shows_its_command_line(launch, tmp_path):
    (models := tmp_path / "secret").mkdir()
    for name in "ab":
        (models / f"{name}.gguf").symlink_to(model_path("attention").absolute())
    program, env = llama_server()
    command = [program, "--models-dir", models, "--models-max", 1, "-t", 1, "-c", 512]
    router = await launch(Server(command, tmp_path, label="router", env={**env, "LLAMA_CACHE": str(tmp_path / "c")}))
    settings = Settings((BackendSettings(router.url, "R"),), port=0, tokenizer="estimate", drain_timeout=0)
    async with serving(settings) as proxy, client_of(proxy.url) as milepost, client_of(router.url) as direct:
        await proxy.ready()
        own_page = {"Origin": proxy.url}
        assert (await milepost.post({**chat(), "model": "a", "max_tokens": 1}, headers=own_page)).status == 200
        for query in ("model=b", "model=b&autoload=true", "autoload=1&%6dodel=b", "%u006dodel=b", "model=&model=b"):
            async with milepost.http.get(URL(f"{proxy.url}/props?{query}", encoded=True)) as response:
                assert "total_slots" not in await response.json(), query
        shown = [await milepost.get(path) for path in ("/props?model=a", "/props", "/models", "/v1/models/b")]
        cards = json.loads((await direct.get("/v1/models")).body)["data"]
    assert {card["id"]: card["status"]["value"] for card in cards} == {"a": "loaded", "b": "unloaded"}
    assert "secret" in str(cards)
    assert [(result.status, b"secret" in result.body) for result in shown] == [(200, False)] * 4
    assert "chat_template" in json.loads(shown[0].body)
    assert json.loads(shown[3].body)["status"] == {"value": "unloaded", "args": ["--ctx-size", "512"]}


def test_a_card_keeps_the_flags_that_say_what_its_model_takes_and_none_with_a_path_or_a_key():
    arguments = "/bin/llama-server --api-key 1234 --ctx-size 4096 --embeddings --model /m.gguf --parallel /x --port 1"
    card = public_card({"id": "a", "status": {"value": "unloaded", "args": arguments.split(), "preset": "secret"}})
    assert card["status"] == {"value": "unloaded", "args": ["--ctx-size", "4096", "--embeddings"]}


async def test_the_list_of_models_says_which_take_images_if_the_engines_do():
    x = llama_showing(PROPS)
    described = [{"name": "mock", "capabilities": ["completion", "multimodal"]}]
    x.routes["/v1/models"] = replying({"data": [{"id": "mock", "owned_by": "llamacpp"}], "models": described})
    async with proxying(x, Scripted("other")) as milepost:
        assert json.loads((await milepost.get("/v1/models")).body)["models"] == described


async def test_with_no_ollama_behind_it_milepost_does_not_pass_for_one():
    async with proxying(Scripted()) as milepost:
        assert [(await milepost.get(f"/api/{name}")).status for name in ("tags", "ps", "version")] == [404] * 3
        assert "models" not in json.loads((await milepost.get("/v1/models")).body)
