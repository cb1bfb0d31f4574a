"""/admin/chains."""

import asyncio
import re
import sys
from collections.abc import Sequence

from milepost.admin.desk import Call, Desk, page
from milepost.admin.schemas import Chain, Dropped, Holder, Page, SavedCheckpoint
from milepost.cache.entry import Entry
from milepost.gateway.refusal import Refusal, quoted
from milepost.state.changes import Forgotten
from milepost.state.ledger import Ledger
from milepost.store.files import SlotFile
from milepost.store.jobs import Occasion
from milepost.store.tree import Tree

FOR_EVER = sys.float_info.max
MOST_PINS = 1024
SAVE_SECONDS = 30.0


def chain_id(chain: int) -> str:
    return f"{chain:016x}"


async def list_chains(desk: Desk, call: Call) -> Page[Chain]:
    """List the conversations: the pinned ones, then the most recently used."""
    ledger, now = desk.state.ledger, desk.clock()
    known = _last_uses(ledger)
    ranked = list(dict.fromkeys([*(chain for chain in ledger.threads.pins if chain in known), *known]))
    return page(ranked, call.query, lambda shown: _views(ledger, {chain: known[chain] for chain in shown}, now))


async def show_chain(desk: Desk, call: Call) -> Chain:
    """Show one conversation."""
    chain, used = _named(desk, call.subject)
    return _views(desk.state.ledger, {chain: used}, desk.clock())[0]


async def forget_chain(desk: Desk, call: Call) -> Dropped:
    """Forget a conversation, and delete or blank the files that only it uses. Gives their number."""
    chain, _ = _named(desk, call.subject)
    await unpin(desk, chain)
    dropped = desk.state.record(Forgotten(chain))
    await desk.state.sync()
    if desk.maintenance and dropped:
        await desk.maintenance.everywhere(Occasion.PURGE)
    return Dropped(dropped)


async def pin_chain(desk: Desk, call: Call) -> Chain:
    """Keep a conversation warm whatever else arrives."""
    await pin(desk, _named(desk, call.subject)[0], call.body.ttl)
    await save_now(desk)
    return await show_chain(desk, call)


async def unpin_chain(desk: Desk, call: Call) -> Chain:
    """Let a conversation compete like any other."""
    chain, used = _named(desk, call.subject)
    await unpin(desk, chain)
    return _views(desk.state.ledger, {chain: used}, desk.clock())[0]


async def pin(desk: Desk, chain: int, ttl: float | None) -> None:
    pins = desk.state.ledger.threads.pins
    if chain not in pins and len(pins) >= MOST_PINS:
        raise Refusal(409, "too_many_pins", f"{MOST_PINS} chains are pinned already.")
    await desk.order("pin", chain_id(chain), FOR_EVER if ttl is None else desk.clock() + ttl)


async def unpin(desk: Desk, chain: int) -> None:
    if desk.state.ledger.orders.value("pin", chain_id(chain)):
        await desk.order("pin", chain_id(chain), None)


async def save_now(desk: Desk) -> None:
    """A pinned conversation that is only in a slot would not survive a restart."""
    if desk.maintenance and (
        saving := [desk.maintenance.soon(each, Occasion.LEAVING) for each in desk.fleet.serving(None)]
    ):
        await asyncio.wait(saving, timeout=SAVE_SECONDS)


def _named(desk: Desk, name: str) -> tuple[int, float]:
    chain = int(name, 16) if re.fullmatch("[0-9a-f]{16}", name) else None
    if chain is None or (used := _last_uses(desk.state.ledger).get(chain)) is None:
        raise Refusal(404, "chain_not_found", f"No chain has the id {quoted(name)}.")
    return chain, used


def _last_uses(ledger: Ledger) -> dict[int, float]:
    """The most recent first. After a restart only files and pins are known."""
    uses: dict[int, float] = {}
    for _, thread in ledger.threads.newest():
        uses.setdefault(thread.chain, thread.seen)
    for leaf in sorted(_tree(ledger).leaves, key=lambda leaf: -leaf.entry.used):
        uses.setdefault(leaf.entry.prompt.chain, leaf.entry.used)
    for chain in ledger.threads.pins:
        uses.setdefault(chain, 0.0)
    return uses


def _tree(ledger: Ledger) -> Tree:
    return Tree(ledger.store.catalogue.files.values() if ledger.store else ())


def _views(ledger: Ledger, uses: dict[int, float], now: float) -> list[Chain]:
    tips = {
        last_message_hash: thread.chain for last_message_hash, thread in ledger.threads.newest() if thread.chain in uses
    }
    held: dict[int, dict[str, Entry]] = {chain: {} for chain in uses}
    for name, standing in ledger.standings.items():
        for entry in standing.mirror.entries():
            if (chain := tips.get(entry.last_message_hash)) is not None and entry.used >= held[chain].get(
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
        views.append(_view(chain, used, held[chain], files, saved, ledger.threads.pins.get(chain, 0.0), now))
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
    return [name for name, each in known.items() if each.capabilities.group == file.group and name in ledger.standings]
