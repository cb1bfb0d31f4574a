"""Milepost says what an engine does not give it, and believes what a newer one does."""

import sys

import pytest

from milepost.admin.checkup import checkup
from milepost.config import BackendSettings, Settings
from milepost.engines import paged
from rig.engines import MlxEngine, OllamaEngine, PagedCache, SglangEngine, TypedCache, VllmEngine
from rig.engines.publisher import Publisher
from rig.hf_models import hf_model_path
from rig.simulated import conversation, rigged
from tests.support.admin import admin, findings, latest
from tests.support.client import until

TURNS = conversation(500, [300] * 3, "agent")


async def said(rig):
    """Gives the backend's abilities, and what the doctor says of it."""
    doctor = [check.message async for check in checkup(rig.proxy.context.settings, trial=False)]
    return (await admin(rig.proxy, "GET", "backends/A"))["abilities"], "\n".join(doctor)


@pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])
@pytest.mark.parametrize("reports", [True, False])
async def test_an_engine_that_reports_no_reuse_is_said_not_to(kind, reports):
    engine = kind(PagedCache())
    engine.reports_cached = reports
    async with rigged(engine) as rig:
        for messages in TURNS[:2]:
            await rig.chat(messages)
        abilities, doctor = await said(rig)
    assert ("reports_reuse" in abilities, "does not report reuse" not in doctor) == (reports, reports)


async def test_a_publisher_is_an_ability_only_while_it_listens(monkeypatch):
    async with rigged(engine := VllmEngine(PagedCache(), publisher=Publisher())) as rig:
        followed = rig.proxy.context.fleet.backends["A"].engine
        await until(lambda: followed.follows_events)
        abilities, doctor = await said(rig)
        assert ("kv_events" in abilities, "not followed" in doctor) == (True, False)

        monkeypatch.setattr(paged, "PUBLISHER_TIMEOUT", 0.1)
        await engine.publisher.__aexit__()
        engine.publisher.muted = True
        await until(lambda: not followed.follows_events)
        abilities, doctor = await said(rig)
    assert "kv_events" not in abilities
    assert f"nothing listens on port {engine.publisher.port}" in doctor


async def advice_on_events(engine, tokenizer="auto", **options):
    settings = Settings((BackendSettings(engine.url, "A", options=options),), tokenizer=tokenizer)
    return [check async for check in checkup(settings, trial=False) if "events" in f"{check.message} {check.fix}"]


@pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])
async def test_an_engine_without_events_is_not_told_to_publish_them(kind):
    async with rigged(engine := kind(PagedCache())) as rig:
        assert await advice_on_events(engine) == []
        assert await findings(rig.proxy) == {}


async def test_doctor_says_when_events_are_worth_having_only_to_those_who_pay_for_them_in_vain(monkeypatch):
    monkeypatch.setattr(paged, "PUBLISHER_TIMEOUT", 60)
    async with VllmEngine(PagedCache(), publisher=Publisher()) as engine:
        (check,) = await advice_on_events(engine)
        assert "kv-events = false" in check.fix
        assert await advice_on_events(engine, kv_events=False) == []
        assert await advice_on_events(engine, f"hf:{hf_model_path('attention')}") == []


@pytest.mark.parametrize(("kind", "safeguard"), [(VllmEngine, "VLLM_HOST_IP=127.0.0.1"), (SglangEngine, "firewall")])
async def test_doctors_advice_on_a_silent_publisher_publishes_no_prompts(kind, safeguard, monkeypatch):
    monkeypatch.setattr(paged, "PUBLISHER_TIMEOUT", 0.1)
    async with kind(PagedCache(), publisher=Publisher()) as engine:
        await engine.publisher.__aexit__()
        (check,) = await advice_on_events(engine, "estimate")
    assert safeguard in check.fix
    assert "tcp://*:5557" not in check.fix


async def test_events_without_pyzmq_are_no_ability(monkeypatch):
    monkeypatch.setitem(sys.modules, "milepost.engines.kv_events.subscriber", None)
    async with rigged(VllmEngine(PagedCache(), publisher=Publisher())) as rig:
        abilities, doctor = await said(rig)
    assert "kv_events" not in abilities
    assert "pyzmq is absent" in doctor


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions"])
async def test_a_newer_ollamas_count_of_reuse_is_believed(path):
    async with rigged(OllamaEngine(newer=True)) as rig:
        served = [await rig.chat(messages, path=path) for messages in TURNS]
        record = await latest(rig.proxy)
    assert not record["inferred"]
    assert record["actual_reuse"] == round(served[-1].reused * record["prompt_tokens"] / served[-1].tokens)


async def test_sglangs_tokenizer_workers_are_not_taken_for_restarts_and_a_restart_still_is():
    async with rigged(engine := SglangEngine(PagedCache(), flags={"tokenizer_worker_num": 3})) as rig:
        await rig.chat(TURNS[0])
        await rig.probe()
        assert (await rig.chat(TURNS[1])).predicted > 0
        engine.starts += 1
        await rig.probe()
        assert (await rig.chat(TURNS[2])).predicted == 0


async def test_mlx_lm_is_detected_without_a_hugging_face_cache_folder():
    async with rigged(MlxEngine(TypedCache(), downloaded=None)) as rig:
        assert rig.proxy.context.fleet.backends["A"].engine.name == "mlx-lm"
        assert (await rig.chat(TURNS[0], model="default_model")).backend == "A"


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("models", [("org/a", "org/b"), ("org/b", "org/a")])
async def test_two_mlx_lm_servers_each_keep_to_one_model(models, told):
    engines = [MlxEngine(TypedCache(), name=name, downloaded=models) for name in models]
    async with rigged(*((each, {"models": (each.name,)} if told else {}) for each in engines)) as rig:
        for number, name in enumerate("aabababbaaabbbab"):
            await rig.chat(conversation(100, [100], number)[0], model=f"org/{name}")
    assert max(each.swaps for each in engines) <= (0 if told else 1)  # it does not say which it started with
