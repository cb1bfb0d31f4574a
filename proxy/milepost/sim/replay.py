"""This module replays one trace through one router, in front of one simulated fleet."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from milepost.sim.baselines import BASELINES
from milepost.sim.block_pool import block_hashes
from milepost.sim.clock import now
from milepost.sim.engines import Engine, Machine, PagedEngine, Read, SlotEngine
from milepost.sim.router import Router
from milepost.sim.slot_cache import History
from milepost.sim.trace import Request
from milepost.store.limits import StoreLimits

STEERING = ("off", "hints", "store")
ROUTERS = (*BASELINES, *STEERING)


@dataclass(frozen=True, slots=True)
class Contender:
    router: str  # a baseline, or a level of Milepost's steering
    backends: int
    limits: StoreLimits
    admission_wait: float = 0.0


@dataclass(frozen=True, slots=True)
class Result:
    """The fields are those of `simulate --json`. Times are seconds."""

    read: int  # tokens of prefill
    mean_first_token: float
    p95_first_token: float
    per_output_token: float
    written: int  # bytes
    written_per_hour: int  # in the busiest


def least_prefill(requests: Sequence[Request]) -> int:
    """Return the prefill that one cache that never evicts would need. The rest is the ceiling on reuse."""
    seen: set[int] = set()
    prefill = 0
    for request in requests:
        hashes, prompt = block_hashes(request.prompt), request.prompt
        n_cached = bisect_left(hashes, True, key=lambda block: block not in seen)
        prefill += prompt.tokens - (prompt.ends[n_cached - 1] if n_cached else 0)
        seen.update(hashes)
    return prefill


async def replay(
    requests: Sequence[Request], machine: Machine, contender: Contender, *, in_flight: int, on_reply: Callable[[], None]
) -> Result:
    """Send each request at its time. If `in_flight` is not 0, ignore the times and keep that many running."""
    folder: dict[str, History] = {}
    engines: list[Engine] = [
        PagedEngine(str(number), machine) if machine.engine == "paged" else SlotEngine(str(number), machine, folder)
        for number in range(contender.backends)
    ]
    serve = _router(engines, contender)
    ended = {request: asyncio.Event() for request in requests}
    running = asyncio.Semaphore(in_flight or len(requests))
    waits, decode_seconds = list[float](), list[float]()

    async def send(request: Request) -> None:
        async with running:
            pause = None
            if request.after in ended:
                await ended[request.after].wait()
                pause = request.pause
            if not in_flight:
                await asyncio.sleep(request.at - now() if pause is None else pause)
            sent = now()
            read = await serve(request)
        waits.append(read.first_token - sent)
        decode_seconds.append(now() - read.first_token)
        ended[request].set()
        on_reply()

    await asyncio.gather(*map(send, requests))
    written = sum((engine.written for engine in engines), Counter[int]())
    return Result(
        read=sum(engine.prefilled for engine in engines),
        mean_first_token=fmean(waits),
        p95_first_token=sorted(waits)[int(0.95 * (len(waits) - 1))],
        per_output_token=sum(decode_seconds) / max(sum(request.out for request in requests), 1),
        written=written.total(),
        written_per_hour=max(written.values(), default=0),
    )


def _router(engines: Sequence[Engine], contender: Contender) -> Callable[[Request], Awaitable[Read]]:
    if contender.router in STEERING:
        return Router(engines, contender.router, contender.limits, contender.admission_wait).serve
    choose = BASELINES[contender.router](engines)
    return lambda request: choose(request).serve(request.prompt, request.out)
