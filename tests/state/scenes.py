"""A small fleet as the state sees it: `slots` is a one-slot llama.cpp, and `paged` batches."""

import asyncio
import time

from milepost.cache.beliefs import Habits
from milepost.cache.entry import ATTENTION, HYBRID
from milepost.cache.mirror import Ask, Outcome
from milepost.cache.paged_mirror import PagedMirror
from milepost.cache.rivals import RivalMirrors
from milepost.cache.slot_rules import SlotRules
from milepost.routing.choice import Demand, soonest
from milepost.routing.standing import Standing
from milepost.routing.threads import Turn
from milepost.state.changes import Prepared, Sighted, Tried
from milepost.state.claims import Report
from milepost.state.ledger import Ledger
from milepost.steering.rules import Rules
from milepost.steering.stance import Finding
from milepost.steering.steps import Discard, Progress, Written
from milepost.steering.store import Store
from milepost.steering.vault import Sizes, Vault, Weights
from tests.support.prompts import prompt, text

VAULT = Vault("abc123", Weights("tiny"), Sizes(100, 10.0), marker_bytes=120, members=("slots",))
FINDING = Finding("pid 1", "tiny", 32_768, primes=True, aborts=True, vault=VAULT.id)
RULES = Rules("log", 6, 2048, False, 64, 10**9, 10**12, mounted=True)


def new_ledger():
    return Ledger(1000, Store(RULES))


def enrol(state):
    state.enrol(Standing("slots", RivalMirrors(1, [SlotRules(host_cache=False)], Habits([HYBRID])), 1))
    state.enrol(Standing("paged", PagedMirror(Habits([ATTENTION]), 16, None, 1000)))
    state.record(Sighted("slots", "pid 1", slotted=True))
    state.record(Sighted("paged", "pid 2"))
    state.record(Tried("slots", FINDING, VAULT))


def turn(name, turns=1, length=1000):
    """A conversation with a system prompt of 512 tokens that all share."""
    tokens = text("system", 512) + [token for number in range(turns) for token in text(f"{name}{number}", length)]
    outline = [sum(text(f"{name}{number}", 8)) for number in range(turns)]
    whole = prompt([*tokens, 1, 2], root=512, opening=512 + length, settled=len(tokens))
    ask = Ask(whole, outline[-1], may_hint=True, primeable=True, route="chat")
    return Demand(ask, Turn(outline, chain=whole.chain), f"{name}-{turns}")


def bid(state, demand, backend):
    return state.ledger.decide(demand, [backend], {}, soonest, time.time()).bid


async def claim(state, demand, backend):
    while True:
        wanted = bid(state, demand, backend)
        assert wanted.ready
        if granted := await state.claim(demand, wanted):
            return granted


def finish(state, granted, reply=4):
    """As an engine would on which every step works."""
    if (plan := granted.bid.plan) is not None:
        written = {save.file.name: Written(save.file.tokens, save.file.size, 0.001) for save in plan.saves}
        discarded = [step.junk.name for step in plan.steps if isinstance(step, Discard)]
        progress = Progress([*written], written, discarded, restored=bool(plan.restore) or None, complete=True)
        state.record(Prepared(granted.bid.backend, granted.ticket, progress))
    outcome = Outcome(granted.demand.ask.prompt.tokens, reply, granted.bid.offer.reuse or None)
    state.release(granted, Report(outcome, finished=True, first_token=0.1))


async def serve(state, demand, backend):
    finish(state, granted := await claim(state, demand, backend))
    await state.sync()
    return granted


def load(state):
    return {name: len(standing.running) for name, standing in state.ledger.standings.items()}


def files(state):
    return {name: (file.position, file.size) for name, file in state.ledger.store.catalogue.files.items()}


async def eventually(check, seconds=10):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, "it never came true"
        await asyncio.sleep(0.01)
