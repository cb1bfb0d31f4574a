"""Detection, and several engines behind one Milepost."""

import json

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import Candidate, Lease, RoutingRequest
from milepost.dialects import Reply
from milepost.engines import ENGINES
from milepost.gateway.phases.learn import complete_reply
from rig import engines as sim
from rig.simulated import conversation, rigged
from tests.support.prompts import prompt

SIDE = {"x-claude-code-request-class": "auxiliary"}


def one_of_each(name="sim"):
    return {
        "llama.cpp": sim.LlamaEngine(sim.SlotCache(), name=name),
        "vllm": sim.VllmEngine(sim.PagedCache(), name=name),
        "sglang": sim.SglangEngine(sim.PagedCache(), name=name),
        "strata": sim.StrataEngine(sim.ChainCache(), name=name),
        "swiftlm": sim.SwiftEngine(sim.TurnCache(), name=name),
        "ollama": sim.OllamaEngine([name if ":" in name else f"{name}:latest"]),
        "mlx-lm": sim.MlxEngine(sim.TypedCache(), name=name),
        "openai": sim.PlainEngine(sim.PagedCache(), name=name),
    }


def detected(rig):
    return [backend.engine.name for backend in rig.proxy.context.fleet.backends.values()]


@pytest.mark.parametrize("name", ["sim", "sim:8b"])
async def test_every_engine_is_detected(name):
    engines = one_of_each(name)
    async with rigged(*engines.values()) as rig:
        assert detected(rig) == list(engines) == [engine.name for engine in ENGINES]


async def test_a_named_engine_overrides_detection_even_if_the_server_lacks_its_routes():
    names = [engine.name for engine in ENGINES if engine.name != "llama.cpp"]
    async with rigged(*((sim.PlainEngine(sim.PagedCache()), {"engine": name}) for name in names)) as rig:
        assert detected(rig) == names
        assert (await rig.chat(conversation(50, [50], "x")[0])).tokens == 103
    async with rigged((engine := sim.StrataEngine(sim.ChainCache()), {"engine": "openai"})) as rig:
        await rig.chat(conversation(50, [50], "x")[0], SIDE)
        assert b"strata" not in engine.last_body


@pytest.mark.parametrize("name", ["vllm", "sglang", "swiftlm", "ollama", "mlx-lm", "openai"])
async def test_an_engine_gets_no_hint_that_it_does_not_know(name):
    async with rigged(engine := one_of_each()[name]) as rig:
        for headers in (SIDE, {}):
            await rig.chat(conversation(3_000, [1_000] * 8, "x")[-1], headers)
            assert json.loads(engine.last_body).keys() == {"model", "messages"}


async def test_a_mixed_fleet_with_two_models_routes_each_to_its_own_engines_and_caches():
    big, small = one_of_each("big"), one_of_each("small:1b")
    fleet = {
        "big": [big[name] for name in ("strata", "vllm", "llama.cpp")],
        "small:1b": [small[name] for name in ("swiftlm", "mlx-lm", "sglang", "ollama")],
    }
    small["ollama"].runners.loaded["small:1b"] = ()
    chats = {(model, n): conversation(2_500, [500] * 4, n) for model in fleet for n in range(len(fleet[model]))}
    async with rigged(*fleet["big"], *fleet["small:1b"]) as rig:
        served = {key: [] for key in chats}
        for turn in range(4):
            for (model, number), turns in chats.items():
                served[model, number].append(await rig.chat(turns[turn], model=model, stream=bool(turn % 2)))
        listed = await (await rig.http.get(f"{rig.proxy.url}/v1/models")).json()
    assert [card["id"] for card in listed["data"]] == list(fleet)
    for (model, _), turns in served.items():
        (affinity_backend,) = {each.backend for each in turns}
        assert rig.engines[affinity_backend] in fleet[model]
        assert max(each.read for each in turns[1:]) <= 520
    assert sum(bool(engine.served) for engine in rig.engines.values()) >= 5, [
        len(e.served) for e in rig.engines.values()
    ]


async def test_a_route_goes_only_to_engines_that_have_it():
    engines = one_of_each("sim:8b")
    async with rigged(engines["strata"], engines["vllm"], engines["ollama"]) as rig:
        for path, expected in (("/v1/completions", "B"), ("/api/generate", "C")):
            response = await rig.http.post(rig.proxy.url + path, json={"model": "sim:8b", "prompt": "a b c"})
            assert (response.status, response.headers["x-milepost-backend"]) == (200, expected)


@pytest.mark.parametrize(("reports_reuse", "cached"), [(False, None), (True, 0)])
def test_a_zero_from_an_engine_that_does_not_count_is_no_miss(reports_reuse, cached):
    reply, lease = Reply(cached_tokens=0), Lease(1, RoutingRequest(prompt([1, 2])), Candidate(), 0.0)
    complete_reply(reply, lease, BackendState("A", NullMirror()), sent=0.0, reports_reuse=reports_reuse)
    assert reply.cached_tokens == cached
