"""Turn the candidate that won, or a job between requests, into the steps that carry it out."""

from collections.abc import Sequence
from enum import Enum, auto

from milepost.core.entry import Entry
from milepost.core.plan import Inspect, Plan, Restore, Scrub, Step
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import SlotFile
from milepost.store.budget import FolderPlan, evictions
from milepost.store.pricing import best_file
from milepost.store.thinning import thinned_files
from milepost.store.tree import FileTree
from milepost.store.view import StoreView

LEAST_PRIMED = 2048  # tokens; priming costs about 520
IDLE_SHARE = 0.25  # of a session that is unsaved; saving at each such step writes five times its final size


class Job(Enum):
    """Why the store acts with no request to serve."""

    IDLE = auto()  # the engine has nothing to do, and might sleep or be restarted
    LEAVING = auto()  # Milepost stops, or the backend is drained
    PURGE = auto()  # files must really go, even at the price of a warm slot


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
    if candidate.scrub is not None:
        steps.append(Scrub(candidate.scrub))
    if restore and candidate.slot is not None:
        steps += [Scrub(candidate.slot)] if view.scrubs else []
        steps.append(Restore(candidate.slot, restore))
    primes = view.capabilities.resumes == "checkpoints" and request.primer - candidate.reuse > LEAST_PRIMED
    return Plan(tuple(steps), files.drops, files.reserved, view.group.id, primes)


def plan_job(view: StoreView, job: Job) -> Plan:
    idle = view.mirror.idle()
    drafts = []
    for slot, held in idle if job is not Job.PURGE else ():
        due = held and (job is Job.LEAVING or _unsaved(view, held) > IDLE_SHARE * held.length)
        if held and due and (draft := view.worth_saving(held)):
            drafts.append((slot, draft))
    spare_slot = None
    if idle and job is Job.PURGE:
        spare_slot, _ = min(idle, key=lambda each: (_unsaved(view, each[1]), each[1].length if each[1] else 0))
    return plan_files(view, drafts, spare_slot)


def _unsaved(view: StoreView, held: Entry | None) -> int:
    return held.length - view.catalogue.backing(view.group.id, held)[1] if held else 0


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
    kept, dropped = _admit(view, replaced, headroom=blanks)
    folder = FolderPlan(view.catalogue, view.limits.budget, dropped, restoring=restore.name if restore else "")
    steps: list[Step] = [*folder.unlink(sparing=view.store.other_folders)] if view.mounted else []
    for slot, draft in drafts:
        older = [file for file in replaced[draft] if file not in dropped]
        if draft in kept and (save := folder.save(slot, draft, view.group, older)):
            steps.append(save)
    if spare_slot is not None and blanks:
        steps += folder.blank(spare_slot, _same_folder(view), sparing if len(kept) < len(steps) + 1 else 0)
    return Plan(tuple(steps), tuple(file.name for file in dropped), folder.reserved, view.group.id)


def _replaced_by(view: StoreView, draft: SlotFile) -> list[SlotFile]:
    """List the earlier files of a conversation that its new one makes needless."""
    catalogue = view.catalogue
    chain = catalogue.chain(view.group.id, draft.entry.prompt)
    if view.capabilities.resumes != "end":
        return chain
    tree = FileTree(catalogue.files.values())
    return thinned_files(chain, draft, tree, view.limits, view.capabilities.context, view.outlook.now)


def _admit(
    view: StoreView, replaced: dict[SlotFile, list[SlotFile]], headroom: bool
) -> tuple[list[SlotFile], list[SlotFile]]:
    """Choose the drafts to save and the files to drop, under the write limit and the budget."""
    catalogue = view.catalogue
    if not replaced and catalogue.size <= view.limits.budget:
        return [], []
    left, _ = view.store.allowance(view.backend, view.outlook.now)
    kept = [draft for draft in replaced if (left := left - view.writes(draft)) >= 0]
    while True:
        older = [file for draft in kept for file in replaced[draft]]
        gone = evictions(catalogue, view.limits, kept, replaced=older, now=view.outlook.now, headroom=headroom)
        if gone.isdisjoint(kept):
            return kept, [file for file in catalogue.files.values() if file in gone]
        kept = [draft for draft in kept if draft not in gone]  # and nothing gives way to those


def _same_folder(view: StoreView) -> set[str]:
    """Give the groups whose files lie beside this one's, as far as is known."""
    return {other.id for other in view.catalogue.groups.values() if {*other.members} & {*view.group.members}}
