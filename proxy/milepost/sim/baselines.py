"""The rules of other routers, with which the simulator compares Milepost.

LMetric and llm-d are told exactly what is cached, which flatters them.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle

from milepost.sim.block_pool import block_hashes
from milepost.sim.engines import Engine
from milepost.sim.trace import Request

Rule = Callable[[Request], Engine]

SMG_MIN_MATCH = 0.3  # the share of a prompt that must match
SMG_MAX_LOAD_GAP = 64  # the load is out of balance if it exceeds both this gap and this ratio
SMG_MAX_LOAD_RATIO = 1.5
LLMD_MIN_CACHED = 0.8  # the share of a prompt that makes an engine warm
LLMD_MAX_EXTRA_WAIT = 18.0  # seconds that a warm engine is worth


def round_robin(engines: Sequence[Engine]) -> Rule:
    """Return the rule that takes the engines in turn."""
    turns = cycle(engines)
    return lambda _: next(turns)


def sticky(engines: Sequence[Engine]) -> Rule:
    """Return the rule that keeps a session where it began, on the least loaded engine."""
    affinity: dict[int, Engine] = {}
    n_sessions = Counter[Engine]()

    def choose(request: Request) -> Engine:
        chain = request.prompt.chain
        if chain not in affinity:
            least_loaded = min(engines, key=lambda engine: (engine.in_flight, n_sessions[engine]))
            affinity[chain] = least_loaded
            n_sessions[least_loaded] += 1
        return affinity[chain]

    return choose


def smg(engines: Sequence[Engine]) -> Rule:
    """Return SMG's rule, which takes the longest match with what was sent before.

    If the match is short, or the load is far out of balance, it takes the least loaded engine.
    """
    sent: dict[Engine, set[int]] = {engine: set() for engine in engines}

    def choose(request: Request) -> Engine:
        prompt = request.prompt
        hashes = block_hashes(prompt)
        needed_block = hashes[bisect_right(prompt.ends, SMG_MIN_MATCH * prompt.tokens)]
        matching = [engine for engine in engines if needed_block in sent[engine]]
        if matching and not _is_out_of_balance(engines):
            chosen = max(matching, key=lambda engine: len(sent[engine].intersection(hashes)))
        else:
            chosen = min(engines, key=lambda engine: (engine.in_flight, len(sent[engine])))
        sent[chosen].update(hashes)
        return chosen

    return choose


def lmetric(engines: Sequence[Engine]) -> Rule:
    """Return LMetric's rule: the least product of tokens to prefill and requests in flight."""

    def score(engine: Engine, request: Request) -> tuple[float, int]:
        waiting_tokens = _wait_seconds(engine) * engine.machine.prefill
        prefill = waiting_tokens + request.prompt.tokens - engine.peek(request.prompt)
        return prefill * (engine.in_flight + 1), engine.prefilled

    return lambda request: min(engines, key=lambda engine: score(engine, request))


def llm_d(engines: Sequence[Engine]) -> Rule:
    """Return llm-d's rule: the least busy of the warm engines, unless their wait is far longer."""

    def load(engine: Engine) -> tuple[float, int, int]:
        return _wait_seconds(engine), engine.in_flight, engine.prefilled

    def choose(request: Request) -> Engine:
        max_wait = min(map(_wait_seconds, engines)) + LLMD_MAX_EXTRA_WAIT
        min_cached = LLMD_MIN_CACHED * request.prompt.tokens
        soon_enough = [engine for engine in engines if _wait_seconds(engine) <= max_wait]
        warm = [engine for engine in soon_enough if engine.peek(request.prompt) >= min_cached]
        return min(warm or engines, key=load)

    return choose


def _is_out_of_balance(engines: Sequence[Engine]) -> bool:
    """Tell whether the load is so uneven that SMG ignores the caches."""
    highest = max(engine.in_flight for engine in engines)
    lowest = min(engine.in_flight for engine in engines)
    return highest - lowest > SMG_MAX_LOAD_GAP and highest > SMG_MAX_LOAD_RATIO * lowest


def _wait_seconds(engine: Engine) -> float:
    """Return how long an engine needs for the work that it has begun or queued."""
    return engine.processor.backlog + engine.queued / engine.machine.prefill


BASELINES = {
    "round-robin": round_robin,
    "sticky": sticky,
    "smg": smg,
    "lmetric": lmetric,
    "llm-d": llm_d,
}
