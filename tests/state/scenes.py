"""A small fleet as the state sees it: `slots` is a one-slot llama.cpp, and `paged` batches."""

import asyncio
import time

from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION, HYBRID
from milepost.core.file_sizes import FileSizes
from milepost.core.plan import Discard, Progress, Transfer
from milepost.core.request import Origin, RoutingRequest, Usage
from milepost.core.slot_files import Capabilities, CompatGroup, Weights
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.scheduler.choice import soonest
from milepost.state.changes import BackendSeen, PlanEnded
from milepost.state.ledger import Ledger
from milepost.store.changes import FilesProbed
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from tests.support.prompts import prompt, text

GROUP = CompatGroup("abc123", Weights("tiny"), FileSizes(100, 10.0, 100), marker_bytes=120, members=("slots",))
CAPABILITIES = Capabilities("pid 1", "tiny", 32_768, GROUP.id, resumes="checkpoints", erases=True, max_checkpoints=32)
RULES = StoreLimits("log", 6, 2048, False, 64, 10**9, 10**12, mounted=True)


def new_ledger():
    return Ledger(1000, CheckpointStore(RULES))


def enrol(state):
    state.add_backend(
        BackendState("slots", ConfigEstimator(1, [SlotRules(prompt_cache=False)], MemoryTypeEstimator([HYBRID])), 1)
    )
    state.add_backend(BackendState("paged", PagedMirror(MemoryTypeEstimator([ATTENTION]), 16, None, 1000)))
    state.record(BackendSeen("slots", "pid 1", slotted=True))
    state.record(BackendSeen("paged", "pid 2"))
    state.record(FilesProbed("slots", CAPABILITIES, GROUP))


def turn(name, turns=1, length=1000):
    """A conversation with a system prompt of 512 tokens that all share."""
    tokens = text("system", 512) + [token for number in range(turns) for token in text(f"{name}{number}", length)]
    message_hashes = [sum(text(f"{name}{number}", 8)) for number in range(turns)]
    whole = prompt([*tokens, 1, 2], system_end=512, first_turn_end=512 + length, last_message_end=len(tokens))
    user_starts = [*range(512, len(tokens), length)]
    return RoutingRequest(
        whole, message_hashes, steer=True, dialect="chat", user_starts=user_starts, origin=Origin(f"{name}-{turns}")
    )


def candidate(state, request, backend):
    return state.ledger.decide(request, [backend], queues={}, strategy=soonest, now=time.time())[0]


async def lease(state, request, backend):
    while True:
        wanted = candidate(state, request, backend)
        assert wanted.ready
        if granted := await state.acquire(request, wanted):
            return granted


def finish(state, granted, reply=4):
    """As an engine would on which every step works."""
    if (plan := granted.candidate.plan) is not None:
        sizes = state.ledger.store.catalogue.groups[GROUP.id].sizes
        saved = [save.file for save in plan.saves]
        written = {
            file.name: Transfer(file.tokens, sizes.expected(file.tokens, file.checkpoints), 0.001) for file in saved
        }
        discarded = [step.tombstone.name for step in plan.steps if isinstance(step, Discard)]
        progress = Progress([*written], written, discarded, restored=bool(plan.restore) or None, complete=True)
        state.record(PlanEnded(granted.ticket, progress))
    tokens, cached = granted.request.prompt.tokens, granted.candidate.reuse or None
    state.release(granted, Usage(tokens, reply, cached, finished=True, first_token=0.1))


async def serve(state, request, backend):
    finish(state, granted := await lease(state, request, backend))
    await state.sync()
    return granted


def load(state):
    return {name: len(backend.running) for name, backend in state.ledger.backends.items()}


def files(state):
    return {name: (file.position, file.size) for name, file in state.ledger.store.catalogue.files.items()}


async def eventually(check, seconds=10):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, "it never came true"
        await asyncio.sleep(0.01)
