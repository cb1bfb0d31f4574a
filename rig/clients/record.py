"""Runs a client through its sessions, and gives the requests that it sent."""

import asyncio
import os
import shlex
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from milepost.cli import client_commands
from rig.clients.backend import OffScript, ScriptedBackend
from rig.clients.programs import MODEL, SLOT_CONTEXT, Client
from rig.clients.recording import Request
from rig.clients.script import Session

TURN_SECONDS = 120


async def record(client: Client, sessions: Sequence[Session]) -> list[Request]:
    """Returns the requests of one user's sessions, which take turns request by request."""
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        home = await asyncio.to_thread(Path(folder).resolve)  # The clients compare real paths.
        recorded = [await _record_session(client, session, home=home) for session in sessions]
    return [request for request in chain.from_iterable(zip_longest(*recorded)) if request]


async def _record_session(client: Client, session: Session, *, home: Path) -> list[Request]:
    project = home / "projects" / session.project.name
    session.project.write(project)
    backend = ScriptedBackend(client, project)
    async with backend.serving() as url:
        env = await asyncio.to_thread(client.environment, home, url)
        _, printed_command = client_commands.CLIENTS[client.title]
        start = printed_command(client_commands.Endpoint(url, MODEL, SLOT_CONTEXT, needs_key=False))
        for number, turn in enumerate(session.turns):
            playing = asyncio.create_task(backend.play(turn))
            command = f"{start} {shlex.join(client.arguments(turn.prompt, resume=number > 0))}"
            await _run(command, playing, project=project, env=env)
    return backend.requests


async def _run(command: str, playing: asyncio.Task[None], *, project: Path, env: dict[str, str]) -> None:
    """Runs the client for one turn, and raises OffScript unless it reaches the end of the script."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_shell(
            command, cwd=project, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
        exiting = asyncio.create_task(process.wait())
        try:
            await asyncio.wait([playing, exiting], timeout=TURN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if playing.done():
                playing.result()
                await asyncio.wait([exiting], timeout=TURN_SECONDS)
            if not playing.done() or process.returncode != 0:
                log.seek(0)
                raise OffScript(f"{command} did not finish its turn:\n{log.read()[-3000:]}")
        finally:
            playing.cancel()
            with suppress(ProcessLookupError):  # The group also holds any tool that the client left running.
                os.killpg(process.pid, signal.SIGKILL)
            await exiting
