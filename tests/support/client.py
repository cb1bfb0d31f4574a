"""A client of Milepost, and waiting for what it causes."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

PATIENCE = 20  # seconds; only a failing test waits this long
CHAT = "/v1/chat/completions"


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110 - the conditions are other objects' state
            await asyncio.sleep(0.005)


@dataclass
class Result:
    status: int
    headers: object
    body: bytes

    @property
    def backend(self):
        return self.headers["x-milepost-backend"]

    @property
    def tokens(self):
        return int(self.headers["x-milepost-prompt-tokens"])

    @property
    def predicted(self):
        return int(self.headers["x-milepost-predicted-reuse"])

    @property
    def error(self):
        return json.loads(self.body)["error"]


@dataclass
class Client:
    """Milepost as a client sees it."""

    url: str
    http: aiohttp.ClientSession
    tasks: list = field(default_factory=list)

    def open(self, body=None, path=CHAT, method="POST", **options):
        """The response, unread."""
        payload = {"json": body} if isinstance(body, dict | list) else {"data": body}
        return self.http.request(method, self.url + path, **payload, **options)

    async def post(self, body=None, path=CHAT, method="POST", **options):
        async with self.open(body, path, method, **options) as response:
            return Result(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.post(None, path, "GET", **options)

    def start(self, body, path=CHAT, **options):
        """A request in the background. Cancelling it closes its connection."""
        self.tasks.append(asyncio.create_task(self.post(body, path, **options)))
        return self.tasks[-1]

    async def metric(self, name, **labels):
        lines = (await self.get("/metrics")).body.decode().splitlines()
        found = [line for line in lines if line.startswith((f"milepost_{name} ", f"milepost_{name}{{"))]
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(line.split()[-1]) for line in found if all(each in line for each in wanted))

    async def metric_reaches(self, name, value, **labels):
        async with asyncio.timeout(PATIENCE):
            while await self.metric(name, **labels) != value:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def health(self):
        return json.loads((await self.get("/readyz")).body)["backends"]

    async def health_reaches(self, **expected):
        async with asyncio.timeout(PATIENCE):
            while not expected.items() <= (await self.health()).items():  # noqa: ASYNC110
                await asyncio.sleep(0.01)


@asynccontextmanager
async def client_of(url):
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(sock_read=PATIENCE)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as http:
        client = Client(url, http)
        try:
            yield client
        finally:
            for task in client.tasks:
                task.cancel()
            await asyncio.gather(*client.tasks, return_exceptions=True)
