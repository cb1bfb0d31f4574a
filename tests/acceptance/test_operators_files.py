"""The alerts, the chart, the Compose files and the unit, against the Milepost that they describe."""

import re
from importlib.metadata import version

import msgspec
import pytest

from milepost.gateway.http.draining import REPLICA
from milepost.metrics import Metrics
from rig.tools import ROOT

CHART = ROOT / "docker/helm/milepost"
KILL_SECONDS = int(REPLICA.delay + REPLICA.timeout) + 40  # the last is for the store, and the exit


def read_yaml(path):
    return msgspec.yaml.decode(path.read_bytes())


ALERTS = read_yaml(CHART / "files/alerts.yaml")["groups"][0]["rules"]


def test_every_metric_in_an_alert_is_exported_and_every_alert_is_in_the_docs():
    exported = set(re.findall(r"# TYPE (\w+)", Metrics().render().decode()))
    page = (ROOT / "docs/monitoring.md").read_text()
    for rule in ALERTS:
        assert set(re.findall(r"milepost_\w+", rule["expr"])) <= exported
        assert f"`{rule['alert']}`" in page


def test_the_chart_is_of_this_release():
    assert read_yaml(CHART / "Chart.yaml")["appVersion"] == version("milepost")


@pytest.mark.parametrize("name", ["compose.yaml", "compose.gpu.yaml", "compose.vllm.yaml"])
def test_compose_gives_replies_a_replicas_time_and_stops_milepost_before_what_it_needs(name):
    others = read_yaml(ROOT / "docker" / name)["services"]
    milepost = others.pop("milepost")
    assert milepost["stop_grace_period"] == f"{KILL_SECONDS}s"
    assert "redis" in others or float(milepost["environment"]["MILEPOST_DRAIN_TIMEOUT"]) == REPLICA.timeout
    assert set(milepost["depends_on"]) == set(others)


def test_the_chart_and_the_unit_have_a_replicas_own_times():
    shutdown = read_yaml(CHART / "values.yaml")["shutdown"]
    assert (shutdown["delaySeconds"], shutdown["drainSeconds"]) == (REPLICA.delay, REPLICA.timeout)
    assert f"TimeoutStopSec={KILL_SECONDS}" in (ROOT / "docs/deployment.md").read_text()
