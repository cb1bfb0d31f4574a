"""Runs a client through its sessions, and gives the requests that it sent."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from rig.clients.backend import OffScript, ScriptedBackend
from rig.clients.programs import Client
from rig.clients.recording import Request
from rig.clients.script import Session
from rig.servers import LOOPBACK

TURN_SECONDS = 120


async def record(client: Client, sessions: Sequence[Session]) -> list[Request]:
    """Returns the requests of one user's sessions, which take turns request by request."""
    program = await asyncio.to_thread(client.package.install)
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        home = await asyncio.to_thread(Path(folder).resolve)  # The clients compare real paths.
        recorded = [await _record_session(client, session, program=program, home=home) for session in sessions]
    return [request for request in chain.from_iterable(zip_longest(*recorded)) if request]


async def _record_session(client: Client, session: Session, *, program: Path, home: Path) -> list[Request]:
    project = home / "projects" / session.project.name
    session.project.write(project)
    backend = ScriptedBackend(client, project)
    async with backend.serving() as url:
        # The backend is also the HTTP proxy, and refuses whatever a client still tries to fetch.
        offline = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": LOOPBACK}
        env = {"PATH": os.environ["PATH"], "HOME": str(home), **offline, **client.configure(url, home)}
        for number, turn in enumerate(session.turns):
            playing = asyncio.create_task(backend.play(turn))
            command = [str(program), *client.arguments(turn.prompt, resume=number > 0)]
            await _run(command, playing, project=project, env=env)
    return backend.requests


async def _run(command: list[str], playing: asyncio.Task[None], *, project: Path, env: dict[str, str]) -> None:
    """Runs the client for one turn, and raises OffScript unless it reaches the end of the script."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=project, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
        exiting = asyncio.create_task(process.wait())
        try:
            await asyncio.wait([playing, exiting], timeout=TURN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if playing.done():
                playing.result()
                await asyncio.wait([exiting], timeout=TURN_SECONDS)
            if not playing.done() or process.returncode != 0:
                log.seek(0)
                raise OffScript(f"{command[0]} did not finish its turn:\n{log.read()[-3000:]}")
        finally:
            playing.cancel()
            with suppress(ProcessLookupError):  # The group also holds any tool that the client left running.
                os.killpg(process.pid, signal.SIGKILL)
            await exiting
