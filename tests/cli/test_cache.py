"""`milepost cache`, on folders that are made up and on those of a real engine."""

import asyncio
import io
import json
from array import array
from pathlib import Path

import pytest

from milepost.cli.commands import main
from milepost.cli.locks import try_lock
from milepost.cli.model_folder import CATALOGUE, ModelFolder
from milepost.core.entry import Entry
from milepost.core.file_sizes import UNMEASURED
from milepost.core.prompt import Prompt
from milepost.core.slot_files import CompatGroup, SlotFile, Weights
from milepost.state.overrides_file import read_overrides
from milepost.state.wire import StateFolder
from milepost.store.changes import CatalogueContents
from milepost.store.io import manifests, pieces
from milepost.store.io.places import note_places, read_places
from milepost.store.upkeep import catalogue_format
from rig.dialogues import dialogue
from rig.make_models import model_path
from rig.one_server import ONE_SLOT
from rig.run_server import RunServer, llama_command
from tests.support.client import client_of

FIXTURES = Path(__file__).parents[1] / "state" / "fixtures"


@pytest.fixture
def cache(capsys, monkeypatch, tmp_path):
    """`cache("list")` runs the command, and returns its status and all that it printed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.stdin", io.StringIO())

    def run(*words):
        status = main(["cache", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def listed(cache, *flags):
    status, text = cache("list", "--json", *flags)
    assert status == 0
    return json.loads(text)["conversations"]


def prompt(number):
    return Prompt(b"syst%04d" % number, array("I", [100, 200]), 100, 200, 200)


def id_of(number):
    return f"{prompt(number).chain:016x}"


def save(home, numbers, slots=None, group="a1", member="llama.cpp", port=0):
    """Make a catalogue with a whole file for each of these conversations, and return the files."""
    slots = slots or home
    slots.mkdir(parents=True, exist_ok=True)
    home.mkdir(parents=True, exist_ok=True)
    files = [SlotFile(f"milepost-{group}-{n}.bin", group, Entry(prompt(n), 1e9 + n), 5000, 200) for n in numbers]
    for file in files:
        (slots / file.name).write_bytes(b"x" * file.size)
    groups = (CompatGroup(group, Weights(""), UNMEASURED, members=(member,)),)
    stored = StateFolder(CatalogueContents(groups, tuple(files), ()), {}, {}, port=port)
    (home / CATALOGUE).write_bytes(catalogue_format.dump(stored))
    return [slots / file.name for file in files]


@pytest.fixture
def folder_of(tmp_path):
    def make(model):
        folder = ModelFolder(tmp_path / "cache" / "milepost" / "models", model)
        folder.close()
        return folder.path

    return make


def keep_text(home, number):
    (home / "system-prompts").mkdir(exist_ok=True)
    path = home / "system-prompts" / f"{id_of(number)}-0a.json"
    path.write_text("{}")
    return path


def exist(*paths):
    return [path.exists() for path in paths]


def test_nothing_is_listed_or_made_where_nothing_was_saved(cache, tmp_path):
    assert cache("list") == (0, "0 conversations saved, 0 bytes on disk.\n")
    assert cache("clear", "--all", "--yes") == (0, "Deleted 0 conversations.\n")
    assert list(tmp_path.iterdir()) == []


def test_one_conversation_goes_by_its_short_id_with_its_text_its_pin_and_what_a_crash_left(cache, folder_of):
    home = folder_of("/models/Qwen3-8B.gguf")
    files = save(home, [1, 2])
    texts = [keep_text(home, 1), keep_text(home, 2), keep_text(home, 3)]
    (unlisted := home / "milepost-a1-77.bin").touch()
    orders = [{"kind": "pin", "subject": id_of(number), "value": 1e30, "at": 1} for number in (1, 2)]
    (home / "orders-0.json").write_text(json.dumps({"version": 2, "orders": orders}))
    assert {(row["id"], row["model"]) for row in listed(cache)} == {(id_of(n), "Qwen3-8B") for n in (1, 2, 3)}
    assert id_of(1)[:8] in cache("list")[1]

    assert cache("clear", f" {id_of(1)[:8].upper()}*", "--yes") == (0, "Deleted 1 conversation.\n")
    assert exist(*files, *texts, unlisted) == [False, True, False, True, True, False]
    assert [order.value for order in read_overrides(home / "orders-0.json")] == [None, 1e30]
    assert cache("clear", id_of(3), "-y")[0] == 0
    assert [row["id"] for row in listed(cache)] == [id_of(2)]


@pytest.mark.parametrize("name", ["Qwen3-8B", "qwen3-8b.gguf", "/models/Qwen3-8B.gguf"])
def test_a_model_goes_by_any_form_of_its_name_and_others_stay(name, cache, folder_of):
    files = [*save(folder_of("/models/Qwen3-8B.gguf"), [1]), *save(folder_of("/models/Qwen3-8B-big.gguf"), [2])]
    assert cache("clear", "--model", name, "--yes")[0] == 0
    assert exist(*files) == [False, True]


def test_a_routers_model_goes_by_the_routers_name_for_it(cache, folder_of):
    files = save(folder_of("router"), [1], member="llama.cpp/coder")
    assert cache("clear", "--model", "coder", "--yes")[0] == 0
    assert exist(*files) == [False]


def test_all_reaches_every_folder_on_record_and_deletes_nothing_that_is_not_mileposts(cache, folder_of, tmp_path):
    home, state, slots, served = folder_of("m.gguf"), tmp_path / "state" / "milepost", tmp_path / "a", tmp_path / "b"
    ours = [*save(home, [1], slots), *save(state, [2], served, "b2", "127.0.0.1:1", 8800), keep_text(home, 9)]
    note_places(home, 0, "", None, slots)
    note_places(home, 0, "", None, home)  # a later run had no folder of the user's
    note_places(state, 8800, "", None, served)
    ours += [home / "milepost-c3-0.bin", slots / "milepost-d4-0.bin"]  # their catalogues are lost
    (elsewhere := tmp_path / "elsewhere" / "manifests").mkdir(parents=True)
    theirs = [slots / "mine.bin", slots / "milepost-notes.bin", home / "notes.txt", elsewhere / "milepost-a1-1.bin"]
    for path in (*ours[-2:], *theirs):
        path.touch()
    (slots / "milepost-tiers").symlink_to(elsewhere.parent)
    (slots / "milepost-a1-5.bin").symlink_to(slots / "mine.bin")

    assert cache("clear", "--all", "--yes") == (0, "Deleted 3 conversations.\n")
    assert (any(exist(*ours)), all(exist(*theirs)), listed(cache)) == (False, True, [])


def test_files_that_only_the_engine_can_reach_are_reported_until_their_folder_is_named(cache, tmp_path):
    files = save(tmp_path / "own-state", [1], tmp_path / "slots", port=8800)
    clear = ("clear", "--all", "--yes", "--state-dir", tmp_path / "own-state")
    status, text = cache(*clear)
    assert (status, "--checkpoint-dir" in text, exist(*files)) == (1, True, [True])
    assert (cache(*clear, "--checkpoint-dir", tmp_path / "slots")[0], exist(*files)) == (0, [False])


def test_a_damaged_catalogue_does_not_keep_its_prompts_from_being_cleared(cache, folder_of):
    home = folder_of("m.gguf")
    files = save(home, [1])
    (home / CATALOGUE).write_bytes(b"damaged")
    assert (cache("clear", "--model", "m", "--yes")[0], exist(*files)) == (0, [False])


@pytest.mark.parametrize(("typed", "status"), [("y\n", 0), ("YES\n", 0), ("\n", 1), ("no\n", 1), ("", 1)])
def test_it_asks_first(typed, status, cache, folder_of, monkeypatch):
    files = save(folder_of("m.gguf"), [1])
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})
    monkeypatch.setattr("sys.stdin", terminal(typed))
    answer = cache("clear", "--all")
    assert (answer[0], id_of(1)[:8] in answer[1], exist(*files)) == (status, True, [bool(status)])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--all"], "no terminal to ask; add --yes"),
        (["--yes"], "is required"),
        (["abcd", "--all", "--yes"], "not allowed"),
        (["Qwen", "--yes"], "--model NAME"),
        (["0000", "--yes"], "no conversation has the id"),
        (["--model", "", "--yes"], "no conversation of the model"),
        (["--all", "--yes", "--checkpoint-dir", "missing"], "not a folder"),
    ],
)
def test_a_mistake_deletes_nothing_and_says_what_to_do(words, advice, cache, folder_of):
    files = save(folder_of("m.gguf"), [1])
    status, text = cache("clear", *words)
    assert (status, advice in text, exist(*files)) == (2, True, [True])


def test_an_id_that_fits_two_conversations_deletes_neither(cache, folder_of):
    by_start = {}
    second = next(number for number in range(9999) if by_start.setdefault(id_of(number)[:4], number) != number)
    files = save(folder_of("m.gguf"), [by_start[id_of(second)[:4]], second])
    status, text = cache("clear", id_of(second)[:4], "--yes")
    assert (status, "give more of the id" in text, exist(*files)) == (2, True, [True, True])


def test_a_catalogue_in_use_by_a_milepost_that_cannot_be_found_is_left_alone(cache, folder_of):
    home = folder_of("m.gguf")
    files = save(home, [1])
    with (home / "catalogue.lock").open("ab") as lock:
        assert try_lock(lock)
        status, text = cache("clear", "--all", "--yes")
    assert (status, "stop it first" in text, exist(*files)) == (1, True, [True])


def test_the_sample_of_a_record_of_places_opens():
    assert read_places(FIXTURES, 1).folders == [Path("/srv/slots"), Path("/srv/old-slots")]


async def converse(server, cache, seeds):
    """Send conversations to one slot, so that each has the one before it saved. Return those, the first first."""
    async with client_of(server.url) as client:
        for seed in seeds:
            body = {"messages": dialogue(300, 900, 1, seed), "max_tokens": 2}
            assert (await client.post(body, headers={"Authorization": "Bearer k"})).status == 200
    while len(rows := await asyncio.to_thread(listed, cache)) < len(seeds) - 1:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return [row["id"] for row in reversed(rows)]


def count_files(folder):
    """Return the count of a folder's saved files, and check that it has just the pieces that they list."""
    found = [manifests.decode(path.read_bytes()) for path in (folder / manifests.FOLDER).glob("milepost-*")]
    assert pieces.sizes(folder).keys() == {piece for manifest in found for piece in manifest.pieces}
    return len(found) + sum(not manifests.is_marker(name) for name in manifests.whole_files(folder))


@pytest.mark.real
async def test_conversations_leave_the_tiers_whether_or_not_milepost_runs(cache, launch, tmp_path):
    command = llama_command("-m", model_path("hybrid"), "-c", 4096, "-np", 1)
    run = await launch(RunServer(command, "--api-key", "k", "--prompt-cache-budget", "8GiB", folder=tmp_path))
    ids = await converse(run, cache, range(4))
    assert await asyncio.to_thread(cache, "clear", ids[0][:8], "--yes") == (0, "Deleted 1 conversation.\n")
    await run.press_ctrl_c()
    (home,) = (tmp_path / "cache" / "milepost" / "models").iterdir()
    assert count_files(home) == len(listed(cache)) == 3

    assert cache("clear", ids[1], "--yes")[0] == 0
    assert count_files(home) == len(listed(cache)) == 2
    await run.start()
    assert (await asyncio.to_thread(cache, "clear", "--all", "--yes"))[0] == 0
    assert count_files(home) == 0
    await run.press_ctrl_c()
    assert count_files(home) == len(listed(cache)) == 0


async def test_a_running_serve_deletes_its_files_even_while_its_engine_is_down(
    cache, llama, milepost_process, tmp_path
):
    (slots := tmp_path / "slots").mkdir()
    engine = await llama("attention", "-c", 4096, *ONE_SLOT, "--slot-save-path", slots)
    proxy = await milepost_process(engine, "--steer", "store", "--checkpoint-dir", slots, "--api-key", "k")
    await converse(proxy, cache, range(3))
    await engine.stop()
    assert (await asyncio.to_thread(cache, "clear", "--all", "--yes"))[0] == 0
    await proxy.stop()
    assert [path.name for path in slots.rglob("milepost-*.bin") if "marker" not in path.name] == []
    assert count_files(slots / "milepost-tiers") == 0
