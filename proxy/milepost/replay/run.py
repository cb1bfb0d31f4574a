"""One trace through one router in front of one fleet."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from milepost.replay.baselines import BASELINES
from milepost.replay.engines import Engine, Machine, PagedEngine, Read, block_names
from milepost.replay.llamacpp import History, SlotEngine
from milepost.replay.router import Router
from milepost.replay.timing import in_virtual_time, now
from milepost.replay.trace import Request
from milepost.store.rules import Rules

STEERING = ("off", "hints", "store")
ROUTERS = (*BASELINES, *STEERING)

Serve = Callable[[Request], Awaitable[Read]]


@dataclass(frozen=True, slots=True)
class Contender:
    router: str  # a baseline, or a level of Milepost's steering
    backends: int
    rules: Rules = Rules()  # noqa: RUF009 - frozen


@dataclass(frozen=True, slots=True)
class Result:
    """Times are seconds."""

    read: int
    mean_first_token: float
    p95_first_token: float
    per_output_token: float
    written: int  # bytes
    written_per_hour: int  # in the busiest


def least_read(requests: Sequence[Request]) -> int:
    """What one cache that never evicts would read. The rest is the ceiling on reuse."""
    seen: set[int] = set()
    read = 0
    for request in requests:
        names, prompt = block_names(request.prompt), request.prompt
        known = bisect_left(names, True, key=lambda name: name not in seen)
        held = prompt.ends[known - 1] if known else 0
        read += prompt.tokens - held
        seen.update(names)
    return read


def simulate(requests: Sequence[Request], machine: Machine, contender: Contender, in_flight: int = 0) -> Result:
    """With `in_flight`, times are ignored, and that many requests run at once, in order."""
    return in_virtual_time(_play(requests, machine, contender, in_flight))


async def _play(requests: Sequence[Request], machine: Machine, contender: Contender, in_flight: int) -> Result:
    folder: dict[str, History] = {}
    engines: list[Engine] = [
        PagedEngine(str(number), machine) if machine.engine == "paged" else SlotEngine(str(number), machine, folder)
        for number in range(contender.backends)
    ]
    serve, ended = _router(engines, contender), {request: asyncio.Event() for request in requests}
    places, waits, replying = asyncio.Semaphore(in_flight or len(requests)), list[float](), list[float]()

    async def send(request: Request) -> None:
        async with places:
            if request.after in ended:
                await ended[request.after].wait()
            if not in_flight:
                paused = request.after in ended and request.pause is not None
                await asyncio.sleep(request.pause or 0.0 if paused else request.at - now())
            sent = now()
            read = await serve(request)
        waits.append(read.first_token - sent)
        replying.append(now() - read.first_token)
        ended[request].set()

    await asyncio.gather(*map(send, requests))
    written = sum((engine.written for engine in engines), Counter[int]())
    return Result(
        sum(engine.tokens_read for engine in engines),
        fmean(waits),
        sorted(waits)[int(0.95 * (len(waits) - 1))],
        sum(replying) / max(sum(request.out for request in requests), 1),
        written.total(),
        max(written.values(), default=0),
    )


def _router(engines: Sequence[Engine], contender: Contender) -> Serve:
    if contender.router in STEERING:
        return Router(engines, contender.router, contender.rules).serve
    choose = BASELINES[contender.router](engines)
    return lambda request: choose(request).serve(request.prompt, request.out)
