"""From the candidate that won to the steps that carry it out."""

from collections.abc import Sequence

from milepost.cache.mirror import Ask
from milepost.store.budget import Folder, evictions
from milepost.store.files import SlotFile
from milepost.store.plan import Inspect, Plan, Restore, Scrub, Step
from milepost.store.pricing import Candidate, best_file
from milepost.store.thinning import thinned_files
from milepost.store.tree import Tree
from milepost.store.view import View

LEAST_PRIMED = 2048  # tokens; priming costs about 520


def plan_request(view: View, ask: Ask, candidate: Candidate) -> Plan:
    offer, restore = candidate.offer, candidate.restore
    steps: list[Step] = []
    if restore is None and view.pause > view.backend.longest_pause and offer.reuse and best_file(view, ask)[0]:
        steps.append(Inspect(view.pause))
    # A slot that is about to be overwritten can serve to blank files meanwhile.
    overwritten = restore is not None or (not offer.reuse and offer.hint is not None)
    spare_slot = offer.slot if overwritten else None
    files = Plan()
    if candidate.saves or restore:
        files = plan_files(view, candidate.saves, spare_slot, restore=restore, sparing=1)
    steps += files.steps
    if offer.scrub is not None:
        steps.append(Scrub(offer.scrub))
    if restore and offer.slot is not None:
        steps += [Scrub(offer.slot)] if view.scrubs else []
        steps.append(Restore(offer.slot, restore))
    primes = view.capabilities.resumes == "checkpoints" and ask.use_cache and ask.primer - offer.reuse > LEAST_PRIMED
    return Plan(tuple(steps), files.drops, files.reserved, view.group.id, primes)


def plan_files(
    view: View,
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
    folder = Folder(view.catalogue, view.rules.budget, dropped, restoring=restore.name if restore else "")
    steps: list[Step] = [*folder.unlink(sparing=view.store.other_folders)] if view.mounted else []
    for slot, draft in drafts:
        older = [file for file in replaced[draft] if file not in dropped]
        if draft in kept and (save := folder.save(slot, draft, view.group, older)):
            steps.append(save)
    if spare_slot is not None and blanks:
        steps += folder.blank(spare_slot, _same_folder(view), sparing if len(kept) < len(steps) + 1 else 0)
    return Plan(tuple(steps), tuple(file.name for file in dropped), folder.reserved, view.group.id)


def _replaced_by(view: View, draft: SlotFile) -> list[SlotFile]:
    """List the earlier files of a conversation that its new one makes needless."""
    catalogue = view.catalogue
    chain = catalogue.chain(view.group.id, draft.entry.prompt)
    if view.capabilities.resumes != "end":
        return chain
    tree = Tree(catalogue.files.values())
    return thinned_files(chain, draft, tree, view.rules, view.capabilities.context, view.now)


def _admit(
    view: View, replaced: dict[SlotFile, list[SlotFile]], headroom: bool
) -> tuple[list[SlotFile], list[SlotFile]]:
    """Choose the drafts to save and the files to drop, under the write limit and the budget."""
    catalogue = view.catalogue
    if not replaced and catalogue.size <= view.rules.budget:
        return [], []
    left, _ = view.store.allowance(view.backend, view.now)
    kept = [draft for draft in replaced if (left := left - view.writes(draft)) >= 0]
    while True:
        older = [file for draft in kept for file in replaced[draft]]
        gone = evictions(
            catalogue, view.rules, kept, replaced=older, chance=view.chance, now=view.now, headroom=headroom
        )
        if gone.isdisjoint(kept):
            return kept, [file for file in catalogue.files.values() if file in gone]
        kept = [draft for draft in kept if draft not in gone]  # and nothing gives way to those


def _same_folder(view: View) -> set[str]:
    """Give the groups whose files lie beside this one's, as far as is known."""
    return {other.id for other in view.catalogue.groups.values() if {*other.members} & {*view.group.members}}
