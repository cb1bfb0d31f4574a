"""Claude Code, Codex and OpenCode, recorded as they work and replayed on a real llama-server."""

import asyncio
from collections import defaultdict
from dataclasses import replace

import pytest

from rig.clients import install
from rig.clients.backend import OffScript
from rig.clients.programs import CLIENTS
from rig.clients.record import record
from rig.clients.recording import load, save
from rig.clients.replay import ARMS, ratios, replay
from rig.clients.script import Read, Step, short_sessions
from rig.tools import Unavailable

SESSION_HEADERS = {"claude-code": "X-Claude-Code-Session-Id", "codex": "session-id", "opencode": "x-session-id"}
TESTED_ARMS = ("sps0", "milepost", "run")  # -sps 0 is the better direct connection, and by far the quicker
NO_FLAGS_TARGET = 1.05
RUN_TARGETS = {"claude-code": 0.95, "codex": 0.9, "opencode": 0.9}


@pytest.fixture(scope="module", params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture(scope="module")
def recording(client, tmp_path_factory):
    """The client's short sessions, as they come back from a file."""
    path = tmp_path_factory.mktemp(client) / "recording.jsonl"
    save(asyncio.run(record(CLIENTS[client], short_sessions())), path)
    return load(path)


@pytest.mark.real
def test_a_recording_has_two_sessions_that_take_turns_with_tool_loops_and_a_subagent(client, recording):
    assert [request.session for request in recording[:12]] == ["shop", "railway"] * 6
    agents = defaultdict(list)
    for request in recording:
        assert CLIENTS[client].package.version in request.headers["User-Agent"]
        if request.kind != "side":
            agents[request.session, request.kind].append(request)
    assert set(agents) == {("shop", "main"), ("shop", "subagent"), ("railway", "main")}

    for requests in agents.values():
        lengths = [len(request.body.get("messages") or request.body["input"]) for request in requests]
        assert len(lengths) >= 3
        assert lengths == sorted(set(lengths))

    shop, railway = agents["shop", "main"], agents["railway", "main"]
    assert "class Order:" in str(shop[-1].body)
    assert "FAILED (failures=1)" in str(railway[-1].body)
    assert "class Invoice:" in str(agents["shop", "subagent"][-1].body)
    assert "class Invoice:" not in str(shop[-1].body)
    ids = {(request.session, request.headers[SESSION_HEADERS[client]]) for request in shop + railway}
    assert len(ids) == len(set(dict(ids).values())) == 2


@pytest.mark.real
async def test_real_clients_prefill_no_more_through_milepost_than_directly_and_less_under_run(
    client, recording, tmp_path
):
    async def tokens_read(arm):
        (tmp_path / arm).mkdir()
        return sum(served.read for served in await replay(recording, ARMS[arm], tmp_path / arm))

    async with asyncio.TaskGroup() as group:
        runs = {arm: group.create_task(tokens_read(arm)) for arm in TESTED_ARMS}
    read = {arm: run.result() for arm, run in runs.items()}

    assert ratios(read)["milepost"] <= NO_FLAGS_TARGET, read
    assert ratios(read)["run"] <= RUN_TARGETS[client], read


def test_milepost_is_compared_with_the_better_direct_connection():
    assert ratios({"direct": 400, "sps0": 200, "milepost": 300, "store": 100}) == {"milepost": 1.5, "store": 0.5}
    assert ratios({"direct": 200, "sps0": 400, "store": 100}) == {"store": 0.5}
    assert ratios({"store": 100}) == {}


@pytest.mark.real
async def test_a_session_whose_tool_fails_is_not_recorded():
    session = short_sessions()[0]
    turn = replace(session.turns[0], steps=(Step("I will read it.", Read("missing.py"), "class Order:"),))
    with pytest.raises(OffScript, match="No such file"):
        await record(CLIENTS["codex"], [replace(session, turns=(turn,))])


@pytest.mark.real
def test_without_npm_a_client_is_unavailable(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install, "CACHE", tmp_path)
    with pytest.raises(Unavailable, match="npm"):
        CLIENTS["codex"].package.install()
