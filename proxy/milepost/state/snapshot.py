"""Turn a ledger, or a lease, into the changes that give another replica the same."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import TypeVar

from milepost.core.prompt import KEY_BYTES
from milepost.core.protocols import NullMirror, SnapshotEntry
from milepost.core.request import Candidate, Lease
from milepost.state.changes import Change, HistoryState, LeaseResumed, MirrorState, SessionsState
from milepost.state.ledger import Ledger

T = TypeVar("T")

PART = 256  # entries in one change, so that applying it is brief
MOST_BYTES = 32 * 1024**2  # of prompts' keys; the least recently used are left out
BLOCK_BYTES = KEY_BYTES + 4  # and its end
NEWEST_RESPONSES = 20_000


def as_changes(ledger: Ledger) -> list[Change]:
    """List the changes that would fill an empty ledger. They are copies, so a thread may encode them."""
    changes: list[Change] = [*ledger.seen.values(), *ledger.overrides]
    if ledger.store:
        changes.append(ledger.store.snapshot())
    for name, backend in ledger.backends.items():
        if not isinstance(backend.mirror, NullMirror):
            snapshot, rates = backend.mirror.snapshot(), (copy(backend.prefill), copy(backend.outputs))
            parts = _parts(_newest(snapshot.entries, MOST_BYTES // len(ledger.backends)))
            changes += [MirrorState(name, replace(snapshot, entries=part), *rates) for part in parts]
    sessions, labels = ledger.sessions.snapshot()
    changes += [SessionsState(part) for part in _parts(sessions)] + [SessionsState((), part) for part in _parts(labels)]
    changes += list(ledger.responses.values())[-NEWEST_RESPONSES:]
    history = ledger.history
    changes += [HistoryState(turns=part) for part in _parts([*map(copy, history.turns.values())])]
    changes.append(HistoryState((), tuple(history.records), deepcopy(history.tally), tuple(history.cleared.items())))
    return changes + [resumed(ledger, lease) for lease in ledger.leases.values()]


def for_sharing(lease: Lease) -> Lease:
    """Copy a lease without the reasons for its decision, which no other replica gets either."""
    chosen = lease.candidate
    candidate = Candidate(chosen.reuse, hint=chosen.hint, slot=chosen.slot, backend=chosen.backend, cost=chosen.cost)
    candidate.plan, candidate.choices = chosen.plan, chosen.choices
    return replace(lease, candidate=candidate)


def resumed(ledger: Ledger, lease: Lease) -> LeaseResumed:
    """Announce a running lease. The engine has picked its slot already, and a mirror must not pick again."""
    lease = for_sharing(lease)
    if lease.candidate.slot is not None and (ledger.backends[lease.candidate.backend].n_slots or 1) > 1:
        lease.candidate.hint = lease.candidate.slot
    return LeaseResumed(lease)


def _newest(held: Sequence[SnapshotEntry], room: int) -> Sequence[SnapshotEntry]:
    for kept, each in enumerate(reversed(held)):
        room -= len(each.entry.prompt.ends) * BLOCK_BYTES
        if room < 0:
            return held[len(held) - kept :]
    return held


def _parts(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + PART]) for start in range(0, len(items) or 1, PART))
