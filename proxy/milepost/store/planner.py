"""Turn the candidate that won into the steps that carry it out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from milepost.core.plan import Erase, Inspect, Plan, Restore, Scrub, Step
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import SlotFile
from milepost.store.budget import IN_PIECES, FolderPlan, evictions, room_for_copies
from milepost.store.cuts import plan_cuts
from milepost.store.pricing import best_file
from milepost.store.thinning import thinned_files
from milepost.store.tree import FileTree
from milepost.store.view import RESTORED_CHECKPOINTS, StoreView

MIN_PRIMED_TOKENS = 2048  # priming costs about 520


class _Admitted(NamedTuple):
    """The outcome of fitting drafts within the limits."""

    drafts: list[SlotFile]  # those that are to be saved
    dropped: list[SlotFile]  # the files that make way for them


def plan_request(view: StoreView, request: RoutingRequest, candidate: Candidate) -> Plan:
    """Plan what comes before a request: first the saves, then what overwrites the slots."""
    restore = candidate.files.restore
    steps: list[Step] = []

    pause = view.state.pause(view.pricing.now)
    if _must_inspect(view, request, candidate, pause):
        steps.append(Inspect(pause))

    files = Plan()
    if candidate.files.saves or restore:
        spare_slot = _spare_slot(candidate)
        files = plan_files(view, candidate.files.saves, spare_slot, restore=restore, sparing=1)
    steps += files.steps

    if view.capabilities.erases:
        steps += [Erase(slot) for slot in candidate.clearing.erases]
    if candidate.clearing.scrub is not None:
        steps.append(Scrub(candidate.clearing.scrub))
    if restore and candidate.slot is not None:
        if view.scrubs:
            steps.append(Scrub(candidate.slot))
        steps.append(_restore_step(view, request, candidate.slot, restore, candidate.reuse))

    has_long_primer = request.primer - candidate.reuse > MIN_PRIMED_TOKENS
    return Plan(
        steps=tuple(steps),
        drops=files.drops,
        reserved=files.reserved,
        group=view.group.id,
        primes=has_long_primer and view.capabilities.resumes == "checkpoints",
        cuts=plan_cuts(view, request, candidate),
    )


def _must_inspect(
    view: StoreView, request: RoutingRequest, candidate: Candidate, pause: float
) -> bool:
    """Tell whether to check that the engine still has the cache that a candidate counts on.

    It may have slept in a pause that is longer than any before. That is worth knowing only if a
    file could take the cache's place.
    """
    counts_on_cache = candidate.files.restore is None and candidate.reuse != 0
    may_have_slept = pause > view.backend.longest_pause
    return counts_on_cache and may_have_slept and best_file(view, request).file is not None


def _spare_slot(candidate: Candidate) -> int | None:
    """Return the slot that a candidate overwrites, since it can serve to blank files first."""
    starts_afresh = not candidate.reuse and candidate.hint is not None
    if candidate.files.restore is not None or starts_afresh:
        return candidate.slot
    return None


def _restore_step(
    view: StoreView, request: RoutingRequest, slot: int, file: SlotFile, reuse: int
) -> Restore:
    """Plan to restore a file, and describe it as the slot will hold it.

    The tiers bring only the part that the request needs, and keep the rest of the chain.
    """
    if file.hash != IN_PIECES:
        return Restore(slot, file)
    if not request.exact and file.entry.is_continued_by(request.prompt):
        reuse = file.tokens  # an estimate can make the next turn seem shorter than its file
    until = view.cut_for(file, reuse)
    if until is None:
        entry = replace(file.entry, checkpoints=file.entry.checkpoints[-RESTORED_CHECKPOINTS:])
    else:
        length = reuse  # the file ends at the checkpoint from which the request resumes
        if file.trimmable:
            length = until
        entry = replace(file.entry, prompt=file.entry.prompt.cut(length), output=0, checkpoints=())
        if not file.entry.exact:  # the engine's own position may lie a little further on
            until += request.tolerance
    return Restore(slot, replace(file, entry=entry), until)


def plan_files(
    view: StoreView,
    drafts: Sequence[tuple[int, SlotFile]],
    spare_slot: int | None,
    *,
    restore: SlotFile | None = None,
    sparing: int = 0,
) -> Plan:
    """Plan to save each slot as its draft, and to get rid of dropped files.

    Where the folder is mounted, dropped files are unlinked. Elsewhere they are blanked by way of
    `spare_slot`, but for the `sparing` largest, which later saves will overwrite.
    `restore` is the file that the same plan goes on to restore.
    """
    can_blank = spare_slot is not None and view.capabilities.erases and not view.mounted
    being_restored = view.catalogue.being_restored
    if restore:
        being_restored = being_restored | {restore.name}
    replaced = {
        draft: [file for file in _replaced_by(view, draft) if file.name not in being_restored]
        for _, draft in drafts
    }
    admitted, dropped = _admit(view, replaced, restore, headroom=can_blank)

    folder = FolderPlan(view.catalogue, view.limits.budget, dropped, being_restored)
    steps: list[Step] = []
    if view.mounted:
        steps += folder.unlink(sparing=view.store.other_folders)
    for slot, draft in drafts:
        if draft not in admitted:
            continue
        older = [file for file in replaced[draft] if file not in dropped]
        save = folder.save(slot, draft, view.group, older)
        if save is None:
            continue
        if draft.hash == IN_PIECES:
            save = replace(save, inherits=_inherited_names(view, draft, older, dropped))
        steps.append(save)
    if spare_slot is not None and can_blank:
        all_drafts_fit = len(steps) >= len(admitted)
        if not all_drafts_fit:  # the room is needed
            sparing = 0
        steps += folder.blank(spare_slot, _groups_in_same_folder(view), sparing)

    drops = tuple(file.name for file in dropped)
    return Plan(tuple(steps), drops, folder.reserved, view.group.id)


def _inherited_names(
    view: StoreView, draft: SlotFile, older: Sequence[SlotFile], dropped: Sequence[SlotFile]
) -> tuple[str, ...]:
    """Name the files whose pieces a draft may take over: `older`, and others that begin alike.

    That goes by the prompts' keys. Equal token ids are not enough: tenants and adapters must match.
    """
    prompt = draft.entry.prompt
    nearby = view.catalogue.matching(view.group.id, prompt)
    related = [file for file in nearby if file.entry.common(prompt)]
    names = [file.name for file in (*older, *related) if file not in dropped]
    return tuple(dict.fromkeys(names))


def _replaced_by(view: StoreView, draft: SlotFile) -> list[SlotFile]:
    """List the earlier files of a conversation that its new one makes needless."""
    chain = view.catalogue.chain(view.group.id, draft.entry.prompt)
    if view.capabilities.resumes != "end":
        return chain
    # Each file is one checkpoint here, so the retention policy chooses among them.
    tree = FileTree(view.catalogue.files.values())
    context = view.capabilities.context
    return thinned_files(chain, draft, tree, view.limits, context, view.pricing.now)


def _admit(
    view: StoreView,
    replaced: dict[SlotFile, list[SlotFile]],
    restore: SlotFile | None,
    headroom: bool,
) -> _Admitted:
    """Choose the drafts to save and the files to drop, under the write limit and the budget.

    `replaced` has every draft, with the files that it would replace.
    """
    catalogue = view.catalogue
    if not replaced and _is_within_budget(view):
        return _Admitted([], [])
    to_be_built: list[str] = []
    if restore and restore.hash == IN_PIECES:
        to_be_built.append(restore.name)
    drafts = _within_write_limit(view, list(replaced))
    while True:
        evicted = evictions(
            catalogue,
            view.limits,
            drafts,
            replaced={draft: replaced[draft] for draft in drafts},
            now=view.pricing.now,
            headroom=headroom,
            copies=view.temporary_copies,
            sparing=to_be_built,
        )
        if evicted.isdisjoint(drafts):
            return _Admitted(drafts, [file for file in catalogue.files.values() if file in evicted])
        # Choose again without the last draft to go, so that nothing gives way to one that is not
        # saved after all.
        left_out = [draft for draft in drafts if draft in evicted]
        drafts.remove(max(left_out, key=lambda draft: draft.entry.used))


def _is_within_budget(view: StoreView) -> bool:
    """Tell whether the files fit the budget as they are, with room for their temporary copies."""
    budget = view.limits.budget
    kept_free = room_for_copies(view.catalogue.files.values(), budget, view.temporary_copies)
    return view.catalogue.size + kept_free <= budget


def _within_write_limit(view: StoreView, drafts: Sequence[SlotFile]) -> list[SlotFile]:
    """List the first drafts, as far as the write limit allows them all."""
    bytes_left = view.store.allowance(view.backend, view.pricing.now).bytes_left
    allowed = []
    for draft in drafts:
        bytes_left -= view.writes(draft)
        if bytes_left >= 0:
            allowed.append(draft)
    return allowed


def _groups_in_same_folder(view: StoreView) -> set[str]:
    """Return the groups whose files lie beside this one's: those that have a backend in common."""
    members = set(view.group.members)
    groups = view.catalogue.groups.values()
    return {group.id for group in groups if not members.isdisjoint(group.members)}
