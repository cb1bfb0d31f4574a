"""How long one decision takes among 256 paged backends that hold 100,000 chains.

python -m benchmarks.decisions
"""

import random
import time
from array import array
from statistics import quantiles

from benchmarks.report import print_json, print_table
from milepost.cache.beliefs import Habits
from milepost.cache.entry import ATTENTION
from milepost.cache.mirror import Ask, Outcome
from milepost.cache.paged_mirror import PagedMirror
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.routing.choice import Bid, Demand, soonest
from milepost.routing.standing import Standing
from milepost.routing.threads import Turn
from milepost.state.changes import Begun, Ended
from milepost.state.claims import Claim, Report
from milepost.state.ledger import Ledger

BACKENDS, CHAINS, TIMED = 256, 100_000, 5000
BLOCK, ROOT_BLOCKS, TURN_BLOCKS, ROOTS = 64, 32, 96, 50


def demand(chain: int, turns: int) -> Demand:
    keys = bytes(KEY_BYTES) + random.Random(-1 - chain % ROOTS).randbytes(ROOT_BLOCKS * KEY_BYTES)
    keys += b"".join(random.Random(chain * 10 + turn).randbytes(TURN_BLOCKS * KEY_BYTES) for turn in range(turns))
    ends, root = array("I", range(0, len(keys) // KEY_BYTES * BLOCK, BLOCK)), ROOT_BLOCKS * BLOCK
    prompt = Prompt(keys, ends, root, root + TURN_BLOCKS * BLOCK, ends[-1])
    turn = Turn([1 + chain * 10 + turn for turn in range(turns)], chain=prompt.chain)
    return Demand(Ask(prompt, turn.last_message_hash), turn)


def main() -> None:
    ledger, names, rng = Ledger(2 * CHAINS), [f"backend-{number}" for number in range(BACKENDS)], random.Random(1)
    for name in names:
        ledger.enrol(Standing(name, PagedMirror(Habits([ATTENTION]), 16, None, 10_000)))

    def serve(ticket: int, wanted: Demand, bid: Bid) -> None:
        assert wanted.ask is not None
        ledger.apply(Begun(Claim(ticket, wanted, bid, 0.0)), 0.0)
        ledger.apply(Ended(ticket, Report(Outcome(wanted.ask.prompt.tokens))), 0.0)

    for chain in range(CHAINS):
        wanted = demand(chain, 1)
        serve(chain, wanted, ledger.decide(wanted, [names[chain % BACKENDS]], {}, soonest, 0.0).bid)
    seconds, found = [], 0
    for number, chain in enumerate(rng.sample(range(CHAINS), TIMED)):
        wanted = demand(chain, 2) if number % 2 else demand(CHAINS + number, 1)
        started = time.perf_counter()
        bid = ledger.decide(wanted, names, {}, soonest, 0.0).bid
        seconds.append(time.perf_counter() - started)
        found += number % 2 and bid.backend == names[chain % BACKENDS]
        serve(CHAINS + number, wanted, bid)
    marks = quantiles(seconds, n=100)
    chains = sum(len([*standing.mirror.entries()]) for standing in ledger.standings.values())
    row = {"backends": BACKENDS, "chains": chains, "median": 1000 * marks[49], "p99": 1000 * marks[98]}
    print_json(row := row | {"found": found / (TIMED // 2)})
    columns = {"Backends": "{backends}", "Chains": "{chains:,}", "Median": "{median:.2f} ms", "p99": "{p99:.2f} ms"}
    print_table([row], columns | {"Next turns sent home": "{found:.1%}"})


if __name__ == "__main__":
    main()
