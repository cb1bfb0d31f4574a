"""Make what the checkpoint store decides independent of how fast the machine is, for tests.

The store weighs each save and restore against the prefill that it spares, at measured speeds, and takes a probe's step
only if it will be quick. With a tiny model all of these take milliseconds, so which is cheaper differs between
machines. A *steady* Milepost takes files to cost nothing and every step to be quick. The prices themselves are tested
with given speeds, and no engine.
"""

import os
from collections.abc import Callable
from pathlib import Path

from milepost.engines.llamacpp import probe
from milepost.store.backend import StoreBackend
from milepost.store.io import ram_folder

FILE_SECONDS = 1e-9
STEP_SECONDS = 1e6
MIN_FREE_RAM = 16 * 1024**2  # enough for the tiny models, and less than a container has


def make_steady(replace: Callable[[object, str, object], None] = setattr) -> None:
    """Make the Mileposts of this process steady."""
    replace(StoreBackend, "save_seconds", lambda *_: FILE_SECONDS)
    replace(StoreBackend, "restore_seconds", lambda *_: FILE_SECONDS)
    replace(probe, "MAX_STEP_SECONDS", STEP_SECONDS)
    replace(ram_folder, "MIN_FREE", MIN_FREE_RAM)


def steady_python_path() -> str:
    """Return a PYTHONPATH under which every `milepost` command is steady, by way of `startup/sitecustomize.py`."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    return os.pathsep.join(filter(None, folders))
