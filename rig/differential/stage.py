"""The servers of each arm, and how an incident is brought about on them."""

import asyncio
import json
import math
import signal
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import psutil
from tokenizers import CompiledTokenizer, Tokenizer

from rig.differential.bodies import MODEL
from rig.differential.day import ClockJump, Incident, Reload, Restart, Setup
from rig.differential.engine_log import READY, read_activity
from rig.differential.record import Attempt, Prompt, Record, Span
from rig.make_models import model_path
from rig.preload import shared_library
from rig.run_server import RunServer, llama_command
from rig.servers import LOOPBACK, Argument, MilepostServer, Server
from rig.tools import chat_template, llama_server, smollm2_file

TAP = Path(__file__).with_name("tap.c")
WALL_CLOCK = Path(__file__).with_name("wall_clock.c")
RESTART_TIMEOUT = 60
GRACE_SECONDS = 1


@cache
def _tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(str(smollm2_file("tokenizer.json"))).compile()


class Direct:
    """The engine alone. Clients talk to `front`, and the engine writes to the log of `engine`."""

    def __init__(self, setup: Setup, folder: Path, *engine_flags: Argument) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.setup = setup
        self.folder = folder
        self.outages: list[Span] = []
        self.engine = Server(
            self._engine_command(*engine_flags), folder, label="engine", env=self._engine_environment()
        )
        self.front = self.engine
        self._ports = ExitStack()
        self._reserve_port(self.engine)

    async def start(self) -> None:
        await self.engine.start()

    async def stop(self) -> None:
        await self.engine.stop(signal.SIGKILL)
        self._ports.close()

    async def bring_about(self, incident: Incident) -> None:
        if not isinstance(incident, Restart):
            return
        began = time.monotonic()
        self.outages.append(Span(began, math.inf))
        await self._restart_engine(incident.crash)
        self.outages[-1] = Span(began, time.monotonic())

    def starved(self) -> float:
        """Return the seconds so far for which Milepost was ready to run, and had no core."""
        return 0

    def record(self, attempts: Sequence[Attempt]) -> Record:
        """Return the arm's record. It reads files, and so blocks."""
        prompts = []
        for path in sorted((self.folder / "prompts").iterdir()):
            text = path.read_bytes().decode(errors="replace")
            arrived = (int(path.stem) + 1) / 1000  # the name is rounded down
            prompts.append(Prompt(arrived, text, tokens=len(_tokenizer().encode(text).ids)))
        activity = read_activity(self.engine.log())
        return Record(tuple(attempts), tuple(prompts), activity, tuple(self.outages), _tracebacks(self.front.log()))

    async def _restart_engine(self, crash: bool) -> None:
        assert self.engine.process
        await _end(psutil.Process(self.engine.process.pid), crash)
        await self.engine.stop()
        await self.engine.start()

    def _reserve_port(self, server: Server) -> None:
        """Keep the port from other days' servers while this one is down. It can bind beside a socket that is deaf."""
        holder = self._ports.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, server.port))

    def _engine_command(self, *flags: Argument) -> list[Argument]:
        setup = self.setup
        command = llama_command("-m", model_path(setup.model), "--alias", MODEL, "-c", setup.pool, *setup.engine_flags)
        if setup.parallel:
            command += ["-np", setup.parallel]
        if setup.template:
            command += ["--chat-template-file", chat_template(setup.template)]
        return [*command, "-lv", 4, "--log-prompts-dir", self.folder / "prompts", *flags]

    def _engine_environment(self) -> dict[str, str]:
        environment = llama_server()[1] | self.setup.pace.environment()
        environment["LD_PRELOAD"] = f"{shared_library(TAP)}:{environment['LD_PRELOAD']}"
        return environment


class Proxied(Direct):
    """What the arms with Milepost share: its config file, its wall clock and its process."""

    def __init__(self, setup: Setup, folder: Path, *engine_flags: Argument) -> None:
        super().__init__(setup, folder, *engine_flags)
        self._config = folder / "milepost.toml"
        self._edits = 0
        self._shift_file = folder / "wall-clock-shift"
        self._shift = 0
        self._shift_file.write_bytes(struct.pack("q", 0))

    async def start(self) -> None:
        self._config.write_text(self._config_text())
        await self.front.start()

    async def bring_about(self, incident: Incident) -> None:
        assert self.front.process
        match incident:
            case Reload(edited=edited):
                self._edits += edited
                self._config.write_text(self._config_text())
                self.front.process.send_signal(signal.SIGHUP)
            case ClockJump(seconds=seconds):
                self._shift += seconds
                with self._shift_file.open("r+b") as file:  # in place, since Milepost has it mapped
                    file.write(struct.pack("q", self._shift))
            case Restart():
                await super().bring_about(incident)

    def starved(self) -> float:
        assert self.front.process
        nanoseconds = 0
        with suppress(OSError):  # a thread has just ended
            for path in Path(f"/proc/{self.front.process.pid}/task").glob("*/schedstat"):
                nanoseconds += int(path.read_text().split()[1])
        return nanoseconds / 1e9

    def _config_text(self) -> str:
        return f"max-queue = {1000 + self._edits}\n"

    def _with_own_clock(self, environment: Mapping[str, str]) -> dict[str, str]:
        libraries = f"{shared_library(WALL_CLOCK)} {environment.get('LD_PRELOAD', '')}"
        return {**environment, "LD_PRELOAD": libraries, "WALL_CLOCK_SHIFT": str(self._shift_file)}


class Serve(Proxied):
    """`milepost serve`, before an engine that it did not start."""

    def __init__(self, setup: Setup, folder: Path, environment: Mapping[str, str]) -> None:
        engine_flags: list[Argument] = []
        flags: list[Argument] = []
        if setup.mode == "serve --steer store":
            slots = folder / "slots"
            slots.mkdir(parents=True)
            engine_flags = ["--slot-save-path", slots]
            flags = ["--steer", "store", "--checkpoint-dir", slots]
        super().__init__(setup, folder, *engine_flags)
        environment = self._with_own_clock(environment)
        self.front = MilepostServer([], "--config", self._config, *flags, folder=folder, env=environment)
        self._reserve_port(self.front)

    async def start(self) -> None:
        await self.engine.start()
        await super().start()

    async def stop(self) -> None:
        await self.front.stop(signal.SIGKILL)
        await super().stop()

    def _config_text(self) -> str:
        table = f'[[backend]]\nurl = "{self.engine.url}"\n'
        if self._edits:
            table += f'models = ["other-name-{self._edits}"]\n'
        return table


class Run(Proxied):
    """`milepost run`, which starts the engine and brings it back."""

    def __init__(self, setup: Setup, folder: Path, environment: Mapping[str, str]) -> None:
        super().__init__(setup, folder)
        environment = self._with_own_clock({**self._engine_environment(), **environment})
        self._run = RunServer(self._engine_command(), "--config", self._config, folder=folder, env=environment)
        self.front = self.engine = self._run
        self._reserve_port(self.front)

    async def _restart_engine(self, crash: bool) -> None:
        starts = self._run.log().count(READY)
        for engine in self._run.engines:
            await _end(engine, crash)
        deadline = time.monotonic() + RESTART_TIMEOUT  # after which the outage excuses nothing more
        while self._run.log().count(READY) == starts and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)


def through_milepost(setup: Setup, folder: Path, environment: Mapping[str, str]) -> Proxied:
    """Return the arm with Milepost, whose process gets these further variables."""
    if setup.mode == "run":
        return Run(setup, folder, environment)
    return Serve(setup, folder, environment)


async def _end(engine: psutil.Process, crash: bool) -> None:
    """End an engine as a supervisor would. With a request in progress it never ends on SIGTERM alone."""
    with suppress(psutil.NoSuchProcess):
        if not crash:
            engine.terminate()
            await asyncio.sleep(GRACE_SECONDS)
        engine.kill()


def _tracebacks(log: str) -> tuple[str, ...]:
    found = []
    for line in log.splitlines():
        if line.startswith("{") and "Traceback (most recent call last)" in line:
            with suppress(ValueError):  # the engine wrote into the same line
                line = json.loads(line).get("exception", line)
            found.append(line)
    return tuple(found)
