"""Thinning a slot file, on files that a real server wrote and then restores."""

import os
import random
import shutil
from itertools import count

import aiohttp
import pytest

from milepost.engines.llamacpp.files import slot_file
from milepost.engines.llamacpp.files.slot_file import LIST_MAGIC, thin
from rig.make_models import model_path
from rig.one_server import ONE_SLOT
from rig.same_answers import LEAST_NOISE, MARGIN, difference

TOKENS = random.Random(1).choices(range(100, 40_000), k=3_000)
BRANCH = [*TOKENS[:1_700], 7, 8, 9]


class Slot:
    def __init__(self, server):
        self.url = server.url

    async def post(self, path, **body):
        async with aiohttp.request("POST", self.url + path, json=body, raise_for_status=True) as response:
            return await response.json()

    async def fill(self, name):
        for length in range(600, 3_001, 600):
            await self.post("/completion", prompt=TOKENS[:length], n_predict=0)
        await self.post("/slots/0?action=save", filename=name)

    async def restore(self, name):
        return (await self.post("/slots/0?action=restore", filename=name))["n_read"]

    async def branch(self, **options):
        answer = await self.post("/completion", prompt=BRANCH, n_predict=1, n_probs=8, temperature=0, **options)
        tops = answer["completion_probabilities"][0]["top_logprobs"]
        return answer["timings"]["cache_n"], {top["id"]: top["logprob"] for top in tops}


def two(positions):
    return [at for at in positions if at in (1_196, 2_996)]


@pytest.mark.parametrize(("kind", "draft"), [("hybrid", False), ("window", False), ("hybrid", True)])
async def test_a_thinned_file_restores_whole_and_resumes_from_what_was_kept(llama, tmp_path, kind, draft):
    flags = ("--model-draft", model_path("attention").absolute(), "--spec-type", "draft-simple") if draft else ()
    slot, path = Slot(await llama(kind, *ONE_SLOT, "--slot-save-path", tmp_path, *flags)), tmp_path / "f"
    await slot.fill("f")
    whole, after_list = path.stat().st_size, path.read_bytes().rpartition(slot_file.DRAFT_MAGIC)[2]

    thinned = thin(path, two)

    assert (thinned.after, thinned.size) == ((1_196, 2_996), path.stat().st_size)
    assert 0 < thinned.written < thinned.size < whole
    assert path.read_bytes().endswith(slot_file.DRAFT_MAGIC + after_list) == draft
    assert await slot.restore("f") == thinned.size
    (cached, answer), (_, cold) = await slot.branch(), await slot.branch(cache_prompt=False)
    assert cached in (1_195, 1_196)
    assert difference(answer, cold) <= MARGIN * LEAST_NOISE


async def test_a_kill_at_any_write_of_thinning_leaves_a_file_that_gives_the_right_answer(llama, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(function, calls, fatal):
        def call(*arguments):
            if next(calls) == fatal:
                raise Killed
            return function(*arguments)

        return call

    slot = Slot(await llama("window", *ONE_SLOT, "--slot-save-path", tmp_path))
    await slot.fill("whole")
    _, cold = await slot.branch(cache_prompt=False)
    resumed = []
    for fatal in count():
        shutil.copy(tmp_path / "whole", tmp_path / "f")
        with monkeypatch.context() as patch:
            patch.setattr(slot_file, "CHUNK", 100_000)
            calls = count()
            for name in ("pwrite", "ftruncate"):
                patch.setattr(os, name, dying(getattr(os, name), calls, fatal))
            try:
                finished = thin(tmp_path / "f", two)
            except Killed:
                finished = None
        await slot.restore("f")
        cached, answer = await slot.branch()
        assert difference(answer, cold) <= MARGIN * LEAST_NOISE
        resumed.append(cached)
        if finished:
            break
    assert len(resumed) > 6
    assert resumed == [1_287, *[0] * (len(resumed) - 2), 1_195]


async def test_a_slot_file_of_unknown_layout_is_left_whole(llama, tmp_path):
    await Slot(await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)).fill("f")
    data = (path := tmp_path / "f").read_bytes()
    later_version = data.replace(LIST_MAGIC, b"SCKP\2\0\0\0")
    for unknown in (data + b"MORE\1\0\0\0", data[:-1], later_version, b"other" + data, b""):
        path.write_bytes(unknown)
        assert (thin(path, two), path.read_bytes()) == (None, unknown)


async def test_the_marker_s_bytes_inside_a_checkpoint_or_across_chunks_mislead_nothing(llama, tmp_path, monkeypatch):
    await Slot(await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)).fill("f")
    data = bytearray((path := tmp_path / "f").read_bytes())
    data[-100:-88] = LIST_MAGIC + b"\1\0\0\0"
    path.write_bytes(data)
    monkeypatch.setattr(slot_file, "CHUNK", len(data) - data.index(LIST_MAGIC) - 3)
    assert thin(path, two).after == (1_196, 2_996)
