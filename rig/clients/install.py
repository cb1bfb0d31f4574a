"""Installs programs from npm into the user's cache folder, once for each version."""

import shutil
import subprocess
import tempfile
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
        if not folder.exists():
            self._install_into(folder)
        return folder / "node_modules" / ".bin" / self.program

    def _install_into(self, folder: Path) -> None:
        npm = find_program("npm")
        folder.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted or concurrent run must never leave half a package under the real name.
        draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=folder.parent))
        try:
            command = [npm, "install", "--no-audit", "--no-fund", f"--prefix={draft}", f"{self.name}@{self.version}"]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise Unavailable(f"npm could not install {self.name} {self.version}:\n{done.stderr[-1000:]}")
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # If it does, another process has just installed it.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
