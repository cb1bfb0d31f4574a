"""One backend at one moment, as the store's decisions see it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from milepost.core.backend_state import BackendState
from milepost.core.entry import Entry
from milepost.core.file_sizes import UNMEASURED
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.protocols import Outlook, SlotMirror
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile
from milepost.store import older_builds
from milepost.store.backend import StoreBackend
from milepost.store.budget import IN_PIECES, fits_with_copies
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits

if TYPE_CHECKING:
    from milepost.store.store import CheckpointStore

SHORTEST_GAIN = 32  # tokens; counts are no finer than this
UNSEEN_REPLY = 4096  # tokens that are allowed for when a request was cancelled, and gave no count

KEY_BLOCK = 64  # tokens; a prompt may share up to this many more with a file than their keys show
WHOLE_SHARE = 0.9  # of a file's tokens, from which cutting it costs more than it spares
TAIL_PREFILLS = 2  # turns that a file lacks are prefilled again at every return, until they are saved
WHOLE_CHECKPOINTS = 2  # the last ones, with which a whole conversation is restored from the tiers
USUAL_TOKEN_BYTES = 64 * 1024  # of a real model's cache, until this one's has been measured
MAX_CASUAL_BYTES = 256 * 1024**2  # a request waits for a larger save only if it may be needed
MAX_SIDE_SHARE = 0.75  # of the longest conversation, for all the others that are active beside it
ACTIVE_SECONDS = 600.0
MAX_SECONDS_AT_RISK = 150.0  # of prefill, in a conversation that only the engine's prompt cache holds


@dataclass(frozen=True, slots=True)
class StoreView:
    store: "CheckpointStore"
    backend: StoreBackend
    group: CompatGroup
    mirror: SlotMirror
    state: BackendState
    outlook: Outlook

    @property
    def prefill_speed(self) -> PrefillSpeed:
        return self.outlook.prefill_speed(self.state)

    @property
    def limits(self) -> StoreLimits:
        return self.store.limits

    @property
    def catalogue(self) -> Catalogue:
        return self.store.catalogue

    @property
    def capabilities(self) -> Capabilities:
        return self.backend.capabilities

    @property
    def mounted(self) -> bool:
        return self.limits.mounted and not self.capabilities.other_folder

    @property
    def splits(self) -> bool:
        """Tell whether the backend's files are kept as pieces, so that each token is written once."""
        return self.store.splits(self.state.name)

    @property
    def temporary_copies(self) -> int:
        """Return how many whole copies of a split file the budget must leave room for: one for each replica."""
        if self.limits.owns_memory:
            return 0
        return self.store.replicas

    @property
    def scrubs(self) -> bool:
        """Tell whether a restore needs a scrub first. A restored slot keeps the adapters of its last task."""
        return bool(self.capabilities.adapters) or older_builds.scrubs_before_restore(self.capabilities)

    def draft(self, held: Entry) -> SlotFile | None:
        """Describe the file that saving an idle slot would give. None if no later turn could use it."""
        capabilities, entry = self.capabilities, held
        if capabilities.resumes in ("anywhere", "end"):
            entry = replace(held, checkpoints=(), checkpoints_made=0)
        if capabilities.resumes == "end" and not capabilities.erases:  # Strata's also holds its deepest checkpoint
            if not any(each.position == held.prompt.last_message_end for each in held.checkpoints):
                return None
            entry = Entry(held.prompt.cut(held.prompt.last_message_end), held.used, held.last_message_hash)
        elif capabilities.resumes == "end" and held.output and not self.mirror.output_reused:
            return None
        n_checkpoints = min(max(entry.checkpoints_made, len(entry.checkpoints)), capabilities.max_checkpoints)
        size = self.group.sizes.at_most(longest(held), n_checkpoints)
        trimmable = capabilities.resumes == "anywhere"
        draft = SlotFile("", self.group.id, entry, size, held.length, trimmable, synced=False)
        if self.splits and (
            self.limits.owns_memory or fits_with_copies(size, self.limits.budget, self.temporary_copies)
        ):
            draft = replace(draft, hash=IN_PIECES)
        return replace(draft, writer=capabilities.instance, saved_at=self.outlook.now)

    def save_seconds(self, draft: SlotFile) -> float:
        """Price a save by the list that the slot has now. It holds up every running request too."""
        size = self.group.sizes.expected(draft.tokens, draft.checkpoints[: self.capabilities.max_checkpoints])
        return self.backend.save_seconds(size) * (1 + self.state.busy_slots)

    def likely_bytes(self, held: Entry) -> int:
        """Estimate a slot's file for a decision that risks a long wait, even if no file has been measured yet."""
        if self.group.sizes == UNMEASURED:
            return USUAL_TOKEN_BYTES * held.length
        positions = [checkpoint.position for checkpoint in held.checkpoints]
        return self.group.sizes.expected(held.length, positions[: self.capabilities.max_checkpoints])

    def can_do_without_save(self, held: Entry) -> bool:
        """Tell whether a conversation that goes to the engine's prompt cache is better left to that alone.

        One agent's side requests and sub-agents do not crowd it out, and the engine makes its own copy anyway. So a
        large save would only make the request later than on a direct connection. That cache is lost when the engine
        stops, so what would take minutes to prefill again is saved all the same.
        """
        _, covered = self.catalogue.backing(self.group.id, held)
        if self.prefill_speed.seconds(covered, held.length) > MAX_SECONDS_AT_RISK:
            return False
        if self.likely_bytes(held) <= MAX_CASUAL_BYTES:
            return False
        active_since = self.outlook.now - ACTIVE_SECONDS
        lengths = [entry.length for entry in self.mirror.entries() if entry.used >= active_since]
        longest_active = max(lengths, default=0)
        return sum(lengths) - longest_active <= MAX_SIDE_SHARE * longest_active

    def cut_for(self, file: SlotFile, reuse: int) -> int | None:
        """Return where to cut a file for a request that resumes at `reuse`, or None to restore all of it."""
        if file.hash != IN_PIECES:
            return None
        if file.trimmable:
            return reuse + KEY_BLOCK if reuse < WHOLE_SHARE * file.tokens else None
        latest = file.checkpoints[-WHOLE_CHECKPOINTS:]
        if latest and reuse + 1 < latest[0]:
            return reuse + 1  # a sliding window's checkpoint serves one token less than its position
        return None

    def restore_seconds(self, file: SlotFile, reuse: int | None = None) -> float:
        if reuse is not None and (until := self.cut_for(file, reuse)) is not None:
            return self.backend.restore_seconds(self.group.sizes.expected(until, ()))
        if file.name in self.catalogue.files:
            return self.backend.restore_seconds(file.size)
        kept = file.checkpoints[: self.limits.capacity if self.mounted else None]
        return self.backend.restore_seconds(self.group.sizes.expected(file.tokens, kept))

    def writes(self, draft: SlotFile) -> int:
        """Bound the bytes that a save writes, with its pieces or with those that thinning moves."""
        if draft.hash == IN_PIECES:
            unsaved = draft.tokens - self.catalogue.backing(self.group.id, draft.entry)[1]
            if self.limits.owns_memory:
                return self.group.sizes.expected(max(unsaved, 0), draft.checkpoints[-WHOLE_CHECKPOINTS:])
            return draft.size + self.group.sizes.expected(max(unsaved, 0), draft.checkpoints[: self.limits.capacity])
        moved = min(self.limits.capacity * self.group.sizes.checkpoint, draft.size) if self.mounted else 0
        return draft.size + moved

    def worth_saving(self, held: Entry, *, as_a_whole: bool = False) -> SlotFile | None:
        """Give the file for a slot, if the prefill that it would spare outweighs the save.

        The engine's prompt cache is not counted on: what has gone there can no longer be saved, and may be dropped.
        `as_a_whole` weighs the whole conversation, so that a long one is brought up to date however little is new.
        """
        if self.store.paused or not self.limits.capacity or (draft := self.draft(held)) is None:
            return None
        older, covered = self.catalogue.backing(self.group.id, draft.entry)
        if draft.entry.length - covered <= SHORTEST_GAIN:
            return None
        if as_a_whole and older and draft.stem.startswith(older.stem):
            older, covered = None, 0
        restoring = self.restore_seconds(draft) - (self.restore_seconds(older) if older else 0.0)
        prefilling = self.prefill_speed.seconds(covered, draft.entry.length)
        spared = (prefilling - restoring) * self.outlook.p_return(held.last_message_hash)
        if self.limits.owns_memory:  # the prefill would hold up the running requests, just as the save does
            spared *= (1 + self.state.busy_slots) * (TAIL_PREFILLS if older else 1)
        left, scarcity = self.store.allowance(self.backend, self.outlook.now)
        return draft if self.writes(draft) <= left and spared > self.save_seconds(draft) * scarcity else None


def longest(held: Entry) -> int:
    """Bound the tokens that a slot really holds."""
    return held.length + (SHORTEST_GAIN if held.output else UNSEEN_REPLY)
