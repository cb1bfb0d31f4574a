"""The Grafana dashboard's queries, against what a running Milepost exports."""

import asyncio
import json
import re

from prometheus_client.parser import text_string_to_metric_families

from rig.engines import LlamaEngine, SlotCache, Speed
from rig.simulated import conversation, rigged
from rig.tools import ROOT

DASHBOARD = json.loads((ROOT / "docker/grafana/milepost.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
ADDED_BY_PROMETHEUS = {"instance"}


async def cause_every_metric(rig, monkeypatch):
    """Two sessions share a system prompt, a burst has to wait, a backend dies, and Milepost survives a fault."""
    await asyncio.gather(*(rig.chat(conversation(300, [50], number)[0]) for number in range(8)))
    await rig.engines["B"].__aexit__(None, None, None)
    one, other = conversation(3000, [300] * 4, "one"), conversation(3000, [300] * 4, "other")
    third = conversation(3000, [300] * 4, "third")
    for turns in zip(one, other, third, strict=True):
        for messages in turns:
            await rig.chat([one[0][0], *messages[1:]])
    async with rig.http.post(f"{rig.proxy.url}/admin/warm", json={"messages": other[0]}, raise_for_status=True):
        pass
    with monkeypatch.context() as patch:
        patch.setattr("milepost.gateway.phases.identify.identify_prompt", None)
        await (await rig.http.post(f"{rig.proxy.url}/v1/chat/completions", json={"messages": one[0]})).read()


def engines():
    return [LlamaEngine(SlotCache(2, hybrid=True, host_tokens=100_000), speed=Speed(decode=500)) for _ in "AB"]


def names_in(text):
    return set(re.findall(r"\w+", text))


async def test_every_metric_and_label_in_a_query_is_exported(monkeypatch):
    async with rigged(*engines(), probe_interval=60) as rig:
        await cause_every_metric(rig, monkeypatch)
        text = await (await rig.http.get(f"{rig.proxy.url}/metrics")).text()
    exported = {
        sample.name: set(sample.labels) | ADDED_BY_PROMETHEUS
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }

    variables = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    for variable in variables:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in exported[metric]
    for target in TARGETS:
        query = target["expr"]
        grouped = names_in(" ".join(re.findall(r"by \((.*?)\)", query)))
        selectors = re.findall(r"(milepost_\w+)\{(.*?)\}", query)
        assert len(selectors) == query.count("milepost_") > 0
        for metric, matchers in selectors:
            assert grouped | set(re.findall(r"(\w+)[=!]", matchers)) <= exported[metric], query
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= grouped, query
        assert set(re.findall(r"\$([a-z]+)", query)) <= {variable["name"] for variable in variables}
