"""Scenes of coding agents on one server, timed as their user feels it. They are made for the paced engine.

Each conversation first grows to its length, untimed. A test plays a small version of a scene:

    scene = replace(SCENES["delegate"].scaled(0.05), turns=4, pause=0.1)
    desk = Desk(server.url, scene, seed=1)
    await desk.play()
"""

import asyncio
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

import aiohttp

from rig.agents import Message, Tally, say
from rig.paced import Pace

HALF_SPEED_DEPTH = 100_000  # as in paced.c
MIN_GROWING_TURNS = 2
REPLY_TOKENS = 100
REQUEST_TIMEOUT = 1800
RECORD_TIMEOUT = 60  # for Milepost to list a request that has ended


@dataclass(frozen=True)
class Scene:
    """A scene says who works on the server, and on conversations of what length."""

    agents: int = 1
    tokens: int = 80_000  # of each conversation, when the timing starts
    turns: int = 12  # for each agent, from then on
    context: int = 131_072  # the engine's `-c`
    delegates: bool = False  # side requests and sub-agents come between the turns
    restarts: bool = False  # only one more turn is timed, after Ctrl-C and the same command again
    system_tokens: int = 14_000
    sub_agent_tokens: int = 6_000  # of a sub-agent's system prompt
    turn_tokens: int = 1_400  # the mean of a new message
    growing_turns: int = 12  # in which a conversation reaches `tokens`
    pause: float = 3.0  # the median of the seconds between a reply and the next turn

    def scaled(self, factor: float) -> "Scene":
        """Return the scene with shorter conversations, and a context that holds the same share of them."""
        return replace(
            self,
            tokens=round(self.tokens * factor),
            context=round(self.context * factor),
            system_tokens=round(self.system_tokens * factor),
            sub_agent_tokens=round(self.sub_agent_tokens * factor),
            turn_tokens=round(self.turn_tokens * factor),
            growing_turns=max(round(self.growing_turns * factor), MIN_GROWING_TURNS),
        )


SCENES = {
    "solo": Scene(),
    "delegate": Scene(delegates=True),
    "team-262144": Scene(agents=4, tokens=56_000, turns=8, context=262_144),
    "team-131072": Scene(agents=4, tokens=56_000, turns=8, context=131_072),
    "restart": Scene(turns=3, restarts=True),
}


@dataclass
class Answer:
    """An answer is what came back for one streamed request."""

    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of each piece of text, in seconds from the request
    prefilled: int = 0  # by the engine's own count
    error: str | None = None

    def add(self, line: bytes, seconds: float) -> None:
        if not line.startswith(b"data: {"):
            return
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            self.error = json.dumps(event["error"])
        self.prefilled = event.get("timings", {}).get("prompt_n", self.prefilled)
        for choice in event.get("choices", ()):
            if piece := choice["delta"].get("content"):
                self.text += piece
                self.arrivals.append(seconds)


@dataclass(frozen=True)
class Request:
    """A request, as it was measured. Its times mean nothing if it has an error."""

    id: str
    kind: str  # "growing", "turn", "side" or "sub-agent"
    timed: bool
    tokens: int  # about, with the reply
    new: int  # the tokens that the server has never been sent
    prefilled: int
    first_token: float
    excess: float  # the time to the first token, less the prefill of what is new
    longest_gap: float  # between two pieces of the reply
    error: str | None


async def stream(url: str, messages: list[Message], max_tokens: int, request_id: str) -> Answer:
    """Send one chat request. A failure of any kind is returned as the answer's error."""
    body = {"model": "tiny", "messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    answer = Answer()
    started = time.perf_counter()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT)) as http,
            http.post(f"{url}/v1/chat/completions", json=body, headers={"x-request-id": request_id}) as response,
        ):
            if response.status != 200:
                return Answer(error=f"{response.status} {await response.text()}")
            async for line in response.content:
                answer.add(line, time.perf_counter() - started)
    except (aiohttp.ClientError, TimeoutError) as error:
        answer.error = repr(error)
    if not answer.arrivals and not answer.error:
        answer.error = "no output"
    return answer


class Desk:
    """A desk is the agents of one scene. The same seed makes the same conversations, and the same pauses."""

    def __init__(
        self,
        url: str,
        scene: Scene,
        seed: int,
        prefill_rate: float = Pace.prefill,
        on_request: Callable[[Request], None] | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self._url = url
        self._scene = scene
        self._prefill_rate = prefill_rate
        self._on_request = on_request
        self._sent = Tally(reword_replies=False)
        self._timed = False
        self._numbers = count()
        system = say("system", scene.system_tokens, random.Random(seed))
        self._agents = [([system], random.Random(f"{seed}/{number}")) for number in range(scene.agents)]

    async def play(self) -> None:
        """Grow the conversations one after another, and then let all the agents work at once."""
        scene = self._scene
        for history, rng in self._agents:
            await self._grow(history, rng)
        self._timed = not scene.restarts
        await asyncio.gather(*(self._work("turn", history, scene.turns, rng) for history, rng in self._agents))

    async def resume(self) -> None:
        """Time one more turn of the first agent. The caller has restarted the server since `play`."""
        history, rng = self._agents[0]
        self._timed = True
        history.append(say("user", 300, rng))
        await self._ask("turn", history)

    async def claimed_seconds(self) -> float:
        """Return the waiting that Milepost says it spared the timed requests. It must still be running."""
        served = {request.id for request in self.requests if request.timed and not request.error}
        async with asyncio.timeout(RECORD_TIMEOUT), aiohttp.ClientSession(raise_for_status=True) as http:
            while True:
                async with http.get(f"{self._url}/admin/requests?limit=1000") as response:
                    records = (await response.json())["items"]
                claims = [float(record["seconds_saved"]) for record in records if record["id"] in served]
                if len(claims) == len(served):
                    return sum(claims)
                await asyncio.sleep(0.1)  # a record is made just after its answer has ended

    async def _grow(self, history: list[Message], rng: random.Random) -> None:
        scene = self._scene
        step = (scene.tokens - scene.system_tokens) // scene.growing_turns
        for _ in range(scene.growing_turns):
            history.append(say("user", step, rng))
            await self._ask("growing", history, max_tokens=2)

    async def _work(self, kind: str, history: list[Message], turns: int, rng: random.Random) -> None:
        scene = self._scene
        for turn in range(turns):
            await asyncio.sleep(scene.pause * min(rng.lognormvariate(0, 0.8), 4))
            history.append(say("user", int(rng.expovariate(1 / scene.turn_tokens)) + 20, rng))
            await self._ask(kind, history)
            if scene.delegates and kind == "turn":
                await self._delegate(turn, rng)

    async def _delegate(self, turn: int, rng: random.Random) -> None:
        if turn % 3 == 0:
            await self._ask("side", [say("system", 200, rng), say("user", 400, rng)], max_tokens=20)
        elif turn % 6 == 1:
            await self._work("sub-agent", [say("system", self._scene.sub_agent_tokens, rng)], 3, rng)

    async def _ask(self, kind: str, messages: list[Message], max_tokens: int = REPLY_TOKENS) -> None:
        """Send the messages, append the reply to them, and record the request."""
        sent_before = self._sent.floor
        self._sent.count_new_tokens(messages)
        new = self._sent.floor - sent_before

        request_id = f"desk-{next(self._numbers)}"
        answer = await stream(self._url, messages, max_tokens, request_id)
        messages.append({"role": "assistant", "content": answer.text})

        tokens = sum(len(message["content"].split()) for message in messages)
        mean_depth = tokens - new / 2
        unavoidable = new * (1 + mean_depth / HALF_SPEED_DEPTH) / self._prefill_rate
        first_token = min(answer.arrivals, default=0.0)
        request = Request(
            id=request_id,
            kind=kind,
            timed=self._timed,
            tokens=tokens,
            new=new,
            prefilled=answer.prefilled,
            first_token=first_token,
            excess=first_token - unavoidable,
            longest_gap=max((later - earlier for earlier, later in pairwise(answer.arrivals)), default=0.0),
            error=answer.error,
        )
        self.requests.append(request)
        if self._on_request:
            self._on_request(request)
