"""Python runs this at its start. It turns mlx-lm's server into the launcher, and no other program.

That finds the right Python whatever has started it: `uv run`, a shim or a start script.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

HERE = Path(__file__).parent
SERVER = "mlx_lm.server"


def launchers_command(words: list[str], arguments: list[str]) -> list[str] | None:
    """Return the words to run Python with in place of its `words`, or None for another program.

    `arguments` are the last of those words, which the program itself gets.
    """
    before = words[1 : len(words) - len(arguments)]
    if not before:
        return None
    *options, program = before
    if Path(program).name == "mlx_lm" and arguments[:1] == ["server"]:
        arguments = arguments[1:]
    elif Path(program).name != SERVER:
        return None
    options = [option for option in options if option != "-m"]
    return [*options, str(HERE / "run_launcher.py"), SERVER, *arguments]


def _run_hidden_sitecustomize() -> None:
    """Run the module of this name that Python would have found without this folder."""
    other_folders = [folder for folder in sys.path if Path(folder) != HERE]
    spec = PathFinder.find_spec("sitecustomize", other_folders)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    if command := launchers_command(getattr(sys, "orig_argv", []), sys.argv[1:]):
        if sys.argv[0] == "-m":  # which looks in the working folder first, as for a clone of mlx-lm
            os.environ["PYTHONPATH"] += f"{os.pathsep}{Path.cwd()}"
        os.execv(sys.executable, [sys.executable, *command])
    _run_hidden_sitecustomize()
