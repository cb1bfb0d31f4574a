"""A vLLM or SGLang whose cache has a tier in RAM or on disk behind it."""

import json
import re

import pytest

from milepost.admin.checkup import checkup
from rig.engines import PagedCache, SglangEngine, Speed, VllmEngine
from rig.simulated import conversation, rigged
from tests.support.admin import findings
from tests.support.client import CHAT, client_of, until

HICACHE = {"flags": {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}}
SERVERS = pytest.mark.parametrize(
    ("kind", "options", "told", "has_tier"),
    [
        (VllmEngine, {}, {}, False),
        (VllmEngine, {"offloads": True}, {}, True),
        (VllmEngine, {}, {"offloads": True}, True),
        (SglangEngine, {}, {}, False),
        (SglangEngine, HICACHE, {}, True),
    ],
)


@SERVERS
async def test_admission_holds_no_request_for_a_cache_with_a_tier_behind_it(kind, options, told, has_tier):
    engine = kind(PagedCache(5_000), speed=Speed(decode=0.001), **options)
    table = {"prefill_rate": 10, **told}
    async with rigged((engine, table), admission_wait=3600) as rig, client_of(rig.proxy.url) as client:
        queue = rig.proxy.context.queue

        def taken():
            return engine.model.running + engine.model.waiting

        for number in range(3):
            client.start({"model": "sim", "messages": conversation(100, [2_200], number)[0]}, CHAT)
            await until(lambda sent=number + 1: taken() + len(queue) == sent)
        assert {waiting.reason for waiting in queue.waiting()} == (set() if has_tier else {"admission"})


@SERVERS
async def test_only_the_doctor_gives_the_flags_for_a_disk_tier_and_only_if_there_is_none(kind, options, told, has_tier):
    async with rigged((kind(PagedCache(), **options), told), tokenizer="estimate") as rig:
        checks = [check async for check in checkup(rig.proxy.context.settings, trial=False)]
        assert "on disk" not in str(await findings(rig.proxy))
    fixes = [check.fix for check in checks if "on disk" in check.message]
    assert len(fixes) == (not has_tier)
    for quoted in re.findall("'(.*)'", "".join(fixes)):
        assert json.loads(quoted)["kv_connector_extra_config"]["secondary_tiers"] == [{"type": "fs", "root_dir": "DIR"}]
