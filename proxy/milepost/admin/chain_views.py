"""Gather what the ledger knows of each conversation, in the form that the admin API shows.

No one record stands for a conversation. Its parts are in the history, the sessions, the mirrors and
the catalogue of saved files. The last three know it by a `Prompt.chain`, of which it has several if
its system prompt has changed. Here every chain is turned into the conversation's id.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from milepost.admin.schemas import Chain, Holder, SavedCheckpoint
from milepost.core.entry import Entry
from milepost.core.slot_files import SlotFile
from milepost.insight.conversations import Conversation
from milepost.scheduler.sessions import Session
from milepost.state.ledger import Ledger
from milepost.store.tree import FileTree

FOR_EVER = sys.float_info.max  # the end of a pin that has none
# A large fleet remembers far more, and the dashboard's every look would hold the event loop.
MAX_LISTED_SESSIONS = 10_000


def chain_id(chain: int) -> str:
    """Return the id by which the API names a chain."""
    return f"{chain:016x}"


def pin_ends(ledger: Ledger, now: float) -> dict[int, float]:
    """Return when each pinned conversation's pin ends. The ledger may have some that have ended."""
    id_of = ledger.history.conversations.id_of
    return {id_of(chain): until for chain, until in ledger.sessions.pins.items() if until > now}


def last_uses(ledger: Ledger) -> dict[int, float]:
    """Return when each conversation was last used, the most recent first."""
    conversations = ledger.history.conversations
    uses = dict.fromkeys(map(conversations.id_of, ledger.sessions.pins), 0.0)
    for leaf in _file_tree(ledger).leaves:
        uses[conversations.id_of(leaf.entry.prompt.chain)] = leaf.entry.used
    for session in reversed(_newest_sessions(ledger).values()):
        uses[conversations.id_of(session.chain)] = session.seen
    for conversation in conversations:
        uses[conversation.id] = conversation.last_used
    return dict(sorted(uses.items(), key=lambda use: use[1], reverse=True))


def matching_chains(ledger: Ledger, chains: Sequence[int], word: str) -> list[int]:
    """Return those of `chains` that a lower-case word of a search finds.

    No prompt's text is kept, so a search can find only names and ids.
    """
    found = set[int]()
    for known in ledger.history.conversations:
        if word in f"{known.client} {known.model} {known.tenant}".lower():
            found.add(known.id)
    for record in ledger.history.records:
        if word in f"{record.id} {record.backend} {record.diagnosis.cause or ''}".lower():
            found.add(record.chain)
    return [chain for chain in chains if chain in found or chain_id(chain).startswith(word)]


def chain_views(ledger: Ledger, uses: Mapping[int, float], now: float) -> list[Chain]:
    """Describe the conversations in `uses`, which has the time at which each was last used."""
    history = ledger.history
    cached_by_chain = _cached_entries(ledger)
    files_by_chain = _saved_files(ledger)
    chains_per_file = Counter(file for files in files_by_chain.values() for file in files)
    requests = Counter(record.chain for record in history.records)
    last_backends = {record.chain: record.backend for record in history.records}
    pins = pin_ends(ledger, now)

    views = []
    for chain, last_used in uses.items():
        cached = cached_by_chain[chain]
        holders = [_holder(backend, entry) for backend, entry in cached.items()]
        files = sorted(files_by_chain[chain], key=lambda file: file.position)
        entries = [*cached.values(), *(file.entry for file in files)]
        view = Chain(
            id=chain_id(chain),
            tokens=max((entry.length for entry in entries), default=0),
            root=max((entry.prompt.system_end for entry in entries), default=0),
            checkpoints=_checkpoint_positions(holders, files),
            holders=holders,
            saved=[_saved_view(ledger, file, shared=chains_per_file[file] > 1) for file in files],
            bytes=sum(file.size for file in files),
            last_used=last_used,
            pinned=chain in pins,
            pinned_until=None,
            backend=last_backends.get(chain),
            model=None,
            tenant=None,
            requests=requests[chain],
        )
        if view.pinned and pins[chain] < FOR_EVER:
            view.pinned_until = pins[chain]
        if conversation := history.conversations.get(chain):
            _add_facts(view, conversation)
        views.append(view)
    return views


def _add_facts(view: Chain, conversation: Conversation) -> None:
    view.client = conversation.client or None
    view.model = conversation.model
    view.tenant = conversation.tenant or None
    view.started = conversation.started
    view.turns = conversation.turns
    view.prompt_tokens = conversation.tokens
    view.side = conversation.side


def _newest_sessions(ledger: Ledger) -> dict[int, Session]:
    """Return the sessions that are listed, by their keys, the newest first."""
    return dict(islice(ledger.sessions.newest(), MAX_LISTED_SESSIONS))


def _file_tree(ledger: Ledger) -> FileTree:
    if not ledger.store:
        return FileTree(())
    return FileTree(ledger.store.catalogue.files.values())


def _cached_entries(ledger: Ledger) -> dict[int, dict[str, Entry]]:
    """Return each conversation's newest entry on each backend."""
    conversations = ledger.history.conversations
    sessions = _newest_sessions(ledger)
    by_chain = defaultdict[int, dict[str, Entry]](dict)
    for name, backend in ledger.backends.items():
        for entry in backend.mirror.entries():
            # The entry's own chain comes first, since two conversations may have equal messages.
            # But an entry that has been cut short has another chain, and needs its session.
            if conversation := conversations.get(entry.prompt.chain):
                newest = by_chain[conversation.id]
            elif session := sessions.get(entry.last_message_hash):
                newest = by_chain[conversations.id_of(session.chain)]
            else:
                continue
            if name not in newest or entry.used >= newest[name].used:
                newest[name] = entry
    return by_chain


def _saved_files(ledger: Ledger) -> dict[int, set[SlotFile]]:
    """Return the saved files of each conversation. One file may serve several."""
    tree = _file_tree(ledger)
    by_chain = defaultdict[int, set[SlotFile]](set)
    for leaf in tree.leaves:
        chain = ledger.history.conversations.id_of(leaf.entry.prompt.chain)
        by_chain[chain].update(tree.chain(leaf))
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
