"""The stored schema: the name and the fields under which each shared value is kept.

The names here belong to the format, and do not follow the Python names. Renaming a class or an attribute changes only
its entry's type or its `renamed`. A field that equals its default here is left out, so a default never changes
either. Anything else needs a new `VERSION`, and a migration from the one before.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.cache.contents import Contents, Held
from milepost.cache.entry import Entry, Rewind
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Checkpoint
from milepost.cache.sighting import Sighting
from milepost.dialects.traits import System, Traits
from milepost.insight.causes import Diagnosis, Served
from milepost.insight.tally import Record, Recurrence, Sums, Tally
from milepost.rate import Rate
from milepost.routing.choice import Bid, Demand
from milepost.routing.cost import Cost
from milepost.routing.threads import Thread, Turn
from milepost.state import changes
from milepost.state.claims import Claim, Report
from milepost.state.orders import Order
from milepost.steering.saved import Junk, Saved
from milepost.steering.stance import Finding, Stance
from milepost.steering.steps import Discard, Fork, Plan, Prime, Progress, Restore, Save, Scrub, Written
from milepost.steering.store import Visit
from milepost.steering.vault import Sizes, Vault, Weights

VERSION = 1
REQUIRED = object()


@dataclass(frozen=True, slots=True)
class Letter:
    """One change in the log."""

    replica: int
    number: int  # among that replica's letters, so that one which is sent twice counts once
    at: float
    change: changes.Change


@dataclass(frozen=True, slots=True)
class Snapshot:
    heard: dict[int, int]  # for each replica, the last of its letters that this includes
    at: float
    changes: tuple[changes.Change, ...]


class Field(NamedTuple):
    attribute: str
    default: object


class Layout(NamedTuple):
    kind: Any
    fields: Mapping[str, Field]  # by their stored names


def layout(kind: type, required: str, /, renamed: Mapping[str, str] = {}, **optional: object) -> Layout:
    """Describe one type. `renamed` gives the attribute for each stored name that differs from it."""
    defaults = dict.fromkeys(required.split(), REQUIRED) | optional
    return Layout(kind, {name: Field(renamed.get(name, name), default) for name, default in defaults.items()})


SCHEMA: Mapping[str, Layout] = {
    "Letter": layout(Letter, "replica number at change"),
    "Snapshot": layout(Snapshot, "heard at changes"),
    "Begun": layout(changes.Begun, "claim"),
    "Prepared": layout(changes.Prepared, "backend ticket progress"),
    "Started": layout(changes.Started, "ticket"),
    "Ended": layout(changes.Ended, "ticket report"),
    "Noted": layout(changes.Noted, "response_id backend"),
    "Sighted": layout(changes.Sighted, "backend identity", slotted=False),
    "Cleared": layout(changes.Cleared, "backend"),
    "Tried": layout(changes.Tried, "backend finding", vault=None),
    "Relieved": layout(changes.Relieved, "pressure", backend=None),
    "Forgotten": layout(changes.Forgotten, "chain"),
    "Gone": layout(changes.Gone, "replica"),
    "Doubted": layout(changes.Doubted, "", quiet_until=0.0),
    "Salvaged": layout(changes.Salvaged, "vaults files junk"),
    "Order": layout(Order, "kind subject value at"),
    "Adopted": layout(changes.Adopted, "backend contents prefill replies"),
    "Remembered": layout(changes.Remembered, "threads", labels=()),
    "Catalogued": layout(changes.Catalogued, "holdings plans stances visits need quiet_until"),
    "Recalled": layout(changes.Recalled, "", turns=(), records=(), tally=None, cleared=()),
    "Resumed": layout(changes.Resumed, "claim"),
    "Claim": layout(Claim, "ticket demand bid started", evicts=(), unseats=()),
    "Report": layout(
        Report,
        "",
        outcome=Outcome(0),
        read_tokens=0,
        prefill_seconds=None,
        reply_seconds=None,
        own_cached=None,
        finished=False,
        first_token=None,
        inferred=False,
    ),
    "Demand": layout(Demand, "", ask=None, turn=Turn(), request="", tenant="", traits=None),
    "Bid": layout(Bid, "backend offer cost load ready", residents=0, away=False, sketch=None, plan=None),
    "Cost": layout(Cost, "", wait=0.0, read=0.0, displaced=0.0, crowding=0.0, files=0.0, haste=1.0),
    "Turn": layout(Turn, "", outline=(), label=None, side=False, chain=0),
    "Thread": layout(Thread, "backend seen number gap chance", chain=0),
    "Rate": layout(Rate, "", amount=0.0, seconds=0.0),
    "Prompt": layout(Prompt, "keys ends", root=0, opening=0, settled=0, boundaries=(), raw=False),
    "Entry": layout(Entry, "prompt used", tip=0, reply=0, checkpoints=()),
    "Rewind": layout(Rewind, "kind reach", whole=0),
    "Checkpoint": layout(Checkpoint, "position used", pinned=False, tail=False),
    "Ask": layout(
        Ask,
        "prompt",
        tip=0,
        exact=True,
        slot=None,
        may_hint=False,
        use_cache=True,
        route="",
        primeable=False,
        model="",
        media=False,
        user_last=False,
        side=False,
        steers=False,
        pin=None,
        fleeting=False,
        requantised=False,
        sightings=(),
        terse=False,
    ),
    "Offer": layout(
        Offer, "", reuse=0, source=None, losses=(), hint=None, after=None, slot=None, leaving=(), root_gain=0, toll=0
    ),
    "Outcome": layout(Outcome, "reached", reply=0, cached=None, slot=None, counted=None),
    "Sighting": layout(
        Sighting, "", backend="", held=0, whole=False, running=0, waiting=0, others=0, loading=0.0, unloaded=-math.inf
    ),
    "Contents": layout(Contents, "", held=(), rewind=None, replies_return=True, guess="", capacity=None),
    "Held": layout(Held, "entry", place=0, model="", peak=0),
    "Traits": layout(Traits, "", system=System(), tools=(), options=0, systems=(), reasoning=None),
    "System": layout(System, "", whole=0, unattributed=0, undated=0),
    "Served": layout(
        Served, "request backend at prompt outline", traits=None, route="chat", evicted_by=None, unseated_by=None
    ),
    "Diagnosis": layout(Diagnosis, "", cause=None, lost=0, part=None, pattern=None, culprit=None),
    "Record": layout(
        Record,
        "id at backend model route chain tokens predicted cached diagnosis",
        inferred=False,
        first_token=None,
        steps=(),
        tenant="",
    ),
    "Tally": layout(Tally, "total periods misses recurrences"),
    "Sums": layout(
        Sums, "", requests=0, counted=0, cached=0, mispredicted=0, seconds_saved=0.0, first_tokens=0.0, timed=0
    ),
    "Recurrence": layout(Recurrence, "count lost request at"),
    "Plan": layout(Plan, "", steps=(), drops=(), reserved=0, slot=None, vault=None),
    "Scrub": layout(Scrub, "slot"),
    "Discard": layout(Discard, "junk", slot=None),
    "Restore": layout(Restore, "slot file"),
    "Fork": layout(Fork, "slot position"),
    "Prime": layout(Prime, "slot position"),
    "Save": layout(Save, "slot file", over=None),
    "Progress": layout(
        Progress,
        "begun written discarded",
        restored=None,
        restore_seconds=0.0,
        slot=None,
        cached=None,
        primed=0,
        read_tokens=0,
        read_seconds=0.0,
        intruded=False,
        complete=False,
    ),
    "Written": layout(Written, "tokens size seconds"),
    "Visit": layout(Visit, "backend plan", ask=None, offer=Offer(), progress=None, in_slot=False),
    "Saved": layout(Saved, "name vault entry size tokens", trimmable=False, tail=False, pinned_until=0.0),
    "Junk": layout(Junk, "name vault size"),
    "Vault": layout(Vault, "id weights sizes", rewinds=False, marker_bytes=0, members=()),
    "Weights": layout(Weights, "shape", answer=()),
    "Sizes": layout(Sizes, "base per_token", samples=(), whole_to=0),
    "Finding": layout(
        Finding, "", instance="", model="", context=None, primes=False, aborts=False, vault=None, reason=None
    ),
    "Stance": layout(
        Stance,
        "finding unknown saving restoring rereads",
        pending=True,
        starting=None,
        shallow=False,
        measured_at=0.0,
        spent=0.0,
        spent_at=0.0,
        strikes=2,
        failed_saves=0,
        back_offs=0,
        off_until=0.0,
        off_reason=None,
    ),
}
