"""Which files and flags of a llama-server identify the state that it computes."""

import os
import time
from dataclasses import replace

import pytest

from milepost.engines.llamacpp.model_files import LONG_ROPE, PROGRAM, read_installation
from milepost.engines.local_process import LocalProcess, find_process
from milepost.engines.slots.weights import CLOCK_TICK

SHARDS = ("big-00001-of-00002.gguf", "big-00002-of-00002.gguf")
NAMED = {
    SHARDS[1]: (),
    "eye.gguf": ("--mmproj", "eye.gguf"),
    "lora.gguf": ("--lora-scaled", "other.gguf:1,lora.gguf:0.5"),
    "mood.gguf": ("--control-vector", "mood.gguf"),
    "draft.gguf": ("-md", "draft.gguf"),
    "novel.bin": ("--a-later-flag", "novel.bin"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    for name in (SHARDS[0], "other.gguf", *NAMED):
        (tmp_path / "models" / name).write_bytes(b"weights")
    return tmp_path / "models"


def started(folder, *flags, **variables):
    environ = {"XDG_CONFIG_HOME": str(folder), **variables}
    return LocalProcess(("llama-server", "-m", SHARDS[0], *flags), environ, folder, time.time())


def files_of(process, model=SHARDS[0], context=4096):
    return read_installation(process, model, context).files


def identity(process, **options):
    return files_of(process, **options).fingerprints("")


def after_a_tick():
    time.sleep(3 * CLOCK_TICK)


def overwrite(path):
    before = path.stat()
    path.write_bytes(b"WEIGHTS")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", NAMED)
async def test_any_file_that_is_loaded_counts_even_if_it_keeps_its_size_and_time(folder, name):
    before = files_of(started(folder, *NAMED[name]))
    contents = await before.read_contents()
    after_a_tick()
    overwrite(folder / name)
    after = files_of(started(folder, *NAMED[name]))
    assert await before.have_changed()
    assert len({*before.fingerprints(""), *after.fingerprints("")}) == 4
    assert contents != await after.read_contents()


@pytest.mark.parametrize(
    ("flags", "variables", "same"),
    [
        (("-c", "99", "--temp", "-1", "--port", "1", "-ngl", "3", "--no-webui", "-ub", "256"), {}, True),
        (("--api-key-file", "other.gguf", "-a", "name"), {"LLAMA_ARG_THREADS": "2", "LLAMA_API_KEY": "k"}, True),
        (("-ctk", "q8_0"), {}, False),
        (("--rope-freq-base", "10100"), {}, False),
        (("--a-later-flag",), {}, False),
        ((), {"LLAMA_ARG_YARN_ORIG_CTX": "512"}, False),
    ],
)
def test_a_flag_counts_unless_it_is_known_to_leave_the_state_alone(folder, flags, variables, same):
    assert (identity(started(folder, *flags, **variables)) == identity(started(folder))) == same


@pytest.mark.parametrize(
    ("text", "same"), [("[*]\nrope-scale = 2 ; twice", False), ("temp = 1\n[other]\nrope-scale = 2", True)]
)
def test_the_config_file_counts_as_flags_do(folder, text, same):
    before = identity(started(folder))
    (folder / "llama.cpp").mkdir()
    (folder / "llama.cpp" / "config.ini").write_text(text)
    assert (identity(started(folder)) == before) == same


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("[default]\nrope-scale = 3\n[*]\nrope-scale = 2", True),
        ("[default]\nrope-scale = 2\n[*]\nrope-scale = 3", False),
        ("[*]\nrope-scale = 2\n[default]\nrope-scale = 3\n[default]", False),
    ],
)
def test_the_config_file_s_sections_count_in_the_order_in_which_the_engine_applies_them(folder, text, same):
    config = folder / "llama.cpp" / "config.ini"
    config.parent.mkdir()
    config.write_text("[*]\nrope-scale = 2\n[default]\nrope-scale = 3")
    before = identity(started(folder))
    config.write_text(text)
    assert (identity(started(folder)) == before) == same


def test_the_context_counts_for_a_model_whose_rope_depends_on_it(folder):
    assert identity(started(folder), context=8192) == identity(started(folder))
    (folder / SHARDS[0]).write_bytes(b"GGUF" + LONG_ROPE)
    assert identity(started(folder), context=8192) != identity(started(folder))


@pytest.mark.parametrize("swapped", ["nothing", "file", "link", "folder"])
def test_files_that_took_the_place_of_others_after_the_start_identify_nothing(folder, swapped):
    (link := folder / "link.gguf").symlink_to("lora.gguf")
    process = started(folder, "--lora", "link.gguf")
    after_a_tick()
    (folder / "unrelated").touch()
    after_a_tick()
    if swapped == "file":
        (folder / "other.gguf").replace(folder / "lora.gguf")
    elif swapped == "link":
        link.unlink()
        link.symlink_to("other.gguf")
    elif swapped == "folder":
        folder.rename(folder.with_name("new")).rename(folder)
    assert bool(identity(process)) == (swapped == "nothing")


def test_a_model_that_the_server_downloaded_is_known_with_the_projector_beside_it(folder):
    process = replace(started(folder), arguments=("llama", "serve", "-hf", "a/b"))
    after_a_tick()
    for name in ("b.gguf", "mmproj-b.gguf"):
        (folder / name).write_bytes(b"downloaded")
    files, _, projector_seen = read_installation(process, "b.gguf", 4096)
    assert (files.loaded, projector_seen, len(files.versions)) == (True, True, 2)


def test_files_of_which_one_has_gone_identify_nothing(folder):
    assert files_of(started(folder, "--lora", "gone.gguf")) is None


async def test_a_process_is_found_only_at_its_own_address(llama):
    before = time.time()
    engine = await llama("attention", "-c", 256)
    found = find_process(PROGRAM, "localhost", engine.port)
    assert found.arguments == tuple(engine.command)
    assert before - CLOCK_TICK < found.started < time.time()
    assert find_process(PROGRAM, "gpu.example", engine.port) is None
    assert find_process(PROGRAM, "127.0.0.2", engine.port) is None
