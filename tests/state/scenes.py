"""A small fleet as the state sees it: `slots` is a one-slot llama.cpp, and `paged` batches."""

import asyncio
import time

from milepost.cache.beliefs import Habits
from milepost.cache.entry import ATTENTION, HYBRID
from milepost.cache.mirror import Ask, Outcome
from milepost.cache.paged_mirror import PagedMirror
from milepost.core.compat import Capabilities, CompatGroup, Weights
from milepost.core.drivers import Transfer
from milepost.core.file_sizes import FileSizes
from milepost.engines.llamacpp.estimator import ConfigEstimator
from milepost.engines.llamacpp.rules import SlotRules
from milepost.routing.choice import Demand, soonest
from milepost.routing.standing import Standing
from milepost.routing.threads import Turn
from milepost.state.changes import Prepared, Probed, Sighted
from milepost.state.claims import Report
from milepost.state.ledger import Ledger
from milepost.store.plan import Discard, Progress
from milepost.store.rules import Rules
from milepost.store.store import Store
from tests.support.prompts import prompt, text

GROUP = CompatGroup("abc123", Weights("tiny"), FileSizes(100, 10.0, 100), marker_bytes=120, members=("slots",))
CAPABILITIES = Capabilities("pid 1", "tiny", 32_768, GROUP.id, resumes="checkpoints", erases=True, max_checkpoints=32)
RULES = Rules("log", 6, 2048, False, 64, 10**9, 10**12, mounted=True)


def new_ledger():
    return Ledger(1000, Store(RULES))


def enrol(state):
    state.enrol(Standing("slots", ConfigEstimator(1, [SlotRules(prompt_cache=False)], Habits([HYBRID])), 1))
    state.enrol(Standing("paged", PagedMirror(Habits([ATTENTION]), 16, None, 1000)))
    state.record(Sighted("slots", "pid 1", slotted=True))
    state.record(Sighted("paged", "pid 2"))
    state.record(Probed("slots", CAPABILITIES, GROUP))


def turn(name, turns=1, length=1000):
    """A conversation with a system prompt of 512 tokens that all share."""
    tokens = text("system", 512) + [token for number in range(turns) for token in text(f"{name}{number}", length)]
    message_hashes = [sum(text(f"{name}{number}", 8)) for number in range(turns)]
    whole = prompt([*tokens, 1, 2], system_end=512, first_turn_end=512 + length, last_message_end=len(tokens))
    ask = Ask(whole, message_hashes[-1], may_hint=True, route="chat", user_starts=[*range(512, len(tokens), length)])
    return Demand(ask, Turn(message_hashes, chain=whole.chain), f"{name}-{turns}")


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
        sizes = state.ledger.store.catalogue.groups[GROUP.id].sizes
        saved = [save.file for save in plan.saves]
        written = {
            file.name: Transfer(file.tokens, sizes.expected(file.tokens, file.checkpoints), 0.001) for file in saved
        }
        discarded = [step.tombstone.name for step in plan.steps if isinstance(step, Discard)]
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
