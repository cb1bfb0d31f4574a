"""How long one decision takes among 256 paged backends that hold 100,000 chains.

python -m benchmarks.decisions
"""

import random
import time
from array import array
from statistics import quantiles

from benchmarks.report import print_json, print_table
from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.scheduler.choice import soonest
from milepost.state.changes import LeaseBegun, LeaseEnded
from milepost.state.ledger import Ledger

BACKENDS, CHAINS, TIMED = 256, 100_000, 5000
BLOCK, ROOT_BLOCKS, TURN_BLOCKS, ROOTS = 64, 32, 96, 50


def request(chain: int, turns: int) -> RoutingRequest:
    keys = bytes(KEY_BYTES) + random.Random(-1 - chain % ROOTS).randbytes(ROOT_BLOCKS * KEY_BYTES)
    keys += b"".join(random.Random(chain * 10 + turn).randbytes(TURN_BLOCKS * KEY_BYTES) for turn in range(turns))
    ends, root = array("I", range(0, len(keys) // KEY_BYTES * BLOCK, BLOCK)), ROOT_BLOCKS * BLOCK
    prompt = Prompt(keys, ends, root, root + TURN_BLOCKS * BLOCK, ends[-1])
    return RoutingRequest(prompt, [1 + chain * 10 + turn for turn in range(turns)])


def main() -> None:
    ledger, names, rng = Ledger(2 * CHAINS), [f"backend-{number}" for number in range(BACKENDS)], random.Random(1)
    for name in names:
        ledger.add_backend(BackendState(name, PagedMirror(MemoryTypeEstimator([ATTENTION]), 16, None, 10_000)))

    def serve(ticket: int, wanted: RoutingRequest, candidate: Candidate) -> None:
        ledger.apply(LeaseBegun(Lease(ticket, wanted, candidate, 0.0)), 0.0)
        ledger.apply(LeaseEnded(ticket, Usage(wanted.prompt.tokens)), 0.0)

    for chain in range(CHAINS):
        wanted = request(chain, 1)
        serve(chain, wanted, ledger.decide(wanted, [names[chain % BACKENDS]], queues={}, strategy=soonest, now=0.0)[0])
    seconds, found = [], 0
    for number, chain in enumerate(rng.sample(range(CHAINS), TIMED)):
        wanted = request(chain, 2) if number % 2 else request(CHAINS + number, 1)
        started = time.perf_counter()
        candidate = ledger.decide(wanted, names, queues={}, strategy=soonest, now=0.0)[0]
        seconds.append(time.perf_counter() - started)
        found += number % 2 and candidate.backend == names[chain % BACKENDS]
        serve(CHAINS + number, wanted, candidate)
    marks = quantiles(seconds, n=100)
    chains = sum(len([*backend.mirror.entries()]) for backend in ledger.backends.values())
    row = {"backends": BACKENDS, "chains": chains, "median": 1000 * marks[49], "p99": 1000 * marks[98]}
    print_json(row := row | {"found": found / (TIMED // 2)})
    columns = {"Backends": "{backends}", "Chains": "{chains:,}", "Median": "{median:.2f} ms", "p99": "{p99:.2f} ms"}
    print_table([row], columns | {"Next turns that stay": "{found:.1%}"})


if __name__ == "__main__":
    main()
