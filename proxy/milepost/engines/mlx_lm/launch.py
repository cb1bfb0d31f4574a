"""The command line of `mlx_lm.server`, for `milepost run`."""

import re
from collections.abc import Mapping
from typing import ClassVar

from milepost.engines.launch import Flag, Launcher


class MlxLmLauncher(Launcher):
    """The server takes no key, so only its loopback port keeps it private."""

    program = re.compile(r"mlx_lm(\.server)?")
    reported: ClassVar[Mapping[str, Flag]] = {"prompt-cache-size": Flag(("--prompt-cache-size",))}
