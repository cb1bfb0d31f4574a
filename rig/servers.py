"""Servers as child processes on free loopback ports, for tests and benchmarks alike."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import aiohttp
import psutil

from rig.make_models import model_path
from rig.paced import Pace
from rig.tools import llama_server

LOOPBACK = "127.0.0.1"
MILEPOST = Path(sys.executable).with_name("milepost")
START_SECONDS = 90
STOP_SECONDS = 5

Argument = str | int | Path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


async def tokens_read(*engines: str) -> int:
    """Prompt tokens that these llama-servers have computed since they started, by their own counters."""
    return round(sum([await counter(engine, "llamacpp:prompt_tokens_total") for engine in engines]))


async def counter(url: str, name: str, query: str = "", /, **labels: str) -> float:
    """Return the sum of a Prometheus metric's samples, or of those that have these `labels`."""
    async with aiohttp.ClientSession() as http, http.get(f"{url}/metrics{query}", raise_for_status=True) as response:
        lines = (await response.text()).splitlines()
    samples = [line for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
    for label, value in labels.items():
        samples = [line for line in samples if f'{label}="{value}"' in line]
    return sum(float(line.rpartition(" ")[2]) for line in samples)


class Server:
    """A program that takes `--host` and `--port`. It runs in `folder`, and its output goes to `log_path` there."""

    start_seconds = START_SECONDS

    def __init__(
        self,
        command: Sequence[Argument],
        folder: Path,
        *,
        label: str,
        ready_path: str = "/health",
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = free_port()
        self.name = f"{LOOPBACK}:{self.port}"
        self.url = f"http://{self.name}"
        self.command = [*map(str, command), "--host", LOOPBACK, "--port", str(self.port)]
        self.folder = folder
        self.log_path = folder / f"{label}-{self.port}.log"
        self.ready_path = ready_path
        # The settings of whoever runs this must not reach the servers under test.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MILEPOST_", "LLAMA_"))}
        # No balancer is in front, so a replica that is stopped need not wait for one.
        self.env = {**inherited, "MILEPOST_DRAIN_DELAY": "0", **(env or {})}
        self.process: subprocess.Popen[bytes] | None = None

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    async def start(self) -> Self:
        """Returns once `ready_path` answers 200. The log carries on across restarts."""
        self._spawn()
        try:
            await self._until_ready()
        except BaseException:
            await self.stop(signal.SIGKILL)
            raise
        return self

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        """Pass `signal.SIGKILL` for a crash."""
        if self.process is None:
            return
        self.process.send_signal(how)
        try:
            await asyncio.to_thread(self.process.wait, STOP_SECONDS)
        except subprocess.TimeoutExpired:
            await self.stop(signal.SIGKILL)

    async def restart(self) -> Self:
        await self.stop()
        return await self.start()

    async def is_ready(self, response: aiohttp.ClientResponse) -> bool:
        return response.status == 200

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def _spawn(self) -> None:
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    async def _until_ready(self) -> None:
        deadline = time.monotonic() + self.start_seconds
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as http:
            while self.alive and time.monotonic() < deadline:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get(self.url + self.ready_path) as response:
                        if await self.is_ready(response):
                            return
                await asyncio.sleep(0.05)
        fate = f"was not ready after {self.start_seconds} s" if self.alive else "exited"
        raise RuntimeError(f"{' '.join(self.command)} {fate}:\n{self.log()[-3000:]}")


class ServerWithChildren(Server):
    """A server whose child processes, such as an engine's core, would outlive it if it were killed."""

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        children = []
        if self.process and self.alive:
            children = psutil.Process(self.process.pid).children(recursive=True)
        await super().stop(how)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


class LlamaServer(Server):
    """llama-server on one of the models of `make_models`, serving it as "tiny".

    `flags` override the defaults. `old` runs build 9222 in place of today's. With a `pace` it is the paced engine.
    """

    def __init__(self, kind: str, *flags: Argument, folder: Path, old: bool = False, pace: Pace | None = None) -> None:
        program, env = llama_server(old)
        if pace:
            env = env | pace.environment()
        command: list[Argument] = [program, "-m", model_path(kind).absolute(), "--metrics"]
        for short, long, value in (("-a", "--alias", "tiny"), ("-t", "--threads", "1"), ("-c", "--ctx-size", "32768")):
            if short not in flags and long not in flags:
                command += [long, value]
        if kind == "window" and "--slot-save-path" in flags and "--batch-size" not in flags:
            command += ["--batch-size", 512]  # with a larger one, Milepost would not use its files
        super().__init__([*command, *flags], folder, label="llama-server", env=env)

    async def tokens_read(self) -> int:
        return await tokens_read(self.url)


class MilepostServer(Server):
    """`milepost serve`, by default the one installed beside this Python. Its state stays in `folder`."""

    def __init__(
        self,
        backends: Sequence[str],
        *flags: Argument,
        folder: Path,
        program: Path = MILEPOST,
        ready_path: str = "/readyz",
        env: Mapping[str, str] | None = None,
    ) -> None:
        command: list[Argument] = [program, "serve", *(f"--backend={url}" for url in backends), *flags]
        env = {"XDG_STATE_HOME": str(folder / "state"), **(env or {})}
        super().__init__(command, folder, label="milepost", ready_path=ready_path, env=env)
