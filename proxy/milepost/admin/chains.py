"""/admin/chains."""

import asyncio
import re
import sys
from collections.abc import Sequence

from milepost.admin.calls import Call, override, page
from milepost.admin.schemas import Chain, Dropped, Holder, Page, SavedCheckpoint
from milepost.core.entry import Entry
from milepost.core.errors import ProxyError, quoted
from milepost.core.slot_files import SlotFile
from milepost.gateway.context import Context
from milepost.state.changes import ChainForgotten
from milepost.state.ledger import Ledger
from milepost.store.planner import Job
from milepost.store.tree import FileTree

FOR_EVER = sys.float_info.max
MOST_PINS = 1024
SAVE_SECONDS = 30.0


def chain_id(chain: int) -> str:
    return f"{chain:016x}"


async def list_chains(context: Context, call: Call) -> Page[Chain]:
    """List the conversations: the pinned ones, then the most recently used."""
    ledger, now = context.state.ledger, context.clock()
    known = _last_uses(ledger)
    ranked = list(dict.fromkeys([*(chain for chain in ledger.sessions.pins if chain in known), *known]))
    return page(ranked, call.query, lambda shown: _views(ledger, {chain: known[chain] for chain in shown}, now))


async def show_chain(context: Context, call: Call) -> Chain:
    """Show one conversation."""
    chain, used = _named(context, call.subject)
    return _views(context.state.ledger, {chain: used}, context.clock())[0]


async def forget_chain(context: Context, call: Call) -> Dropped:
    """Forget a conversation, and delete or blank the files that only it uses. Gives their number."""
    chain, _ = _named(context, call.subject)
    await unpin(context, chain)
    dropped = context.state.record(ChainForgotten(chain))
    await context.state.sync()
    if context.maintenance and dropped:
        await context.maintenance.everywhere(Job.PURGE)
    return Dropped(dropped)


async def pin_chain(context: Context, call: Call) -> Chain:
    """Keep a conversation warm whatever else arrives."""
    await pin(context, _named(context, call.subject)[0], call.body.ttl)
    await save_now(context)
    return await show_chain(context, call)


async def unpin_chain(context: Context, call: Call) -> Chain:
    """Let a conversation compete like any other."""
    chain, used = _named(context, call.subject)
    await unpin(context, chain)
    return _views(context.state.ledger, {chain: used}, context.clock())[0]


async def pin(context: Context, chain: int, ttl: float | None) -> None:
    pins = context.state.ledger.sessions.pins
    if chain not in pins and len(pins) >= MOST_PINS:
        raise ProxyError(409, "too_many_pins", f"{MOST_PINS} chains are pinned already.")
    await override(context, "pin", chain_id(chain), FOR_EVER if ttl is None else context.clock() + ttl)


async def unpin(context: Context, chain: int) -> None:
    if context.state.ledger.overrides.value("pin", chain_id(chain)):
        await override(context, "pin", chain_id(chain), None)


async def save_now(context: Context) -> None:
    """Save the idle slots, since a pinned session that is only in one would not survive a restart."""
    if context.maintenance and (
        saving := [context.maintenance.soon(each, Job.LEAVING) for each in context.fleet.serving(None)]
    ):
        await asyncio.wait(saving, timeout=SAVE_SECONDS)


def _named(context: Context, name: str) -> tuple[int, float]:
    chain = int(name, 16) if re.fullmatch("[0-9a-f]{16}", name) else None
    if chain is None or (used := _last_uses(context.state.ledger).get(chain)) is None:
        raise ProxyError(404, "chain_not_found", f"No chain has the id {quoted(name)}.")
    return chain, used


def _last_uses(ledger: Ledger) -> dict[int, float]:
    """Give when each chain was last used, the most recent first. After a restart only files and pins are known."""
    uses: dict[int, float] = {}
    for _, session in ledger.sessions.newest():
        uses.setdefault(session.chain, session.seen)
    for leaf in sorted(_tree(ledger).leaves, key=lambda leaf: -leaf.entry.used):
        uses.setdefault(leaf.entry.prompt.chain, leaf.entry.used)
    for chain in ledger.sessions.pins:
        uses.setdefault(chain, 0.0)
    return uses


def _tree(ledger: Ledger) -> FileTree:
    return FileTree(ledger.store.catalogue.files.values() if ledger.store else ())


def _views(ledger: Ledger, uses: dict[int, float], now: float) -> list[Chain]:
    chain_of = {
        last_message_hash: session.chain
        for last_message_hash, session in ledger.sessions.newest()
        if session.chain in uses
    }
    held: dict[int, dict[str, Entry]] = {chain: {} for chain in uses}
    for name, backend in ledger.backends.items():
        for entry in backend.mirror.entries():
            if (chain := chain_of.get(entry.last_message_hash)) is not None and entry.used >= held[chain].get(
                name, entry
            ).used:
                held[chain][name] = entry
    tree = _tree(ledger)
    owners: dict[SlotFile, set[int]] = {}
    for leaf in tree.leaves:
        for file in tree.chain(leaf):
            owners.setdefault(file, set()).add(leaf.entry.prompt.chain)
    views = []
    for chain, used in uses.items():
        files = sorted((file for file, chains in owners.items() if chain in chains), key=lambda file: file.position)
        saved = [SavedCheckpoint(f.position, f.size, _restorers(ledger, f), len(owners[f]) > 1) for f in files]
        views.append(_view(chain, used, held[chain], files, saved, ledger.sessions.pins.get(chain, 0.0), now))
    return views


def _view(
    chain: int,
    used: float,
    held: dict[str, Entry],
    files: Sequence[SlotFile],
    saved: list[SavedCheckpoint],
    until: float,
    now: float,
) -> Chain:
    holders = [Holder(name, e.length, [mark.position for mark in e.checkpoints]) for name, e in held.items()]
    entries = [*held.values(), *(file.entry for file in files)]
    return Chain(
        chain_id(chain),
        max((entry.length for entry in entries), default=0),
        max((entry.prompt.system_end for entry in entries), default=0),
        sorted(
            {
                *(mark for holder in holders for mark in holder.checkpoints),
                *(at for file in files for at in (*file.checkpoints, file.position)),
            }
        ),
        holders,
        saved,
        sum(file.size for file in files),
        used,
        until > now,
        until if now < until < FOR_EVER else None,
    )


def _restorers(ledger: Ledger, file: SlotFile) -> list[str]:
    known = ledger.store.backends if ledger.store else {}
    return [name for name, each in known.items() if each.capabilities.group == file.group and name in ledger.backends]
