"""Installs programs from npm, PyPI and conda-forge into the user's cache folder, once for each version."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rig.tools import CACHE, Unavailable, find_program


@dataclass(frozen=True, slots=True)
class NpmPackage:
    """One version of an npm package, and the name of the program in it."""

    name: str
    version: str
    program: str

    def install(self) -> Path:
        """Returns the program's path, after installing the package if this is its first use."""
        folder = CACHE / f"{self.program}-{self.version}"
        _fill_once(folder, self._install_into)
        return folder / "node_modules" / ".bin" / self.program

    def _install_into(self, folder: Path) -> None:
        package = f"{self.name}@{self.version}"
        _run([find_program("npm"), "install", "--no-audit", "--no-fund", f"--prefix={folder}", package], package)


@dataclass(frozen=True, slots=True)
class PythonPackage:
    """One version of a package on PyPI, and the module in it that runs as a program."""

    name: str
    version: str
    module: str

    def install(self) -> list[str]:
        """Returns the program's command, after giving it a virtual environment if this is its first use."""
        folder = CACHE / f"{self.module}-{self.version}"
        _fill_once(folder, self._install_into)
        return [str(folder / "bin" / "python"), "-m", self.module]  # its own script names the draft's folder

    def _install_into(self, folder: Path) -> None:
        package = f"{self.name}=={self.version}"
        _run([sys.executable, "-m", "venv", str(folder)], package)
        _run([str(folder / "bin" / "python"), "-m", "pip", "install", "--no-compile", package], package)


@dataclass(frozen=True, slots=True)
class CondaPackage:
    """One release of a package on conda-forge, whose programs still run when their folder is renamed."""

    name: str
    version: str

    def install(self) -> Path:
        """Returns the folder of its programs, after installing the package if this is its first use."""
        folder = CACHE / f"{self.name}-{self.version}"
        _fill_once(folder, self._install_into)
        return folder / "env" / "bin"

    def _install_into(self, folder: Path) -> None:
        package = f"{self.name}={self.version}"
        channel = ("--override-channels", "--channel", "conda-forge")
        _run(
            [find_program("micromamba"), "create", "--yes", "--prefix", str(folder / "env"), *channel, package], package
        )


def _fill_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Makes a folder by way of a draft, so that an interrupted or concurrent run never leaves half a package."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=folder.parent))
    try:
        fill(draft)
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # If it does, another process has just installed it.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _run(command: Sequence[str], package: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"could not install {package}:\n{done.stderr[-1000:]}")
