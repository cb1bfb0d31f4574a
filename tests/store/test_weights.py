"""A saved file goes only to the weights that computed it, whether or not their files can be seen."""

import shutil
from dataclasses import replace

import pytest

from milepost.core.slot_files import Weights
from milepost.engines.slots.probe import Turn
from milepost.store.upkeep import catalogue_format
from rig.dialogues import dialogue, extended
from rig.make_models import projector_path
from rig.one_server import ONE_SLOT
from rig.pictures import png_data_url
from rig.servers import LlamaServer
from tests.store.weights import (
    change_row,
    hide_process,
    last_request,
    measured,
    on_record,
    own_model,
    replace_with_changed,
    slots_in,
    store_before,
    store_of,
)
from tests.support.client import until

pytestmark = pytest.mark.real

CHAT, OTHER = dialogue(200, 1400, 2), dialogue(60, 200, 1, seed=3)
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": png_data_url(1)}}]}
WITH_PICTURE = [CHAT[0], PICTURE, *CHAT[2:]]


@pytest.fixture
def start(launch, tmp_path):
    """`await start(*flags)` gives an engine on the test's own copy of a model."""

    def started(*flags):
        engine = LlamaServer("attention", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path), *flags, folder=tmp_path)
        engine.command[2] = own_model(tmp_path).name  # relative, as users write it
        return launch(engine)

    return started


@pytest.fixture
def last_of_vocabulary(monkeypatch):
    """Hide the engine's process, and stand 2,048 tokens in for its vocabulary. Returns the last of them."""
    hide_process(monkeypatch, vocabulary=2048)
    return 2047


async def is_restored(client, chat=CHAT):
    return (await client.send(extended(chat, 50))).reused > 500


@pytest.mark.parametrize(
    ("change", "restored"), [("context", True), ("copy", True), ("embedding", False), ("projector", False)]
)
async def test_a_file_outlasts_a_restart_only_with_the_same_model_files(start, tmp_path, change, restored):
    projector = shutil.copyfile(projector_path(), tmp_path / "projector.gguf")
    engine, model = await start("--mmproj", projector), tmp_path / "model.gguf"
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "contents")
        await client.send(WITH_PICTURE)
    await engine.stop()
    if change == "context":
        engine.command += ["-c", "8192"]
    elif change == "copy":
        shutil.copyfile(model, tmp_path / "copy").replace(model)
    elif change == "embedding":
        change_row(model)
    else:
        change_row(projector, "mm.input_projection.weight", 0)
    await engine.start()
    async with store_before(engine, folder=tmp_path) as client:
        if change != "context":
            await on_record(client.proxy, "contents")
        assert await is_restored(client, WITH_PICTURE) == restored


@pytest.mark.parametrize(("flags", "warned"), [(["-ub", "256"], False), (["-ctk", "f32"], True)])
async def test_a_flag_that_leaves_the_saved_conversations_behind_draws_a_warning(start, tmp_path, log, flags, warned):
    engine = await start()
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        await client.send(CHAT)
    engine.command += flags
    await engine.restart()
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        assert await is_restored(client) != warned
    assert any("flags have changed" in record["event"] for record in log) == warned


@pytest.mark.parametrize("when", ["before Milepost starts", "while it runs"])
async def test_a_model_that_is_replaced_under_a_running_engine_is_not_taken_for_its_weights(start, tmp_path, when):
    engine, model = await start(), tmp_path / "model.gguf"
    if when == "before Milepost starts":
        replace_with_changed(model)
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        if when == "while it runs":
            replace_with_changed(model)
        for chat in (OTHER, CHAT, OTHER, CHAT):
            await client.send(chat)
    await engine.restart()
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "contents")
        assert store_of(client.proxy).catalogue.files
        assert not await is_restored(client)


@pytest.mark.parametrize(("seen", "replaced"), [(True, True), (False, True), (False, False)])
async def test_an_engine_that_wakes_with_a_replaced_model_gets_no_earlier_file(
    start, tmp_path, monkeypatch, seen, replaced
):
    if not seen:
        hide_process(monkeypatch, vocabulary=128)
    engine = await start("--sleep-idle-seconds", 1)
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "contents" if seen else "answers")
        for chat in (CHAT, OTHER):
            await client.send(chat)
        backend, known = client.proxy.context.fleet.backends["gpu0"], store_of(client.proxy).backends
        await until(lambda: backend.engine.info.asleep and not known["gpu0"].pending)
        if replaced:
            replace_with_changed(tmp_path / "model.gguf", row=150)
        await client.send(extended(CHAT, 50))
        assert ("restore" in (await last_request(client)).steps) != replaced


@pytest.mark.parametrize(("change", "restored"), [(None, True), ("embedding", False), ("rope", False)])
async def test_where_the_files_cannot_be_seen_every_token_of_the_vocabulary_counts(
    start, tmp_path, last_of_vocabulary, change, restored
):
    engine = await start()
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "answers")
        await client.send(CHAT)
    await engine.stop()
    if change == "embedding":
        change_row(tmp_path / "model.gguf", row=last_of_vocabulary - 100)
    elif change == "rope":
        engine.command += ["--rope-freq-base", "10001"]
    await engine.start()
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "answers")
        assert await is_restored(client) == restored


@pytest.mark.usefixtures("last_of_vocabulary")
async def test_with_an_unknown_projector_an_image_s_state_stays_in_its_process(start, tmp_path):
    engine = await start("--mmproj", projector_path())
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "answers")
        for chat in (WITH_PICTURE, CHAT):
            await client.send(chat)
        assert await is_restored(client, WITH_PICTURE)
    await engine.restart()
    async with store_before(engine, folder=tmp_path) as client:
        await on_record(client.proxy, "answers")
        assert not await is_restored(client, WITH_PICTURE)
        assert await is_restored(client)


@pytest.mark.parametrize(
    ("release", "then", "restored"),
    [("0.2", "runs on", True), ("0.2", "restarts", True), ("0.1", "restarts", True), ("0.2", "changes", False)],
)
async def test_an_earlier_release_s_file_is_used_by_the_engine_that_wrote_it(start, tmp_path, release, then, restored):
    engine, path = await start(), tmp_path / "state" / "catalogue.msgpack"
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        probe = client.proxy.context.fleet.backends["gpu0"].engine.slot_probe()
        answers = await probe.sample_answers(Turn(0), Weights(""))
        if release == "0.2":
            answers = await probe.sample_answers(Turn(0), replace(answers, long_answer=answers.answer))
        await client.send(CHAT)
    stored = catalogue_format.load(path.read_bytes())
    groups = tuple(replace(group, weights=answers, fingerprints=(), resumes=None) for group in stored.contents.groups)
    path.write_bytes(catalogue_format.dump(replace(stored, contents=replace(stored.contents, groups=groups))))
    await client.send(OTHER, direct=True)
    if then == "changes":
        engine.command += ["--rope-freq-base", "10100"]
    if then != "runs on":
        await engine.restart()
    async with store_before(engine, folder=tmp_path) as client:
        before = await engine.tokens_read()
        await client.send(extended(CHAT, 50))
        assert (await last_request(client)).steps[-1:] == ("restore",) * restored
        assert then != "runs on" or await engine.tokens_read() - before < 200
