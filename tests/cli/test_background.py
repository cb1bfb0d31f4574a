"""Work beside the requests neither fails unheard nor ends a run."""

import asyncio
import os
from types import SimpleNamespace

from milepost.cli import run
from milepost.cli.running import Running, RunRecord, find_running
from milepost.gateway.tenancy import Tenancy
from tests.support.client import until
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat


def faults(log):
    return [record["error"] for record in log if record.get("phase") == "background"]


async def test_a_background_job_that_fails_is_logged_and_requests_go_on(monkeypatch, log):
    async def review(_):
        raise KeyError

    monkeypatch.setattr(Tenancy, "review", review)
    async with proxying(Scripted()) as milepost:
        assert (await milepost.post(chat("a"))).status == 200
    assert faults(log) == ["KeyError"]


async def test_a_run_goes_on_keeping_its_folder_after_a_fault(monkeypatch, log):
    def claim(_):
        raise KeyError

    monkeypatch.setattr(run, "BUDGET_INTERVAL", 0.01)
    sidecar = SimpleNamespace(folder=SimpleNamespace(claim=claim), owner=lambda _: None)
    (ready := asyncio.Event()).set()
    async with proxying(Scripted()) as milepost:
        keeping = asyncio.create_task(run._keep_folder(sidecar, milepost.proxy, None, ready))
        await until(lambda: len(faults(log)) >= 2 or keeping.done())
        assert keeping.cancel()


def test_a_model_whose_path_is_not_utf_8_only_goes_unrecorded(tmp_path):
    environ = {"XDG_STATE_HOME": str(tmp_path)}
    record = RunRecord(environ)
    record.update(Running("http://127.0.0.1:1", os.fsdecode(b"mod\xe8le.gguf"), "folder"))
    assert find_running(environ) == []
    record.close()
