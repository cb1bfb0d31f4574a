"""The Helm chart, on a real API server that enforces the `restricted` level, and its pods' commands as processes."""

import base64
import json
import re
import tomllib

import aiohttp
import pytest
import yaml

from rig.engines import PagedCache, VllmEngine
from rig.kubernetes import Cluster, control_plane, eventually
from rig.redis_servers import RedisServer, until
from rig.servers import LOOPBACK, MILEPOST, Server
from rig.tools import ROOT
from tests.support.admin import admin

pytestmark = pytest.mark.timeout(900)
CHART = ROOT / "docker/helm/milepost"
LEAST = {"image": {"repository": "registry.example/milepost"}, "engines": {"selector": {"app": "vllm"}}}
OWN_SERVICES = {
    "replicas": 3,
    "keys": {"existingSecret": "own"},
    "redis": {"enabled": False},
    "backends": [{"url": "http://gpu:8080", "slots": 2}],
    "service": {"type": "NodePort", "annotations": {"a": "b"}},
    "disruptionBudget": {"maxUnavailable": "34%"},
}
PLACED = {
    "redis": {"persistence": {"enabled": False}},
    "imagePullSecrets": [{"name": "registry"}],
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "llm"}],
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
}
STRICTLY = ("apply", "--dry-run=server", "--validate=strict", "--namespace=llm", "--filename=-")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "llm", "labels": labels}}
        running.must("kubectl", "create", "--filename=-", given=json.dumps(namespace))
        yield running


@pytest.fixture
def helm(tmp_path):
    """This has Helm and no cluster."""
    return Cluster(tmp_path)


def template(values):
    return ("helm", "template", "dry", CHART, "--namespace=llm", "--values=-"), json.dumps(LEAST | values)


def rendered(helm, values):
    command, given = template(values)
    return helm.must(*command, given=given)


def objects(helm, values):
    return {
        (item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(rendered(helm, values)) if item
    }


def decoded(secret):
    return {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}


@pytest.mark.parametrize("values", [{}, OWN_SERVICES, PLACED], ids=["least", "own services", "placed"])
def test_the_server_accepts_it_under_strict_validation_and_the_restricted_level(cluster, values):
    cluster.must("kubectl", *STRICTLY, given=rendered(cluster, values))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("livenessProbe", "lifenessProbe", "unknown field"), ("runAsNonRoot: true", "runAsNonRoot: false", "restricted")],
)
def test_those_checks_catch_a_mistake(cluster, right, wrong, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        cluster.must("kubectl", *STRICTLY, given=rendered(cluster, {}).replace(right, wrong))


def test_it_installs_upgrades_and_rolls_back_and_keeps_its_keys(cluster):
    def deploy(*command, values):
        cluster.must("helm", *command, "milepost", CHART, "--namespace=llm", "--values=-", given=json.dumps(values))

    def get(*arguments):
        return cluster.get(*arguments, "--namespace=llm")

    def pods():
        """The level is enforced on pods, so only those that meet it come to exist."""
        return sorted(pod["spec"]["containers"][0]["image"] for pod in get("pods")["items"])

    def state():
        config = tomllib.loads(decoded(get("secret", "milepost-config"))["milepost.toml"])
        return get("deployment", "milepost")["spec"]["template"], config, decoded(get("secret", "milepost-keys"))

    deploy("install", values=LEAST)
    eventually(lambda: pods() == ["redis:8-alpine", *["registry.example/milepost:0.3.0"] * 2])
    eventually(lambda: get("poddisruptionbudget", "milepost")["status"]["expectedPods"] == 2)
    assert get("service", "milepost-engines")["spec"]["clusterIP"] == "None"
    first_pod, first_config, keys = state()
    assert len(set(keys.values())) == 4

    deploy("upgrade", values=LEAST | {"settings": {"admission-wait": 60}})
    eventually(lambda: len(pods()) == 4)  # no old replica goes before a new one is ready
    pod, config, keys_now = state()
    assert (pod != first_pod, config["admission-wait"], keys_now) == (True, 60, keys)

    cluster.must("helm", "rollback", "milepost", 1, "--namespace=llm")
    assert state() == (first_pod, first_config, keys)
    assert get("statefulset", "milepost-redis")["metadata"]["generation"] == 1


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"image": {}}, "image.repository"),
        ({"engines": {}}, "engines.selector"),
        ({"replica": 3}, "replica"),
        ({"redis": {"enabled": False}}, "need a Redis"),
        ({"settings": {"redis": "redis://own"}}, "redis.enabled"),
        ({"settings": {"drain-timeout": 600}}, "shutdown.drainSeconds"),
    ],
)
def test_values_that_could_not_work_are_refused(helm, values, complaint):
    command, given = template(values)
    assert complaint in helm.call(*command, given=given).stderr


def test_the_operators_objects_hold_the_alerts_and_name_the_pods_port(helm):
    made = objects(helm, {"monitoring": {"podMonitor": True, "rules": True, "labels": {"release": "prometheus"}}})
    rules, monitor = made["PrometheusRule", "dry-milepost"], made["PodMonitor", "dry-milepost"]
    pod = made["Deployment", "dry-milepost"]["spec"]["template"]
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]


async def test_the_pods_commands_serve_a_chat_with_the_made_keys_through_redis(helm, launch, tmp_path):
    settings = {"max-chains": 1_000_000, "alias": ['a"<b>\\é=sim'], "prompt-cache-tail": True}
    made = objects(helm, {"settings": settings, "shutdown": {"delaySeconds": 0}})
    keys = decoded(made["Secret", "dry-milepost-keys"])
    config = decoded(made["Secret", "dry-milepost-config"])["milepost.toml"]
    assert tomllib.loads(config).items() >= settings.items()
    (proxy,) = made["Deployment", "dry-milepost"]["spec"]["template"]["spec"]["containers"]
    (redis,) = made["StatefulSet", "dry-milepost-redis"]["spec"]["template"]["spec"]["containers"]
    places = {"$(REDIS_PASSWORD)": keys["REDIS_PASSWORD"], "/data": tmp_path, "/etc/milepost": tmp_path}

    def here(text):
        return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)

    places["dry-milepost-redis:6379"] = (await launch(RedisServer(*map(here, redis["args"][1:]), folder=tmp_path))).name
    async with VllmEngine(PagedCache()) as engine, aiohttp.ClientSession() as http:
        places["dry-milepost-engines.llm.svc:8000"] = f"{LOOPBACK}:{engine.port}"
        (tmp_path / "milepost.toml").write_text(here(config))
        env = keys | {item["name"]: here(item["value"]) for item in proxy["env"] if "value" in item}
        env["MILEPOST_STATE_DIR"] = str(tmp_path / "state")
        env["MILEPOST_USER"] = "ann=hers"
        ready_path = proxy["readinessProbe"]["httpGet"]["path"]
        command = [MILEPOST, *map(here, proxy["args"])]
        server = await launch(Server(command, tmp_path, label="milepost", ready_path=ready_path, env=env))

        async def status(**headers):
            body = {"model": "sim", "messages": [{"role": "user", "content": "How far?"}]}
            return (await http.post(f"{server.url}/v1/chat/completions", json=body, headers=headers)).status

        async def is_shared():
            return (await admin(server, "GET", "stats", **{"x-api-key": keys["MILEPOST_ADMIN_KEY"]}))[
                "state"
            ] == "shared"

        assert [await status(), await status(Authorization=f"Bearer {keys['MILEPOST_API_KEY']}")] == [401, 200]
        assert (await http.get(server.url + proxy["livenessProbe"]["httpGet"]["path"])).status == 200
        await until(is_shared)
        assert await status(Authorization="Bearer hers") == 200
        metrics_key = {"Authorization": f"Bearer {keys['MILEPOST_METRICS_KEY']}"}
        assert 'user="ann"' in await (await http.get(f"{server.url}/metrics", headers=metrics_key)).text()
        assert await status(**metrics_key) == 401
    assert "unknown variable" not in server.log()
