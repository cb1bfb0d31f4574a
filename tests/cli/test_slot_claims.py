"""Runs that share a `--slot-save-path` of the user's keep one budget, and delete only what an ended run has left."""

import os
import shutil
from pathlib import Path

import pytest

from milepost.cli.model_folder import CATALOGUE
from milepost.cli.slot_claims import PREFIX, SlotClaim


@pytest.fixture(autouse=True)
def slots():
    Path("slots").mkdir()
    return Path("slots")


def save(*names):
    """Write files of 100 bytes, the oldest first."""
    for age, name in enumerate(names):
        Path("slots", name).write_bytes(bytes(100))
        os.utime(Path("slots", name), (age, age))
    return names


def run_of(model, *names):
    Path(model).mkdir(exist_ok=True)
    Path(model, CATALOGUE).touch()
    claim = SlotClaim(Path("slots"), Path(model).absolute())
    claim.extend(save(*names))
    return claim


def left():
    return sorted(path.name for path in Path("slots").iterdir() if not path.name.startswith(PREFIX))


def test_an_idle_run_keeps_half_of_the_budget_and_loses_its_oldest_files_but_not_its_marker():
    run_of("a", "milepost-a-marker.bin", "milepost-a-1.bin", "milepost-a-0.bin").close()
    assert run_of("b").share_of(400, trim=False) == 200
    assert len(left()) == 3
    assert run_of("c").share_of(400, trim=True) == 200
    assert left() == ["milepost-a-0.bin", "milepost-a-marker.bin"]


def test_a_running_one_loses_nothing_even_when_its_cache_has_been_cleared():
    running = run_of("a", "milepost-a-0.bin", "milepost-a-1.bin", "milepost-a-2.bin")
    shutil.rmtree("a")
    assert run_of("b").share_of(400, trim=True) == 100
    assert len(left()) == 3
    running.close()


def test_the_files_of_a_catalogue_that_is_gone_go_at_once_and_so_does_their_claim(slots):
    run_of("a", "milepost-a-marker.bin", "milepost-a-0.bin").close()
    shutil.rmtree("a")
    other = run_of("b")
    assert other.share_of(4000, trim=True) == 4000
    other.close()
    assert not list(slots.iterdir())


def test_another_host_s_catalogue_is_not_taken_to_be_gone(monkeypatch):
    run_of("a", "milepost-a-0.bin").close()
    shutil.rmtree("a")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert run_of("b").share_of(4000, trim=True) == 3900


def test_what_no_claim_lists_is_neither_counted_nor_touched(slots):
    unclaimed = save("milepost-a-notes.txt", "milepost-c-0.bin", "mine.bin")
    run_of("a", "milepost-a-0.bin").close()
    (slots / f"{PREFIX}damaged").write_text('{"groups": ["c"')
    Path("elsewhere").write_text('{"groups": ["c"]}')
    (slots / f"{PREFIX}link").symlink_to("../elsewhere")
    assert run_of("b").share_of(10, trim=True) == 10
    assert left() == list(unclaimed)


def test_a_run_is_told_of_the_files_that_the_last_one_with_its_home_left():
    run_of("a", "milepost-a-0.bin").close()
    assert run_of("a").extend(["milepost-b-marker.bin"]) == {"milepost-a-0.bin": 100}


def test_a_claim_that_has_been_deleted_is_made_again(slots):
    running = run_of("a", "milepost-a-0.bin")
    next(slots.glob(f"{PREFIX}*")).unlink()
    running.extend([])
    assert run_of("b").share_of(400, trim=True) == 200
