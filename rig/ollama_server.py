"""A real Ollama with a home of its own, a stand-in for a later one, and a registry to pull from."""

import asyncio
import json
import shutil
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.test_utils import TestServer
from ollama import AsyncClient

from rig.make_models import model_path
from rig.servers import LOOPBACK, Server
from rig.tools import find_program, llama_server

CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def home_variables(home: Path) -> dict[str, str]:
    """Return the variables that keep Ollama's files under `home`, and keep it from calling its makers."""
    home.mkdir(exist_ok=True)
    return {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}


async def ollama_command(url: str, home: Path, *words: str) -> str:
    """Run one of Ollama's own commands against a server, and return its output. Raises RuntimeError if it fails."""
    process = await asyncio.create_subprocess_exec(
        find_program("ollama"),
        *words,
        env={**home_variables(home), "OLLAMA_HOST": url},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    output, errors = await process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode(errors="replace"))
    return output.decode(errors="replace")


class OllamaServer(Server):
    def __init__(self, folder: Path) -> None:
        super().__init__([], folder, label="ollama", ready_path="/api/version")
        self._blobs: dict[str, str] = {}  # Ollama hangs up on the upload of one that it has
        self.command = [find_program("ollama"), "serve"]  # it takes its address from the environment
        self.env = {name: value for name, value in self.env.items() if not name.startswith("OLLAMA_")}
        self.env |= {**home_variables(folder / f"ollama-{self.port}"), "OLLAMA_HOST": self.name}

    async def add(self, name: str, kind: str) -> None:
        """Uploads the file; nothing is pulled."""
        async with AsyncClient(self.url) as client:
            if kind not in self._blobs:
                self._blobs[kind] = await client.create_blob(model_path(kind))
            files = {"model.gguf": self._blobs[kind]}
            await client.create(name, files=files, template=CHATML, parameters={"num_thread": 1, "num_predict": 4})


@asynccontextmanager
async def registry_of(models: Path, name: str, folder: Path) -> AsyncIterator[str]:
    """Offer a copy of one model of an Ollama's folder on loopback, and yield the name by which to pull it."""
    shutil.copytree(models, folder)

    async def send_manifest(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(next(folder.glob(f"manifests/*/library/{name}/latest")))  # noqa: ASYNC240

    async def send_blob(request: web.Request) -> web.StreamResponse:
        blob = folder / "blobs" / request.match_info["digest"].replace(":", "-")
        return web.FileResponse(blob, headers={"Location": str(request.url)})  # Ollama asks where to download it

    app = web.Application()
    app.router.add_get(f"/v2/library/{name}/manifests/latest", send_manifest)
    app.router.add_get(f"/v2/library/{name}/blobs/{{digest}}", send_blob)
    async with TestServer(app, host=LOOPBACK) as server:
        yield f"{LOOPBACK}:{server.port}/library/{name}"


class StandIn:
    """The command and variables of `ollama_front`, and what its runners have done.

    `models` has the kind of tiny model for each name. Those whose names start with "native" are rendered by their
    runner, and the others by the front. With `old` the runners are build 9222.
    """

    def __init__(self, folder: Path, models: Mapping[str, str], *, old: bool = False) -> None:
        listed = {
            f"{name}:latest": {"weights": str(model_path(kind)), "renders": not name.startswith("native")}
            for name, kind in models.items()
        }
        (folder / "models.json").write_text(json.dumps(listed))
        self._runs = folder / "runs.jsonl"
        runner, variables = llama_server(old)
        self.command = [sys.executable, "-P", str(Path(__file__).with_name("ollama_front.py")), runner]
        self.variables = {"LD_LIBRARY_PATH": "", **variables, "OLLAMA_MODELS": str(folder)}

    @property
    def runs(self) -> list[dict[str, Any]]:
        """List each prompt's `tokens`, how many were `cached`, and the `runner` by its process id."""
        return [json.loads(line) for line in self._runs.read_text().splitlines()]


class StandInServer(Server):
    """A `StandIn` that runs by itself, as for `milepost serve`."""

    def __init__(self, stand_in: StandIn, folder: Path) -> None:
        super().__init__([], folder, label="ollama-front", ready_path="/api/version", env=stand_in.variables)
        self.command = stand_in.command
        self.env["OLLAMA_HOST"] = self.name
