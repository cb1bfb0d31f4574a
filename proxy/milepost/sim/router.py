"""Milepost's own waiting room, ledger, mirrors, store and executor, with simulated engines in place of HTTP."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from milepost.cache.mirror import Ask, Outcome
from milepost.config import BackendSettings, Settings
from milepost.core.compat import Capabilities, CompatGroup, Weights
from milepost.core.file_sizes import FileSizes
from milepost.engines.engine import Description
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.vllm import Vllm
from milepost.gateway.waiting import WaitingRoom
from milepost.routing.choice import Demand
from milepost.routing.standing import Standing
from milepost.routing.threads import Turn
from milepost.sim.clock import now
from milepost.sim.engines import Engine, Read, SlotEngine, user_starts
from milepost.sim.slot_cache import CTX_CHECKPOINTS
from milepost.sim.trace import Request
from milepost.state.changes import Prepared, Probed, Sighted
from milepost.state.claims import Report
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState
from milepost.store.executor import Executor
from milepost.store.rules import Rules
from milepost.store.store import Store


class Router:
    def __init__(self, engines: Sequence[Engine], steer: str, rules: Rules) -> None:
        settings = Settings((), queue_timeout=float("inf"), max_queue=10**9)
        machine = engines[0].machine
        slotted = machine.engine != "paged"
        self._engines = {engine.name: engine for engine in engines}
        self._hints = steer != "off"
        self._rules = replace(rules, mounted=True)
        store = Store(self._rules) if steer == "store" and slotted else None
        self._state = LocalState(Ledger(settings.max_chains * len(engines), store), now)
        self._room = WaitingRoom(settings, self._state, now)
        self._state.watch(self._room.stir)
        # Milepost is told no more than a probe and a trial would tell it.
        capacity = machine.cache_ram // machine.token_bytes
        seen = Description(slots=machine.slots) if slotted else Description(capacity=capacity)
        state = machine.checkpoint_bytes if machine.engine == "hybrid" else 0
        group = CompatGroup("0", Weights(""), FileSizes(state, machine.token_bytes, state))
        self._capabilities = Capabilities(context=machine.context, group=group.id, resumes="anywhere", erases=True)
        if machine.engine == "hybrid":
            self._capabilities = replace(self._capabilities, resumes="checkpoints", max_checkpoints=CTX_CHECKPOINTS)
        for name in self._engines:
            mirror = (LlamaCpp() if slotted else Vllm()).mirror(BackendSettings("", name), seen, settings.max_chains)
            self._state.enrol(Standing(name, mirror, seen.slots))
            self._state.record(Sighted(name, name, slotted))
            self._state.record(Probed(name, self._capabilities, group))

    async def serve(self, request: Request) -> Read:
        prompt = request.prompt
        turn = Turn(request.message_hashes, request.label, request.side, prompt.chain)
        ask = Ask(
            prompt,
            turn.last_message_hash,
            may_hint=self._hints,
            route="chat",
            side=turn.side,
            user_starts=user_starts(prompt),
        )
        claim = await self._room.admit(Demand(ask, turn), lambda: list(self._engines.values()))
        assert claim is not None
        bid, engine = claim.bid, self._engines[claim.bid.backend]
        if hold := self._state.ledger.hold(claim):
            await asyncio.sleep(hold)
        if bid.plan is not None and isinstance(engine, SlotEngine):
            executor = Executor(engine, engine, self._capabilities, self._rules)
            await executor.run(bid.plan)
            self._state.record(Prepared(engine.name, claim.ticket, executor.progress))
        sent = now()
        read = await engine.serve(prompt, request.out, bid.offer.hint)
        reads_back = bid.offer.read_back and self._hints
        lengths = await engine.inspect() if reads_back and isinstance(engine, SlotEngine) else ()
        outcome = Outcome(prompt.tokens, request.out, read.cached, slot_lengths=lengths)
        replying = max(now() - sent - read.seconds, 1e-3)
        self._state.release(
            claim, Report(outcome, prompt.tokens - read.cached, read.seconds, replying, read.cached, True)
        )
        return read
