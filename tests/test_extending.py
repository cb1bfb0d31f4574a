"""A new engine or retention policy takes one file of its own and one line in a table."""

import json

import pytest

from milepost.app import store_limits
from milepost.cli.serve import parse
from milepost.core.entry import Entry
from milepost.core.retention import POLICIES
from milepost.engines import ENGINES
from milepost.store.thinning import kept_checkpoints
from tests.engines.toy import Toy
from tests.support.prompts import prompt, text
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat, prose


@pytest.fixture
def toy_engine():
    ENGINES.insert(0, Toy)
    yield
    ENGINES.remove(Toy)


@pytest.mark.usefixtures("toy_engine")
async def test_a_toy_engine_is_mirrored_gets_its_own_request_field_and_gives_its_own_advice():
    async with proxying(server := Scripted(engine="toy", toy_entries=2)) as milepost:
        results = [await milepost.post(chat(prose("toy", 400), **more)) for more in ({}, {}, {"toy_quiet": True})]
        findings = json.loads((await milepost.get("/admin/stats")).body)["findings"]
    predicted = results[1].predicted
    assert predicted > 0
    assert [json.loads(call.body).get("toy_resume_at") for call in server.calls] == [0, predicted, None]
    assert [finding["fix"] for finding in findings] == ["Start it with --toy-entries 4."]


@pytest.mark.usefixtures("toy_engine")
def test_a_toy_engines_name_and_setting_are_keys_of_the_config_file(tmp_path):
    (path := tmp_path / "m.toml").write_text('[[backend]]\nurl = "x:1"\nengine = "toy"\ntoy-entries = 3')
    (backend,) = parse(["--config", str(path)])[0].backends
    assert (backend.engine, Toy(backend, None).options.toy_entries) == ("toy", 3)


def deepest_leaves(chain, candidates, retention):
    return max(candidates)


def test_a_toy_retention_policy_is_a_flags_value_and_thins_files(monkeypatch):
    monkeypatch.setitem(POLICIES, "shallow", deepest_leaves)
    settings, _ = parse(["--backend", "x:1", "--prompt-cache-policy", "shallow", "--prompt-cache", "5"])
    entry = Entry(prompt(text("a", 9_500), system_end=1_000), 0.0)
    kept = kept_checkpoints(range(1_000, 10_000, 1_000), entry, store_limits(settings), context=None)
    assert kept == [1_000, 2_000, 3_000, 8_000, 9_000]  # the last two always stay
