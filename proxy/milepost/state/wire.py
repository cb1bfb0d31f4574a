"""The stored schema: the name and the fields under which each shared value is kept.

The names here belong to the format, and do not follow the Python names. Renaming a class or an attribute changes only
its line here. A field that equals its default here is left out, so a default never changes
either. Anything else needs a new `VERSION`, and a migration from the one before.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.core.backend_state import Rate
from milepost.core.entry import Entry, MemoryType
from milepost.core.file_sizes import FileSizes
from milepost.core.plan import Discard, Erase, Inspect, Plan, Probe, Progress, Restore, Save, Scrub, Thinned, Transfer
from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Cost, Lease, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile, Tombstone, Weights
from milepost.dialects.traits import System, Traits
from milepost.insight.causes import Diagnosis, Served
from milepost.insight.history import Record, Recurrence, Sums, Tally
from milepost.scheduler.sessions import Session
from milepost.state import changes
from milepost.state.overrides import Override
from milepost.store.backend import StoreBackend
from milepost.store.changes import (
    CatalogueContents,
    FilesFrozen,
    FilesJudged,
    FilesProbed,
    PressureReported,
    StoreState,
)
from milepost.store.limits import Spent

VERSION = 4
REQUIRED = object()


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One change in the log."""

    replica: int
    number: int  # among that replica's entries, so that one which is sent twice counts once
    at: float
    change: changes.Change


@dataclass(frozen=True, slots=True)
class Snapshot:
    heard: dict[int, int]  # for each replica, the last of its entries that this includes
    at: float
    changes: tuple[changes.Change, ...]


@dataclass(frozen=True, slots=True)
class StateFolder:
    """The catalogue, as the state folder keeps it."""

    contents: CatalogueContents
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


def layout(kind: type, required: str = "", /, **optional: object) -> Layout:
    """Describe one type. In `required`, `stored:attribute` gives a field whose Python name differs.

    An optional field is given with its default, and is renamed likewise by listing it in `required` too.
    """
    attributes = {word.partition(":")[0]: word.rpartition(":")[2] for word in required.split()}
    defaults = dict.fromkeys(attributes, REQUIRED) | optional
    return Layout(kind, {name: Field(attributes.get(name, name), default) for name, default in defaults.items()})


# fmt: off
SCHEMA: Mapping[str, Layout] = {
    "Letter": layout(LogEntry, "replica number at change"),
    "Snapshot": layout(Snapshot, "heard at changes"),
    "StateFolder": layout(StateFolder, "holdings:contents backends spent", port=None, booted=None),
    # Changes
    "Begun": layout(changes.LeaseBegun, "claim:lease"),
    "Prepared": layout(changes.PlanEnded, "ticket progress"),
    "Ended": layout(changes.LeaseEnded, "ticket report:usage"),
    "SessionHeld": layout(changes.SessionHeld, "key"),
    "Noted": layout(changes.ResponseStored, "response_id backend", tenant=None),
    "Sighted": layout(changes.BackendSeen, "backend identity", slotted=False),
    "Cleared": layout(changes.CacheLost, "backend"),
    "Forgotten": layout(changes.ChainForgotten, "chain"),
    "Gone": layout(changes.ReplicaLost, "replica"),
    "Order": layout(Override, "kind subject value at"),
    "Adopted": layout(changes.MirrorState, "backend contents:snapshot prefill replies:outputs"),
    "Remembered": layout(changes.SessionsState, "threads:sessions", labels=()),
    "Recalled": layout(changes.HistoryState, turns=(), records=(), tally=None, cleared=()),
    "Resumed": layout(changes.LeaseResumed, "claim:lease"),
    "Tried": layout(FilesProbed, "backend finding:capabilities vault:group", vault=None, absorbs=None),
    "Judged": layout(FilesJudged, synced=(), lost=()),
    "Relieved": layout(PressureReported, "pressure", backend=None),
    "Doubted": layout(FilesFrozen, quiet_until=0.0),
    "Salvaged": layout(CatalogueContents, "vaults:groups files junk:tombstones"),
    "Catalogued": layout(StoreState, "holdings:contents plans stances:backends quiet_until spent"),
    # Requests
    "Claim": layout(Lease, "ticket demand:request bid:candidate started unseats:displaces",
                    evicts=(), unseats=(), progress=None),
    "Demand": layout(RoutingRequest, "prompt outline:message_hashes route:dialect label:session_label request:id",
                     outline=(), exact=True, steer=False, engine={}, route="", model="", media=False, user_starts=(),
                     side=False, label=None, max_output=None, arrived=0.0,
                     primer=0, isolated=False, request="", tenant="", traits=None),
    "Bid": layout(Candidate, "backend cost", reuse=0, hint=None, slot=None, plan=None, choices=1),
    "Cost": layout(Cost, "read:prefill haste:queue_weight",
                   wait=0.0, read=0.0, displaced=0.0, crowding=0.0, files=0.0, haste=1.0),
    "Report": layout(Usage,
                     "reached reply:output own_cached:reported_cached read_tokens:prefilled "
                     "reply_seconds:output_seconds",
                     reply=0, cached=None, counted=None, slot_lengths=(), own_cached=None, inferred=False,
                     read_tokens=0, prefill_seconds=None, reply_seconds=None, first_token=None, finished=False),
    "Thread": layout(Session, "backend seen number gap chance:p_return", chain=0),
    "Rate": layout(Rate, amount=0.0, seconds=0.0),
    # Mirrors
    "Prompt": layout(Prompt, "keys ends root:system_end opening:first_turn_end settled:last_message_end",
                     root=0, opening=0, settled=0, boundaries=(), raw=False),
    "Entry": layout(Entry, "prompt used tip:last_message_hash reply:output",
                    tip=0, reply=0, checkpoints=(), checkpoints_made=0, exact=True),
    "Rewind": layout(MemoryType, "kind reach", whole=0),
    "Checkpoint": layout(Checkpoint, "position used", pinned=False, tail=False),
    "Contents": layout(MirrorSnapshot, "held:entries rewind:memory_type replies_return:output_reused",
                       held=(), rewind=None, replies_return=True, guess="", capacity=None),
    "Held": layout(SnapshotEntry, "entry", place=0, model="", peak=0),
    # History
    "Traits": layout(Traits, system=System(), tools=(), options=0, systems=(), reasoning=None),
    "System": layout(System, whole=0, unattributed=0, undated=0),
    "Served": layout(Served, "request backend at prompt outline:message_hashes route:dialect unseated_by:displaced_by",
                     traits=None, route="chat", evicted_by=None, unseated_by=None, held_blindly=None),
    "Diagnosis": layout(Diagnosis, cause=None, lost=0, part=None, pattern=None, culprit=None),
    "Record": layout(Record, "id at backend model route:dialect chain tokens predicted cached diagnosis",
                     inferred=False, first_token=None, steps=(), tenant="", gain=0),
    "Tally": layout(Tally, "total periods misses recurrences"),
    "Sums": layout(Sums, "seconds_saved:seconds_reused", requests=0, counted=0, cached=0, mispredicted=0,
                   seconds_saved=0.0, first_tokens=0.0, timed=0, gain=0, seconds_gained=0.0),
    "Recurrence": layout(Recurrence, "count lost request at", backend=""),
    # The store
    "Plan": layout(Plan, "vault:group", steps=(), drops=(), reserved=0, vault=None, primes=False),
    "Inspect": layout(Inspect, "pause"),
    "Scrub": layout(Scrub, "slot"),
    "Erase": layout(Erase, "slot"),
    "Probe": layout(Probe, "slot"),
    "Discard": layout(Discard, "junk:tombstone", slot=None),
    "Restore": layout(Restore, "slot file", until=None),
    "Save": layout(Save, "slot file", over=None, replaces=(), inherits=()),
    "Progress": layout(Progress, "begun written discarded thinned hashes", restored=None, restore_seconds=0.0,
                       emptied=False, intruded=False, complete=False),
    "Written": layout(Transfer, "tokens size seconds"),
    "Thinned": layout(Thinned, "before after size written seconds"),
    "Saved": layout(SlotFile, "name vault:group entry size tokens", trimmable=False, pinned_until=0.0, hash="",
                    writer="", synced=True, saved_at=0.0),
    "Junk": layout(Tombstone, "name vault:group size"),
    "Vault": layout(CompatGroup, "id weights sizes probed:fingerprints",
                    marker_bytes=0, members=(), disk="", probed=(), resumes=None),
    "Weights": layout(Weights, "shape", answer=(), long_answer=()),
    "Sizes": layout(FileSizes, "base per_token",
                    checkpoint_base=0, checkpoint_per_token=0.0, window=None, scale=1.0, excess=1.0),
    "Finding": layout(Capabilities, "vault:group", instance="", model="", context=None, vault=None, reason=None,
                      resumes=None, erases=False, adapters=(), max_checkpoints=0, other_folder=False,
                      tail=516, unknown_projector=False, prospects=()),
    "Stance": layout(StoreBackend, "finding:capabilities saving restoring spent",
                     pending=True, measured_at=0.0, restores_work=False, failed_saves=0, back_offs=0,
                     off_until=0.0, off_reason=None, longest_pause=1.0, stalled=False),
    "Spent": layout(Spent, size=0.0, at=0.0),
}
# fmt: on
