"""Random traffic through the store, with each answer compared with that of an engine that prefills the prompt cold.

The *noise* is the largest difference in log-probabilities that the same engine shows with its own cache and no proxy.
"""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from rig.agents import Message, say
from rig.make_models import model_path
from rig.redis_servers import RedisServer
from rig.run_server import RunServer, llama_command
from rig.servers import Argument, LlamaServer, MilepostServer, Server

Logprobs = dict[int, float]

CONVERSATIONS = 4
SYSTEM_TOKENS = 1100  # past the sliding window and the engine's margin, so that every state has wrapped
LONGEST = 16  # messages
RECENT = 12  # prompts
TIERS_CONTEXT = 6144
LEAST_NOISE = 0.01
MARGIN = 3  # over the noise, since the run splits and batches its prompts in other ways
ASIDE = [{"role": "user", "content": "Hello"}]
REFERENCE_FLAGS = ("-np", "1", "--cache-ram", "2")
MOVES = {"turn": 10, "retry": 2, "repeat": 3, "branch": 3, "system": 2, "side": 2, "cancel": 2, "restart": 1}


@dataclass
class Verdict:
    replies: int = 0
    errors: int = 0
    restarts: int = 0
    worst: float = 0.0
    noise: float = 0.0

    @property
    def same(self) -> bool:
        return self.worst <= MARGIN * max(self.noise, LEAST_NOISE)


@dataclass
class Run:
    """With several URLs (replicas of one proxy), each request goes to a random one."""

    urls: Sequence[str]
    seed: int = 1
    restart: Callable[[random.Random], Awaitable[None]] | None = None  # called while nothing is in flight
    # Of output. After one token a slot holds just the prompt, and a repeat aborts an old build, with no proxy too.
    limits: Sequence[int] = (1, 1, 3)
    verdict: Verdict = field(default_factory=Verdict)
    answers: list[tuple[list[Message], Logprobs]] = field(default_factory=list)
    failures: list[tuple[str, float, float]] = field(default_factory=list)  # where, from and until when

    async def play(self, steps: int, stop: asyncio.Event | None = None) -> None:
        """Two conversations move at each step."""
        rng = random.Random(self.seed)
        systems = [say("system", SYSTEM_TOKENS, rng) for _ in range(2)]
        histories = [[systems[n % 2], say("user", 150, rng)] for n in range(CONVERSATIONS)]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
            for _ in range(0, steps, 2):
                if stop and stop.is_set():
                    return
                moves = rng.choices([*MOVES], [*MOVES.values()], k=2)
                if "restart" in moves and self.restart:
                    self.verdict.restarts += 1
                    await self.restart(rng)
                chosen = zip(rng.sample(histories, 2), moves, strict=True)
                await asyncio.gather(*(self._move(http, *each, random.Random(rng.random())) for each in chosen))

    async def judge(self, reference: str, always_measure_noise: bool = True) -> Verdict:
        """Compare every answer with that of `reference`, an engine of its own with the same model and REFERENCE_FLAGS.

        Without `always_measure_noise`, the noise is measured only if the verdict depends on it.
        """
        verdict = self.verdict
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
            judged: dict[tuple[str, ...], tuple[list[Message], Logprobs]] = {}
            for messages, answer in self.answers:
                texts = tuple(message["content"] for message in messages)
                if texts not in judged:
                    cold = await first_token(http, reference, messages, cache_prompt=False, max_tokens=2)
                    judged[texts] = messages, cold
                verdict.worst = max(verdict.worst, difference(answer, judged[texts][1]))
            if verdict.same and not always_measure_noise:
                return verdict
            # In this order each prompt builds on the cache of its conversation's earlier turns, as it did in the run.
            for _, (messages, cold) in sorted(judged.items()):
                turn = await first_token(http, reference, messages, max_tokens=2)
                await first_token(http, reference, ASIDE, max_tokens=2)  # sends it through the prompt cache
                retry = await first_token(http, reference, messages, max_tokens=2)
                verdict.noise = max(verdict.noise, difference(turn, cold), difference(retry, cold))
        return verdict

    async def _move(self, http: aiohttp.ClientSession, history: list[Message], move: str, rng: random.Random) -> None:
        if move == "side":
            await self._send(http, [say("system", 40, rng), say("user", rng.randint(50, 700), rng)], rng)
            return
        if move == "repeat" and self.answers:  # of a prompt that has probably left its slot for the prompt cache
            await self._send(http, rng.choice(self.answers[-RECENT:])[0], rng)
            return
        if move == "branch" or len(history) >= LONGEST:
            history[1 + 2 * rng.randrange(len(history) // 2) :] = [say("user", rng.randint(20, 300), rng)]
        elif move == "system":
            await self._send(http, history, rng)  # so that the edit lands inside what a slot has just been given
            kept = history[0]["content"].split(" ")[: -rng.choice((rng.randint(5, 60), rng.randint(520, 600)))]
            history[:] = [
                {
                    "role": "system",
                    "content": " ".join(kept) + say("", max(SYSTEM_TOKENS - len(kept), 40), rng)["content"],
                },
                history[1],
            ]
        elif move == "retry":
            await self._send(http, history, rng)
        else:
            history += [say("assistant", 8, rng), say("user", rng.randint(20, 400), rng)]
        if move == "cancel":
            with suppress(TimeoutError):
                await asyncio.wait_for(self._send(http, history, rng), rng.uniform(0.005, 0.15))
        await self._send(http, history, rng)

    async def _send(self, http: aiohttp.ClientSession, messages: list[Message], rng: random.Random) -> None:
        url, started = rng.choice(self.urls), time.monotonic()
        limit = rng.choice(self.limits)
        try:
            answer = await first_token(http, url, messages, max_tokens=limit)
        except aiohttp.ClientError:
            self.verdict.errors += 1
            self.failures.append((url, started, time.monotonic()))
        else:
            self.verdict.replies += 1
            self.answers.append(([*messages], answer))


async def first_token(http: aiohttp.ClientSession, url: str, messages: list[Message], **options: object) -> Logprobs:
    logprobs, _ = await answer_of(http, url, messages, **options)
    return logprobs


async def answer_of(
    http: aiohttp.ClientSession, url: str, messages: list[Message], **options: object
) -> tuple[Logprobs, int]:
    """Return the likeliest first tokens, and how many of the prompt's were cached."""
    body = {"model": "tiny", "messages": messages, "temperature": 0, "logprobs": True, "top_logprobs": 8, **options}
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        answer = await response.json()
    cached = answer.get("timings", {}).get("cache_n", 0)
    if not (logprobs := answer["choices"][0].get("logprobs")):  # the first token is half a character
        return {}, cached
    likeliest = logprobs["content"][0]["top_logprobs"]
    return {top["id"]: top["logprob"] for top in likeliest if top["logprob"] is not None}, cached  # NaN comes as null


def difference(left: Logprobs, right: Logprobs) -> float:
    """A token that only one of them lists is at most as likely as the other's last."""
    if not left or not right:
        return float(bool(left or right))
    floors = min(left.values()), min(right.values())
    return max(abs(left.get(token, floors[0]) - right.get(token, floors[1])) for token in {*left, *right})


async def trial(
    kind: str,
    seed: int,
    steps: int,
    folder: Path,
    engine_flags: Sequence[Argument] = ("-np", 2),
    replicas: int = 1,
    old: bool = False,
) -> Verdict:
    """Raises if an engine aborts."""
    slots = folder / "slots"
    slots.mkdir()
    if kind == "window" and old:  # it aborts if a shared pool has no room for its own checkpoint
        engine_flags = [*engine_flags, "-np", 1]
    elif kind == "window":  # Milepost restores no window to slots that have pools of their own
        engine_flags = [*engine_flags, "--kv-unified"]
    async with AsyncExitStack() as stack:
        engines = [
            LlamaServer(kind, *engine_flags, "--slot-save-path", slots, folder=folder, old=old) for _ in range(2)
        ]
        flags: list[Argument] = ["--steer", "store", "--checkpoint-dir", slots, "--prompt-cache-every", 512]
        if replicas > 1:
            flags += ["--redis", (await stack.enter_async_context(RedisServer(folder=folder))).url]
        proxies = [MilepostServer([each.url for each in engines], *flags, folder=folder) for _ in range(replicas)]
        reference = LlamaServer(kind, *REFERENCE_FLAGS, folder=folder, old=old)
        for server in (*engines, *proxies, reference):
            await stack.enter_async_context(server)

        def check_engines() -> None:
            if dead := [engine for engine in engines if not engine.alive]:
                raise RuntimeError(f"an engine aborted:\n{dead[0].log()[-2000:]}")

        async def restart(rng: random.Random) -> None:
            check_engines()
            server: Server = rng.choice([*engines, *proxies])
            await server.stop(rng.choice((signal.SIGTERM, signal.SIGKILL)))
            await server.start()

        run = Run([proxy.url for proxy in proxies], seed, restart, limits=(2, 3) if old else (1, 1, 3))
        await run.play(steps)
        check_engines()
        return await run.judge(reference.url)


async def tiers_trial(kind: str, seed: int, steps: int, folder: Path, engine_flags: Sequence[Argument] = ()) -> Verdict:
    """Play under `milepost run`, with a pool too small for all conversations. Raises if the tiers restored nothing."""
    command = llama_command("-m", model_path(kind), "-c", TIERS_CONTEXT, *engine_flags)
    flags: list[Argument] = ["--prompt-cache-budget", "8GiB", "--prompt-cache-every", 512]
    async with (
        RunServer(command, *flags, folder=folder) as server,
        LlamaServer(kind, *REFERENCE_FLAGS, *engine_flags, folder=folder) as reference,
    ):

        async def restart(rng: random.Random) -> None:
            await server.stop(rng.choice((signal.SIGTERM, signal.SIGKILL)))
            await server.start()

        has_ram_tier = "--cache-ram 0" in " ".join(server.engines[0].cmdline())
        run = Run([server.url], seed, restart)
        await run.play(steps)
        if not has_ram_tier or '"restore"' not in server.log():
            raise RuntimeError(f"the tiers restored nothing:\n{server.log()[-2000:]}")
        return await run.judge(reference.url)
