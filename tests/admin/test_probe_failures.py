"""The doctor names the true cause when a backend cannot be used."""

import ssl

import pytest
import trustme

from milepost.admin.checkup import checkup
from milepost.config import BackendSettings, Settings
from rig.engines import ChainCache, PagedCache, SglangEngine, StrataEngine
from rig.simulated import conversation, rigged
from tests.support.scripted import Scripted, die, like_llama, replying


async def doctor(url, trial=False, **told):
    """Return all that the doctor says of one backend, but for its being fine."""
    backends = (BackendSettings(url, "A", **told),)
    settings = Settings(backends, tokenizer="estimate", probe_timeout=60, connect_timeout=60)
    checks = [check async for check in checkup(settings, trial) if check.subject == "A" and check.level != "ok"]
    return "\n".join(f"{check.message}. {check.fix}" for check in checks)


@pytest.mark.parametrize("engine", ["auto", "sglang"])
@pytest.mark.parametrize(("key", "cause"), [(None, "wants a key"), ("wrong", "refuses the key")])
async def test_a_missing_or_wrong_key_is_named_without_making_sglang_generate(engine, key, cause):
    async with SglangEngine(PagedCache(), key="right") as server:
        said = await doctor(server.url, key=key, engine=engine)
    assert said.startswith(cause)
    assert server.health_checks == 0


async def test_an_sglang_whose_key_only_its_clients_have_is_served_and_never_made_to_generate():
    async with rigged(server := SglangEngine(PagedCache(), key="right")) as rig:
        await rig.chat(conversation(50, [50], "x")[0], {"Authorization": "Bearer right"})
    assert server.health_checks == 0


async def test_a_refused_host_is_not_taken_for_a_missing_key():
    async with StrataEngine(ChainCache()) as server:
        said = await doctor(server.url, host="gpu-box")
    assert said.startswith("refuses to be called gpu-box")
    assert "key" not in said


async def test_a_refusal_that_gives_no_cause_is_not_given_one_and_is_not_quoted():
    async with Scripted() as server:
        server.routes["/v1/models"] = replying({"error": "hush is no good"}, 403)
        said = await doctor(server.url, key="hush")
    assert said.startswith("forbids")
    assert "hush" not in said


async def test_a_server_that_runs_is_not_to_be_started():
    async with Scripted() as server:
        server.routes["/health"] = die
        said = await doctor(server.url)
    assert "fails its health check" in said
    assert "Start it" not in said


async def test_a_certificate_that_is_not_trusted_is_named():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with Scripted(tls=context) as server:
        assert "ca-file" in await doctor(server.url)


async def test_a_fork_whose_trial_fails_is_named_and_its_folder_is_not_blamed():
    server = like_llama(Scripted())
    server.routes |= {
        "/props": replying({"total_slots": 1, "system_prompt": "", "model_name": "m"}),
        "/slots/0": replying({"error": "Invalid action"}, 400),
        "/lora-adapters": replying([]),
        "/completion": replying({"id_slot": 0, "completion_probabilities": [{"content": "a", "probs": []}]}),
    }
    async with server:
        said = await doctor(server.url, trial=True)
    assert all(part in said for part in ("gave no probabilities", "ik_llama.cpp"))
    assert not any(part in said for part in ("writable", "--slot-save-path", "older build"))
