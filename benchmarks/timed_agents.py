"""This module plays the agents of `rig.agents` with streamed replies, and times them as their users would."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import aiohttp

from benchmarks.report import Row
from rig.agents import Message, Tally, agent, say


@dataclass(frozen=True, slots=True)
class Workload:
    """Agents that share a system prompt each resume a long conversation, which no cache holds at the start."""

    agents: int = 6
    turns: int = 14
    past_turns: int = 8
    turn_tokens: int = 250
    system_tokens: int = 1500
    reply_tokens: int = 4
    parallel: int = 2  # requests in flight
    pause: float = 0.0  # seconds after each reply, as for a tool call


async def play(url: str, workload: Workload, seed: int) -> Row:
    """Play the workload against `url`, and return its floor of tokens to prefill and its latencies."""
    rng = random.Random(seed)
    tally = Tally(reword_replies=False)
    system = say("system", workload.system_tokens, rng)
    idle = [
        agent(system, workload.turns, workload.turn_tokens, rng=random.Random(f"{seed}/{n}"), past=workload.past_turns)
        for n in range(workload.agents)
    ]
    replies: list[list[float]] = []

    async def worker(http: aiohttp.ClientSession) -> None:
        while idle:
            script = idle.pop(rng.randrange(len(idle)))
            if (messages := next(script, None)) is not None:
                tally.count_new_tokens(messages)
                replies.append(await stream(http, url, messages, max_tokens=workload.reply_tokens))
                await asyncio.sleep(workload.pause)
                idle.append(script)

    started = time.perf_counter()
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=600)) as http:
        await asyncio.gather(*(worker(http) for _ in range(workload.parallel)))
    return {"floor": tally.floor, "wall_s": round(time.perf_counter() - started, 1), **latencies(replies)}


async def stream(http: aiohttp.ClientSession, url: str, messages: list[Message], max_tokens: int) -> list[float]:
    """Append the reply to `messages`, and return the seconds from the request to each of its tokens."""
    body = {"model": "tiny", "messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    arrivals, text = [], ""
    started = time.perf_counter()
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            choices = json.loads(line.removeprefix(b"data: ")).get("choices")
            if choices and (piece := choices[0]["delta"].get("content")):
                arrivals.append(time.perf_counter() - started)
                text += piece
    messages.append({"role": "assistant", "content": text})
    return arrivals


def latencies(replies: list[list[float]]) -> Row:
    """Summarise when the replies' tokens arrived. A stream that ended with no token counts as an error."""
    first = sorted(arrivals[0] for arrivals in replies if arrivals)
    gaps = [later - earlier for arrivals in replies for earlier, later in pairwise(arrivals)]
    return {
        "requests": len(replies),
        "errors": len(replies) - len(first),
        "ttft_mean_s": round(statistics.mean(first), 4),
        "ttft_p50_s": round(statistics.median(first), 4),
        "ttft_p95_s": round(first[int(0.95 * (len(first) - 1))], 4),
        "worst_gap_s": round(max(gaps, default=0), 4),
    }
