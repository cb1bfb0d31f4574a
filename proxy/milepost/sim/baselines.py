"""This module has other routers' rules. LMetric and llm-d are told exactly what is cached, which flatters them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle

from milepost.sim.block_pool import block_hashes
from milepost.sim.engines import Engine
from milepost.sim.trace import Request

Rule = Callable[[Request], Engine]

SMG_MATCH, SMG_GAP, SMG_RATIO = 0.3, 64, 1.5
LLMD_CACHED, LLMD_SECONDS = 0.8, 18.0


def round_robin(engines: Sequence[Engine]) -> Rule:
    turns = cycle(engines)
    return lambda _: next(turns)


def sticky(engines: Sequence[Engine]) -> Rule:
    """Keep a session where it began, which was the least loaded engine."""
    affinity: dict[int, Engine] = {}
    n_sessions = Counter[Engine]()

    def choose(request: Request) -> Engine:
        if (chain := request.prompt.chain) not in affinity:
            affinity[chain] = min(engines, key=lambda engine: (engine.in_flight, n_sessions[engine]))
            n_sessions[affinity[chain]] += 1
        return affinity[chain]

    return choose


def smg(engines: Sequence[Engine]) -> Rule:
    """Take the longest match with what was sent before, unless it is short or the load is far out of balance."""
    sent: dict[Engine, set[int]] = {engine: set() for engine in engines}

    def choose(request: Request) -> Engine:
        hashes, loads = block_hashes(request.prompt), [engine.in_flight for engine in engines]
        needed = hashes[bisect_right(request.prompt.ends, SMG_MATCH * request.prompt.tokens)]
        matching = [engine for engine in engines if needed in sent[engine]]
        if matching and not (max(loads) - min(loads) > SMG_GAP and max(loads) > SMG_RATIO * min(loads)):
            chosen = max(matching, key=lambda engine: len(sent[engine].intersection(hashes)))
        else:
            chosen = min(engines, key=lambda engine: (engine.in_flight, len(sent[engine])))
        sent[chosen].update(hashes)
        return chosen

    return choose


def lmetric(engines: Sequence[Engine]) -> Rule:
    def score(engine: Engine, request: Request) -> tuple[float, int]:
        prefill = _wait(engine) * engine.machine.prefill + request.prompt.tokens - engine.peek(request.prompt)
        return prefill * (engine.in_flight + 1), engine.prefilled

    return lambda request: min(engines, key=lambda engine: score(engine, request))


def llm_d(engines: Sequence[Engine]) -> Rule:
    def choose(request: Request) -> Engine:
        limit, enough = min(map(_wait, engines)) + LLMD_SECONDS, LLMD_CACHED * request.prompt.tokens
        warm = [engine for engine in engines if _wait(engine) <= limit and engine.peek(request.prompt) >= enough]
        return min(warm or engines, key=lambda engine: (_wait(engine), engine.in_flight, engine.prefilled))

    return choose


def _wait(engine: Engine) -> float:
    return engine.processor.backlog + engine.queued / engine.machine.prefill


BASELINES = {"round-robin": round_robin, "sticky": sticky, "smg": smg, "lmetric": lmetric, "llm-d": llm_d}
