"""What the store adds to a mirror's candidates.

A candidate may resume from a file, save the slots that it overwrites, or wait for a probe that
would bring it a file. Each of those takes seconds, and spares a prefill now or later.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.entry import Entry
from milepost.core.protocols import WITH_STORE, PricingContext
from milepost.core.request import Candidate, FileWork, Lease, Loss, RoutingRequest
from milepost.core.slot_files import SlotFile
from milepost.store import older_builds
from milepost.store.catalogue import Backing, Catalogue
from milepost.store.recognition import best_gain
from milepost.store.thinning import is_about_to_drop
from milepost.store.view import MAX_CASUAL_BYTES, NEGLIGIBLE_TOKENS, StoreView

BRIEF_SECONDS = 0.25  # an answer that takes no longer is waited for, and for about as long
PROBE_START_SECONDS = 1.0  # in which a probe finds a slot, unless a running request's is unknown


class BestFile(NamedTuple):
    """The file that spares the most of a prompt, if any does."""

    file: SlotFile | None
    reuse: int  # tokens


def priced_candidates(view: StoreView, request: RoutingRequest) -> list[Candidate]:
    """List the mirror's candidates with their saves, and beside each one that restores a file."""
    candidates = view.mirror.match(replace(request, engine={**request.engine, WITH_STORE: True}))
    context = view.capabilities.context
    if context and request.exact and request.prompt.tokens >= context:
        return candidates  # the engine will refuse it
    if view.scrubs:
        candidates = _with_certain_slot(candidates)
    if ending := _turn_about_to_end(view, request):
        for candidate in candidates:
            if candidate.after is None:
                candidate.after = ending.ticket
    return list(_Pricer(view, request).price(candidates))


def _with_certain_slot(candidates: list[Candidate]) -> list[Candidate]:
    """Leave out the candidates that let the engine choose a free slot.

    No stray request may get between a scrub and its restore, or be saved under another's name. But
    a request that can name no slot keeps its free one, or it would wait for any running request
    that shares a few tokens with it.
    """
    if all(candidate.hint is None for candidate in candidates):
        return candidates
    return [
        candidate
        for candidate in candidates
        if candidate.hint is not None or candidate.after is not None
    ]


def _turn_about_to_end(view: StoreView, request: RoutingRequest) -> Lease | None:
    """Return a running turn whose end is worth a short wait, if there is one.

    Under llama.cpp's default slots, the start of a request empties every idle slot. So a turn that
    ends while this request is on its way is gone before it can be saved. The end of a long answer
    cannot be foreseen, and nothing waits for one.
    """
    now = view.pricing.now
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


def probe_candidate(
    catalogue: Catalogue,
    prospects: Iterable[tuple[str, int]],
    backend: BackendState,
    request: RoutingRequest,
    pricing: PricingContext,
    without_probe: Sequence[Candidate],
) -> Candidate | None:
    """Return a candidate that waits for a probe, if the file that it may bring is worth the wait.

    A request stops waiting once the probe has been held up for as long as the file would spare.
    """
    gain, probe_tokens = best_gain(catalogue, prospects, request.prompt)
    likely_reuses = (candidate.reuse * (1 - candidate.doubt.risk) for candidate in without_probe)
    is_worth_waiting = gain > max(likely_reuses, default=0) + NEGLIGIBLE_TOKENS
    speed = pricing.prefill_speed(backend)
    held_up = _seconds_beside_unnamed(backend, request, pricing.now)
    is_overdue = held_up > PROBE_START_SECONDS + speed.seconds(0, gain)
    if is_overdue or not is_worth_waiting:
        return None
    probe_seconds = speed.seconds(0, probe_tokens)
    return Candidate(gain + probe_tokens, files=FileWork(seconds=probe_seconds), waits_for="probe")


def _seconds_beside_unnamed(backend: BackendState, request: RoutingRequest, now: float) -> float:
    """Return how long a request has waited while another runs that named no slot.

    Such a request may hold up a probe until it ends.
    """
    started = min((lease.started for lease in backend.unnamed_leases()), default=now)
    return now - max(started, request.arrived)


def best_file(view: StoreView, request: RoutingRequest) -> BestFile:
    """Find the file that spares the most of a prompt, and the smaller one on a tie."""
    best: SlotFile | None = None
    best_reuse = 0
    for file in _restorable_files(view, request):
        reuse = file.reuse(request.prompt, view.mirror.output_reused)
        wins_tie = best is not None and reuse == best_reuse and file.size < best.size
        is_better = reuse > best_reuse or wins_tie
        if not is_better or not view.mirror.may_resume(request, file.entry):
            continue
        if older_builds.may_restore(view.capabilities, file, request.prompt):
            best = file
            best_reuse = reuse
    return BestFile(best, best_reuse)


def _restorable_files(view: StoreView, request: RoutingRequest) -> list[SlotFile]:
    """List the files that might serve a request, with those that are still being written."""
    if view.capabilities.resumes is None:  # it restores nothing until it has been measured
        return []
    catalogue = view.catalogue
    being_replaced = catalogue.being_replaced
    nearby = catalogue.matching(view.group.id, request.prompt)
    files = [file for file in nearby if file.name not in being_replaced]
    files += [file for file in catalogue.being_written if file.group == view.group.id]
    if request.media and view.capabilities.unknown_projector:
        # Another process may have had another projector, and so other states for the same image.
        return [file for file in files if file.writer == view.capabilities.instance]
    return files


class _Pricer:
    """Prices one request's candidates on one backend, and works out what they share only once."""

    def __init__(self, view: StoreView, request: RoutingRequest) -> None:
        self._view = view
        self._request = request
        self._best = best_file(view, request)
        self._backing = cache(self._find_backing)
        self._draft = cache(self._draft_worth_saving)

    def price(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """Yield each candidate with its saves, and again with a restore where that could help."""
        file, file_reuse = self._best
        for candidate in candidates:
            risk_seconds = self._risk_seconds(candidate)
            yield self._with_saves(replace(candidate, files=FileWork(seconds=risk_seconds)))

            spares_more = file_reuse > candidate.reuse + NEGLIGIBLE_TOKENS
            may_gain = spares_more or candidate.doubt.risk != 0
            can_restore = candidate.slot is not None and candidate.clearing.scrub is None
            if file and may_gain and can_restore:
                yield self._with_saves(self._with_restore(candidate, file, file_reuse))

    def _risk_seconds(self, candidate: Candidate) -> float:
        """Price the chance that the prompt cache has lost what a file could bring back.

        That cache's size is a guess, so a file that is nearly as good is worth its restore. But
        only a load can prove the cache, so where restores are slow it gets a try in time.
        """
        view = self._view
        file, file_reuse = self._best
        risk = candidate.doubt.risk
        if file and file.size > MAX_CASUAL_BYTES:
            risk *= view.pricing.p_evicted(view.state.name)
        return risk * view.prefill_speed.seconds(0, min(candidate.reuse, file_reuse))

    def _with_restore(self, candidate: Candidate, file: SlotFile, reuse: int) -> Candidate:
        """Return a copy of a candidate that first restores a file into its slot."""
        # These slots are emptied by the plan, so the engine does not copy them to its prompt cache.
        destroyed = (candidate.slot, *candidate.clearing.erases)
        losses = tuple(
            Loss(held, self._overwritten_tokens(held), cached=slot not in destroyed)
            for slot, held in candidate.leaving
        )
        restoring = replace(candidate, reuse=reuse, source=file.entry, losses=losses)
        restoring.doubt = candidate.doubt._replace(risk=0.0, any_slot=False)
        seconds = self._view.restore_seconds(file, reuse)
        if file.name not in self._view.catalogue.files:  # it is still being written
            restoring.waits_for = "slot"
            seconds += self._view.save_seconds(file)
        restoring.files = FileWork(restore=file, seconds=seconds)
        return restoring

    def _overwritten_tokens(self, held: Entry) -> int:
        """Count the tokens that a restore destroys in a slot.

        Where the slot holds the request's own conversation, the request brings back what it shares.
        """
        if self._request.continues(held):
            return held.length - held.common(self._request.prompt)
        return held.length

    def _with_saves(self, candidate: Candidate) -> Candidate:
        """Fill in a candidate's saves, and lower its losses by what files would bring back."""
        view = self._view
        drafts: dict[Entry, SlotFile] = {}
        for _, held in candidate.leaving:
            if draft := self._draft(held):
                drafts[held] = draft
        for loss in candidate.losses:
            draft = drafts.get(loss.entry)
            if loss.cached and draft and view.can_do_without_save(loss.entry, draft):
                del drafts[loss.entry]

        saves = tuple((slot, drafts[held]) for slot, held in candidate.leaving if held in drafts)
        seconds = candidate.files.seconds + sum(view.save_seconds(file) for _, file in saves)
        candidate.files = FileWork(candidate.files.restore, saves, seconds)
        candidate.losses = tuple(
            self._softened(loss, drafts.get(loss.entry)) for loss in candidate.losses
        )
        candidate.system_prefill = 0
        if saves or view.scrubs:  # the slot may not be taken before Milepost has seen to it
            candidate.doubt = candidate.doubt._replace(any_slot=False)
        return candidate

    def _find_backing(self, held: Entry) -> Backing:
        return self._view.catalogue.backing(self._view.group.id, held)

    def _draft_worth_saving(self, held: Entry) -> SlotFile | None:
        """Return the file to save a slot as before the request, or None if it needs no save."""
        if self._goes_on_from(held) and not self._is_due_between_turns(held):
            return None
        return self._view.worth_saving(held)

    def _goes_on_from(self, held: Entry) -> bool:
        """Tell whether the request is the next turn of what a slot holds, and so destroys none."""
        if held.last_message_hash == self._view.pricing.parent:
            return True
        return held.common(self._request.prompt) >= held.prompt.history_end

    def _is_due_between_turns(self, held: Entry) -> bool:
        """Tell whether a conversation that keeps its slot needs a save, for a checkpoint's sake."""
        view = self._view
        capabilities = view.capabilities
        if view.limits.owns_memory and capabilities.resumes == "checkpoints":
            # The tiers keep only the checkpoints that a save has caught. No running request is
            # held up for that, and this one only once the save will be quick.
            if view.state.busy_slots or view.store.is_reserving:
                return False
            saved_tokens = self._backing(held).tokens
            return is_about_to_drop(held, saved_tokens, capabilities.max_checkpoints)
        if capabilities.resumes == "end":
            # Where a file holds one checkpoint, a chain is a row of files, which can only be saved
            # between turns.
            spacing = view.limits.retention(capabilities.context).every
            return held.length - self._backing(held).tokens >= spacing // 2
        return False

    def _softened(self, loss: Loss, draft: SlotFile | None) -> Loss:
        """Return a loss that is no more than the cost of getting its entry back."""
        tokens = int(self._recovery_tokens(loss.entry, draft))
        return replace(loss, tokens=min(tokens, loss.tokens))

    def _recovery_tokens(self, held: Entry, draft: SlotFile | None) -> float:
        """Return the time that it takes to get an entry back, in tokens of prefill."""
        view = self._view
        if draft:
            backing = Backing(draft, held.length)
        else:
            backing = self._backing(held)
        restoring = 0.0
        if backing.file:
            tokens_per_second = view.prefill_speed.rate_at(held.length)
            restoring = view.restore_seconds(backing.file) * tokens_per_second
        unsaved = held.length - backing.tokens
        tokens = min(unsaved + restoring, held.length)
        if unsaved > NEGLIGIBLE_TOKENS:
            return tokens
        # A pin raises `p_return` above 1, to weigh against losing a conversation. One that has a
        # file is not lost, so that weight is taken out again.
        return tokens / max(view.pricing.p_return(held.last_message_hash), 1.0)
