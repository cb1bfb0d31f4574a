"""Saved files are private, whole, and go only to an engine that computes the same state."""

import asyncio
import os
import stat

import aiohttp
import pytest

from milepost.core.slot_files import Weights
from rig.dialogues import dialogue, extended
from rig.make_models import adapter_path
from rig.one_server import MOUNTED, ONE_SLOT, STORE, Rig, probed, rig
from rig.same_answers import LEAST_NOISE, MARGIN, difference, first_token
from tests.store.weights import measured, slots_in, store_before
from tests.support.resuming import resumed_limit

CHAT, OTHER = dialogue(600, 1400, 2), dialogue(60, 700, 1, seed=3)
LONGER = extended(CHAT, 50)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


async def displace(made):
    await made.send(CHAT)
    await made.send(OTHER)


@pytest.mark.real
@pytest.mark.usefixtures("usual_umask")
async def test_only_the_owner_can_read_saved_prompts_the_catalogue_and_the_trace(tmp_path):
    (trace := tmp_path / "trace").touch(0o644)
    async with rig("hybrid", tmp_path, flags=(*MOUNTED, "--record", trace)) as made:
        await displace(made)
        assert modes(made.slots / "milepost-tiers") == {0o700}
        await made.proxy.stop()
        assert modes(*made.files()) == {0o600}
        assert modes(trace, *(tmp_path / "state").rglob("catalogue*.msgpack")) == {0o600}
        (file := made.slots / "milepost-0-0.bin").touch(0o644)  # as an earlier release left it
        await made.proxy.start()
        await made.settled()
        assert modes(file) == {0o600}


@pytest.mark.real
@pytest.mark.usefixtures("usual_umask")
async def test_files_in_the_folder_of_an_engine_on_this_machine_are_private_though_it_is_not_mounted(llama, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path, mounted=False) as client:
        await measured(client.proxy)
        await displace(client)
        assert modes(*client.files()) == {0o600}


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "change", "restored"),
    [
        ("hybrid", (), True),
        ("hybrid", ("--rope-freq-base", "10100"), False),
        ("attention", ("--rope-freq-base", "10100"), False),
        ("window", ("--rope-freq-scale", "0.99"), False),
    ],
)
async def test_a_file_outlives_a_restart_only_with_the_same_rope_settings(tmp_path, kind, change, restored):
    async with rig(kind, tmp_path) as made:
        await displace(made)
        await made.engine.stop()
        made.engine.command += change
        await made.engine.start()
        await made.settled()
        await made.settled()
        assert ((await made.send(LONGER)).reused > 1000) == restored


def test_weights_that_differ_only_far_into_a_prompt_do_not_match_but_version_1_s_do():
    near, far, other_far = ((7, -1.0),), ((8, -1.0),), ((8, -1.1),)
    assert Weights("m", near, far).match(Weights("m", near, far))
    assert not Weights("m", near, far).match(Weights("m", near, other_far))
    assert Weights("m", near).match(Weights("m", near, far))


@pytest.mark.parametrize("off_before_the_save", [False, True])
async def test_a_file_made_while_an_adapter_was_switched_on_is_not_used_without_it(
    llama, tmp_path, off_before_the_save
):
    flags = (*ONE_SLOT, "--lora-scaled", f"{adapter_path('hybrid').absolute()}:0")
    cold = await llama("hybrid", *ONE_SLOT)
    async with rig("hybrid", tmp_path, flags, MOUNTED) as made, aiohttp.ClientSession(raise_for_status=True) as http:

        async def scale(value):
            await http.post(made.engine.url + "/lora-adapters", json=[{"id": 0, "scale": value}])

        await scale(1)
        await made.send(CHAT)
        if off_before_the_save:
            await scale(0)
        await made.send(OTHER)
        await scale(0)
        answers = [await first_token(http, url, LONGER, max_tokens=2) for url in (made.proxy.url, cold.url)]
        assert difference(*answers) <= MARGIN * LEAST_NOISE
        await made.send(OTHER)
        assert (await made.send(extended(LONGER, 50))).read < resumed_limit(50)


@pytest.mark.real
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damage", [bytes(200_000), b"\x7f"])
async def test_a_file_that_has_changed_but_kept_its_size_is_a_miss(tmp_path, damage, restart):
    async with rig("hybrid", tmp_path) as made:
        await displace(made)
        file = max(made.files(), key=lambda path: path.stat().st_size)
        before = file.stat()
        with file.open("r+b") as opened:
            opened.seek(before.st_size // 4)
            opened.write(damage)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        if restart:
            await made.restart_both()
        assert (await made.send(LONGER)).reused == 0


async def test_two_mileposts_on_one_state_folder_and_one_slot_folder_keep_their_own_files(
    llama, milepost_process, tmp_path
):
    (slots := tmp_path / "slots").mkdir()
    rigs, chats = [], [CHAT, dialogue(500, 1500, 2, seed=8)]
    for number, chat in enumerate(chats):
        engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots)
        (config := tmp_path / f"{number}.toml").write_text(f'[[backend]]\nurl = "{engine.url}"\nname = "gpu{number}"')
        rigs.append(made := Rig(engine, await milepost_process("--config", config, *STORE), slots))
        await made.send(chat)
        await made.send(OTHER)
    await asyncio.gather(*(made.proxy.stop() for made in rigs))
    for made, chat in reversed([*zip(rigs, chats, strict=True)]):
        await made.proxy.start()
        assert (await made.send(extended(chat, 50))).read < resumed_limit(50)


async def test_two_mileposts_whose_backends_have_one_name_use_different_file_names(llama, milepost_process, tmp_path):
    (slots := tmp_path / "slots").mkdir()
    for number in range(2):
        engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots)
        (config := tmp_path / f"{number}.toml").write_text(f'[[backend]]\nurl = "{engine.url}"\nname = "gpu"')
        await probed(await milepost_process("--config", config, *STORE))
    assert len([*slots.glob("*marker*")]) == 2


@pytest.mark.real
async def test_a_real_model_whose_likeliest_token_is_half_a_character_has_a_fingerprint(tmp_path):
    async with rig("smollm2", tmp_path, (*ONE_SLOT, "-t", 2, "-c", 2048)) as made:
        assert "backend saves checkpoints" in made.proxy.log()
