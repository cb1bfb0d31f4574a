"""Each Compose file, brought up and down as docs/deployment.md says."""

import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from rig.dialogues import dialogue, extended
from rig.kubernetes import eventually
from rig.one_server import ONE_SLOT
from rig.paced import Pace
from rig.servers import LOOPBACK
from tests.compose.user import ADMIN_KEY, API_KEY, CHAT, USER_KEY, admin, call, chat, is_ready, until_logged, up

pytestmark = pytest.mark.timeout(1200)

CONVERSATION = dialogue(1000, 6000, 3)
SECOND_TURN = extended(CONVERSATION, 100)
THIRD_TURN = extended(SECOND_TURN, 100, seed=3)
WARM = 0.95  # shares of a prompt
COLD = 0.01
WEIGHTS_KNOWN = "weights are on record"
# A reply then takes at least 45 s, which is more than Compose and Milepost would allow it by default.
SLOW = Pace(step_ms=100)
SLOW_TOKENS = 450


def check_access(project):
    """Check that only Milepost is published, on loopback, that it wants its keys, and that it is healthy."""
    listed = [json.loads(line) for line in project.compose("ps", "--format=json").splitlines()]
    ports = [(entry["Service"], port) for entry in listed for port in entry["Publishers"] or ()]
    assert [(service, port["URL"]) for service, port in ports if port["PublishedPort"]] == [("milepost", LOOPBACK)]

    assert [call("/admin/stats", key=key).status for key in (None, API_KEY, ADMIN_KEY)] == [401, 401, 200]
    (container,) = project.inspect("milepost")
    project.podman.must("podman", "healthcheck", "run", container["Id"])  # its own timer would need systemd
    assert project.run_in("milepost", "id", "-u") == "10001\n"


def check_clients_need_their_key():
    assert [call(CHAT, {"messages": CONVERSATION}, key).status for key in (None, "wrong")] == [401, 401]
    assert [call("/v1/models", key=key).status for key in (None, API_KEY, USER_KEY)] == [401, 200, 200]


def check_a_stop_lets_a_reply_finish(project):
    body = {"messages": CONVERSATION[-1:], "max_tokens": SLOW_TOKENS, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as threads, call(CHAT, body, API_KEY) as response:
        assert response.readline().startswith(b"data: ")
        stopping = threads.submit(project.compose, "stop")
        *_, last, done = response.read().decode().strip().split("\n\n")
    stopping.result()
    assert done == "data: [DONE]"
    assert json.loads(last.removeprefix("data: "))["timings"]["predicted_n"] == SLOW_TOKENS
    assert project.inspect("milepost")[0]["State"]["ExitCode"] == 0
    assert '"level":"error"' not in project.compose("logs", "milepost")


def with_own_server(project, engine, **variables):
    made = project("compose.yaml", MILEPOST_BACKEND=f"http://host.docker.internal:{engine.port}", **variables)
    made.podman.open_to_containers(engine.port)
    return made


def test_on_the_gpu_file_a_conversation_moves_through_ram_and_outlasts_down_but_not_its_volumes(project):
    gpu = project("compose.gpu.yaml")
    up(gpu)
    check_access(gpu)
    check_clients_need_their_key()
    until_logged(gpu, "shares saved conversations")
    first, cached = chat(CONVERSATION)
    assert cached < COLD

    admin(f"backends/{first}/drain", {})
    eventually(lambda: admin(f"backends/{first}")["state"] == "drained")
    for service in ("milepost", "llama-0", "llama-1"):
        assert gpu.run_in(service, "stat", "--file-system", "--format=%T", "/slots") == "tmpfs\n"
        assert gpu.run_in(service, "find", "/slots", "-type", "f", "-name", "staged-*", "-size", "+1000k")
    second, cached = chat(SECOND_TURN)
    assert {first, second} == {"llama-0:8080", "llama-1:8080"}
    assert cached > WARM
    admin(f"backends/{first}/resume", {})

    gpu.compose("down")
    up(gpu)
    assert gpu.run_in("milepost", "find", "/checkpoints/milepost-tiers/pieces", "-type", "f")
    assert admin("chains")["items"][0]["id"][:4] in gpu.run_in("milepost", "milepost", "cache", "list")
    until_logged(gpu, WEIGHTS_KNOWN, times=2)
    assert chat(THIRD_TURN)[1] > WARM

    gpu.compose("down", "--volumes")
    up(gpu)
    until_logged(gpu, WEIGHTS_KNOWN, times=2)
    assert chat(THIRD_TURN)[1] < COLD


async def test_before_your_own_server_a_conversation_outlasts_down_but_not_its_volume(project, llama, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    own = with_own_server(project, engine, MILEPOST_STEER="store")

    async def come_back(*flags):
        own.compose("down", *flags)
        async with aiohttp.ClientSession(engine.url, raise_for_status=True) as http:
            await http.post("/slots/0?action=erase")  # so that only the store can have the conversation
        up(own)
        until_logged(own, "backend saves checkpoints")

    up(own)
    check_access(own)
    check_clients_need_their_key()
    eventually(lambda: admin("stats")["state"] == "shared")  # so it has found Redis by its name
    until_logged(own, WEIGHTS_KNOWN)
    assert chat(CONVERSATION)[1] < COLD
    await come_back()
    assert chat(SECOND_TURN)[1] > WARM
    await come_back("--volumes")
    assert chat(SECOND_TURN)[1] < COLD


async def test_a_stop_lets_a_reply_of_your_own_server_finish(project, llama):
    own = with_own_server(project, await llama("hybrid", pace=SLOW))
    up(own)
    check_a_stop_lets_a_reply_finish(own)


@pytest.mark.parametrize(
    ("file", "engines"), [("compose.gpu.yaml", ["llama-0", "llama-1"]), ("compose.vllm.yaml", ["vllm"])]
)
def test_a_stop_keeps_the_engines_until_a_reply_has_finished(project, file, engines, tmp_path):
    variables = SLOW.environment()
    paced = {"environment": variables, "volumes": ["{LD_PRELOAD}:{LD_PRELOAD}:ro".format_map(variables)]}
    (tmp_path / "paced.yaml").write_text(json.dumps({"services": dict.fromkeys(engines, paced)}))
    made = project(file)
    made.compose("--file", tmp_path / "paced.yaml", "up", "--detach")
    eventually(is_ready)
    check_a_stop_lets_a_reply_finish(made)


def test_the_vllm_file_finds_its_engines_by_name_as_they_are_scaled_each_on_its_own_gpu(project):
    def models():
        return sorted(model for backend in admin("backends")["items"] for model in backend["models"])

    vllm = project("compose.vllm.yaml")
    up(vllm)
    check_access(vllm)
    check_clients_need_their_key()
    assert chat(CONVERSATION[-1:])[0].startswith("vllm:8000/")
    up(vllm, "--scale", "vllm=2")
    eventually(lambda: models() == ["gpu-0", "gpu-1"])
    assert len(vllm.run_in("vllm", "cat", "/proc/net/route").splitlines()) == 2  # a heading, and no default route
    up(vllm, "--scale", "vllm=1")
    eventually(lambda: len(models()) == 1)


def test_the_demo_serves_its_dashboard_and_stops_cleanly(project):
    demo = project("compose.demo.yaml")
    up(demo)
    until_logged(demo, "Serving on")
    check_access(demo)
    assert b"<html" in call("/admin/", key=ADMIN_KEY).read()
    assert admin("chains")["items"]
    demo.compose("stop")
    assert demo.inspect("milepost")[0]["State"]["ExitCode"] == 0
