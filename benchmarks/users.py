"""Twenty users with a key each, on five real engines behind two replicas.

    python -m benchmarks.users
    python -m benchmarks.users --engine vllm
    python -m benchmarks.users --model hybrid --slots 4 --steer store

Half of the keys are in the settings, and half are made through the admin API. All users start at once, share a system
prompt, and send each turn to the other replica. Half of them use chat, and the rest Messages and Responses. Every
second turn is a stream, which does not ask for its usage. Then every key is revoked in turn.
On vLLM and SGLang all of that is done twice: as users of no tenant, and as one tenant's, whose requests are salted.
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
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.paged_fleet import PAGED_ENGINES, PagedServer, paged_fleet
from benchmarks.report import Row, print_json, print_table
from rig.agents import Message, say
from rig.redis_servers import RedisServer, until
from rig.servers import Argument, LlamaServer, MilepostServer, Server, counter

Engine = LlamaServer | PagedServer

ADMIN_KEY = secrets.token_hex(16)
SYSTEM_TOKENS = 1536  # whole blocks, on every engine
TURN_TOKENS = 60
OUTPUT_TOKENS = 8
PATHS = ("/v1/chat/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
TENANT = "acme"
MAX_REVOCATION_SECONDS = 1.0
OUTPUT_COUNTERS = {
    "llama.cpp": "llamacpp:tokens_predicted_total",
    "vllm": "vllm:generation_tokens_total",
    "sglang": "sglang:generation_tokens_total",
}
COLUMNS = {
    "Tenant": "{tenant}",
    "Served": "{served} of {requests}",
    "System prompt's prefills on each engine": "{system_prefills}",
    "Prefilled: usage, engines": "{usage_prefilled:,}, {engines_prefilled:,}",
    "Output: usage, engines": "{usage_output:,}, {engines_output:,}",
    "Estimated": "{estimated}",
    "Milepost's own prompts": "{own_prompts}",
    "Slowest revocation (s)": "{revocation_seconds:.3f}",
}


def prompt_fields(path: str, system: Message, history: Sequence[Message]) -> dict[str, Any]:
    """Return a conversation and its limit on output, in the dialect of a path."""
    if path == "/v1/messages":
        return {"system": system["content"], "messages": history, "max_tokens": OUTPUT_TOKENS}
    if path == "/v1/responses":
        items = [{"type": "message", **message} for message in history]
        return {"instructions": system["content"], "input": items, "max_output_tokens": OUTPUT_TOKENS}
    return {"messages": [system, *history], "max_tokens": OUTPUT_TOKENS}


class Team:
    """The users' and the operator's calls to the replicas."""

    def __init__(self, http: aiohttp.ClientSession, replicas: Sequence[Server]) -> None:
        self.http = http
        self.replicas = replicas
        self.served = 0

    async def admin(self, method: str, path: str, body: object = None) -> Any:
        url = f"{self.replicas[0].url}/admin/{path}"
        async with self.http.request(method, url, json=body, headers={"x-api-key": ADMIN_KEY}) as response:
            response.raise_for_status()
            return await response.json()

    async def converse(self, number: int, key: str, system: Message, turns: int) -> None:
        rng = random.Random(number)
        path = PATHS[number % len(PATHS)]
        history = []
        for turn in range(turns):
            history.append(say("user", TURN_TOKENS, rng))
            url = self.replicas[(number + turn) % len(self.replicas)].url + path
            body = {"model": "tiny", "stream": turn % 2 == 1, **prompt_fields(path, system, history)}
            async with self.http.post(url, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
                await response.read()
            if response.status != 200:
                return
            self.served += 1
            history.append(say("assistant", OUTPUT_TOKENS, rng))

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


async def engines_counts(kind: str, engines: Sequence[Engine]) -> tuple[int, int]:
    """Return the tokens that the engines have prefilled and written."""
    prefilled = [await engine.tokens_read() for engine in engines]
    written = [await counter(engine.url, OUTPUT_COUNTERS[kind]) for engine in engines]
    return sum(prefilled), round(sum(written))


def system_prefills(replicas: Sequence[Server]) -> list[int]:
    """Count each engine's answers in which it reported less than the system prompt as cached.

    Not every stream shows that count to its client, so it is read from the logs of the stopped replicas.
    """
    by_engine = Counter[str]()
    for replica in replicas:
        for line in replica.log().splitlines():
            if '"counted_tokens"' in line:
                answer = json.loads(line)
                by_engine[answer["backend"]] += answer.get("cached_tokens", 0) < SYSTEM_TOKENS
    return sorted(by_engine.values())


@asynccontextmanager
async def started_engines(options: argparse.Namespace, folder: Path) -> AsyncIterator[Sequence[Engine]]:
    if options.engine in PAGED_ENGINES:
        async with paged_fleet(options.engine, folder=folder, size=options.engines) as paged:
            yield paged
        return
    flags: list[Argument] = ["-np", options.slots, "-c", 4096 * options.slots]
    if options.steer == "store":
        flags += ["--slot-save-path", folder]
    async with AsyncExitStack() as stack:
        servers = [LlamaServer(options.model, *flags, folder=folder) for _ in range(options.engines)]
        yield [await stack.enter_async_context(server) for server in servers]


async def play(options: argparse.Namespace, engines: Sequence[Engine], folder: Path, tenant: str) -> Row:
    """Serve the users, who are a tenant's if one is named, through new replicas and a new Redis."""
    names = [f"user{number}" for number in range(options.users)]
    keys = {name: secrets.token_hex(16) for name in names[::2]}
    async with AsyncExitStack() as stack:
        redis = await stack.enter_async_context(RedisServer(folder=folder))
        flags = ["--redis", redis.url, "--steer", options.steer, "--admin-key", ADMIN_KEY]
        prefix = ""
        if tenant:
            flags.append(f"--tenant={tenant}={secrets.token_hex(16)}")
            prefix = f"{tenant}/"
        flags += [f"--user={prefix}{name}={key}" for name, key in keys.items()]
        urls = [engine.url for engine in engines]
        replicas = [await stack.enter_async_context(MilepostServer(urls, *flags, folder=folder)) for _ in range(2)]
        team = Team(await stack.enter_async_context(aiohttp.ClientSession()), replicas)
        for name in names[1::2]:
            keys[name] = (await team.admin("POST", "keys", {"user": name, "tenant": tenant}))["key"]

        prefilled_before, output_before = await engines_counts(options.engine, engines)
        system = say("system", SYSTEM_TOKENS, random.Random(f"system{tenant}"))
        talks = [team.converse(number, keys[name], system, options.turns) for number, name in enumerate(names)]
        await asyncio.gather(*talks)
        usage = await team.usage(team.served)
        prefilled, output = await engines_counts(options.engine, engines)
        own_prompts = [await counter(replica.url, "milepost_steps_total", step="scrub") for replica in replicas]
        revocations = [await team.seconds_to_revoke(name, key) for name, key in keys.items()]
    return {
        "tenant": tenant or "none",
        "requests": options.users * options.turns,
        "served": team.served,
        "users_in_usage": len(usage),
        "estimated": sum(item["estimated_requests"] for item in usage),
        "system_prefills": system_prefills(replicas),
        "usage_prefilled": sum(item["prompt_tokens"] - item["cached_tokens"] for item in usage),
        "engines_prefilled": prefilled - prefilled_before,
        "usage_output": sum(item["output_tokens"] for item in usage),
        "engines_output": output - output_before,
        "own_prompts": round(sum(own_prompts)),  # of one token each, which are no user's
        "revocation_seconds": max(revocations),
    }


async def measure(options: argparse.Namespace, folder: Path) -> list[Row]:
    tenants = [""]
    if options.engine in PAGED_ENGINES:
        tenants.append(TENANT)
    rows = []
    async with started_engines(options, folder) as engines:
        for tenant in tenants:
            rows.append(await play(options, engines, folder, tenant))
            print_json(rows[-1])
    return rows


def shortfalls(row: Row) -> list[str]:
    own = range(row["own_prompts"] + 1)
    checks = {
        "some requests failed": row["served"] == row["requests"],
        "some answers were not counted by their engine": not row["estimated"],
        "an engine prefilled the system prompt again": max(row["system_prefills"], default=0) <= 1,
        "the prefill does not add up": row["engines_prefilled"] - row["usage_prefilled"] in own,
        "the output does not add up": row["engines_output"] - row["usage_output"] in own,
        "a revocation was slow": row["revocation_seconds"] <= MAX_REVOCATION_SECONDS,
    }
    return [shortfall for shortfall, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="llama.cpp", choices=OUTPUT_COUNTERS)
    parser.add_argument("--model", default="attention", choices=("attention", "hybrid", "window"))
    parser.add_argument("--steer", default="hints", choices=("off", "hints", "store"))
    for flag, default in (("users", 20), ("engines", 5), ("slots", 1), ("turns", 4)):
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep every server's log here")
    options = parser.parse_args()
    if options.engine in PAGED_ENGINES and (options.model, options.slots) != ("attention", 1):
        parser.error("--model and --slots are for llama.cpp")
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        folder = (options.logs or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        rows = asyncio.run(measure(options, folder))
    print_table(rows, COLUMNS)
    if failed := [shortfall for row in rows for shortfall in shortfalls(row)]:
        raise SystemExit("; ".join(dict.fromkeys(failed)))


if __name__ == "__main__":
    main()
