"""Play coding agents against an OpenAI-compatible URL; report what the engines had to read.

    python -m rig.agents URL --engine URL [--engine URL] [--agents 8] [--turns 16] [--seed 1] [--reword-replies]

The agents share a system prompt and grow their conversations turn by turn. Now
and then one sends a side request, retries, edits an earlier turn, or compacts
(its first two thirds plus a new instruction). With --reword-replies a reply
comes back changed, as when a template drops earlier reasoning.

`read` is the growth of the llama-servers' own counters (start them with
--metrics), so it includes whatever a proxy makes them read on the side.
`floor` is what one engine with unbounded memory would read, to within about 2%.
Made for the models of make_models.py.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

import aiohttp

from rig.servers import tokens_read
from rig.tools import smollm2_file

Message = dict[str, str]
FRAME_TOKENS = 5  # what ChatML adds around a message
REPLY_HEADER_TOKENS = 4


@cache
def one_token_words() -> list[str]:
    spec = smollm2_file("tokenizer.json").read_bytes()
    words = (token[1:] for token in json.loads(spec)["model"]["vocab"] if token[0] == "Ġ")
    return sorted(w for w in words if w.isascii() and w.isalpha() and w.islower() and len(w) > 2)


def say(role: str, tokens: int, rng: random.Random) -> Message:
    return {"role": role, "content": "".join(f" {w}" for w in rng.choices(one_token_words(), k=tokens))}


def agent(system: Message, turns: int, turn_tokens: int, rng: random.Random, past: int = 0) -> Iterator[list[Message]]:
    """Yield prompts, resuming after `past` turns. The caller appends the reply to each before asking for the next."""
    history = [system]
    for _ in range(past):
        history += [say("user", turn_tokens, rng), say("assistant", 1, rng)]
    for _ in range(turns):
        history = [*history, say("user", rng.randint(turn_tokens // 2, turn_tokens * 3 // 2), rng)]
        yield history
        done, luck = len(history) // 2, rng.random()
        if luck < 0.15:
            yield [say("system", 60, rng), say("user", turn_tokens, rng)]
        elif luck < 0.20:
            history = history[:-1]
            yield history
        elif luck < 0.26 and done > 5:
            history = history[: 1 + 2 * rng.randint(done // 2, done - 2)]
        elif luck < 0.32 and done > 5:
            yield [*history[: 1 + 2 * (done * 2 // 3)], say("user", 40, rng)]


@dataclass
class Tally:
    reword_replies: bool
    prompt: int = 0
    floor: int = 0
    errors: int = 0
    seconds: list[float] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    sent: Counter[str] = field(default_factory=Counter)  # prompt tokens, by tenant
    cached: Counter[str] = field(default_factory=Counter)

    def count_new_tokens(self, messages: list[Message], tenant: str = "") -> None:
        key = hash(tenant)
        for message in messages:
            key = hash((key, message["content"]))
            words = len(message["content"].split())
            if key not in self.seen and message["role"] != "assistant":
                self.floor += words + FRAME_TOKENS + REPLY_HEADER_TOKENS
            elif key not in self.seen and self.reword_replies:
                self.floor += words
            self.seen.add(key)

    def report(self, read: int) -> dict[str, float]:
        seconds = sorted(self.seconds) or [0.0]
        return {
            "requests": len(self.seconds),
            "errors": self.errors,
            "prompt": self.prompt,
            "read": read,
            "floor": self.floor,
            "read_over_floor": round(read / max(self.floor, 1), 2),
            "least_reuse": round(min((self.cached[name] / sent for name, sent in self.sent.items()), default=0), 3),
            "mean_s": round(sum(seconds) / len(seconds), 3),
            "p95_s": round(seconds[int(0.95 * (len(seconds) - 1))], 3),
        }


async def ask(
    http: aiohttp.ClientSession, url: str, model: str, messages: list[Message], tally: Tally, key: str = ""
) -> None:
    body = {"model": model, "messages": messages, "max_tokens": 4, "temperature": 0}
    started = time.perf_counter()
    async with http.post(
        f"{url}/v1/chat/completions", json=body, headers={"x-api-key": key} if key else {}
    ) as response:
        reply = await response.json(content_type=None) if response.status == 200 else None
    if reply is None:
        tally.errors += 1
        messages.append({"role": "assistant", "content": " failed"})
        return
    tally.seconds.append(time.perf_counter() - started)
    tally.prompt += reply["usage"]["prompt_tokens"]
    tally.sent[key] += reply["usage"]["prompt_tokens"]
    tally.cached[key] += reply.get("timings", {}).get("cache_n", 0)
    tally.count_new_tokens(messages, key)
    text = reply["choices"][0]["message"]["content"]
    messages.append({"role": "assistant", "content": f" well{text}" if tally.reword_replies else text})


async def play(
    urls: list[str],
    engines: list[str],
    model: str = "tiny",
    agents: int = 8,
    turns: int = 16,
    turn_tokens: int = 250,
    system_tokens: int = 1500,
    parallel: int = 2,
    seed: int = 1,
    reword_replies: bool = False,
    keys: Sequence[str] = (),
) -> dict[str, float]:
    """With several URLs (replicas of one proxy), each request goes to a random one. The agents take `keys` in turn."""
    rng, tally = random.Random(seed), Tally(reword_replies)
    system = say("system", system_tokens, rng)
    idle = [agent(system, turns, turn_tokens, random.Random(f"{seed}/{n}")) for n in range(agents)]
    key_of = dict(zip(idle, cycle(keys or [""])))

    async def worker(http: aiohttp.ClientSession) -> None:
        while idle:
            script = idle.pop(rng.randrange(len(idle)))
            if (messages := next(script, None)) is not None:
                await ask(http, rng.choice(urls), model, messages, tally, key_of[script])
                idle.append(script)

    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=600)) as http:
        before = await tokens_read(*engines)
        await asyncio.gather(*(worker(http) for _ in range(parallel)))
        return tally.report(await tokens_read(*engines) - before)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--engine", dest="engines", action="append", required=True, metavar="URL")
    parser.add_argument("--reword-replies", action="store_true")
    parser.add_argument("--model")
    for flag in ("agents", "turns", "turn-tokens", "system-tokens", "parallel", "seed"):
        parser.add_argument(f"--{flag}", type=int)
    print(json.dumps(asyncio.run(play(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
