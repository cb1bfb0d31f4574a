"""The command line of `mlx_lm.server`, for `milepost run`."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Self

from milepost.engines.launch import Additions, Flag, Launcher
from milepost.engines.mlx_lm.python_path.milepost_launcher.protocol import (
    FOLDER_VARIABLE,
    KEY_VARIABLE,
)

PYTHON_PATH = Path(__file__).with_name("python_path")
# The first line of a script whose Python ignores PYTHONPATH, as pipx writes them.
_ISOLATING_SHEBANG = re.compile(rb"#!(?P<python>/\S*python[\d.]*) -s?[EI]s?\s*")
MAX_SHEBANG_BYTES = 1024


class MlxLmLauncher(Launcher):
    """The server takes no key and saves nothing, so it is started through `python_path`."""

    program = re.compile(r"mlx_lm(\.server)?")
    reported: ClassVar[Mapping[str, Flag]] = {"prompt-cache-size": Flag(("--prompt-cache-size",))}
    key_variable = KEY_VARIABLE
    saves_slots = True

    def prepare(self, additions: Additions) -> None:
        """Add the private address, and the launcher with its key and its folder."""
        super().prepare(additions)
        if not self.keys:  # the launcher's routes would be open to every user of the machine
            return
        environ = self.command.environ
        self._stop_isolating()
        folders = [str(PYTHON_PATH), environ.get("PYTHONPATH", "")]
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        self.command.added.append("(through Milepost's launcher)")
        if additions.saves and additions.slot_folder:
            environ[FOLDER_VARIABLE] = str(additions.slot_folder.absolute())

    def rules_out_other_keys(self, running: Self) -> bool:
        """Return True: a key of the server's own would be checked too, and refuse Milepost."""
        return True

    def _stop_isolating(self) -> None:
        """Name a script's Python, if the script's first line would have it ignore PYTHONPATH."""
        command = self.command
        word = command.program[-1]
        script = shutil.which(word, path=command.environ.get("PATH"))
        wrapper_finds_it = len(command.program) > 1 and "/" not in word  # perhaps on another PATH
        if script is None or wrapper_finds_it:
            return
        with suppress(OSError), Path(script).open("rb") as file:
            if shebang := _ISOLATING_SHEBANG.fullmatch(file.readline(MAX_SHEBANG_BYTES)):
                command.program[-1:] = [os.fsdecode(shebang["python"]), script]
                command.environ.pop("PYTHONPATH", None)  # the user's own is still ignored
