"""Other routers' rules. LMetric and llm-d are told exactly what each engine holds, which flatters them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from milepost.replay.engines import Engine, block_names
from milepost.replay.trace import Request

Rule = Callable[[Request], Engine]

SMG_MATCH, SMG_GAP, SMG_RATIO = 0.3, 64, 1.5
LLMD_CACHED, LLMD_SECONDS = 0.8, 18.0


def round_robin(engines: Sequence[Engine]) -> Rule:
    turns = cycle(engines)
    return lambda _: next(turns)


def sticky(engines: Sequence[Engine]) -> Rule:
    homes: dict[int, Engine] = {}
    given = Counter[Engine]()

    def choose(request: Request) -> Engine:
        if (chain := request.turn.chain) not in homes:
            homes[chain] = min(engines, key=lambda engine: (engine.in_flight, given[engine]))
            given[homes[chain]] += 1
        return homes[chain]

    return choose


def smg(engines: Sequence[Engine]) -> Rule:
    sent: dict[Engine, set[int]] = {engine: set() for engine in engines}

    def choose(request: Request) -> Engine:
        names, loads = block_names(request.prompt), [engine.in_flight for engine in engines]
        needed = next(
            name
            for name, end in zip(names, request.prompt.ends, strict=True)
            if end > SMG_MATCH * request.prompt.tokens
        )
        matching = [engine for engine in engines if needed in sent[engine]]
        if matching and not (max(loads) - min(loads) > SMG_GAP and max(loads) > SMG_RATIO * min(loads)):
            chosen = max(matching, key=lambda engine: len(sent[engine].intersection(names)))
        else:
            chosen = min(engines, key=lambda engine: (engine.in_flight, len(sent[engine])))
        sent[chosen].update(names)
        return chosen

    return choose


def lmetric(engines: Sequence[Engine]) -> Rule:
    def score(engine: Engine, request: Request) -> tuple[float, int]:
        unread = _wait(engine) * engine.machine.prefill + request.prompt.tokens - engine.peek(request.prompt)
        return unread * (engine.in_flight + 1), engine.tokens_read

    return lambda request: min(engines, key=lambda engine: score(engine, request))


def llm_d(engines: Sequence[Engine]) -> Rule:
    def choose(request: Request) -> Engine:
        limit, enough = min(map(_wait, engines)) + LLMD_SECONDS, LLMD_CACHED * request.prompt.tokens
        warm = [engine for engine in engines if _wait(engine) <= limit and engine.peek(request.prompt) >= enough]
        return min(warm or engines, key=lambda engine: (_wait(engine), engine.in_flight, engine.tokens_read))

    return choose


def _wait(engine: Engine) -> float:
    return engine.processor.backlog + engine.queued / engine.machine.prefill


BASELINES: Mapping[str, Callable[[Sequence[Engine]], Rule]] = {
    "round-robin": round_robin,
    "sticky": sticky,
    "smg": smg,
    "lmetric": lmetric,
    "llm-d": llm_d,
}
