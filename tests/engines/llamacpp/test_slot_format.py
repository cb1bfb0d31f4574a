"""Files that the tiers build from a real server's saves, restored by that server."""

import asyncio
import random

import aiohttp
import pytest

from milepost.core.protocols import StepFailed
from milepost.engines.llamacpp.files.slot_format import LlamaFormat
from milepost.store.io.tiers import TieredFolder
from rig.make_models import model_path, projector_path
from rig.pictures import png_data_url
from rig.same_answers import LEAST_NOISE, MARGIN, difference

TOKENS = random.Random(1).choices(range(100, 40_000), k=1_000)
OTHER = [7, 8, 9]
FIRST, SECOND = "milepost-a-0.bin", "milepost-a-1.bin"
ROOM = 100_000_000


class Engine:
    def __init__(self, server, folder):
        self.url = server.url
        self.folder = folder

    async def post(self, path, **body):
        async with aiohttp.request("POST", self.url + path, json=body, raise_for_status=True) as response:
            return await response.json()

    async def read(self, prompt, slot=0):
        await self.post("/completion", prompt=prompt, n_predict=0, id_slot=slot)

    async def save(self, name, inherits=(), slot=0):
        await self.folder.make_room(name, ROOM)
        await self.post(f"/slots/{slot}?action=save", filename=name)
        saved = await self.folder.saved(name, inherits, keep=list)
        await self.post(f"/slots/{slot}?action=erase")
        return saved

    async def restore(self, name, tokens=None):
        async with self.folder.stage(name, tokens) as staged:
            restored = await self.post("/slots/0?action=restore", filename=staged.name)
        assert (restored["n_read"], restored["n_restored"]) == (staged.size, staged.tokens)
        return staged

    async def reuse(self, prompt):
        """Return how much of a prompt the slot spares, after checking the answer against a cold prefill's."""
        answers = []
        for warm in (True, False):
            options = {"n_predict": 1, "n_probs": 8, "temperature": 0, "id_slot": 0, "cache_prompt": warm}
            answers.append(await self.post("/completion", prompt=prompt, **options))
        tops = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
        assert difference(*({top["id"]: top["logprob"] for top in side} for side in tops)) <= MARGIN * LEAST_NOISE
        return answers[0]["timings"]["cache_n"]


@pytest.fixture
async def start(llama, tmp_path):
    for name in ("ram", "disk"):
        (tmp_path / name).mkdir()
    folder = TieredFolder(tmp_path / "ram", tmp_path / "disk", LlamaFormat(), 10 * ROOM)
    await folder.open(background=False)

    async def start_engine(kind, *flags, **options):
        flags = ("-c", 4096, "--cache-ram", 0, "--slot-save-path", tmp_path / "ram", *flags)
        return Engine(await llama(kind, *flags, **options), folder)

    yield start_engine
    await folder.close()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("attention", "-fa on -np 2 -ctk q8_0 -ctv q8_0"),
        ("attention", "-fa off"),
        ("hybrid", "-fa on -ctk q8_0 -ctv q8_0"),
        ("hybrid", "-fa off -np 2"),
        ("window", "-fa on -np 2"),
        ("window", "-fa off"),
    ],
)
async def test_built_files_give_a_cold_prefill_s_answer_whole_cut_and_inherited(start, kind, flags):
    engine = await start(kind, *flags.split())
    folder = engine.folder
    await engine.read(TOKENS[:600], slot=1)
    assert (await engine.save(FIRST, slot=1)).split
    await engine.restore(FIRST)
    await engine.read(TOKENS[:700])
    await engine.read(TOKENS[:720])
    saved = await engine.save(SECOND, inherits=[FIRST])
    await folder.unlink(FIRST)
    assert kind == "attention" or {596, 600, 716} <= {*saved.thinned.after}

    assert (await engine.restore(SECOND, 600)).built  # from RAM, at the earlier file's live state
    assert await engine.reuse(TOKENS[:600] + OTHER) == 600

    await folder.shrink(ROOM)
    assert not folder.in_ram(SECOND)
    await engine.restore(SECOND, 595)  # from disk
    expected = {"attention": 595, "window": 595, "hybrid": 84}
    assert await engine.reuse(TOKENS[:595] + OTHER) == expected[kind]
    assert (await engine.restore(SECOND)).tokens == 720
    assert await engine.reuse(TOKENS[:720] + OTHER) == 720
    await engine.restore(SECOND)
    assert await engine.reuse(TOKENS[:718] + OTHER) >= 715


@pytest.mark.parametrize("kind", ["hybrid", "window"])
async def test_an_earlier_live_state_serves_as_a_checkpoint_in_the_engine_s_list(start, kind):
    engine = await start(kind, "-np", 1)
    await engine.read(TOKENS[:600])
    await engine.save(FIRST)
    await engine.read(TOKENS[:620])
    await engine.save(SECOND, inherits=[FIRST])
    await engine.folder.shrink(ROOM)
    assert (await engine.restore(SECOND)).checkpoints == (600, 616)
    assert await engine.reuse(TOKENS[:605] + OTHER) in (599, 600)
    with pytest.raises(StepFailed, match="no checkpoint"):
        await engine.restore(SECOND, 20)


async def test_the_engine_saves_and_restores_through_the_disk_when_there_is_no_ram(start):
    engine = await start("hybrid", "-np", 1, "-fa", "off")
    engine.folder.ram_budget = 0
    await engine.read(TOKENS[:300])
    await engine.save(FIRST)
    await engine.folder.flush()
    assert (await engine.restore(FIRST)).built
    assert await engine.reuse(TOKENS[:300] + OTHER) == 300


@pytest.mark.parametrize("attention", ["on", "off"])
async def test_cells_out_of_order_share_their_pieces_with_cells_in_order(start, tmp_path, attention):
    engine = await start("attention", "-fa", attention)
    await engine.read(TOKENS[:99:-1], slot=1)
    await engine.read(TOKENS[:300])
    await engine.post("/slots/1?action=erase")
    await engine.read(TOKENS[:700])
    await engine.post("/slots/0?action=save", filename="scattered")
    with (tmp_path / "ram" / "scattered").open("rb") as file:
        assert LlamaFormat().read(file.fileno()).order is not None
    await engine.save(FIRST)
    await engine.folder.shrink(ROOM)
    written = engine.folder.written["rows"]

    await engine.restore(FIRST)
    await engine.save(SECOND)
    await engine.folder.flush()
    assert engine.folder.written["rows"] == written
    await engine.restore(FIRST, 500)
    assert await engine.reuse(TOKENS[:500] + OTHER) == 500


@pytest.mark.parametrize("case", ["image", "draft", "old build"])
async def test_a_file_that_cannot_be_split_comes_back_byte_for_byte(start, tmp_path, case):
    flags = {
        "image": ("--mmproj", projector_path()),
        "draft": ("--model-draft", model_path("attention"), "--spec-type", "draft-simple"),
    }
    engine = await start("hybrid", "-np", 1, *flags.get(case, ()), old=case == "old build")
    content = [{"type": "text", "text": "Say what this is. " * 20}]
    if case == "image":
        content.insert(0, {"type": "image_url", "image_url": {"url": png_data_url(1)}})
    await engine.post("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1)
    saved = await engine.save(FIRST)
    assert not saved.split
    assert case == "old build" or saved.thinned.after
    async with engine.folder.stage(FIRST) as staged:
        original = (tmp_path / "ram" / staged.name).read_bytes()

    await engine.folder.shrink(ROOM)
    staged = await engine.restore(FIRST, 10)
    assert staged.built
    assert (tmp_path / "ram" / staged.name).read_bytes() == original


async def test_a_file_is_split_only_if_it_is_understood_to_its_last_byte(start, tmp_path):
    engine = await start("hybrid", "-np", 1)
    await engine.read(TOKENS[:30])
    await engine.post("/slots/0?action=save", filename="f")
    path = tmp_path / "ram" / "f"
    data = path.read_bytes()

    def read(changed):
        path.write_bytes(changed)
        with path.open("rb") as file:
            LlamaFormat().summarise(file.fileno())
            return LlamaFormat().read(file.fileno())

    layout = await asyncio.to_thread(read, data)
    state_end = layout.live.start + layout.live.size
    cut = [data[:length] for length in (0, 5, 20, 200, layout.live.start - 1, state_end - 1, len(data) - 1)]
    later = [data[:4] + b"\5" + data[5:], data.replace(b"SCKP\1", b"SCKP\2"), data + b"\0", data[:state_end] + b"MORE"]
    tensor_type = layout.checkpoints[0].start + 20
    other_state = data[:tensor_type] + b"\1" + data[tensor_type + 1 :]
    for changed in (*cut, *later, other_state):
        assert await asyncio.to_thread(read, changed) is None
