"""This module runs `milepost run` as a user's shell would, and looks at the engine behind it."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from rig.servers import LOOPBACK, MILEPOST, Argument, Server
from rig.tools import llama_server

COUNTER = "llamacpp:prompt_tokens_total"


def user_environment(folder: Path) -> dict[str, str]:
    """Return the variables that keep the files of `milepost run` under `folder`, and let llama-server start."""
    homes = {f"XDG_{name.upper()}_HOME": str(folder / name) for name in ("cache", "state", "config")}
    return homes | llama_server()[1]


def llama_command(*flags: Argument) -> list[Argument]:
    return [llama_server()[0], "-t", 1, "--metrics", *flags]


def engines_under(pid: int) -> list[psutil.Process]:
    """List the llama-servers that descend from a process, a router before its children."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == "llama-server" and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def private_key(engine: psutil.Process) -> str:
    words = engine.cmdline()
    if "--api-key-file" in words:  # as behind a script
        return Path(words[words.index("--api-key-file") + 1]).read_text()
    return str(engine.environ().get("LLAMA_API_KEY", "none"))


async def tokens_read(engine: psutil.Process) -> int:
    """Return the prompt tokens that a private llama-server has computed, Milepost's own requests included."""
    words = engine.cmdline()
    url = f"http://{LOOPBACK}:{words[words.index('--port') + 1]}/metrics"
    headers = {"Authorization": f"Bearer {private_key(engine)}"}
    async with aiohttp.ClientSession() as http, http.get(url, headers=headers, raise_for_status=True) as response:
        lines = (await response.text()).splitlines()
    return round(sum(float(line.split()[-1]) for line in lines if line.startswith(COUNTER)))


class RunServer(Server):
    """This is `milepost run FLAGS -- ENGINE`. The host and the port are given to the engine, as a user's would be."""

    def __init__(
        self,
        engine: Sequence[Argument],
        *flags: Argument,
        folder: Path,
        program: Path = MILEPOST,
        ready_path: str = "/health",
        env: Mapping[str, str] | None = None,
    ) -> None:
        env = {**user_environment(folder), **(env or {})}
        super().__init__([program, "run", *flags, "--", *engine], folder, label="run", ready_path=ready_path, env=env)

    @property
    def engines(self) -> list[psutil.Process]:
        assert self.process
        return engines_under(self.process.pid)

    async def press_ctrl_c(self) -> int:
        """Interrupt its whole process group, as a terminal does, and return its status."""
        assert self.process
        os.killpg(self.process.pid, signal.SIGINT)
        return await asyncio.to_thread(self.process.wait)

    def _spawn(self) -> None:
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
