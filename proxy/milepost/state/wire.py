"""The stored schema: the names under which each shared type and its fields are kept.

Redis and the state folder outlive a release, so the stored names are fixed, and many differ from
the Python names. A layout gives a class, its stored name, and its fields. For example,

    _layout(Spent, "Spent", Field("size", default=0.0), Field("at", default=0.0))

has `codec` store `Spent(size=5.0, at=0.0)` as `{"": "Spent", "size": 5.0}`.

- To rename a class or an attribute, change its Python name here and keep its stored name.
- Never change a default here. A field that equals its default is not stored, so a new default
  would change what old values mean.
- Any other change needs a new `VERSION`, and an entry in `migration`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.core.backend_state import Rate
from milepost.core.entry import Entry, MemoryType
from milepost.core.file_sizes import FileSizes
from milepost.core.plan import (
    Discard,
    Erase,
    Inspect,
    Plan,
    Probe,
    Progress,
    Restore,
    Save,
    Scrub,
    Thinned,
    Transfer,
)
from milepost.core.prompt import Prompt
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Cost, Lease, Origin, Ranking, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile, Tombstone, Weights
from milepost.dialects.traits import System, Traits
from milepost.insight.causes import Diagnosis, Served
from milepost.insight.conversations import Conversation
from milepost.insight.findings import Recurrence
from milepost.insight.history import NetGain, Record, Sums, Tally
from milepost.scheduler.sessions import Session
from milepost.state import changes
from milepost.state.overrides import Override
from milepost.state.usage import Totals, UsageRow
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
REQUIRED = object()  # in place of a default: the field is always stored


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One change in the log that replicas share."""

    replica: int
    number: int  # among that replica's entries, so that one which is sent twice counts once
    at: float
    change: changes.Change


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A whole ledger, as the changes that would fill an empty one."""

    heard: dict[int, int]  # for each replica, the number of its last entry that this includes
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
    """How one attribute of a class is stored."""

    attribute: str  # or `part.attribute`, for one that belongs to a part of the class
    stored_as: str = ""  # only where it differs from the attribute's name
    default: object = REQUIRED

    @property
    def stored_name(self) -> str:
        """Return the key under which the field is stored."""
        return self.stored_as or self.attribute.rpartition(".")[2]


class Layout(NamedTuple):
    """How the instances of one class are stored."""

    python_type: Any
    stored_name: str
    fields: Mapping[str, Field]  # by their stored names, in the order in which they are written
    parts: Mapping[str, Any]  # the type of each attribute whose own fields are stored among these


def _layout(python_type: type, stored_name: str, *fields: Field, **parts: type) -> Layout:
    return Layout(python_type, stored_name, {field.stored_name: field for field in fields}, parts)


# The values that are encoded whole.
_DOCUMENTS = [
    _layout(LogEntry, "Letter", Field("replica"), Field("number"), Field("at"), Field("change")),
    _layout(Snapshot, "Snapshot", Field("heard"), Field("at"), Field("changes")),
    _layout(
        StateFolder,
        "StateFolder",
        Field("contents", stored_as="holdings"),
        Field("backends"),
        Field("spent"),
        Field("port", default=None),
        Field("booted", default=None),
    ),
]

# The changes to the ledger, which the log and its snapshots are made of.
_CHANGES = [
    _layout(changes.LeaseBegun, "Begun", Field("lease", stored_as="claim")),
    _layout(changes.PlanEnded, "Prepared", Field("ticket"), Field("progress")),
    _layout(changes.LeaseEnded, "Ended", Field("ticket"), Field("usage", stored_as="report")),
    _layout(changes.SessionHeld, "SessionHeld", Field("key")),
    _layout(
        changes.ResponseStored,
        "Noted",
        Field("response_id"),
        Field("backend"),
        Field("tenant", default=None),
        Field("user", default=""),
    ),
    _layout(changes.UsageCounted, "UsageCounted", Field("rows")),
    _layout(
        UsageRow,
        "UsageRow",
        Field("day"),
        Field("source"),
        Field("tenant", default=""),
        Field("user", default=""),
        Field("totals.requests"),
        Field("totals.failed_requests", stored_as="failed", default=0),
        Field("totals.estimated_requests", stored_as="estimated", default=0),
        Field("totals.prompt_tokens", stored_as="prompt", default=0),
        Field("totals.cached_tokens", stored_as="cached", default=0),
        Field("totals.output_tokens", stored_as="output", default=0),
        Field("totals.wait_seconds", stored_as="waited", default=0.0),
        totals=Totals,
    ),
    _layout(
        changes.BackendSeen,
        "Sighted",
        Field("backend"),
        Field("identity"),
        Field("slotted", default=False),
    ),
    _layout(changes.CacheLost, "Cleared", Field("backend")),
    _layout(changes.ChainForgotten, "Forgotten", Field("chain")),
    _layout(changes.ReplicaLost, "Gone", Field("replica")),
    _layout(Override, "Order", Field("kind"), Field("subject"), Field("value"), Field("at")),
    _layout(
        changes.MirrorState,
        "Adopted",
        Field("backend"),
        Field("snapshot", stored_as="contents"),
        Field("prefill"),
        Field("outputs", stored_as="replies"),
    ),
    _layout(
        changes.SessionsState,
        "Remembered",
        Field("sessions", stored_as="threads"),
        Field("labels", default=()),
    ),
    _layout(
        changes.HistoryState,
        "Recalled",
        Field("turns", default=()),
        Field("records", default=()),
        Field("tally", default=None),
        Field("cleared", default=()),
        Field("conversations", default=()),
    ),
    _layout(changes.LeaseResumed, "Resumed", Field("lease", stored_as="claim")),
    _layout(
        FilesProbed,
        "Tried",
        Field("backend"),
        Field("capabilities", stored_as="finding"),
        Field("group", stored_as="vault", default=None),
        Field("absorbs", default=None),
    ),
    _layout(FilesJudged, "Judged", Field("synced", default=()), Field("lost", default=())),
    _layout(PressureReported, "Relieved", Field("pressure"), Field("backend", default=None)),
    _layout(FilesFrozen, "Doubted", Field("quiet_until", default=0.0)),
    _layout(
        CatalogueContents,
        "Salvaged",
        Field("groups", stored_as="vaults"),
        Field("files"),
        Field("tombstones", stored_as="junk"),
    ),
    _layout(
        StoreState,
        "Catalogued",
        Field("contents", stored_as="holdings"),
        Field("plans"),
        Field("backends", stored_as="stances"),
        Field("quiet_until"),
        Field("spent"),
    ),
]

# A request in progress, and how it ended.
_REQUESTS = [
    _layout(
        Lease,
        "Claim",
        Field("ticket"),
        Field("request", stored_as="demand"),
        Field("candidate", stored_as="bid"),
        Field("started"),
        Field("displaces", stored_as="unseats", default=()),
        Field("evicts", default=()),
        Field("progress", default=None),
    ),
    _layout(
        RoutingRequest,
        "Demand",
        Field("prompt"),
        Field("message_hashes", stored_as="outline", default=()),
        Field("dialect", stored_as="route", default=""),
        Field("origin.session_label", stored_as="label", default=None),
        Field("origin.id", stored_as="request", default=""),
        Field("exact", default=True),
        Field("steer", default=False),
        Field("engine", default={}),
        Field("model", default=""),
        Field("media", default=False),
        Field("user_starts", default=()),
        Field("origin.side", default=False),
        Field("max_output", default=None),
        Field("arrived", default=0.0),
        Field("primer", default=0),
        Field("origin.isolated", default=False),
        Field("origin.tenant", default=""),
        Field("origin.client", default=""),
        Field("origin.warming", default=False),
        Field("traits", default=None),
        origin=Origin,
    ),
    _layout(
        Candidate,
        "Bid",
        Field("backend"),
        Field("cost"),
        Field("reuse", default=0),
        Field("hint", default=None),
        Field("slot", default=None),
        Field("plan", default=None),
        Field("ranking.choices", default=1),
        ranking=Ranking,
    ),
    _layout(
        Cost,
        "Cost",
        Field("prefill", stored_as="read", default=0.0),
        Field("queue_weight", stored_as="haste", default=1.0),
        Field("wait", default=0.0),
        Field("displaced", default=0.0),
        Field("crowding", default=0.0),
        Field("files", default=0.0),
    ),
    _layout(
        Usage,
        "Report",
        Field("reached"),
        Field("output", stored_as="reply", default=0),
        Field("reported_cached", stored_as="own_cached", default=None),
        Field("prefilled", stored_as="read_tokens", default=0),
        Field("output_seconds", stored_as="reply_seconds", default=None),
        Field("cached", default=None),
        Field("counted", default=None),
        Field("slot_lengths", default=()),
        Field("inferred", default=False),
        Field("prefill_seconds", default=None),
        Field("first_token", default=None),
        Field("finished", default=False),
    ),
    _layout(
        Session,
        "Thread",
        Field("backend"),
        Field("seen"),
        Field("number"),
        Field("gap"),
        Field("p_return", stored_as="chance"),
        Field("chain", default=0),
        Field("agent", default=()),
    ),
    _layout(Rate, "Rate", Field("amount", default=0.0), Field("seconds", default=0.0)),
]

# What each backend is thought to hold in its cache.
_MIRRORS = [
    _layout(
        Prompt,
        "Prompt",
        Field("keys"),
        Field("ends"),
        Field("system_end", stored_as="root", default=0),
        Field("first_turn_end", stored_as="opening", default=0),
        Field("last_message_end", stored_as="settled", default=0),
        Field("boundaries", default=()),
        Field("raw", default=False),
    ),
    _layout(
        Entry,
        "Entry",
        Field("prompt"),
        Field("used"),
        Field("last_message_hash", stored_as="tip", default=0),
        Field("output", stored_as="reply", default=0),
        Field("checkpoints", default=()),
        Field("checkpoints_made", default=0),
        Field("exact", default=True),
    ),
    _layout(MemoryType, "Rewind", Field("kind"), Field("reach"), Field("whole", default=0)),
    _layout(
        Checkpoint,
        "Checkpoint",
        Field("position"),
        Field("used"),
        Field("pinned", default=False),
        Field("tail", default=False),
    ),
    _layout(
        MirrorSnapshot,
        "Contents",
        Field("entries", stored_as="held", default=()),
        Field("memory_type", stored_as="rewind", default=None),
        Field("output_reused", stored_as="replies_return", default=True),
        Field("guess", default=""),
        Field("capacity", default=None),
    ),
    _layout(
        SnapshotEntry,
        "Held",
        Field("entry"),
        Field("place", default=0),
        Field("model", default=""),
        Field("peak", default=0),
    ),
]

# Past requests, and why they missed the cache.
_HISTORY = [
    _layout(
        Traits,
        "Traits",
        Field("system", default=System()),
        Field("tools", default=()),
        Field("options", default=0),
        Field("systems", default=()),
        Field("reasoning", default=None),
    ),
    _layout(
        System,
        "System",
        Field("whole", default=0),
        Field("unattributed", default=0),
        Field("undated", default=0),
    ),
    _layout(
        Served,
        "Served",
        Field("request"),
        Field("backend"),
        Field("at"),
        Field("prompt"),
        Field("message_hashes", stored_as="outline"),
        Field("dialect", stored_as="route", default="chat"),
        Field("displaced_by", stored_as="unseated_by", default=None),
        Field("traits", default=None),
        Field("evicted_by", default=None),
        Field("held_blindly", default=None),
        Field("client", default=""),
        Field("reused", default=0),
        Field("flags", default={}),
    ),
    _layout(
        Conversation,
        "Conversation",
        Field("id"),
        Field("started"),
        Field("last_used"),
        Field("chains"),
        Field("client", default=""),
        Field("model", default=""),
        Field("tenant", default=""),
        Field("turns", default=0),
        Field("tokens", default=0),
        Field("side", default=False),
    ),
    _layout(
        Diagnosis,
        "Diagnosis",
        Field("cause", default=None),
        Field("lost", default=0),
        Field("part", default=None),
        Field("pattern", default=None),
        Field("culprit", default=None),
        Field("detail", default=None),
    ),
    _layout(
        Record,
        "Record",
        Field("id"),
        Field("at"),
        Field("backend"),
        Field("model"),
        Field("dialect", stored_as="route"),
        Field("chain"),
        Field("tokens"),
        Field("predicted"),
        Field("cached"),
        Field("diagnosis"),
        Field("inferred", default=False),
        Field("first_token", default=None),
        Field("steps", default=()),
        Field("tenant", default=""),
        Field("gain.tokens", stored_as="gain", default=0),
        Field("gain.seconds", stored_as="seconds_gained", default=0.0),
        Field("client", default=""),
        gain=NetGain,
    ),
    _layout(
        Tally,
        "Tally",
        Field("total"),
        Field("periods"),
        Field("misses"),
        Field("recurrences"),
        Field("since", default=None),
    ),
    _layout(
        Sums,
        "Sums",
        Field("seconds_reused", stored_as="seconds_saved", default=0.0),
        Field("requests", default=0),
        Field("counted", default=0),
        Field("cached", default=0),
        Field("mispredicted", default=0),
        Field("first_tokens", default=0.0),
        Field("timed", default=0),
        Field("gain", default=0),
        Field("seconds_gained", default=0.0),
    ),
    _layout(
        Recurrence,
        "Recurrence",
        Field("count"),
        Field("lost"),
        Field("request"),
        Field("at"),
        Field("backend", default=""),
        Field("client", default=""),
        Field("detail", default=None),
        Field("hits", default=0),
        Field("longest_run", default=0),
    ),
]

# The slot files, and the plans that save and restore them.
_STORE = [
    _layout(
        Plan,
        "Plan",
        Field("group", stored_as="vault", default=None),
        Field("steps", default=()),
        Field("drops", default=()),
        Field("reserved", default=0),
        Field("primes", default=False),
    ),
    _layout(Inspect, "Inspect", Field("pause")),
    _layout(Scrub, "Scrub", Field("slot")),
    _layout(Erase, "Erase", Field("slot")),
    _layout(Probe, "Probe", Field("slot")),
    _layout(Discard, "Discard", Field("tombstone", stored_as="junk"), Field("slot", default=None)),
    _layout(Restore, "Restore", Field("slot"), Field("file"), Field("until", default=None)),
    _layout(
        Save,
        "Save",
        Field("slot"),
        Field("file"),
        Field("over", default=None),
        Field("replaces", default=()),
        Field("inherits", default=()),
    ),
    _layout(
        Progress,
        "Progress",
        Field("begun"),
        Field("written"),
        Field("discarded"),
        Field("thinned"),
        Field("hashes"),
        Field("restored", default=None),
        Field("restore_seconds", default=0.0),
        Field("emptied", default=False),
        Field("foreign_client_seen", "intruded", default=False),
        Field("complete", default=False),
    ),
    _layout(Transfer, "Written", Field("tokens"), Field("size"), Field("seconds")),
    _layout(
        Thinned,
        "Thinned",
        Field("before"),
        Field("after"),
        Field("size"),
        Field("written"),
        Field("seconds"),
    ),
    _layout(
        SlotFile,
        "Saved",
        Field("name"),
        Field("group", stored_as="vault"),
        Field("entry"),
        Field("size"),
        Field("tokens"),
        Field("trimmable", default=False),
        Field("pinned_until", default=0.0),
        Field("hash", default=""),
        Field("writer", default=""),
        Field("synced", default=True),
        Field("saved_at", default=0.0),
    ),
    _layout(Tombstone, "Junk", Field("name"), Field("group", stored_as="vault"), Field("size")),
    _layout(
        CompatGroup,
        "Vault",
        Field("id"),
        Field("weights"),
        Field("sizes"),
        Field("fingerprints", stored_as="probed", default=()),
        Field("marker_bytes", default=0),
        Field("members", default=()),
        Field("disk", default=""),
        Field("resumes", default=None),
    ),
    _layout(
        Weights,
        "Weights",
        Field("shape"),
        Field("answer", default=()),
        Field("long_answer", default=()),
    ),
    _layout(
        FileSizes,
        "Sizes",
        Field("base"),
        Field("per_token"),
        Field("checkpoint_base", default=0),
        Field("checkpoint_per_token", default=0.0),
        Field("window", default=None),
        Field("scale", default=1.0),
        Field("excess", default=1.0),
    ),
    _layout(
        Capabilities,
        "Finding",
        Field("group", stored_as="vault", default=None),
        Field("instance", default=""),
        Field("model", default=""),
        Field("context", default=None),
        Field("reason", default=None),
        Field("resumes", default=None),
        Field("erases", default=False),
        Field("adapters", default=()),
        Field("max_checkpoints", default=0),
        Field("other_folder", default=False),
        Field("tail", default=516),
        Field("unknown_projector", default=False),
        Field("prospects", default=()),
        Field("window_fault", default=None),
    ),
    _layout(
        StoreBackend,
        "Stance",
        Field("capabilities", stored_as="finding"),
        Field("saving"),
        Field("restoring"),
        Field("spent"),
        Field("pending", default=True),
        Field("measured_at", default=0.0),
        Field("restores_work", default=False),
        Field("failed_saves", default=0),
        Field("back_offs", default=0),
        Field("off_until", default=0.0),
        Field("off_reason", default=None),
        Field("longest_pause", default=1.0),
        Field("stalled", default=False),
    ),
    _layout(Spent, "Spent", Field("size", default=0.0), Field("at", default=0.0)),
]

# Every layout, by its stored name.
SCHEMA: Mapping[str, Layout] = {
    layout.stored_name: layout
    for group in (_DOCUMENTS, _CHANGES, _REQUESTS, _MIRRORS, _HISTORY, _STORE)
    for layout in group
}
