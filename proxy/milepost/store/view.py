"""One backend at one moment, as the store's decisions see it, and what its files would cost."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from milepost.core.backend_state import BackendState
from milepost.core.entry import Entry
from milepost.core.file_sizes import UNMEASURED
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.protocols import PricingContext, SlotMirror
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile
from milepost.store import older_builds
from milepost.store.backend import StoreBackend
from milepost.store.budget import IN_PIECES, fits_with_copies
from milepost.store.catalogue import Catalogue
from milepost.store.limits import StoreLimits

if TYPE_CHECKING:
    from milepost.store.store import CheckpointStore

NEGLIGIBLE_TOKENS = 32  # counts of tokens are no finer than this
MAX_UNCOUNTED_OUTPUT = 4096  # tokens that are allowed for where a cancelled request gave no count
USUAL_TOKEN_BYTES = 64 * 1024  # as in a 27B hybrid; assumed until a file has shown the model's own

# Restoring from the tiers.
KEY_BLOCK = 64  # tokens; a prompt may share up to this many more with a file than their keys show
MAX_CUT_SHARE = 0.9  # of a file's tokens, from which cutting it costs more than it spares
RESTORED_CHECKPOINTS = 2  # the last ones, with which a whole conversation is restored
TAIL_PREFILLS = 2  # turns that a file lacks are prefilled again at every return, until saved

# Leaving a conversation to the engine's prompt cache; see `can_do_without_save`.
MAX_CASUAL_BYTES = 256 * 1024**2  # a request waits for a larger save only if it may be needed
MAX_SIDE_SHARE = 0.75  # of the longest conversation, for all the others that are active beside it
ACTIVE_SECONDS = 600.0  # for which a conversation counts as active after its last turn
MAX_SECONDS_AT_RISK = 150.0  # of prefill, in a conversation that only the prompt cache holds


@dataclass(frozen=True, slots=True)
class StoreView:
    """All that the store's decisions read about one backend. They change none of it."""

    store: "CheckpointStore"
    backend: StoreBackend
    group: CompatGroup
    mirror: SlotMirror
    state: BackendState
    pricing: PricingContext

    @property
    def prefill_speed(self) -> PrefillSpeed:
        """Return the backend's speed, or the usual one if it has not been measured."""
        return self.pricing.prefill_speed(self.state)

    @property
    def limits(self) -> StoreLimits:
        """Return the user's limits on the store."""
        return self.store.limits

    @property
    def catalogue(self) -> Catalogue:
        """Return the catalogue, which has the files of every group."""
        return self.store.catalogue

    @property
    def capabilities(self) -> Capabilities:
        """Return what the backend's engine can do with slot files."""
        return self.backend.capabilities

    @property
    def mounted(self) -> bool:
        """Tell whether Milepost can reach the folder that this backend saves in."""
        return self.limits.mounted and not self.capabilities.other_folder

    @property
    def splits(self) -> bool:
        """Tell whether the backend's files are kept as pieces, so each token is written once."""
        return self.store.splits(self.state.name)

    @property
    def temporary_copies(self) -> int:
        """Return how many whole copies of a split file the budget must leave room for.

        Each replica needs one, unless the copies are in RAM.
        """
        if self.limits.owns_memory:
            return 0
        return self.store.replicas

    @property
    def scrubs(self) -> bool:
        """Tell whether a restore needs a scrub first."""
        if self.capabilities.adapters:  # a restored slot keeps the adapters of its last task
            return True
        return older_builds.scrubs_before_restore(self.capabilities)

    # Saving

    def draft(self, held: Entry) -> SlotFile | None:
        """Describe the file that saving an idle slot would give, or None if no turn can use it."""
        entry = self._entry_in_file(held)
        if entry is None:
            return None
        checkpoint_count = max(entry.checkpoints_made, len(entry.checkpoints))
        checkpoint_count = min(checkpoint_count, self.capabilities.max_checkpoints)
        size = self.group.sizes.at_most(_max_length(held), checkpoint_count)
        draft = SlotFile(
            name="",
            group=self.group.id,
            entry=entry,
            size=size,
            tokens=held.length,
            trimmable=self.capabilities.resumes == "anywhere",
            writer=self.capabilities.instance,
            synced=False,
            saved_at=self.pricing.now,
        )
        if self.splits and self._has_room_to_split(size):
            return replace(draft, hash=IN_PIECES)
        return draft

    def _entry_in_file(self, held: Entry) -> Entry | None:
        """Return what a slot's file could resume from, or None if no later turn could use it."""
        resumes = self.capabilities.resumes
        if resumes == "end" and not self.capabilities.erases:
            # Strata's file also holds its deepest checkpoint, and the next turn resumes there.
            end = held.prompt.last_message_end
            if not any(checkpoint.position == end for checkpoint in held.checkpoints):
                return None
            return Entry(held.prompt.cut(end), held.used, held.last_message_hash)
        if resumes == "end" and held.output and not self.mirror.output_reused:
            return None  # it ends in output, which will come back changed
        if resumes in ("anywhere", "end"):
            return replace(held, checkpoints=(), checkpoints_made=0)
        return held

    def _has_room_to_split(self, size: int) -> bool:
        if self.limits.owns_memory:
            return True
        return fits_with_copies(size, self.limits.budget, self.temporary_copies)

    def save_seconds(self, draft: SlotFile) -> float:
        """Price a save by the checkpoints that the slot has now, before any is thinned out.

        A save holds up every running request too, so their time counts as well.
        """
        checkpoints = draft.checkpoints[: self.capabilities.max_checkpoints]
        size = self.group.sizes.expected(draft.tokens, checkpoints)
        return self.backend.save_seconds(size) * (1 + self.state.busy_slots)

    def writes(self, draft: SlotFile) -> int:
        """Return the most bytes that a save writes to disk, with its pieces or its thinning."""
        sizes = self.group.sizes
        if draft.hash == IN_PIECES:
            saved_tokens = self.catalogue.backing(self.group.id, draft.entry).tokens
            new_tokens = max(draft.tokens - saved_tokens, 0)
            if self.limits.owns_memory:  # the engine's own file is in RAM
                return sizes.expected(new_tokens, draft.checkpoints[-RESTORED_CHECKPOINTS:])
            pieces = sizes.expected(new_tokens, draft.checkpoints[: self.limits.capacity])
            return draft.size + pieces
        if self.mounted:
            moved_by_thinning = min(self.limits.capacity * sizes.checkpoint, draft.size)
            return draft.size + moved_by_thinning
        return draft.size

    def worth_saving(self, held: Entry, *, as_a_whole: bool = False) -> SlotFile | None:
        """Return a slot's draft, if the prefill that it would spare outweighs the save.

        The engine's prompt cache is not counted on: what has gone there can no longer be saved,
        and may be dropped. `as_a_whole` weighs the whole conversation, so that a long one is
        brought up to date however little is new.
        """
        if self.store.paused or not self.limits.capacity:
            return None
        draft = self.draft(held)
        if draft is None:
            return None
        older, saved_tokens = self.catalogue.backing(self.group.id, draft.entry)
        if draft.entry.length - saved_tokens <= NEGLIGIBLE_TOKENS:
            return None
        if as_a_whole and older and draft.stem.startswith(older.stem):
            older = None
            saved_tokens = 0

        spared = self._seconds_spared(held, draft, older, saved_tokens)
        allowance = self.store.allowance(self.backend, self.pricing.now)
        if self.writes(draft) > allowance.bytes_left:
            return None
        if spared > self.save_seconds(draft) * allowance.scarcity:
            return draft
        return None

    def _seconds_spared(
        self, held: Entry, draft: SlotFile, older: SlotFile | None, saved_tokens: int
    ) -> float:
        """Return the seconds that a draft is expected to spare, over an `older` file or none."""
        restoring = self.restore_seconds(draft)
        if older:
            restoring -= self.restore_seconds(older)
        prefilling = self.prefill_speed.seconds(saved_tokens, draft.entry.length)
        spared = (prefilling - restoring) * self.pricing.p_return(held.last_message_hash)
        if not self.limits.owns_memory:
            return spared
        # The prefill would hold up the running requests, just as the save does.
        weight = 1 + self.state.busy_slots
        if older:
            weight *= TAIL_PREFILLS
        return spared * weight

    def can_do_without_save(self, held: Entry, draft: SlotFile) -> bool:
        """Tell whether a conversation that goes to the engine's prompt cache needs no file too.

        The engine makes its own copy anyway. So a large save only makes the request later than on a
        direct connection, if that copy lasts. It does where turn after turn has found its own, or
        where only one agent's side requests and sub-agents could crowd it out.
        That cache is lost when the engine stops, so what would take minutes to prefill again is
        saved all the same.
        """
        saved_tokens = self.catalogue.backing(self.group.id, held).tokens
        seconds_at_risk = self.prefill_speed.seconds(saved_tokens, held.length)
        if seconds_at_risk > MAX_SECONDS_AT_RISK:
            return False
        if self.likely_bytes(held) <= MAX_CASUAL_BYTES:
            return False
        expected_loss = seconds_at_risk * self.pricing.p_evicted(self.state.name)
        if expected_loss < self.save_seconds(draft):
            return True
        active_since = self.pricing.now - ACTIVE_SECONDS
        lengths = [entry.length for entry in self.mirror.entries() if entry.used >= active_since]
        longest = max(lengths, default=0)
        return sum(lengths) - longest <= MAX_SIDE_SHARE * longest

    def likely_bytes(self, held: Entry) -> int:
        """Estimate the size of a slot's file, as a real model's if none has been measured yet."""
        if self.group.sizes == UNMEASURED:
            return USUAL_TOKEN_BYTES * held.length
        positions = [checkpoint.position for checkpoint in held.checkpoints]
        positions = positions[: self.capabilities.max_checkpoints]
        return self.group.sizes.expected(held.length, positions)

    # Restoring

    def cut_for(self, file: SlotFile, reuse: int) -> int | None:
        """Return where to cut a file for a request that resumes at `reuse`, or None for no cut."""
        if file.hash != IN_PIECES:
            return None
        if file.trimmable:
            if reuse < MAX_CUT_SHARE * file.tokens:
                return reuse + KEY_BLOCK
            return None
        until = reuse + 1  # a sliding window's checkpoint serves one token less than its position
        in_whole_file = file.checkpoints[-RESTORED_CHECKPOINTS:]
        if in_whole_file and until < in_whole_file[0]:
            return until
        return None

    def restore_seconds(self, file: SlotFile, reuse: int | None = None) -> float:
        """Price a restore: of all of a file, or for a request that resumes at `reuse`."""
        return self.backend.restore_seconds(self._restored_bytes(file, reuse))

    def _restored_bytes(self, file: SlotFile, reuse: int | None) -> int:
        if reuse is not None:
            until = self.cut_for(file, reuse)
            if until is not None:
                return self.group.sizes.expected(until, ())
        if file.name in self.catalogue.files:
            return file.size
        # It is a draft, whose size is only an upper bound.
        checkpoints = file.checkpoints
        if self.mounted:  # it will be thinned
            checkpoints = checkpoints[: self.limits.capacity]
        return self.group.sizes.expected(file.tokens, checkpoints)


def _max_length(held: Entry) -> int:
    """Return the most tokens that a slot may really hold."""
    if held.output:
        return held.length + NEGLIGIBLE_TOKENS
    return held.length + MAX_UNCOUNTED_OUTPUT
