"""Run one turn of a real client through `milepost run`, by the command that it prints, and perhaps interrupt it.

The engine is the paced one, so that a prefill and a reply last long enough to be interrupted on any machine. Its log
says when, and how much of each prompt it reused.
"""

import asyncio
import os
import re
import shlex
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from rig.clients.programs import Client
from rig.make_models import model_path
from rig.paced import Pace
from rig.pauses import engine_flags
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import LOOPBACK, Argument, free_port

Phase = Literal["prefill", "reply"]

PACE = Pace(prefill=2000, step_ms=150)
ANSWER = "the the the"
TURN_TIMEOUT = 180
MIN_MAIN_TOKENS = 4000  # each client's own instructions are longer, and its side requests are shorter
REPLY_SECONDS = 0.8  # for which a reply goes on before it is interrupted
NEW_PROMPT = re.compile(r"task (\d+) \| new prompt, .* task\.n_tokens = (\d+)")


@dataclass(frozen=True, slots=True)
class Turn:
    """What the user types, and where in the engine's work on it they interrupt."""

    prompt: str
    interrupted_in: Phase | None = None


@dataclass(frozen=True, slots=True)
class Counts:
    """A turn's tokens, by the engine's account."""

    prompt: int  # of its main request
    cached: int  # of those
    read: int  # all that was prefilled meanwhile, for side requests and for Milepost too


def engine_command() -> list[Argument]:
    """Return the command of the tiny hybrid under Qwen3.5's own template, which answers in about 30 words."""
    return llama_command("-m", model_path("hybrid"), *engine_flags(), "-lv", 4)


async def take_turn(server: RunServer, client: Client, turn: Turn, *, resume: bool) -> Counts:
    log = _EngineLog(server)
    read_before = await tokens_read(server.engines[0])
    process = await _start(server, client, client.arguments(turn.prompt, resume=resume))
    output = asyncio.create_task(process.communicate())
    try:
        async with asyncio.timeout(TURN_TIMEOUT):
            task, prompt_tokens = await log.main_request()
            cached = await log.wait_for(rf"task {task} \| cached n_tokens = (\d+)")
            if turn.interrupted_in:
                await _interrupt(process, log, task, turn.interrupted_in)
            printed, _ = await asyncio.shield(output)
    except TimeoutError:
        raise RuntimeError(f"{client.title} did not finish {turn.prompt[:40]!r}:\n{log.text()[-3000:]}") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await output
    was_answered = process.returncode == 0 and ANSWER in printed.decode()
    if not turn.interrupted_in and not was_answered:
        raise RuntimeError(f"{client.title} got no answer:\n{printed.decode()}\n{log.text()[-3000:]}")
    return Counts(prompt_tokens, int(cached[1]), await tokens_read(server.engines[0]) - read_before)


class _EngineLog:
    """What the server logs from now on."""

    def __init__(self, server: RunServer) -> None:
        self._server = server
        self._start = len(server.log())

    def text(self) -> str:
        return self._server.log()[self._start :]

    async def wait_for(self, pattern: str) -> re.Match[str]:
        while not (found := re.search(pattern, self.text())):  # noqa: ASYNC110 - it is a file
            await asyncio.sleep(0.05)
        return found

    async def main_request(self) -> tuple[str, int]:
        """Wait for the turn's main request to reach a slot, and return the engine's id for it, and its length."""
        while True:
            for task, tokens in NEW_PROMPT.findall(self.text()):
                if int(tokens) >= MIN_MAIN_TOKENS:
                    return task, int(tokens)
            await asyncio.sleep(0.05)


async def _interrupt(process: asyncio.subprocess.Process, log: _EngineLog, task: str, phase: Phase) -> None:
    """Send SIGINT, which is a headless client's Esc, and wait until the engine has cancelled the request."""
    if phase == "reply":
        await log.wait_for(rf"task {task} \| init sampler")
        await asyncio.sleep(REPLY_SECONDS)
    os.killpg(process.pid, signal.SIGINT)
    await log.wait_for(rf"task {task} \| stop processing")
    if f"cancel task, id_task = {task}\n" not in log.text():
        raise RuntimeError(f"the request ended before it could be interrupted:\n{log.text()[-3000:]}")


async def _start(server: RunServer, client: Client, arguments: list[str]) -> asyncio.subprocess.Process:
    home = server.folder / client.package.program
    project = home / "project"
    project.mkdir(parents=True, exist_ok=True)
    nowhere = f"http://{LOOPBACK}:{free_port()}"
    env = await asyncio.to_thread(client.environment, home, nowhere)
    # The trap keeps the shell waiting for the client, which saves its session after SIGINT.
    line = f"trap : INT; git init -q && {await _printed_command(server, client)} {shlex.join(arguments)}"
    return await asyncio.create_subprocess_shell(
        line,
        cwd=project,
        env=env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        process_group=0,
    )


async def _printed_command(server: RunServer, client: Client) -> str:
    heading = f"\n{client.title}:\n"
    while heading not in server.log():  # noqa: ASYNC110 - it is printed just after the first answer of /health
        await asyncio.sleep(0.05)
    return server.log().rpartition(heading)[2].partition("\n")[0].strip()
