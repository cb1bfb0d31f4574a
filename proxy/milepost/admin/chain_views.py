"""Gather what the ledger knows of each conversation, in the form that the admin API shows.

No one record stands for a chain. Its parts are in the sessions, the mirrors, the catalogue of
saved files and the history of requests.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from milepost.admin.schemas import Chain, Holder, SavedCheckpoint
from milepost.core.entry import Entry
from milepost.core.slot_files import SlotFile
from milepost.insight.history import Record
from milepost.scheduler.sessions import Session
from milepost.state.ledger import Ledger
from milepost.store.tree import FileTree

FOR_EVER = sys.float_info.max  # the end of a pin that has none


def chain_id(chain: int) -> str:
    """Return the id by which the API names a chain."""
    return f"{chain:016x}"


def parse_chain_id(name: str) -> int | None:
    """Return the chain that an id stands for, or None if it is malformed."""
    if not re.fullmatch("[0-9a-f]{16}", name):
        return None
    return int(name, 16)


def last_uses(ledger: Ledger) -> dict[int, float]:
    """Return when each chain was last used, the most recent first.

    After a restart, only the chains that have files or pins are known.
    """
    uses: dict[int, float] = {}
    for _, session in ledger.sessions.newest():
        uses.setdefault(session.chain, session.seen)
    for leaf in sorted(_file_tree(ledger).leaves, key=lambda leaf: -leaf.entry.used):
        uses.setdefault(leaf.entry.prompt.chain, leaf.entry.used)
    for chain in ledger.sessions.pins:
        uses.setdefault(chain, 0.0)
    return uses


def matching_chains(ledger: Ledger, chains: Sequence[int], word: str) -> list[int]:
    """Return those of `chains` that a lower-case word of a search finds.

    No prompt's text is kept, so a search can find only names and ids.
    """
    found = set[int]()
    for _, session in ledger.sessions.newest():
        if word in session.backend.lower():
            found.add(session.chain)
    for record in ledger.history.records:
        searchable = f"{record.id} {record.model} {record.tenant} {record.diagnosis.cause or ''}"
        if word in searchable.lower():
            found.add(record.chain)
    return [chain for chain in chains if chain in found or chain_id(chain).startswith(word)]


def chain_views(ledger: Ledger, uses: Mapping[int, float], now: float) -> list[Chain]:
    """Describe the chains in `uses`, which has the time at which each was last used."""
    sessions = {key: session for key, session in ledger.sessions.newest() if session.chain in uses}
    last_backends = {session.chain: session.backend for session in reversed(sessions.values())}
    cached_by_chain = _cached_entries(ledger, sessions)
    files_by_chain = _saved_files(ledger)
    chains_per_file = Counter(file for files in files_by_chain.values() for file in files)
    records_by_chain = defaultdict[int, list[Record]](list)
    for record in ledger.history.records:
        if record.chain in uses:
            records_by_chain[record.chain].append(record)

    views = []
    for chain, last_used in uses.items():
        cached = cached_by_chain[chain]
        holders = [_holder(backend, entry) for backend, entry in cached.items()]
        files = sorted(files_by_chain[chain], key=lambda file: file.position)
        entries = [*cached.values(), *(file.entry for file in files)]
        records = records_by_chain[chain]
        pin_end = ledger.sessions.pins.get(chain, 0.0)
        view = Chain(
            id=chain_id(chain),
            tokens=max((entry.length for entry in entries), default=0),
            root=max((entry.prompt.system_end for entry in entries), default=0),
            checkpoints=_checkpoint_positions(holders, files),
            holders=holders,
            saved=[_saved_view(ledger, file, shared=chains_per_file[file] > 1) for file in files],
            bytes=sum(file.size for file in files),
            last_used=last_used,
            pinned=pin_end > now,
            pinned_until=None,
            backend=last_backends.get(chain),
            model=None,
            tenant=None,
            requests=len(records),
        )
        if now < pin_end < FOR_EVER:
            view.pinned_until = pin_end
        if records:
            view.model = records[-1].model
            view.tenant = records[-1].tenant or None
        views.append(view)
    return views


def _file_tree(ledger: Ledger) -> FileTree:
    if not ledger.store:
        return FileTree(())
    return FileTree(ledger.store.catalogue.files.values())


def _cached_entries(ledger: Ledger, sessions: Mapping[int, Session]) -> dict[int, dict[str, Entry]]:
    """Return, for the chain of each of these sessions, its newest entry on each backend."""
    by_chain = defaultdict[int, dict[str, Entry]](dict)
    for name, backend in ledger.backends.items():
        for entry in backend.mirror.entries():
            session = sessions.get(entry.last_message_hash)
            if not session:
                continue
            newest = by_chain[session.chain]
            if name not in newest or entry.used >= newest[name].used:
                newest[name] = entry
    return by_chain


def _saved_files(ledger: Ledger) -> dict[int, set[SlotFile]]:
    """Return the saved files of each chain. One file may serve several."""
    tree = _file_tree(ledger)
    by_chain = defaultdict[int, set[SlotFile]](set)
    for leaf in tree.leaves:
        by_chain[leaf.entry.prompt.chain].update(tree.chain(leaf))
    return by_chain


def _holder(backend: str, entry: Entry) -> Holder:
    return Holder(backend, entry.length, [checkpoint.position for checkpoint in entry.checkpoints])


def _checkpoint_positions(holders: Iterable[Holder], files: Iterable[SlotFile]) -> list[int]:
    """List the positions of a chain's checkpoints, in engines and in files. A file's end is one."""
    positions = set[int]()
    for holder in holders:
        positions.update(holder.checkpoints)
    for file in files:
        positions.update(file.checkpoints)
        positions.add(file.position)
    return sorted(positions)


def _saved_view(ledger: Ledger, file: SlotFile, *, shared: bool) -> SavedCheckpoint:
    """Describe a saved file, with the backends that can restore it."""
    backends: list[str] = []
    if ledger.store:
        for name, backend in ledger.store.backends.items():
            if backend.capabilities.group == file.group and name in ledger.backends:
                backends.append(name)
    return SavedCheckpoint(file.position, file.size, backends, shared)
