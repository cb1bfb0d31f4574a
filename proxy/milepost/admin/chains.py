"""The routes under /admin/chains, which list, pin and forget conversations."""

import asyncio

from milepost.admin.calls import Call, override, page
from milepost.admin.chain_views import (
    FOR_EVER,
    chain_id,
    chain_views,
    last_uses,
    matching_chains,
    pin_ends,
)
from milepost.admin.schemas import Chain, Dropped, Page
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.context import Context
from milepost.state.changes import ChainForgotten
from milepost.store.jobs import Job
from milepost.store.upkeep.purging import wait_for_saves

MAX_PINS = 1024
MAX_SEARCH_WORDS = 8
MIN_ID_DIGITS = 4
SAVE_TIMEOUT = 30.0


async def list_chains(context: Context, call: Call) -> Page[Chain]:
    """List the conversations: the pinned ones, then the most recently used."""
    ledger = context.state.ledger
    now = context.clock()
    uses = last_uses(ledger)
    chains = list(pin_ends(ledger, now))
    if not call.query.pinned:
        chains = list(dict.fromkeys([*chains, *uses]))
    for word in call.query.search.lower().split()[:MAX_SEARCH_WORDS]:
        chains = matching_chains(ledger, chains, word)
    return page(
        chains,
        call.query,
        lambda shown: chain_views(ledger, {chain: uses[chain] for chain in shown}, now),
    )


async def show_chain(context: Context, call: Call) -> Chain:
    """Show one conversation."""
    chain, last_used = _find_chain(context, call.subject)
    return _view(context, chain, last_used)


async def forget_chain(context: Context, call: Call) -> Dropped:
    """Forget a conversation, and delete or blank the files that only it uses.

    The answer has their number.
    """
    chain, _ = _find_chain(context, call.subject)
    await unpin(context, chain)
    own_chains = context.state.ledger.history.conversations.chains_of(chain)
    await wait_for_saves(context.state.ledger.store, own_chains)
    dropped = sum(context.state.record(ChainForgotten(own)) for own in own_chains)
    await context.carryover.system_prompts.flush()
    await context.state.sync()
    if context.maintenance and dropped:
        await context.maintenance.everywhere(Job.PURGE)
    return Dropped(dropped)


async def pin_chain(context: Context, call: Call) -> Chain:
    """Keep a conversation warm whatever else arrives."""
    chain, _ = _find_chain(context, call.subject)
    await pin(context, chain, call.body.ttl)
    await save_idle_slots(context)
    return await show_chain(context, call)


async def unpin_chain(context: Context, call: Call) -> Chain:
    """Let a conversation compete like any other."""
    chain, last_used = _find_chain(context, call.subject)
    await unpin(context, chain)
    return _view(context, chain, last_used)


async def pin(context: Context, chain: int, ttl: float | None) -> None:
    """Pin a chain for `ttl` seconds, or for ever if that is None."""
    pins = pin_ends(context.state.ledger, context.clock())
    if chain not in pins and len(pins) >= MAX_PINS:
        raise ProxyError(409, "too_many_pins", f"{MAX_PINS} chains are pinned already.")
    until = FOR_EVER
    if ttl is not None:
        until = context.clock() + ttl
    await override(context, "pin", chain_id(chain), until)


async def unpin(context: Context, chain: int) -> None:
    """End a chain's pin, if it has one."""
    if context.state.ledger.overrides.value("pin", chain_id(chain)):
        await override(context, "pin", chain_id(chain), None)


async def save_idle_slots(context: Context) -> None:
    """Save the idle slots, since a pinned session that is only in a slot is lost in a restart."""
    maintenance = context.maintenance
    if not maintenance:
        return
    saves = [maintenance.soon(backend, Job.LEAVING) for backend in context.fleet.serving(None)]
    if saves:
        await asyncio.wait(saves, timeout=SAVE_TIMEOUT)


def _find_chain(context: Context, name: str) -> tuple[int, float]:
    """Return the one chain whose id starts with `name`, and when it was last used."""
    uses = last_uses(context.state.ledger)
    found = [chain for chain in uses if chain_id(chain).startswith(name.lower())]
    if not found or len(name) < MIN_ID_DIGITS:
        raise ProxyError(404, "chain_not_found", f"No chain has the id {quoted(name)}.")
    if len(found) > 1:
        message = f"{len(found)} chains have ids that start with {quoted(name)}. Give more of one."
        raise ProxyError(409, "ambiguous_chain", message)
    return found[0], uses[found[0]]


def _view(context: Context, chain: int, last_used: float) -> Chain:
    return chain_views(context.state.ledger, {chain: last_used}, context.clock())[0]
