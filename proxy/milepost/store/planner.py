"""Turn the candidate that won into the steps that carry it out."""

from collections.abc import Sequence
from dataclasses import replace

from milepost.core.plan import Erase, Inspect, Plan, Restore, Scrub, Step
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import SlotFile
from milepost.store.budget import IN_PIECES, FolderPlan, evictions, room_for_copies
from milepost.store.cuts import plan_cuts
from milepost.store.pricing import best_file
from milepost.store.thinning import thinned_files
from milepost.store.tree import FileTree
from milepost.store.view import WHOLE_CHECKPOINTS, StoreView

LEAST_PRIMED = 2048  # tokens; priming costs about 520


def plan_request(view: StoreView, request: RoutingRequest, candidate: Candidate) -> Plan:
    restore, pause = candidate.restore, view.state.pause(view.outlook.now)
    steps: list[Step] = []
    if restore is None and pause > view.backend.longest_pause and candidate.reuse and best_file(view, request)[0]:
        steps.append(Inspect(pause))
    # A slot that is about to be overwritten can serve to blank files meanwhile.
    overwritten = restore is not None or (not candidate.reuse and candidate.hint is not None)
    spare_slot = candidate.slot if overwritten else None
    files = Plan()
    if candidate.saves or restore:
        files = plan_files(view, candidate.saves, spare_slot, restore=restore, sparing=1)
    steps += files.steps
    if view.capabilities.erases:
        steps += map(Erase, candidate.erases)
    if candidate.scrub is not None:
        steps.append(Scrub(candidate.scrub))
    if restore and candidate.slot is not None:
        steps += [Scrub(candidate.slot)] if view.scrubs else []
        steps.append(_restore(view, candidate.slot, restore, candidate.reuse))
    primes = view.capabilities.resumes == "checkpoints" and request.primer - candidate.reuse > LEAST_PRIMED
    return Plan(tuple(steps), files.drops, files.reserved, view.group.id, primes, plan_cuts(view, request, candidate))


def _restore(view: StoreView, slot: int, file: SlotFile, reuse: int) -> Restore:
    """Plan to restore a file. The tiers bring only the part that the request needs, and keep the rest of the chain."""
    if file.hash != IN_PIECES:
        return Restore(slot, file)
    entry, until = file.entry, view.cut_for(file, reuse)
    if until is not None:
        entry = replace(entry, prompt=entry.prompt.cut(until if file.trimmable else reuse), output=0, checkpoints=())
    entry = replace(entry, checkpoints=entry.checkpoints[-WHOLE_CHECKPOINTS:])
    return Restore(slot, replace(file, entry=entry), until)


def plan_files(
    view: StoreView,
    drafts: Sequence[tuple[int, SlotFile]],
    spare_slot: int | None,
    *,
    restore: SlotFile | None = None,
    sparing: int = 0,
) -> Plan:
    """Plan to save slots, and to get rid of dropped files.

    Without the folder mounted they are blanked by way of `spare_slot`, but for the `sparing` largest.
    """
    blanks = spare_slot is not None and view.capabilities.erases and not view.mounted
    busy = {*view.catalogue.being_restored, restore.name if restore else ""}
    replaced = {draft: [file for file in _replaced_by(view, draft) if file.name not in busy] for _, draft in drafts}
    kept, dropped = _admit(view, replaced, restore, headroom=blanks)
    folder = FolderPlan(view.catalogue, view.limits.budget, dropped, restoring=restore.name if restore else "")
    steps: list[Step] = [*folder.unlink(sparing=view.store.other_folders)] if view.mounted else []
    for slot, draft in drafts:
        older = [file for file in replaced[draft] if file not in dropped]
        if draft in kept and (save := folder.save(slot, draft, view.group, older)):
            if draft.hash == IN_PIECES:
                related = _related(view, draft)
                names = [file.name for file in (*older, *related) if file not in dropped]
                save = replace(save, inherits=tuple(dict.fromkeys(names)))
            steps.append(save)
    if spare_slot is not None and blanks:
        steps += folder.blank(spare_slot, _same_folder(view), sparing if len(kept) < len(steps) + 1 else 0)
    return Plan(tuple(steps), tuple(file.name for file in dropped), folder.reserved, view.group.id)


def _related(view: StoreView, draft: SlotFile) -> list[SlotFile]:
    """List the files that begin as a draft does. Equal token ids are not enough: tenants and adapters must match."""
    prompt = draft.entry.prompt
    return [file for file in view.catalogue.matching(view.group.id, prompt) if file.entry.common(prompt)]


def _replaced_by(view: StoreView, draft: SlotFile) -> list[SlotFile]:
    """List the earlier files of a conversation that its new one makes needless."""
    catalogue = view.catalogue
    chain = catalogue.chain(view.group.id, draft.entry.prompt)
    if view.capabilities.resumes != "end":
        return chain
    tree = FileTree(catalogue.files.values())
    return thinned_files(chain, draft, tree, view.limits, view.capabilities.context, view.outlook.now)


def _admit(
    view: StoreView, replaced: dict[SlotFile, list[SlotFile]], restore: SlotFile | None, headroom: bool
) -> tuple[list[SlotFile], list[SlotFile]]:
    """Choose the drafts to save and the files to drop, under the write limit and the budget."""
    catalogue = view.catalogue
    budget, copies = view.limits.budget, view.temporary_copies
    if not replaced and catalogue.size + room_for_copies(catalogue.files.values(), budget, copies) <= budget:
        return [], []
    to_be_built = [restore.name] if restore and restore.hash == IN_PIECES else []
    left, _ = view.store.allowance(view.backend, view.outlook.now)
    kept = [draft for draft in replaced if (left := left - view.writes(draft)) >= 0]
    while True:
        older = {draft: replaced[draft] for draft in kept}
        gone = evictions(
            catalogue,
            view.limits,
            kept,
            replaced=older,
            now=view.outlook.now,
            headroom=headroom,
            copies=copies,
            sparing=to_be_built,
        )
        if gone.isdisjoint(kept):
            return kept, [file for file in catalogue.files.values() if file in gone]
        kept = [draft for draft in kept if draft not in gone]  # and nothing gives way to those


def _same_folder(view: StoreView) -> set[str]:
    """Give the groups whose files lie beside this one's, as far as is known."""
    return {other.id for other in view.catalogue.groups.values() if {*other.members} & {*view.group.members}}
