"""Runs Aider through a session that edits a file at every turn, and returns the requests that it sent.

Aider has no tools. It lays out each prompt afresh: its instructions, a map of the repository, the history, the files as
they are now, and the request. The history grows in the middle, so no prompt extends the one before.
"""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from aiohttp import web

from rig.clients.backend import CONNECTION_HEADERS, OffScript
from rig.clients.install import PythonPackage
from rig.clients.programs import MODEL
from rig.clients.projects import BUG, FIX, SHOP
from rig.clients.recording import Request
from rig.clients.streams import Reply, event_stream
from rig.servers import LOOPBACK

PACKAGE = PythonPackage("aider-chat", "0.86.2", "aider")
CONTEXT = 65_536
SESSION_TIMEOUT = 300
ROUTE = "/v1/chat/completions"
EDITED = SHOP.module(0)
MORE_NOUNS = ("basket", "coupon", "supplier", "bundle", "courier", "review", "label", "voucher")
MAX_MODULES = len(SHOP.nouns) + len(MORE_NOUNS)  # the map of so many nearly fills the 4,096 tokens that Aider gives it
SIDE_ANSWER = "feat: Extend the queries over orders"  # for a commit's message, and for a summary of the history
OFFLINE = ("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-detect-urls")
UNATTENDED = ("--yes-always", "--no-fancy-input", "--no-pretty", "--no-show-model-warnings", "--no-gitignore")
EDIT_FORMATS = {
    "diff": ("--edit-format", "diff"),  # its choice for most of the models that it knows
    "whole": (),  # its default for any other: the model writes out the whole file
}


@dataclass(frozen=True, slots=True)
class Change:
    """What the user asks for in one turn, and the edit with which the model answers."""

    prompt: str
    old: str
    new: str


def changes(turns: int) -> list[Change]:
    """Returns a session that fixes the project's bug, and then adds one query at each turn."""
    session = [Change("Each page has one item too many. Fix it.", f"    return {BUG}\n", f"    return {FIX}\n")]
    anchor = "def page(items, limit):\n"
    for number in range(turns - 1):
        field, least = SHOP.fields[number % len(SHOP.fields)], 10 * (number + 1)
        query = (
            f"def {field}_from_{least}(items):\n"
            f'    """Return the orders whose {field} is at least {least}, the highest first."""\n'
            f"    found = [order for order in items if order.{field} >= {least}]\n"
            f"    return sorted(found, key=lambda order: -order.{field})\n\n\n"
        )
        session.append(Change(f"Add a query for a {field} of at least {least}, highest first.", anchor, query + anchor))
    return session


async def record(edit_format: str, session: Sequence[Change], modules: int = MAX_MODULES) -> list[Request]:
    """Returns Aider's requests, those for its commits' messages and its summaries among them."""
    program = await asyncio.to_thread(PACKAGE.install)
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        home = Path(folder)
        project = home / SHOP.name
        replace(SHOP, nouns=(*SHOP.nouns, *MORE_NOUNS)[:modules]).write(project)
        backend = _Backend(edit_format, session, (project / EDITED).read_text())
        async with backend.serving() as url:
            command = [*program, *_configure(url, home), *EDIT_FORMATS[edit_format], EDITED]
            output = await _run(command, session, project=project, env=_environment(url, home))
        if backend.turns_left or (project / EDITED).read_text() != backend.source:
            raise OffScript(f"Aider did not make the session's edits:\n{output[-3000:]}")
    return backend.requests


class _Backend:
    """Answers each streamed request with the session's next edit. Aider streams nothing else."""

    def __init__(self, edit_format: str, session: Sequence[Change], source: str) -> None:
        self.requests: list[Request] = []
        self.turns_left = list(session)
        self.source = source  # as the file should be by now
        self._edit_format = edit_format

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, 0).start()
            yield f"http://{LOOPBACK}:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _handle(self, incoming: web.BaseRequest) -> web.Response:
        if incoming.method != "POST" or incoming.path != ROUTE:
            return web.Response(status=404)
        body = await incoming.json()
        headers = {name: value for name, value in incoming.headers.items() if name.lower() not in CONNECTION_HEADERS}
        if not body.get("stream"):
            self.requests.append(Request(SHOP.name, "side", ROUTE, headers, body))
            choice = {"index": 0, "message": {"role": "assistant", "content": SIDE_ANSWER}, "finish_reason": "stop"}
            return web.json_response({"id": "side", "object": "chat.completion", "model": MODEL, "choices": [choice]})
        self.requests.append(Request(SHOP.name, "main", ROUTE, headers, body))
        if not self.turns_left:
            return web.Response(status=400)
        reply = Reply("", self._answer(self.turns_left.pop(0)))
        return web.Response(text=event_stream(ROUTE, reply), content_type="text/event-stream")

    def _answer(self, change: Change) -> str:
        self.source = self.source.replace(change.old, change.new)
        listing = self.source
        if self._edit_format == "diff":
            listing = f"<<<<<<< SEARCH\n{change.old}=======\n{change.new}>>>>>>> REPLACE\n"
        return f"This edit does that, and leaves the other queries as they are.\n\n{EDITED}\n```python\n{listing}```\n"


def _configure(url: str, home: Path) -> list[str]:
    """Returns Aider's arguments. With a file that describes the model, it downloads no list of models."""
    model = f"openai/{MODEL}"
    metadata = home / "metadata.json"
    metadata.write_text(
        json.dumps({model: {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}})
    )
    (home / ".gitconfig").write_text("[user]\nname = Ann\nemail = ann@example.com\n")
    backend = ("--openai-api-base", f"{url}/v1", "--openai-api-key", "unused")
    return ["--model", model, "--model-metadata-file", str(metadata), *backend, *OFFLINE, *UNATTENDED]


def _environment(url: str, home: Path) -> dict[str, str]:
    """Returns Aider's variables. The backend is also the HTTP proxy, and refuses whatever it still tries to fetch."""
    offline = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": LOOPBACK, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return {"PATH": os.environ["PATH"], "HOME": str(home), **offline}


async def _run(command: list[str], session: Sequence[Change], *, project: Path, env: dict[str, str]) -> str:
    """Types the session's prompts, and returns what Aider printed."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, cwd=project, env=env, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT
    )
    typed = "".join(f"{change.prompt}\n" for change in session)
    try:
        output, _ = await asyncio.wait_for(process.communicate(typed.encode()), SESSION_TIMEOUT)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return output.decode(errors="replace")
