"""A ledger as the changes that would fill an empty one."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import TypeVar

from milepost.cache.contents import Held
from milepost.cache.unseen import Unseen
from milepost.core.prompt import KEY_BYTES
from milepost.state.changes import Adopted, Catalogued, Change, Recalled, Remembered, Resumed, Salvaged
from milepost.state.claims import Claim
from milepost.state.ledger import Ledger
from milepost.store.catalogue import Catalogue

T = TypeVar("T")

PART = 256  # entries in one change, so that applying it is brief
MOST_BYTES = 32 * 1024**2  # of prompts' keys; the least recently used are left out
BLOCK_BYTES = KEY_BYTES + 4  # and its end
NEWEST_RESPONSES = 20_000


def as_changes(ledger: Ledger) -> list[Change]:
    """Shares nothing that changes, so another thread may encode it."""
    changes: list[Change] = [*ledger.sightings.values(), *ledger.orders]
    if store := ledger.store:
        catalogue, backends, leases = store.catalogue, deepcopy(store.backends), dict(store.leases)
        plans, spent = dict(catalogue.plans), dict(catalogue.spent)
        changes.append(Catalogued(holdings(catalogue), plans, backends, leases, store.quiet_until, spent))
    for name, standing in ledger.standings.items():
        if isinstance(standing.mirror, Unseen):
            continue
        contents, speed = standing.mirror.contents(), standing.speed
        for part in _parts(_newest(contents.held, MOST_BYTES // len(ledger.standings))):
            changes.append(Adopted(name, replace(contents, held=part), copy(speed.prefill), copy(speed.replies)))  # noqa: PERF401
    threads, labels = ledger.threads.contents()
    changes += [Remembered(part) for part in _parts(threads)] + [Remembered((), part) for part in _parts(labels)]
    changes += list(ledger.responses.values())[-NEWEST_RESPONSES:]
    history = ledger.history
    changes += [Recalled(turns=part) for part in _parts([*map(copy, history.turns.values())])]
    changes.append(Recalled((), tuple(history.records), deepcopy(history.tally), tuple(history.cleared.items())))
    return changes + [resumed(ledger, claim) for claim in ledger.claims.values()]


def holdings(catalogue: Catalogue) -> Salvaged:
    return Salvaged(
        tuple(catalogue.groups.values()), tuple(catalogue.files.values()), tuple(catalogue.tombstones.values())
    )


def resumed(ledger: Ledger, claim: Claim) -> Resumed:
    """The engine has picked its slot already, and a mirror must not pick again."""
    claim = claim.brief()
    bid, seats = claim.bid, ledger.standings[claim.bid.backend].seats
    if bid.offer.slot is not None and (seats or 1) > 1:
        claim = replace(claim, bid=replace(bid, offer=replace(bid.offer, hint=bid.offer.slot)))
    return Resumed(claim)


def _newest(held: Sequence[Held], room: int) -> Sequence[Held]:
    for kept, each in enumerate(reversed(held)):
        room -= len(each.entry.prompt.ends) * BLOCK_BYTES
        if room < 0:
            return held[len(held) - kept :]
    return held


def _parts(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + PART]) for start in range(0, len(items) or 1, PART))
