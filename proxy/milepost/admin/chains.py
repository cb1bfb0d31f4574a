"""/admin/chains."""

import asyncio
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from milepost.admin.calls import Call, override, page
from milepost.admin.schemas import Chain, Dropped, Holder, Page, SavedCheckpoint
from milepost.core.entry import Entry
from milepost.core.errors import ProxyError, quoted
from milepost.core.slot_files import SlotFile
from milepost.gateway.context import Context
from milepost.insight.history import Record
from milepost.scheduler.sessions import Session
from milepost.state.changes import ChainForgotten
from milepost.state.ledger import Ledger
from milepost.store.jobs import Job
from milepost.store.tree import FileTree

FOR_EVER = sys.float_info.max
MOST_PINS = 1024
MOST_WORDS = 8  # of a search
SAVE_SECONDS = 30.0


def chain_id(chain: int) -> str:
    return f"{chain:016x}"


def parse_chain_id(name: str) -> int | None:
    return int(name, 16) if re.fullmatch("[0-9a-f]{16}", name) else None


async def list_chains(context: Context, call: Call) -> Page[Chain]:
    """List the conversations: the pinned ones, then the most recently used."""
    ledger, now = context.state.ledger, context.clock()
    known = _last_uses(ledger)
    pinned = [chain for chain, until in ledger.sessions.pins.items() if until > now]
    ranked = pinned if call.query.pinned else list(dict.fromkeys([*pinned, *known]))
    for word in call.query.search.lower().split()[:MOST_WORDS]:
        ranked = _matching(ledger, ranked, word)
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
    chain = parse_chain_id(name)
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


def _matching(ledger: Ledger, chains: Sequence[int], word: str) -> list[int]:
    """Keep the chains that a word of a search finds. No prompt's text is kept, so it can find only names and ids."""
    found = {session.chain for _, session in ledger.sessions.newest() if word in session.backend.lower()}
    for record in ledger.history.records:
        if word in f"{record.id} {record.model} {record.tenant} {record.diagnosis.cause or ''}".lower():
            found.add(record.chain)
    return [chain for chain in chains if chain in found or chain_id(chain).startswith(word)]


def _views(ledger: Ledger, uses: dict[int, float], now: float) -> list[Chain]:
    sessions = {key: session for key, session in ledger.sessions.newest() if session.chain in uses}
    backends = {session.chain: session.backend for session in reversed(sessions.values())}
    held = _held(ledger, sessions)
    files, owners = _saved(ledger)
    records = defaultdict[int, list[Record]](list)
    for record in ledger.history.records:
        if record.chain in uses:
            records[record.chain].append(record)

    views = []
    for chain, used in uses.items():
        own = sorted(files[chain], key=lambda file: file.position)
        holders = [Holder(name, e.length, [mark.position for mark in e.checkpoints]) for name, e in held[chain].items()]
        entries = [*held[chain].values(), *(file.entry for file in own)]
        checkpoints = {mark for holder in holders for mark in holder.checkpoints}
        checkpoints |= {at for file in own for at in (*file.checkpoints, file.position)}
        until = ledger.sessions.pins.get(chain, 0.0)
        latest = records[chain][-1] if records[chain] else None
        view = Chain(
            id=chain_id(chain),
            tokens=max((entry.length for entry in entries), default=0),
            root=max((entry.prompt.system_end for entry in entries), default=0),
            checkpoints=sorted(checkpoints),
            holders=holders,
            saved=[SavedCheckpoint(f.position, f.size, _restorers(ledger, f), owners[f] > 1) for f in own],
            bytes=sum(file.size for file in own),
            last_used=used,
            pinned=until > now,
            pinned_until=until if now < until < FOR_EVER else None,
            backend=backends.get(chain),
            model=latest.model if latest else None,
            tenant=latest.tenant or None if latest else None,
            requests=len(records[chain]),
        )
        views.append(view)
    return views


def _held(ledger: Ledger, sessions: Mapping[int, Session]) -> dict[int, dict[str, Entry]]:
    """Give, for the chain of each of these sessions, the newest entry of it on each backend."""
    held = defaultdict[int, dict[str, Entry]](dict)
    for name, backend in ledger.backends.items():
        for entry in backend.mirror.entries():
            session = sessions.get(entry.last_message_hash)
            if session and entry.used >= held[session.chain].get(name, entry).used:
                held[session.chain][name] = entry
    return held


def _saved(ledger: Ledger) -> tuple[dict[int, set[SlotFile]], Counter[SlotFile]]:
    """Give the files of each chain, and the number of chains that each file serves."""
    tree, files = _tree(ledger), defaultdict[int, set[SlotFile]](set)
    for leaf in tree.leaves:
        files[leaf.entry.prompt.chain].update(tree.chain(leaf))
    return files, Counter(file for own in files.values() for file in own)


def _restorers(ledger: Ledger, file: SlotFile) -> list[str]:
    known = ledger.store.backends if ledger.store else {}
    return [name for name, each in known.items() if each.capabilities.group == file.group and name in ledger.backends]
