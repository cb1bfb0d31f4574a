"""Replay one trace through one router, in front of one simulated fleet."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from milepost.sim.baselines import BASELINES
from milepost.sim.block_pool import block_hashes
from milepost.sim.clock import now
from milepost.sim.engines import Engine, Machine, PagedEngine, Prefill, SlotEngine
from milepost.sim.router import Router
from milepost.sim.slot_cache import History
from milepost.sim.trace import Request
from milepost.store.limits import StoreLimits

STEERING = ("off", "hints", "store")
ROUTERS = (*BASELINES, *STEERING)


@dataclass(frozen=True, slots=True)
class Contender:
    """One of the set-ups that a simulation compares."""

    router: str  # a baseline, or a level of Milepost's steering
    backends: int
    limits: StoreLimits
    admission_wait: float = 0.0


@dataclass(frozen=True, slots=True)
class Result:
    """What one replay measured, under the names of `simulate --json`. Times are seconds."""

    read: int  # tokens of prefill
    mean_first_token: float
    p95_first_token: float
    per_output_token: float
    written: int  # bytes
    written_per_hour: int  # in the busiest


def least_prefill(requests: Sequence[Request]) -> int:
    """Return the tokens to prefill with one cache that never evicts.

    The prompts' other tokens are the ceiling on reuse.
    """
    seen: set[int] = set()
    prefill = 0
    for request in requests:
        prompt = request.prompt
        hashes = block_hashes(prompt)
        # A hash stands for its whole prefix, so the blocks that have been seen come first.
        n_cached_blocks = bisect_left(hashes, True, key=lambda block: block not in seen)
        cached = 0
        if n_cached_blocks:
            cached = prompt.ends[n_cached_blocks - 1]
        prefill += prompt.tokens - cached
        seen.update(hashes)
    return prefill


async def replay(
    requests: Sequence[Request],
    machine: Machine,
    contender: Contender,
    *,
    in_flight: int,
    on_reply: Callable[[], None],
) -> Result:
    """Send each request at its time, and return what was measured.

    If `in_flight` is not 0, ignore the times and keep that many requests running.
    """
    engines = _make_fleet(machine, contender.backends)
    serve = _make_router(engines, contender)
    ended = {request: asyncio.Event() for request in requests}
    running = asyncio.Semaphore(in_flight or len(requests))
    first_token_seconds: list[float] = []
    decode_seconds: list[float] = []

    async def send(request: Request) -> None:
        async with running:
            pause = None
            if request.after in ended:
                await ended[request.after].wait()
                pause = request.pause
            if not in_flight:
                if pause is None:
                    pause = request.at - now()
                await asyncio.sleep(pause)
            sent = now()
            prefill = await serve(request)
        first_token_seconds.append(prefill.first_token - sent)
        decode_seconds.append(now() - prefill.first_token)
        ended[request].set()
        on_reply()

    await asyncio.gather(*map(send, requests))

    written_by_hour = sum((engine.written for engine in engines), Counter[int]())
    output_tokens = sum(request.out for request in requests)
    p95_rank = int(0.95 * (len(first_token_seconds) - 1))
    return Result(
        read=sum(engine.prefilled for engine in engines),
        mean_first_token=fmean(first_token_seconds),
        p95_first_token=sorted(first_token_seconds)[p95_rank],
        per_output_token=sum(decode_seconds) / max(output_tokens, 1),
        written=written_by_hour.total(),
        written_per_hour=max(written_by_hour.values(), default=0),
    )


def _make_fleet(machine: Machine, size: int) -> list[Engine]:
    """Return engines that are named by their numbers. Those with slots share one folder."""
    names = map(str, range(size))
    if machine.engine == "paged":
        return [PagedEngine(name, machine) for name in names]
    folder: dict[str, History] = {}
    return [SlotEngine(name, machine, folder) for name in names]


def _make_router(
    engines: Sequence[Engine], contender: Contender
) -> Callable[[Request], Awaitable[Prefill]]:
    """Return a function that routes a request by the contender's rule, and serves it."""
    if contender.router in STEERING:
        return Router(engines, contender.router, contender.limits, contender.admission_wait).serve
    choose = BASELINES[contender.router](engines)
    return lambda request: choose(request).serve(request.prompt, request.out)
