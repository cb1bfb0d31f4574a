"""The parts of `milepost run` in the test's own process, where they start sooner and their limits can be patched."""

import asyncio
import os
import shlex
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from milepost.app import Proxy, serving
from milepost.cli.sidecar import Sidecar
from milepost.cli.supervisor import Supervisor
from rig.make_models import model_path
from rig.run_server import engines_under, llama_command, user_environment
from tests.support.client import Client, client_of, until


def small_llama(*flags):
    return [str(word) for word in llama_command("-m", model_path("attention"), "-c", 2048, *flags)]


def script(text, name="start.sh"):
    """Write a shell script into the working folder, and return its command. `ENGINE` in it is a small llama-server."""
    Path(name).write_text(f"#!/bin/bash\n{text.replace('ENGINE', shlex.join(small_llama()))}\n")
    Path(name).chmod(0o755)
    return [f"./{name}"]


@dataclass
class Run:
    sidecar: Sidecar
    supervisor: Supervisor
    proxy: Proxy
    client: Client
    supervising: asyncio.Task

    @property
    def engines(self):
        return engines_under(os.getpid())

    async def ready(self):
        await until(lambda: self.supervisor.has_served or self.supervising.done())
        if self.supervising.done():
            raise AssertionError(f"it ended with {self.supervising.result()}")


@asynccontextmanager
async def supervised(words, flags=None, engine="llama.cpp", **variables):
    """Yield a `Run` at once, while its engine starts. Its files are in the working folder."""
    environ = {**os.environ, **user_environment(Path.cwd()), **variables}
    flags = {"engine": engine, "port": "0", "steer": "hints", "drain-timeout": "0", **(flags or {})}
    with closing(Sidecar(words, flags, environ)) as sidecar:
        supervisor = Supervisor(sidecar)
        try:
            async with serving(sidecar.settings, sidecar.folder.path) as proxy, client_of(proxy.url) as client:
                supervising = asyncio.create_task(supervisor.supervise(proxy, lambda: None))
                try:
                    yield Run(sidecar, supervisor, proxy, client, supervising)
                finally:
                    supervising.cancel()
        finally:
            supervisor.engine.kill()
            await supervisor.engine.stop()
