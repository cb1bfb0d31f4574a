"""Twenty users with a key each, on five real llama-servers behind two replicas.

    python -m benchmarks.users
    python -m benchmarks.users --model hybrid --slots 4 --steer store

Half of the keys are in the settings, and half are made through the admin API. All users start at once, share a system
prompt, and send each turn to the other replica, every second one as a stream. Then every key is revoked in turn.
A slot of llama.cpp does not read from a busy one, so with more --slots each may prefill the system prompt for itself.
The status is 1 if a request fails, an engine prefills the system prompt twice, the usage differs from the engines' own
counters by more than Milepost's own prompts explain, or a replica takes over a second to refuse a revoked key.
"""

import argparse
import asyncio
import json
import random
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.report import Row, print_json, print_table
from rig.agents import Message, say
from rig.redis_servers import RedisServer, until
from rig.servers import Argument, LlamaServer, MilepostServer, Server, counter, tokens_read

ADMIN_KEY = secrets.token_hex(16)
SYSTEM_TOKENS = 1500
TURN_TOKENS = 60
MAX_REVOCATION_SECONDS = 1.0
COLUMNS = {
    "Served": "{served} of {requests}",
    "System prompt's prefills on each engine": "{system_prefills}",
    "Prefilled: usage, engines": "{usage_prefilled:,}, {engines_prefilled:,}",
    "Output: usage, engines": "{usage_output:,}, {engines_output:,}",
    "Milepost's own prompts": "{own_prompts}",
    "Slowest revocation (s)": "{revocation_seconds:.3f}",
}


class Team:
    """The users' and the operator's calls to the replicas."""

    def __init__(self, http: aiohttp.ClientSession, replicas: Sequence[Server]) -> None:
        self.http = http
        self.replicas = replicas
        self.served = 0
        self.system_prefills: Counter[str] = Counter()  # by engine

    async def admin(self, method: str, path: str, body: object = None) -> Any:
        url = f"{self.replicas[0].url}/admin/{path}"
        async with self.http.request(method, url, json=body, headers={"x-api-key": ADMIN_KEY}) as response:
            response.raise_for_status()
            return await response.json()

    async def converse(self, number: int, key: str, system: Message, turns: int) -> None:
        rng = random.Random(number)
        messages = [system]
        for turn in range(turns):
            messages.append(say("user", TURN_TOKENS, rng))
            replica = self.replicas[(number + turn) % len(self.replicas)]
            body = {"model": "tiny", "messages": messages, "max_tokens": 8, "stream": turn % 2 == 1}
            url = f"{replica.url}/v1/chat/completions"
            async with self.http.post(url, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
                lines = (await response.text()).splitlines()
            if response.status != 200:
                return
            last = next(line for line in reversed(lines) if '"timings"' in line)
            if json.loads(last.removeprefix("data:"))["timings"]["cache_n"] < SYSTEM_TOKENS:
                self.system_prefills[response.headers.get("x-milepost-backend", "unnamed")] += 1
            self.served += 1
            messages.append(say("assistant", 8, rng))

    async def usage(self, requests: int) -> list[Row]:
        """Return each user's usage, once the first replica has heard of so many requests."""
        items: list[Row] = []

        async def is_complete() -> bool:
            items[:] = (await self.admin("GET", "usage?by_day=false&limit=1000"))["items"]
            return bool(sum(item["requests"] for item in items) >= requests)

        await until(is_complete)
        return items

    async def seconds_to_revoke(self, user: str, key: str) -> float:
        """Revoke a user's key, and return the time from the start of that call until every replica has refused it."""
        (listed,) = (await self.admin("GET", f"keys?user={user}"))["items"]
        started = time.monotonic()
        await self.admin("DELETE", f"keys/{listed['id']}")

        async def is_refused() -> bool:
            for replica in self.replicas:
                async with self.http.get(f"{replica.url}/v1/models", headers={"x-api-key": key}) as response:
                    if response.status != 401:
                        return False
            return True

        await until(is_refused)
        return time.monotonic() - started


async def engines_counts(engines: Sequence[Server]) -> tuple[int, int]:
    """Return the tokens that the engines have prefilled and written."""
    written = [await counter(engine.url, "llamacpp:tokens_predicted_total") for engine in engines]
    return await tokens_read(*(engine.url for engine in engines)), round(sum(written))


async def measure(options: argparse.Namespace, folder: Path) -> Row:
    names = [f"user{number}" for number in range(options.users)]
    keys = {name: secrets.token_hex(16) for name in names[::2]}
    async with AsyncExitStack() as stack:
        engine_flags: list[Argument] = ["-np", options.slots, "-c", 4096 * options.slots]
        if options.steer == "store":
            engine_flags += ["--slot-save-path", folder]
        engines = [
            await stack.enter_async_context(LlamaServer(options.model, *engine_flags, folder=folder))
            for _ in range(options.engines)
        ]
        redis = await stack.enter_async_context(RedisServer(folder=folder))
        flags = ["--redis", redis.url, "--steer", options.steer, "--admin-key", ADMIN_KEY]
        flags += [f"--user={name}={key}" for name, key in keys.items()]
        urls = [engine.url for engine in engines]
        replicas = [await stack.enter_async_context(MilepostServer(urls, *flags, folder=folder)) for _ in range(2)]
        team = Team(await stack.enter_async_context(aiohttp.ClientSession()), replicas)
        for name in names[1::2]:
            keys[name] = (await team.admin("POST", "keys", {"user": name}))["key"]

        prefilled_before, output_before = await engines_counts(engines)
        system = say("system", SYSTEM_TOKENS, random.Random("system"))
        talks = [team.converse(number, keys[name], system, options.turns) for number, name in enumerate(names)]
        await asyncio.gather(*talks)
        usage = await team.usage(team.served)
        prefilled, output = await engines_counts(engines)
        own_prompts = [await counter(replica.url, "milepost_steps_total", step="scrub") for replica in replicas]
        revocations = [await team.seconds_to_revoke(name, key) for name, key in keys.items()]
    return {
        "requests": options.users * options.turns,
        "served": team.served,
        "users_in_usage": len(usage),
        "system_prefills": sorted(team.system_prefills.values()),
        "usage_prefilled": sum(item["prompt_tokens"] - item["cached_tokens"] for item in usage),
        "engines_prefilled": prefilled - prefilled_before,
        "usage_output": sum(item["output_tokens"] for item in usage),
        "engines_output": output - output_before,
        "own_prompts": round(sum(own_prompts)),  # of one token each, which are no user's
        "revocation_seconds": max(revocations),
    }


def shortfalls(row: Row) -> list[str]:
    own = range(row["own_prompts"] + 1)
    checks = {
        "some requests failed": row["served"] == row["requests"],
        "an engine prefilled the system prompt again": max(row["system_prefills"], default=0) <= 1,
        "the prefill does not add up": row["engines_prefilled"] - row["usage_prefilled"] in own,
        "the output does not add up": row["engines_output"] - row["usage_output"] in own,
        "a revocation was slow": row["revocation_seconds"] <= MAX_REVOCATION_SECONDS,
    }
    return [shortfall for shortfall, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="attention", choices=("attention", "hybrid", "window"))
    parser.add_argument("--steer", default="hints", choices=("off", "hints", "store"))
    for flag, default in (("users", 20), ("engines", 5), ("slots", 1), ("turns", 4)):
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        row = asyncio.run(measure(options, Path(folder)))
    print_json(row)
    print_table([row], COLUMNS)
    if failed := shortfalls(row):
        raise SystemExit("; ".join(failed))


if __name__ == "__main__":
    main()
