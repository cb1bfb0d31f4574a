"""Route simulated requests with Milepost's own code.

The queue, scheduler, mirrors, store, executor and learning are the real ones. Simulated engines
stand in for HTTP.
"""

import asyncio
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from milepost.config import BackendSettings, Settings
from milepost.core.backend_state import BackendState
from milepost.core.file_sizes import FileSizes
from milepost.core.request import Origin, RoutingRequest
from milepost.core.slot_files import Capabilities, CompatGroup, Probed, Weights
from milepost.dialects import Reply
from milepost.engines.base import BackendInfo
from milepost.engines.client import BackendClient
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.vllm.engine import Vllm
from milepost.gateway.phases.learn import Timing, usage_of
from milepost.metrics import Metrics
from milepost.sim.clock import now
from milepost.sim.engines import Engine, Machine, Prefill, SlotEngine, user_starts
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
    """Serves a trace's requests as the gateway's phases would.

    It is told no more about the engines than a probe would tell it.
    """

    def __init__(
        self, engines: Sequence[Engine], steer: str, limits: StoreLimits, admission_wait: float
    ) -> None:
        settings = Settings(
            (), queue_timeout=math.inf, max_queue=sys.maxsize, admission_wait=admission_wait
        )
        machine = engines[0].machine
        has_slots = machine.engine != "paged"
        store = None
        if steer == "store" and has_slots:
            store = CheckpointStore(replace(limits, mounted=True))
        metrics = Metrics()

        self._engines = {engine.name: engine for engine in engines}
        self._steer = steer != "off"
        self._state = State(Ledger(settings.max_chains * len(engines), store), now)
        self._queue = AdmissionQueue(settings, self._state, now, metrics)
        self._steering = Steering(self._state, metrics)
        for name in self._engines:
            self._state.add_backend(_probed_backend(name, machine, settings.max_chains))
            self._state.record(BackendSeen(name, name, has_slots))
            self._state.record(FilesProbed(name, *_probed_files(machine)))

    async def serve(self, traced: Request) -> Prefill:
        """Take one request through the phases: choose, prepare, relay and learn."""
        prompt = traced.prompt
        arrived = now()
        request = RoutingRequest(
            prompt,
            traced.message_hashes,
            steer=self._steer,
            dialect="chat",
            user_starts=user_starts(prompt),
            arrived=arrived,
            origin=Origin(session_label=traced.label, side=traced.side),
        )
        lease = await self._queue.admit(request, lambda: list(self._engines))
        assert lease is not None
        candidate = lease.candidate
        engine = self._engines[candidate.backend]

        if lease.hold:
            await asyncio.sleep(lease.hold)
        if candidate.plan and isinstance(engine, SlotEngine):
            await self._steering.run(lease, engine, engine)  # as both the driver and the folder

        sent = now()
        prefill = await engine.serve(prompt, traced.out, candidate.hint)

        reply = Reply(
            prompt.tokens,
            prefill.cached,
            output_tokens=traced.out,
            prefill_seconds=prefill.seconds,
            finished=True,
        )
        timing = Timing(arrived, sent, prefill.first_token, now(), streamed=True)
        usage = usage_of(lease, reply, timing)
        reads_slots_back = candidate.doubt.read_back and self._steer
        if reads_slots_back and isinstance(engine, SlotEngine):
            usage = replace(usage, slot_lengths=await engine.inspect())
        self._state.release(lease, usage)
        return prefill


def _probed_backend(name: str, machine: Machine, max_entries: int) -> BackendState:
    """Return what the ledger would hold of a backend after its first probe."""
    cache_tokens = machine.cache_ram // machine.token_bytes
    settings = BackendSettings(name=name, options={"cache_tokens": cache_tokens})
    no_client = cast(BackendClient, None)  # the engine only makes the mirror, and calls nothing
    engine: Vllm | LlamaCpp
    if machine.engine == "paged":
        engine = Vllm(settings, no_client)
        engine.info = BackendInfo(n_slots=None)
    else:
        engine = LlamaCpp(settings, no_client)
        engine.info = BackendInfo(n_slots=machine.slots)
    return BackendState(name, engine.mirror(max_entries), engine.info.n_slots)


def _probed_files(machine: Machine) -> Probed:
    """Return what the store's probe would find out about a backend's slot files."""
    sizes = FileSizes(machine.state_bytes, machine.token_bytes, machine.state_bytes)
    group = CompatGroup("0", Weights(""), sizes)
    capabilities = Capabilities(
        context=machine.context, group=group.id, resumes="anywhere", erases=True
    )
    if machine.engine == "hybrid":
        capabilities = replace(capabilities, resumes="checkpoints", max_checkpoints=CTX_CHECKPOINTS)
    return capabilities, group
