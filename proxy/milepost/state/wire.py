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
from milepost.cache.sighting import Sighting
from milepost.core.compat import Capabilities, CompatGroup, Weights
from milepost.core.drivers import Thinned, Transfer
from milepost.core.file_sizes import FileSizes
from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint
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
from milepost.store.backend import StoreBackend
from milepost.store.files import SlotFile, Tombstone
from milepost.store.plan import Discard, Inspect, Plan, Progress, Restore, Save, Scrub
from milepost.store.store import Lease
from milepost.store.writes import Spent

VERSION = 2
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


@dataclass(frozen=True, slots=True)
class StateFolder:
    """The catalogue, as the state folder keeps it."""

    holdings: changes.Salvaged
    backends: dict[str, Capabilities]
    spent: dict[str, Spent]
    port: int | None = None  # of the Milepost that wrote it; version 1 does not say
    booted: float | None = None  # when its machine started; None once it has stopped in good order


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
    "StateFolder": layout(StateFolder, "holdings backends spent", port=None, booted=None),
    "Begun": layout(changes.Begun, "claim"),
    "Prepared": layout(changes.Prepared, "backend ticket progress"),
    "Ended": layout(changes.Ended, "ticket report"),
    "Noted": layout(changes.Noted, "response_id backend", tenant=None),
    "Sighted": layout(changes.Sighted, "backend identity", slotted=False),
    "Cleared": layout(changes.Cleared, "backend"),
    "Tried": layout(changes.Probed, "backend finding", {"finding": "capabilities", "vault": "group"}, vault=None),
    "Relieved": layout(changes.Relieved, "pressure", backend=None),
    "Forgotten": layout(changes.Forgotten, "chain"),
    "Gone": layout(changes.Gone, "replica"),
    "Doubted": layout(changes.Doubted, "", quiet_until=0.0),
    "Salvaged": layout(changes.Salvaged, "vaults files junk", {"vaults": "groups", "junk": "tombstones"}),
    "Order": layout(Order, "kind subject value at"),
    "Adopted": layout(changes.Adopted, "backend contents prefill replies"),
    "Remembered": layout(changes.Remembered, "threads", labels=()),
    "Catalogued": layout(
        changes.Catalogued,
        "holdings plans stances visits quiet_until spent",
        {"stances": "backends", "visits": "leases"},
    ),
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
    "Bid": layout(Bid, "backend offer cost load ready", residents=0, away=False, plan=None),
    "Cost": layout(Cost, "", wait=0.0, read=0.0, displaced=0.0, crowding=0.0, files=0.0, haste=1.0),
    "Turn": layout(Turn, "", {"outline": "message_hashes"}, outline=(), label=None, side=False, chain=0),
    "Thread": layout(Thread, "backend seen number gap chance", chain=0),
    "Rate": layout(Rate, "", amount=0.0, seconds=0.0),
    "Prompt": layout(
        Prompt,
        "keys ends",
        {"root": "system_end", "opening": "first_turn_end", "settled": "last_message_end"},
        root=0,
        opening=0,
        settled=0,
        boundaries=(),
        raw=False,
    ),
    "Entry": layout(
        Entry,
        "prompt used",
        {"tip": "last_message_hash"},
        tip=0,
        reply=0,
        checkpoints=(),
        checkpoints_made=0,
        exact=True,
    ),
    "Rewind": layout(Rewind, "kind reach", whole=0),
    "Checkpoint": layout(Checkpoint, "position used", pinned=False, tail=False),
    "Ask": layout(
        Ask,
        "prompt",
        {"tip": "last_message_hash"},
        tip=0,
        exact=True,
        slot=None,
        may_hint=False,
        use_cache=True,
        route="",
        model="",
        media=False,
        user_last=False,
        side=False,
        steers=False,
        pin=None,
        fleeting=False,
        requantised=False,
        sightings=(),
        user_starts=(),
        primer=0,
        isolated=False,
    ),
    "Offer": layout(Offer, "", reuse=0, hint=None, slot=None),
    "Outcome": layout(Outcome, "reached", reply=0, cached=None, counted=None, slot_lengths=()),
    "Sighting": layout(
        Sighting, "", backend="", held=0, whole=False, running=0, waiting=0, others=0, loading=0.0, unloaded=-math.inf
    ),
    "Contents": layout(Contents, "", held=(), rewind=None, replies_return=True, guess="", capacity=None),
    "Held": layout(Held, "entry", place=0, model="", peak=0),
    "Traits": layout(Traits, "", system=System(), tools=(), options=0, systems=(), reasoning=None),
    "System": layout(System, "", whole=0, unattributed=0, undated=0),
    "Served": layout(
        Served,
        "request backend at prompt outline",
        {"outline": "message_hashes"},
        traits=None,
        route="chat",
        evicted_by=None,
        unseated_by=None,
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
    "Plan": layout(Plan, "", {"vault": "group"}, steps=(), drops=(), reserved=0, vault=None, primes=False),
    "Inspect": layout(Inspect, "pause"),
    "Scrub": layout(Scrub, "slot"),
    "Discard": layout(Discard, "junk", {"junk": "tombstone"}, slot=None),
    "Restore": layout(Restore, "slot file"),
    "Save": layout(Save, "slot file", over=None, replaces=()),
    "Progress": layout(
        Progress,
        "begun written discarded thinned hashes",
        restored=None,
        restore_seconds=0.0,
        emptied=False,
        readapted=False,
        intruded=False,
        complete=False,
    ),
    "Written": layout(Transfer, "tokens size seconds"),
    "Thinned": layout(Thinned, "before after size written seconds"),
    "Visit": layout(Lease, "backend plan", ask=None, offer=Offer(), progress=None),
    "Saved": layout(
        SlotFile, "name vault entry size tokens", {"vault": "group"}, trimmable=False, pinned_until=0.0, hash=""
    ),
    "Junk": layout(Tombstone, "name vault size", {"vault": "group"}),
    "Vault": layout(CompatGroup, "id weights sizes", marker_bytes=0, members=(), disk=""),
    "Weights": layout(Weights, "shape", answer=(), long_answer=()),
    "Sizes": layout(
        FileSizes, "base per_token", checkpoint_base=0, checkpoint_per_token=0.0, window=None, scale=1.0, excess=1.0
    ),
    "Finding": layout(
        Capabilities,
        "",
        {"vault": "group"},
        instance="",
        model="",
        context=None,
        vault=None,
        reason=None,
        resumes=None,
        erases=False,
        adapters=(),
        max_checkpoints=0,
        other_folder=False,
    ),
    "Stance": layout(
        StoreBackend,
        "finding saving restoring spent",
        {"finding": "capabilities"},
        pending=True,
        measured_at=0.0,
        restores_work=False,
        failed_saves=0,
        back_offs=0,
        off_until=0.0,
        off_reason=None,
        longest_pause=1.0,
    ),
    "Spent": layout(Spent, "", size=0.0, at=0.0),
}
