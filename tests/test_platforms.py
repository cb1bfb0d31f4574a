"""The branches that only macOS and Windows take, with what those systems lack taken away."""

import os
import re
import resource
import socket
import stat
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from packaging.requirements import Requirement

from milepost.cli.engine_process import EngineProcess
from milepost.config.pipes import rereadable
from milepost.engines import local_process
from milepost.gateway.http.server import raise_file_limit
from milepost.store.io.pressure import read_gauges
from milepost.store.io.ram_folder import RamFolder
from rig.tools import ROOT
from tests.support.pipes import pipe_with
from tests.support.toy_files import PLENTY, A, ToyFolder, ids, toy_file

ON_WINDOWS = """
import sys
sys.modules |= dict.fromkeys(["fcntl", "resource", "uvloop", "termios", "pwd", "grp"])
from milepost.cli import main
sys.platform = "win32"
print([main([word]) for word in ("--version", "run", "serve", "status")])
"""


@pytest.fixture
def macos(monkeypatch):
    for name in ("memfd_create", "posix_fallocate", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(time, "CLOCK_BOOTTIME", raising=False)
    monkeypatch.setattr(local_process, "sys", SimpleNamespace(platform="darwin"))
    mounts = [SimpleNamespace(mountpoint="/", fstype="apfs"), SimpleNamespace(mountpoint="/dev", fstype="devfs")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)


def test_on_windows_the_command_loads_without_unixs_modules_and_says_to_use_wsl():
    done = subprocess.run([sys.executable, "-c", ON_WINDOWS], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 2, 2, 2]"
    assert ["in WSL" in line for line in done.stderr.splitlines()] == [True] * 3


def test_uvloop_is_required_everywhere_but_on_windows():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (uvloop,) = [Requirement(line) for line in listed if line.startswith("uvloop")]
    needed = [uvloop.marker.evaluate({"sys_platform": name}) for name in ("linux", "darwin", "win32")]
    assert needed == [True, True, False]


def test_on_macos_a_pipes_copy_is_a_private_file(macos):
    copy = rereadable(Path(pipe_with("secret")))
    assert not copy.is_relative_to("/proc")
    assert (copy.read_text(), copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == ("secret", "secret", 0o600)


def test_on_macos_no_folder_is_taken_to_be_in_ram(macos, tmp_path):
    assert RamFolder.make({}) is None
    assert not read_gauges(tmp_path).in_ram


async def test_on_macos_a_file_is_split_and_built_again(macos, tmp_path):
    file = toy_file(ids(600), [100, 596])
    async with ToyFolder(tmp_path) as folder:
        await folder.save(A, file)
        await folder.shrink(PLENTY)
        assert await folder.load(A) == file


def test_on_macos_an_engines_process_is_found_with_the_time_of_its_start(macos):
    own = psutil.Process()
    with socket.create_server(("127.0.0.1", 0)) as listening:
        found = local_process.find_process(re.compile(re.escape(own.name())), *listening.getsockname())
    assert (found.folder, found.started) == (Path.cwd(), pytest.approx(own.create_time(), abs=30))


def test_on_macos_the_limit_on_files_is_raised_as_far_as_the_kernel_allows(monkeypatch):
    def set_limit(_, limits):
        if limits[0] > 24_576:
            raise ValueError("current limit exceeds maximum limit")

    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, resource.RLIM_INFINITY))
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    assert raise_file_limit() == 10_240


async def test_on_macos_an_engine_stops_although_its_group_of_zombies_takes_no_signal(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "killpg", refuse)
    engine = EngineProcess(["/bin/sh", "-c", "exit 3"], {})
    assert await engine.exited == 3
    await engine.stop()
