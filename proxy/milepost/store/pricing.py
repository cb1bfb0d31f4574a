"""What the store adds to a mirror's candidates: a file to resume from, and saves that soften a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from milepost.core.entry import Entry
from milepost.core.protocols import WITH_STORE
from milepost.core.request import Candidate, Lease, Loss, RoutingRequest
from milepost.core.slot_files import SlotFile
from milepost.store import older_builds
from milepost.store.thinning import is_about_to_drop
from milepost.store.view import SHORTEST_GAIN, StoreView

BRIEF_SECONDS = 0.25  # an answer that takes no longer is waited for, and for about as long


def priced_candidates(view: StoreView, request: RoutingRequest) -> list[Candidate]:
    candidates = view.mirror.match(replace(request, engine={**request.engine, WITH_STORE: True}))
    if (context := view.capabilities.context) and request.prompt.tokens >= context:
        return candidates  # the engine will refuse it
    # No stray request may get between a scrub and its restore, or be saved under another's name. But one that can name
    # no slot keeps its free one, or it would wait for any running request that shares a few tokens with it.
    if view.scrubs and any(candidate.hint is not None for candidate in candidates):
        candidates = [
            candidate for candidate in candidates if candidate.hint is not None or candidate.after is not None
        ]
    if ending := _turn_about_to_end(view, request):
        for candidate in candidates:
            if candidate.after is None:
                candidate.after = ending.ticket
    return [*_Pricer(view, request).price(candidates)]


def _turn_about_to_end(view: StoreView, request: RoutingRequest) -> Lease | None:
    """Return a running turn whose end is worth a short wait, if there is one.

    Under llama.cpp's default slots, the start of a request empties every idle slot. So a turn that
    ends while this request is on its way is gone before it can be saved. The end of a long answer
    cannot be foreseen, and nothing waits for one.
    """
    now = view.outlook.now
    output_seconds = view.state.output_seconds
    answers_are_brief = 0 < output_seconds < BRIEF_SECONDS
    has_just_arrived = now - request.arrived < BRIEF_SECONDS
    if not (answers_are_brief and has_just_arrived and view.mirror.capacity.empties_idle):
        return None
    for lease in view.state.running.values():
        if lease.request is None:
            continue
        is_due = abs(lease.prefill_end + output_seconds - now) < BRIEF_SECONDS
        is_conversation = lease.request.continues(lease.candidate.source)  # a one-off needs no save
        if is_due and is_conversation:
            return lease
    return None


def best_file(view: StoreView, request: RoutingRequest) -> tuple[SlotFile | None, int]:
    """Find the file that spares the most of a prompt, the smaller on a tie, and how many tokens that is."""
    catalogue, group = view.catalogue, view.group.id
    if view.capabilities.resumes is None:
        return None, 0
    going = catalogue.being_replaced
    files = [file for file in catalogue.matching(group, request.prompt) if file.name not in going]
    files += [file for file in catalogue.being_written if file.group == group]
    if request.media and view.capabilities.unknown_projector:
        files = [file for file in files if file.writer == view.capabilities.instance]
    best, most = None, 0
    for file in files:
        reuse = file.reuse(request.prompt, view.mirror.output_reused)
        better = reuse > most or (best is not None and reuse == most and file.size < best.size)
        allowed = better and view.mirror.may_resume(request, file.entry)
        if allowed and older_builds.may_restore(view.capabilities, file, request.prompt):
            best, most = file, reuse
    return best, most


class _Pricer:
    """Prices one request's candidates on one backend, and works out what they share only once."""

    def __init__(self, view: StoreView, request: RoutingRequest) -> None:
        self._view, self._request = view, request
        self._file, self._reuse = best_file(view, request)
        self._backing = cache(lambda entry: view.catalogue.backing(view.group.id, entry))
        self._draft = cache(self._worth_saving)

    def price(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        for candidate in candidates:
            # The size of the engine's prompt cache is a guess, so a file that is nearly as good is worth its restore.
            risk = candidate.risk * self._view.prefill_speed.seconds(0, min(candidate.reuse, self._reuse))
            yield self._with_saves(replace(candidate, file_seconds=risk))
            gains = candidate.risk or self._reuse > candidate.reuse + SHORTEST_GAIN
            if self._file and gains and candidate.slot is not None and candidate.scrub is None:
                losses = tuple(
                    Loss(held, self._overwritten(held), cached=slot not in (candidate.slot, *candidate.erases))
                    for slot, held in candidate.leaving
                )
                restored = replace(candidate, reuse=self._reuse, source=self._file.entry, losses=losses, risk=0.0)
                restored.restore = self._file
                restored.file_seconds = self._view.restore_seconds(self._file, self._reuse)
                if self._file.name not in self._view.catalogue.files:  # it is still being written
                    restored.waits_for = "slot"
                    restored.file_seconds += self._view.save_seconds(self._file)
                yield self._with_saves(restored)

    def _overwritten(self, held: Entry) -> int:
        """Count what a restore destroys of a slot. The request brings back what its own session shares with it."""
        return held.length - (held.common(self._request.prompt) if self._request.continues(held) else 0)

    def _with_saves(self, candidate: Candidate) -> Candidate:
        """Fill in the saves of the slots that it overwrites, and lower its losses by what files would bring back."""
        drafts = {held: self._draft(held) for _, held in candidate.leaving}
        for loss in candidate.losses:
            if loss.cached and drafts.get(loss.entry) and self._view.can_do_without_save(loss.entry):
                drafts[loss.entry] = None
        candidate.saves = tuple((slot, file) for slot, held in candidate.leaving if (file := drafts[held]))
        candidate.file_seconds += sum(self._view.save_seconds(file) for _, file in candidate.saves)
        candidate.losses = tuple(
            replace(loss, tokens=min(int(self._to_recover(loss.entry, drafts.get(loss.entry))), loss.tokens))
            for loss in candidate.losses
        )
        candidate.system_prefill = 0
        return candidate

    def _worth_saving(self, held: Entry) -> SlotFile | None:
        view, prompt = self._view, self._request.prompt
        goes_on = held.last_message_hash == view.outlook.parent or held.common(prompt) >= (
            held.prompt.last_message_end or held.prompt.tokens
        )
        if not goes_on:
            return view.worth_saving(held)
        if view.limits.owns_memory and view.capabilities.resumes == "checkpoints":
            # The tiers keep only the checkpoints that a save has caught. No running request is held up for that.
            is_due = is_about_to_drop(held, self._backing(held)[1], view.capabilities.max_checkpoints)
            if is_due and not view.state.busy_slots:
                return view.worth_saving(held)
        if view.capabilities.resumes != "end":
            return None
        # Where a file holds one checkpoint, a chain is a row of files, which can only be saved between turns.
        due = held.length - self._backing(held)[1] >= view.limits.retention(view.capabilities.context).every // 2
        return view.worth_saving(held) if due else None

    def _to_recover(self, held: Entry, saved: SlotFile | None) -> float:
        """Give what getting an entry back would cost, in tokens' worth of time."""
        view = self._view
        file, covered = (saved, held.length) if saved else self._backing(held)
        restoring = view.restore_seconds(file) * view.prefill_speed.rate_at(held.length) if file else 0.0
        # A pin weighs against losing a conversation, and one that has a file is not lost.
        weight = (
            max(view.outlook.p_return(held.last_message_hash), 1.0) if covered >= held.length - SHORTEST_GAIN else 1.0
        )
        return min(held.length - covered + restoring, held.length) / weight
