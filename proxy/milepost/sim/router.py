"""Milepost's own queue, scheduler, mirrors, store, executor and learning, with simulated engines in place of HTTP."""

import asyncio
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from milepost.config import BackendSettings, Settings
from milepost.core.backend_state import BackendState
from milepost.core.file_sizes import FileSizes
from milepost.core.request import RoutingRequest
from milepost.core.slot_files import Capabilities, CompatGroup, Probed, Weights
from milepost.dialects import Reply
from milepost.engines.base import BackendInfo
from milepost.engines.client import BackendClient
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.vllm import Vllm
from milepost.gateway.learning import Timing, usage_of
from milepost.metrics import Metrics
from milepost.sim.clock import now
from milepost.sim.engines import Engine, Machine, Read, SlotEngine, user_starts
from milepost.sim.slot_cache import CTX_CHECKPOINTS
from milepost.sim.trace import Request
from milepost.state.changes import BackendSeen
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.queue import AdmissionQueue
from milepost.store.changes import FilesProbed
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.steering import Steering


class Router:
    """Serves a trace's requests as the gateway's phases would. It is told no more than a probe would tell it."""

    def __init__(self, engines: Sequence[Engine], steer: str, limits: StoreLimits, admission_wait: float) -> None:
        settings, machine = (
            Settings((), queue_timeout=math.inf, max_queue=sys.maxsize, admission_wait=admission_wait),
            engines[0].machine,
        )
        slotted = machine.engine != "paged"
        store = CheckpointStore(replace(limits, mounted=True)) if steer == "store" and slotted else None
        self._engines = {engine.name: engine for engine in engines}
        self._steer = steer != "off"
        self._state = State(Ledger(settings.max_chains * len(engines), store), now)
        self._queue = AdmissionQueue(settings, self._state, now, metrics := Metrics())
        self._steering = Steering(self._state, metrics)
        for name in self._engines:
            self._state.add_backend(_as_probed(name, machine, settings.max_chains))
            self._state.record(BackendSeen(name, name, slotted))
            self._state.record(FilesProbed(name, *_slot_files(machine)))

    async def serve(self, traced: Request) -> Read:
        prompt, arrived = traced.prompt, now()
        request = RoutingRequest(
            prompt,
            traced.message_hashes,
            steer=self._steer,
            dialect="chat",
            user_starts=user_starts(prompt),
            side=traced.side,
            arrived=arrived,
            session_label=traced.label,
        )
        lease = await self._queue.admit(request, lambda: list(self._engines))
        assert lease is not None
        candidate, engine = lease.candidate, self._engines[lease.candidate.backend]
        if lease.hold:
            await asyncio.sleep(lease.hold)
        if candidate.plan and isinstance(engine, SlotEngine):
            await self._steering.run(lease, engine, engine)
        sent = now()
        read = await engine.serve(prompt, traced.out, candidate.hint)
        reply = Reply(prompt.tokens, read.cached, output_tokens=traced.out, prefill_seconds=read.seconds, finished=True)
        usage = usage_of(lease, reply, Timing(arrived, sent, read.first_token, now(), streamed=True))
        if candidate.read_back and self._steer and isinstance(engine, SlotEngine):
            usage = replace(usage, slot_lengths=await engine.inspect())
        self._state.release(lease, usage)
        return read


def _as_probed(name: str, machine: Machine, max_entries: int) -> BackendState:
    settings = BackendSettings(name=name, options={"cache_tokens": machine.cache_ram // machine.token_bytes})
    engine = (Vllm if machine.engine == "paged" else LlamaCpp)(settings, cast(BackendClient, None))  # it makes no call
    engine.info = BackendInfo(n_slots=None if machine.engine == "paged" else machine.slots)
    return BackendState(name, engine.mirror(max_entries), engine.info.n_slots)


def _slot_files(machine: Machine) -> Probed:
    state = machine.checkpoint_bytes if machine.engine == "hybrid" else 0
    group = CompatGroup("0", Weights(""), FileSizes(state, machine.token_bytes, state))
    capabilities = Capabilities(context=machine.context, group=group.id, resumes="anywhere", erases=True)
    if machine.engine == "hybrid":
        capabilities = replace(capabilities, resumes="checkpoints", max_checkpoints=CTX_CHECKPOINTS)
    return capabilities, group
