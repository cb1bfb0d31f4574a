"""A backend that answers one session of a client from its script, and keeps the requests."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from rig.clients.programs import Client
from rig.clients.recording import Kind, Request
from rig.clients.script import Delegate, Turn
from rig.clients.streams import WRITERS, Reply, event_stream
from rig.servers import LOOPBACK

CONNECTION_HEADERS = {"connection", "content-encoding", "content-length", "host", "transfer-encoding"}
TITLE = Reply("The user reports a bug in paging.", "Fix the length of a page")


class OffScript(Exception):
    """A client did not do what the script expects, so its recording would not be of a working session."""


class ScriptedBackend:
    """Answers the main agent and its sub-agent from the script, and a request without tools with a title.

    A request waits until the script reaches it. That keeps the recording's order the same on every run, even where
    a sub-agent runs beside its parent.
    """

    def __init__(self, client: Client, project: Path) -> None:
        self.requests: list[Request] = []
        self._client = client
        self._project = project
        self._arrived: dict[Kind, asyncio.Queue[tuple[Request, asyncio.Future[Reply]]]] = defaultdict(asyncio.Queue)
        self._replies: dict[Kind, asyncio.Future[Reply]] = {}
        self._message_counts: dict[Kind, int] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Listens on a loopback port, and gives its URL."""
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK, 0).start()
            yield f"http://{LOOPBACK}:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def play(self, turn: Turn, kind: Kind = "main") -> None:
        """Answers an agent's requests until the turn is over."""
        self._message_counts[kind] = 0
        await self._receive(kind, expected=turn.prompt)
        for step in turn.steps:
            self._replies[kind].set_result(Reply(step.reasoning, self._client.tool_call(step.action, self._project)))
            if isinstance(step.action, Delegate):
                if self._client.delegates_in_background:
                    wait = self._client.wait_call(await self._receive(kind, expected="agent_id"))
                    self._replies[kind].set_result(Reply("My next step depends on its answer.", wait))
                await self.play(step.action.turn, "subagent")
            await self._receive(kind, expected=step.expected)
        self._replies[kind].set_result(Reply("I have what I need to answer.", turn.answer))

    async def _receive(self, kind: Kind, *, expected: str) -> str:
        """Takes an agent's next request, and returns the messages that it adds, as JSON."""
        request, self._replies[kind] = await self._arrived[kind].get()
        self.requests.append(request)
        messages = request.body.get("messages") or request.body["input"]
        added = json.dumps(messages[self._message_counts[kind] :])
        self._message_counts[kind] = len(messages)
        if json.dumps(expected)[1:-1].lower() not in added.lower():
            raise OffScript(f"{self._client.title} sent no {expected!r} in {added[-2000:]}")
        return added

    async def _handle(self, incoming: web.BaseRequest) -> web.Response:
        if incoming.method != "POST" or incoming.path not in WRITERS:
            return web.Response(status=404)
        body = await incoming.json()
        headers = {name: value for name, value in incoming.headers.items() if name.lower() not in CONNECTION_HEADERS}
        kind: Kind = "subagent" if self._client.subagent_header in incoming.headers else "main"
        if not body.get("tools"):
            kind = "side"
        request = Request(session=self._project.name, kind=kind, path=incoming.path_qs, headers=headers, body=body)

        reply: asyncio.Future[Reply] = asyncio.Future()
        if kind == "side":
            self.requests.append(request)
            reply.set_result(TITLE)
        else:
            self._arrived[kind].put_nowait((request, reply))
        return web.Response(text=event_stream(incoming.path, await reply), content_type="text/event-stream")
