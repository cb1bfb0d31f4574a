"""From the sketch that won to the steps that carry it out."""

from collections.abc import Sequence

from milepost.cache.mirror import Ask
from milepost.steering.checkpoints import thinned, worth_saving
from milepost.steering.guard import guard, rivals
from milepost.steering.pricing import Sketch, is_named
from milepost.steering.room import Folder, evictions
from milepost.steering.saved import Saved
from milepost.steering.scene import Scene
from milepost.steering.steps import Discard, Plan, Prime, Restore, Save, Scrub, Step
from milepost.steering.tree import Tree
from milepost.steering.vault import Vault


def plan_request(scene: Scene, ask: Ask, sketch: Sketch) -> Plan:
    offer, vault = sketch.offer, scene.vault
    slot = offer.slot if is_named(scene, ask, offer) else None
    if not scene.fits(ask):
        return Plan(slot=slot)  # the engine will refuse it
    if vault is None or not sketch.files:
        return Plan(tuple(guard(scene, ask, slot, ask.prompt.tokens)), slot=slot)

    eager = scene.primes(ask) and scene.may_save and not vault.trimmable and (scene.cover or scene.outlook.pinned)
    checkpoints = worth_saving(scene, vault, ask, offer.reuse) if eager else []
    scrubs = scene.stance.finding.primes and slot is not None and (sketch.restore is not None or not offer.reuse)
    drafts = [[file] for _, file in sketch.rescues] + [checkpoints]
    kept, dropped = _admit(scene, vault, drafts, sketch.restore, roomy=scrubs and not scene.rules.mounted)
    checkpoints = [draft for draft in checkpoints if draft in kept]

    folder = Folder(scene.catalogue, scene.rules.budget, dropped)
    if sketch.restore:
        folder.keep(sketch.restore.name)
    steps: list[Step] = [*folder.unlink()] if scene.rules.mounted else []
    steps += [save for at, file in sketch.rescues if file in kept and (save := folder.save(at, file, vault))]
    if slot is not None and ask.strays:  # before the restore: starting a task may empty every idle slot
        steps += rivals(scene, ask, slot, max(offer.reuse, ask.prompt.settled if scene.primes(ask) else 0))
    if slot is not None and scrubs:
        blanks = folder.blank(slot, _reachable(scene, vault), sparing=len(checkpoints))
        steps += [Scrub(slot), *blanks] if blanks or sketch.restore else []
    if slot is not None and sketch.restore:
        steps.append(Restore(slot, sketch.restore))
    folder.let_go()
    saves = [save for draft in checkpoints if (save := folder.save(slot, draft, vault))]
    steps += _reading(scene, ask, sketch, slot, saves)
    if len(saves) < len(checkpoints):  # a chain's last file does not give way to a save that found no room
        dropped = _spare_chain(scene, vault, ask, dropped, steps)
    return Plan(tuple(steps), tuple(file.name for file in dropped), folder.reserved, slot, vault.id)


def plan_rest(scene: Scene, vault: Vault, drafts: Sequence[tuple[int, Saved]], scrub: int | None) -> Plan:
    """Between requests: save idle slots, and get rid of junk, by way of the slot `scrub` if it cannot be unlinked."""
    kept, dropped = _admit(scene, vault, [[file] for _, file in drafts], None, roomy=False)
    folder = Folder(scene.catalogue, scene.rules.budget, dropped)
    steps: list[Step] = [*folder.unlink()] if scene.rules.mounted else []
    steps += [save for at, file in drafts if file in kept and (save := folder.save(at, file, vault))]
    if scrub is not None and (blanks := folder.blank(scrub, _reachable(scene, vault))):
        steps += [Scrub(scrub), *blanks]
    return Plan(tuple(steps), tuple(file.name for file in dropped), folder.reserved, vault=vault.id)


def _admit(
    scene: Scene, vault: Vault, chains: Sequence[Sequence[Saved]], resumed: Saved | None, roomy: bool
) -> tuple[list[Saved], list[Saved]]:
    """The drafts to save and the files to drop, under the policy, the hourly allowance and the budget."""
    catalogue, now = scene.catalogue, scene.outlook.now
    if not any(chains) and catalogue.size <= scene.rules.budget:
        return [], []
    tree = Tree(catalogue.files.values())
    allowance = scene.stance.allowance(scene.rules.writes, now)
    kept: list[Saved] = []
    leaving: list[Saved] = []
    for wanted in filter(None, chains):
        chain = catalogue.chain(vault.id, wanted[-1].entry.prompt)
        staying, going = thinned(tree, chain, wanted, resumed, scene.retention, now)
        if sum(draft.size for draft in staying) > allowance:
            staying, going = thinned(tree, chain, wanted[-1:], resumed, scene.retention, now)
        if (size := sum(draft.size for draft in staying)) <= allowance:
            kept, leaving, allowance = kept + staying, leaving + going, allowance - size
    gone = evictions(catalogue, scene.rules, kept, leaving, scene.outlook.chance, now, roomy)
    if gone & {*kept}:  # then nothing is superseded after all
        kept, leaving = [draft for draft in kept if draft not in gone], []
        gone = evictions(catalogue, scene.rules, kept, leaving, scene.outlook.chance, now, roomy)
    dropped = [file for file in catalogue.files.values() if file in gone or file in leaving]
    return [draft for draft in kept if draft not in gone], dropped


def _reading(scene: Scene, ask: Ask, sketch: Sketch, slot: int | None, saves: Sequence[Save]) -> list[Step]:
    prompt, offer = ask.prompt, sketch.offer
    stops: dict[int, Save | None] = {save.file.position: save for save in saves}
    # Only priming can put such a request in a chosen slot, or find out which one the engine chose.
    if scene.primes(ask) and (slot is None or ask.strays):
        stops |= {} if prompt.settled in stops or prompt.settled <= offer.reuse else {prompt.settled: None}
    steps: list[Step] = [] if sketch.restore else [*guard(scene, ask, slot, min(stops, default=prompt.tokens))]
    for position, save in stops.items():
        steps += [Prime(slot, position), *([save] if save else [])]
    return steps


def _reachable(scene: Scene, vault: Vault) -> set[str]:
    """The vaults in the same folder as this one, as far as is known."""
    return {other.id for other in scene.catalogue.vaults.values() if {*other.members} & {*vault.members}}


def _spare_chain(scene: Scene, vault: Vault, ask: Ask, dropped: Sequence[Saved], steps: Sequence[Step]) -> list[Saved]:
    overwritten = {step.over.name for step in steps if isinstance(step, Save) and step.over}
    overwritten |= {step.junk.name for step in steps if isinstance(step, Discard)}
    last = scene.catalogue.chain(vault.id, ask.prompt)[-1:]
    return [file for file in dropped if file not in last or file.name in overwritten]
