"""Milepost's own waiting room, ledger, mirrors and store, with simulated engines in place of HTTP."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from milepost.cache.mirror import Ask, Outcome
from milepost.config import BackendSettings, Settings
from milepost.engines.engine import Description
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.vllm import Vllm
from milepost.gateway.waiting import WaitingRoom
from milepost.replay.engines import Engine, Read, SlotEngine
from milepost.replay.timing import now
from milepost.replay.trace import Request
from milepost.routing.choice import Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Prepared, Sighted, Started, Tried
from milepost.state.claims import Report
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState
from milepost.steering.rules import Rules
from milepost.steering.stance import Finding
from milepost.steering.steps import Discard, Fork, Plan, Prime, Progress, Restore, Save, Scrub, Written
from milepost.steering.store import Store
from milepost.steering.vault import PROVEN_WHOLE, Sizes, Vault, Weights


class Router:
    def __init__(self, engines: Sequence[Engine], steer: str, rules: Rules) -> None:
        settings = Settings((), queue_timeout=float("inf"), max_queue=10**9)
        machine = engines[0].machine
        slotted = machine.engine != "paged"
        self._engines = {engine.name: engine for engine in engines}
        self._hints = steer != "off"
        store = Store(replace(rules, mounted=True)) if steer == "store" and slotted else None
        self._state = LocalState(Ledger(settings.max_chains * len(engines), store), now)
        self._room = WaitingRoom(settings, self._state, now)
        self._state.watch(self._room.stir)
        # Milepost is told no more than a probe and a trial would tell it.
        seen = Description(slots=machine.slots) if slotted else Description(capacity=machine.cache_tokens)
        rewinds = machine.engine == "attention"
        vault = Vault("0", Weights(""), Sizes(0, machine.token_bytes, whole_to=PROVEN_WHOLE), rewinds)
        for name in self._engines:
            mirror = (LlamaCpp() if slotted else Vllm()).mirror(BackendSettings("", name), seen, settings.max_chains)
            self._state.enrol(Standing(name, mirror, seen.slots))
            self._state.record(Sighted(name, name, slotted))
            self._state.record(Tried(name, Finding("", "", machine.context, True, not rewinds, vault.id), vault))

    async def serve(self, request: Request) -> Read:
        prompt, turn = request.prompt, request.turn
        ask = Ask(prompt, turn.tip, may_hint=self._hints, route="chat", primeable=True, side=turn.side)
        claim = await self._room.admit(Demand(ask, turn), lambda: list(self._engines.values()))
        assert claim is not None
        bid, engine, progress = claim.bid, self._engines[claim.bid.backend], Progress()
        if bid.plan is not None and isinstance(engine, SlotEngine):
            await _prepare(engine, bid.plan, request, progress)
            self._state.record(Prepared(engine.name, claim.ticket, progress))
            self._state.record(Started(claim.ticket))
        if hold := self._state.ledger.hold(claim):
            await asyncio.sleep(hold)
        sent = now()
        read = await engine.serve(prompt, request.out, bid.offer.hint if progress.slot is None else progress.slot)
        cached = read.cached if progress.cached is None else min(read.cached, progress.cached)
        outcome = Outcome(prompt.tokens, request.out, cached, progress.slot)
        reading, replying = read.seconds + progress.read_seconds, max(now() - sent - read.seconds, 1e-3)
        self._state.release(claim, Report(outcome, prompt.tokens - cached, reading, replying, read.cached, True))
        return read


async def _prepare(engine: SlotEngine, plan: Plan, request: Request, progress: Progress) -> None:
    for step in plan.steps:
        match step:
            case Scrub(slot):
                engine.scrub(slot)
            case Discard(junk):
                progress.discarded.append(junk.name)
            case Restore(slot, file):
                progress.restored, progress.restore_seconds = True, await engine.restore(slot, file.name)
            case Prime(named, position) | Fork(named, position):
                prompt = request.prompt.cut(position - isinstance(step, Fork))
                read = await engine.read(prompt, isinstance(step, Fork) * 2, progress.slot if named is None else named)
                progress.slot, progress.cached = read.slot, read.cached if progress.cached is None else progress.cached
                progress.read_seconds += read.seconds
                progress.primed = position if isinstance(step, Prime) else progress.primed
            case Save(named, file) if (where := progress.slot if named is None else named) is not None:
                tokens, seconds = await engine.save(where, file.name)
                progress.begun.append(file.name)
                progress.written[file.name] = Written(tokens, tokens * engine.machine.token_bytes, seconds)
    progress.complete = True
