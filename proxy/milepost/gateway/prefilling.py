"""Prefill a conversation's next prompt while its user reads the reply.

`scheduler.next_turn` says when that helps.

llama.cpp notices a cancel up to a second late, and then finishes its batch. So the prompt is not
sent whole and cancelled. It is sent as token ids, in short steps that each extend the slot, and no
step begins once anything else wants the engine. Each step has a lease, so the mirror, the pool's
accounting and the store follow it as they do a request.
"""

import asyncio
from array import array
from contextlib import suppress

from milepost.core.protocols import StepFailed
from milepost.core.request import Lease, Usage
from milepost.dialects import Uninterpretable
from milepost.dialects.next_turn import final_text, next_request
from milepost.engines.base import Prefilled
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.pauses import Turn
from milepost.gateway.phases.read import parse_json
from milepost.scheduler.next_turn import MAX_STEP_SECONDS, Guess, Step, guess_for, next_step

MIN_PAUSE = 0.5  # seconds; an agent's next request comes sooner, and the store's idle save later
POLL_SECONDS = 0.1
STEP_NAME = "prefill"


def wants_response(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether to keep a copy of a response, since it may end a tool loop."""
    request = attempt.lease.request
    dialect = exchange.dialect
    if request is None or dialect is None:
        return False
    if not request.traits or not request.traits.tools:
        return False
    can_prefill = attempt.backend.engine.prefills_tokens and request.steer and request.exact
    has_user = dialect.read_said is not None and not request.origin.side
    return can_prefill and has_user and not context.pauses.guesses.was_wrong(request)


def note_turn(context: Context, exchange: Exchange, attempt: Attempt, usage: Usage) -> None:
    """Keep a turn whose response was copied, for the next pause. It is not read until then."""
    request = attempt.lease.request
    if request is None:
        return
    pauses = context.pauses
    min_expected_reuse = attempt.lease.candidate.reuse - request.tolerance
    if usage.cached is not None and usage.cached < min_expected_reuse:
        pauses.guesses.note_miss(request)
        if usage.cached == 0:  # the engine may have been told to reuse nothing
            return

    response = attempt.received.copy
    if not response or not usage.finished:
        return
    if exchange.dialect is None or exchange.pool is None:
        return
    was_cut_short = request.max_output is not None and usage.output >= request.max_output
    has_engines_ids = usage.counted == request.prompt.tokens
    if was_cut_short or not has_engines_ids:
        return

    backend = attempt.backend
    turn = Turn(
        request=request,
        dialect=exchange.dialect,
        body=exchange.body,
        response=bytes(response),
        streamed=attempt.received.streamed,
        output_tokens=usage.output,
        pool=exchange.pool,
        backend=backend,
        process=attempt.process,
    )
    pauses.keep(turn)
    if backend not in pauses.workers:
        pauses.workers[backend] = asyncio.create_task(_use_pauses(context, backend))


async def _use_pauses(context: Context, backend: Backend) -> None:
    """Deal with a backend's turns, the latest first, whenever it has been idle for a moment."""
    pauses = context.pauses
    try:
        while turn := pauses.latest_on(backend):
            if _is_void(context, turn):
                pauses.forget(turn)
            elif _is_idle(context, backend):
                was_interrupted = False
                with context.metrics.survive("pause"), suppress(StepFailed, Uninterpretable):
                    was_interrupted = await _prefill(context, turn)
                if not was_interrupted:
                    pauses.forget(turn)
            else:
                await asyncio.sleep(POLL_SECONDS)
    finally:
        del pauses.workers[backend]


async def _prefill(context: Context, turn: Turn) -> bool:
    """Prefill what is left of a turn's guess, and tell whether other work has interrupted that."""
    reply = await asyncio.to_thread(final_text, turn.dialect, turn.response, streamed=turn.streamed)
    if not reply or not await _is_ready(context, turn):
        return False
    guessed = await _guess_next_prompt(turn, reply)
    if guessed is None:
        return False
    guess, ids = guessed
    while not _must_give_way(context, turn):
        step = next_step(context.state.ledger.backends[turn.backend.name], turn.request, guess)
        if step is None:
            return False
        if not turn.is_begun:
            is_worth_prefilling = context.pauses.guesses.note(turn.request, guess)
            if not is_worth_prefilling:
                return False
            turn.is_begun = True
        task = asyncio.create_task(_take_step(context, turn, step, ids))
        context.pauses.steps[turn.chain] = task
        may_go_on = await asyncio.shield(task)
        if not may_go_on:
            return False
    return True


async def _is_ready(context: Context, turn: Turn) -> bool:
    """Tell whether a turn's engine is awake and has no adapters, by a probe that does not wake it.

    Adapters' scales can change at any time, and token ids do not say which a request would get.
    """
    await context.monitor.check(turn.backend)
    engine = turn.backend.engine
    if engine.info.asleep or _is_void(context, turn):
        return False
    driver = engine.driver()
    if driver is None:
        return False
    return not await driver.adapters()


async def _guess_next_prompt(turn: Turn, reply: str) -> "tuple[Guess, array[int]] | None":
    """Render the prompt that will follow a reply, and return the guess with its token ids.

    Return None if that prompt cannot be known, or loses nothing of what the slot holds.
    """
    previous_fields = await asyncio.to_thread(parse_json, turn.body)
    fields = next_request(turn.dialect, previous_fields, reply)
    if fields is None:
        return None
    identity = await turn.pool.identifier.identify(turn.dialect, fields, turn.request.origin.tenant)
    guess = guess_for(turn.request, identity.prompt, turn.output_tokens)
    if guess is None or not identity.exact:
        return None
    return guess, identity.token_ids()


async def _take_step(context: Context, turn: Turn, step: Step, ids: "array[int]") -> bool:
    """Prefill one step under a lease, and tell whether the next may follow."""
    backend = turn.backend
    lease: Lease | None = None
    usage = Usage()
    try:
        with context.metrics.survive("pause"), suppress(StepFailed):
            if _must_give_way(context, turn):
                return True
            lease = await context.state.acquire(step.request, step.candidate)
            if lease is None or not await context.tenancy.may_extend(turn.pool, backend, lease):
                return False
            usage = Usage(reached=max(step.candidate.reuse, 1))  # all that is known, until answered
            prefilled = await _send(context, turn, lease, ids[: step.request.prompt.tokens])
            if prefilled is None:
                return False
            usage = _usage_of(context, step, prefilled)
            context.metrics.lost_tokens.labels(backend.name).inc(usage.prefilled)
            context.metrics.step_seconds.labels(backend.name, STEP_NAME).inc(prefilled.seconds)
            reused_as_predicted = prefilled.cached + step.request.tolerance >= step.candidate.reuse
            return reused_as_predicted or not step.extends
        return False
    finally:
        del context.pauses.steps[turn.chain]
        if lease:
            context.state.release(lease, usage)


async def _send(context: Context, turn: Turn, lease: Lease, ids: "array[int]") -> Prefilled | None:
    """Send a step's token ids, and return what the engine did, or None if the step was cancelled.

    A step is cancelled only if the engine is wanted and it has taken far too long, as when the slot
    held less than was thought.
    """
    assert lease.candidate.hint is not None
    context.metrics.steps.labels(turn.backend.name, STEP_NAME).inc()
    call = asyncio.create_task(turn.backend.engine.prefill_tokens(lease.candidate.hint, ids))
    try:
        await asyncio.wait([call], timeout=MAX_STEP_SECONDS)
        while not call.done():
            if _must_give_way(context, turn, own=lease):
                return None
            await asyncio.wait([call], timeout=POLL_SECONDS)
        return call.result()
    finally:
        call.cancel()


def _usage_of(context: Context, step: Step, prefilled: Prefilled) -> Usage:
    """Sum up a step for the ledger. So short a prefill is timed only for want of any other."""
    tokens = step.request.prompt.tokens
    state = context.state.ledger.backends[step.candidate.backend]
    seconds = None
    if state.prefill_speed is None:
        seconds = prefilled.seconds
    return Usage(
        reached=tokens,
        cached=prefilled.cached,
        counted=tokens,
        prefilled=tokens - prefilled.cached,
        prefill_seconds=seconds,
        finished=True,
    )


def _is_void(context: Context, turn: Turn) -> bool:
    """Tell whether a turn can no longer be prefilled.

    None can among several replicas, since the others' requests could not be seen waiting.
    """
    backend = turn.backend
    was_removed = context.fleet.backends.get(backend.name) is not backend
    has_restarted = backend.process is not turn.process
    if was_removed or has_restarted:
        return True
    if context.traffic.draining or backend.draining or not backend.usable:
        return True
    return context.state.replicas != 1 or context.state.status == "offline"


def _is_idle(context: Context, backend: Backend) -> bool:
    """Tell whether a backend has had nothing to do for `MIN_PAUSE`, and nothing waits for it."""
    pause = context.state.ledger.backends[backend.name].pause(context.clock())
    return pause >= MIN_PAUSE and not _is_wanted(context, backend)


def _must_give_way(context: Context, turn: Turn, own: Lease | None = None) -> bool:
    """Tell whether the work on a turn must stop now. `own` is the lease of its running step."""
    if not context.pauses.holds(turn) or _is_void(context, turn):
        return True
    return _is_wanted(context, turn.backend, own)


def _is_wanted(context: Context, backend: Backend, own: Lease | None = None) -> bool:
    """Tell whether anything but the `own` lease runs on a backend's server, or waits for it.

    A router's models share one device, so all of them count.
    """
    names = {backend.name}
    if server := backend.server:
        if server.swapping.locked():
            return True
        others = context.fleet.backends.values()
        names |= {other.name for other in others if server in (other, other.server)}
    states = context.state.ledger.backends
    running = {ticket for name in names & states.keys() for ticket in states[name].running}
    if own:
        running.discard(own.ticket)
    if running:
        return True
    return any(waiting.backend in names for waiting in context.queue.waiting())
