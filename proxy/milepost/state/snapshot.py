"""Turn a ledger, or a running lease, into the changes from which another replica rebuilds it."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import TypeVar

from milepost.core.prompt import KEY_BYTES
from milepost.core.protocols import NullMirror, SnapshotEntry
from milepost.core.request import Candidate, Lease, Ranking
from milepost.state.changes import (
    Change,
    HistoryState,
    LeaseResumed,
    MirrorState,
    SessionsState,
    UsageCounted,
)
from milepost.state.ledger import Ledger
from milepost.state.usage import UsageRow

T = TypeVar("T")

MAX_ITEMS_PER_CHANGE = 256  # so that applying one change does not hold up the event loop
MAX_MIRROR_BYTES = 32 * 1024**2  # of all mirrors' prompts; the least recently used are left out
MAX_SHARED_RESPONSES = 20_000  # the oldest are left out
BLOCK_BYTES = KEY_BYTES + 4  # a block's key, and the position of its end


def as_changes(ledger: Ledger) -> list[Change]:
    """Return the changes that would make an empty ledger equal to this one.

    They hold copies of whatever may still change, so another thread may encode them.
    """
    changes: list[Change] = [*ledger.seen.values(), *ledger.overrides]
    if ledger.store:
        changes.append(ledger.store.snapshot())
    changes += _mirror_changes(ledger)
    changes += _session_changes(ledger)
    changes += list(ledger.responses.values())[-MAX_SHARED_RESPONSES:]
    changes += _history_changes(ledger)
    changes += usage_changes(list(ledger.usage))
    changes += [resumed(ledger, lease) for lease in ledger.leases.values()]
    return changes


def for_sharing(lease: Lease) -> Lease:
    """Return a copy of a lease without the reasons for its choice, which stay on this replica."""
    chosen = lease.candidate
    candidate = Candidate(
        chosen.reuse,
        hint=chosen.hint,
        slot=chosen.slot,
        backend=chosen.backend,
        cost=chosen.cost,
        ranking=Ranking(choices=chosen.ranking.choices),
        plan=chosen.plan,
    )
    return replace(lease, candidate=candidate)


def resumed(ledger: Ledger, lease: Lease) -> LeaseResumed:
    """Return the change that announces a lease which is already running.

    The engine has picked the lease's slot. That becomes its hint, so that no mirror picks again.
    """
    shared = for_sharing(lease)
    candidate = shared.candidate
    if candidate.slot is not None:
        slots = ledger.backends[candidate.backend].n_slots or 1
        if slots > 1:
            candidate.hint = candidate.slot
    return LeaseResumed(shared)


def usage_changes(rows: Sequence[UsageRow]) -> list[UsageCounted]:
    """Return the changes that carry these rows of usage."""
    return [UsageCounted(batch) for batch in _batches(rows) if batch]


def _mirror_changes(ledger: Ledger) -> Iterator[MirrorState]:
    for name, backend in ledger.backends.items():
        if isinstance(backend.mirror, NullMirror):
            continue
        snapshot = backend.mirror.snapshot()
        prefill = copy(backend.prefill)
        outputs = copy(backend.outputs)
        entries = _newest(snapshot.entries, max_bytes=MAX_MIRROR_BYTES // len(ledger.backends))
        for batch in _batches(entries):
            yield MirrorState(name, replace(snapshot, entries=batch), prefill, outputs)


def _session_changes(ledger: Ledger) -> Iterator[SessionsState]:
    sessions, labels = ledger.sessions.snapshot()
    for session_batch in _batches(sessions):
        yield SessionsState(sessions=session_batch)
    for label_batch in _batches(labels):
        yield SessionsState(sessions=(), labels=label_batch)


def _history_changes(ledger: Ledger) -> Iterator[HistoryState]:
    history = ledger.history
    turns = [copy(turn) for turn in history.turns]
    for batch in _batches(turns):
        yield HistoryState(turns=batch)
    conversations = [copy(conversation) for conversation in history.conversations]
    for conversation_batch in _batches(conversations):
        yield HistoryState(conversations=conversation_batch)
    yield HistoryState(
        records=tuple(history.records),
        tally=deepcopy(history.tally),
        cleared=tuple(history.cleared.items()),
    )


def _newest(entries: Sequence[SnapshotEntry], max_bytes: int) -> Sequence[SnapshotEntry]:
    """Return as many of the last entries as fit. The most recently used entry is the last."""
    total_bytes = 0
    for index in reversed(range(len(entries))):
        total_bytes += len(entries[index].entry.prompt.ends) * BLOCK_BYTES
        if total_bytes > max_bytes:
            return entries[index + 1 :]
    return entries


def _batches(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    """Yield the items in batches, and at least one batch, since a change carries more than them."""
    if not items:
        yield ()
    for start in range(0, len(items), MAX_ITEMS_PER_CHANGE):
        yield tuple(items[start : start + MAX_ITEMS_PER_CHANGE])
