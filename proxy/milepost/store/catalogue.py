"""Every file that the store has written, and the bytes that they take up.

A file's life, with where its name is listed and what it counts for in the budget:

    state           listed in            counts for         next
    reserved        a plan's Save        its upper bound    being written; or nothing, if the save is skipped
    being written   a plan's Save        its upper bound    thinning; ready; dropped, if the save fails
    thinning        a plan's Save        its upper bound    ready; dropped, if the rewrite fails or is never reported
    ready           `files`              its size           being restored; dropped, if evicted or replaced
    being restored  a plan's Restore     its size           ready; dropped, but not overwritten until the plan ends
    being replaced  a Save's `replaces`  its size           unlinked or dropped; ready, if that save fails
    dropped         `tombstones`         its size           unlinked; blanked; or reserved, to be overwritten

Only a ready file is offered for a restore, so no engine ever reads one that is being changed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter
from typing import Any

from milepost.core.entry import Entry
from milepost.core.plan import Discard, Plan, Progress, Save
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.retention import Pressure
from milepost.core.slot_files import BLANK_BYTES, CompatGroup, SlotFile, Tombstone, marker_name
from milepost.store.changes import CatalogueContents
from milepost.store.key_names import key_name
from milepost.store.limits import Spent
from milepost.store.thinning import with_checkpoints
from milepost.store.tree import FileTree

NEIGHBOURS = 4  # on each side; the file that shares most may lack a checkpoint that another branch has


@dataclass(slots=True)
class Catalogue:
    groups: dict[str, CompatGroup] = field(default_factory=dict)
    files: dict[str, SlotFile] = field(default_factory=dict)
    tombstones: dict[str, Tombstone] = field(default_factory=dict)
    plans: dict[int, Plan] = field(default_factory=dict)  # in progress, by ticket
    spent: dict[str, Spent] = field(default_factory=dict)  # against the daily limit, by disk
    key_names: dict[str, str] = field(default_factory=dict)  # see `store.key_names`; replicas do not share them
    recorded: frozenset[str] = frozenset()  # the files that a start after a crash may find listed
    revision: int = 0  # rises with every change that should outlive the process
    _indexes: dict[str, PrefixIndex[SlotFile]] = field(default_factory=dict, compare=False)  # by group; made on demand

    @property
    def size(self) -> int:
        """Give the most bytes that the folders hold, now or during the plans in progress."""
        held = sum(group.marker_bytes for group in self.groups.values())
        held += sum(file.size for file in self.files.values()) + sum(each.size for each in self.tombstones.values())
        return held + sum(plan.reserved + sum(each.size for each in _taken(plan)) for plan in self.plans.values())

    @property
    def names(self) -> set[str]:
        taken = (tombstone.name for plan in self.plans.values() for tombstone in _taken(plan))
        return {
            *self.files,
            *self.tombstones,
            *(file.name for file in self.being_written),
            *taken,
            *self.being_replaced,
        }

    @property
    def being_written(self) -> list[SlotFile]:
        return [save.file for plan in self.plans.values() for save in plan.saves]

    @property
    def being_replaced(self) -> set[str]:
        return {name for plan in self.plans.values() for save in plan.saves for name in save.replaces}

    @property
    def being_restored(self) -> set[str]:
        return {restore.file.name for plan in self.plans.values() if (restore := plan.restore)}

    def matching(self, group: str, prompt: Prompt) -> list[SlotFile]:
        """List the few files among which is the one that serves a prompt best."""
        index = self._index(group)
        return [*islice(index.along(prompt.keys), 2), *index.near(prompt.keys, NEIGHBOURS)]  # the first may equal it

    def backing(self, group: str, entry: Entry) -> tuple[SlotFile | None, int]:
        """Find the file that has the most of what a slot holds, and how many tokens that is."""
        covered = ((file, file.covers(entry)) for file in self.matching(group, entry.prompt))
        file, tokens = max(covered, key=lambda each: each[1], default=(None, 0))
        return file if tokens else None, tokens

    def unsaved(self, group: str, entry: Entry) -> int:
        """Count the tokens of an entry that no file would bring back."""
        _, covered = self.backing(group, entry)
        return entry.length - covered

    def chain(self, group: str, prompt: Prompt) -> list[SlotFile]:
        """List the files that lie along a prompt, from the root."""
        return sorted(self._index(group).along(prompt.keys), key=lambda file: file.position)

    def key_name(self, model: str, props: Mapping[str, Any]) -> str:
        """Return the name by which a model's prompts are keyed, and remember it."""
        chosen, records = key_name(self.key_names, model, props)
        if records != self.key_names:
            self.revision += 1
        self.key_names = records
        return chosen

    def put(self, file: SlotFile) -> None:
        self.files[file.name] = file
        self._indexes.clear()
        self.revision += 1

    def touch(self, file: SlotFile, last_message_hash: int, now: float) -> None:
        """Note that a file's conversation has gone on. That is not worth writing the catalogue for."""
        self.files[file.name] = replace(file, entry=replace(file.entry, last_message_hash=last_message_hash, used=now))
        self._indexes.clear()

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            if file := self.files.pop(name, None):
                self.tombstones[name] = Tombstone(name, file.group, file.size)
                self._indexes.clear()
                self.revision += 1

    def note_synced(self, names: Iterable[str]) -> None:
        for name in names:
            if file := self.files.get(name):
                self.put(replace(file, synced=True))

    def hand_over(self, old: str, new: CompatGroup) -> None:
        """Give a group's files, under their present names, to another or to itself once that has been measured.

        Those that are still being written go too. Left behind, they would be in a group that no engine can ever join.
        """
        for file in [file for file in self.files.values() if file.group == old]:
            self.put(_moved(file, new))
        for ticket, plan in self.plans.items():
            if plan.group == old:
                self.plans[ticket] = _saving_to(plan, new)
        for tombstone in [tombstone for tombstone in self.tombstones.values() if tombstone.group == old]:
            if tombstone.name != marker_name(old):
                self.tombstones[tombstone.name] = replace(tombstone, group=new.id)

    def contents(self) -> CatalogueContents:
        return CatalogueContents(
            tuple(self.groups.values()), tuple(self.files.values()), tuple(self.tombstones.values())
        )

    def take_in(self, contents: CatalogueContents) -> None:
        """Add another catalogue's contents. What is already known under the same name stands."""
        names = self.names
        self.groups = {group.id: group for group in contents.groups} | self.groups
        self.files |= {file.name: file for file in contents.files if file.name not in names}
        self.tombstones |= {each.name: each for each in contents.tombstones if each.name not in names}
        self._indexes.clear()
        self.revision += 1

    def relieve(self, pressure: Pressure, now: float, group: str | None = None) -> int:
        """Drop conversations, and return how many. A warning spares the latest, and those that are pinned."""
        tree = FileTree(file for file in self.files.values() if group in (None, file.group))
        leaves = sorted(tree.leaves, key=lambda leaf: leaf.entry.used)
        pinned = [file for file in tree.files if file.pinned_until > now]
        ends = (*leaves[-1:], *pinned) if pressure == "warning" else ()
        spared = {file for end in ends for file in tree.chain(end)}
        self.drop(file.name for file in tree.files if file not in spared)
        return sum(leaf not in spared for leaf in leaves)

    def reserve(self, ticket: int, plan: Plan) -> None:
        """Reserve the names and the bytes that a plan needs."""
        if plan.touches_files:
            self.drop([*plan.drops, *(save.file.name for save in plan.saves)])
            for tombstone in _taken(plan):
                self.tombstones.pop(tombstone.name, None)
            self.plans[ticket] = plan
            self.revision += 1

    def settle(self, ticket: int, progress: Progress) -> None:
        """End a plan's reservation, and record what it did to each file."""
        plan = self.plans.pop(ticket, None)
        if plan is None:
            return
        self.revision += 1
        self.tombstones |= {each.name: each for each in _taken(plan)}
        for step in plan.steps:
            if isinstance(step, Discard) and (name := step.tombstone.name) in progress.discarded:
                self.tombstones[name] = replace(step.tombstone, size=BLANK_BYTES)
                if step.slot is None:
                    del self.tombstones[name]
            elif isinstance(step, Save) and (name := step.file.name) in progress.begun:
                self._confirm(step, progress)
                for unlinked in {*step.replaces} & {*progress.discarded}:
                    self.drop([unlinked])
                    self.tombstones.pop(unlinked, None)

    def _index(self, group: str) -> PrefixIndex[SlotFile]:
        if group not in self._indexes:
            own = (file for file in self.files.values() if file.group == group)
            self._indexes[group] = PrefixIndex(attrgetter("stem"), own)
        return self._indexes[group]

    def _confirm(self, save: Save, progress: Progress) -> None:
        file, group = save.file, self.groups.get(save.file.group)
        written, thinned = progress.written.get(file.name), progress.thinned.get(file.name)
        if written is None or group is None:
            size = max(file.size, save.over.size if save.over else 0)
            self.tombstones[file.name] = Tombstone(file.name, file.group, size)
            return
        listed = thinned.before if thinned else file.checkpoints
        self.groups[group.id] = replace(group, sizes=group.sizes.learn(written.tokens, listed, written.size, file.size))
        entry = _as_long_as(file.entry, written.tokens) if written.tokens != file.tokens else file.entry
        if thinned:
            entry = with_checkpoints(entry, thinned.after)
        along = self.chain(group.id, file.entry.prompt)
        replaced = [each for each in along if each.name in save.replaces or each.stem == file.stem]
        self.tombstones.pop(file.name, None)
        self.drop(each.name for each in replaced)
        size, digest = (thinned or written).size, progress.hashes.get(file.name, "")
        synced = file.synced or bool(digest)
        self.put(replace(file, entry=entry, size=size, tokens=written.tokens, hash=digest, synced=synced))


def _moved(file: SlotFile, group: CompatGroup) -> SlotFile:
    """Describe a file as one of a measured group. It may have been saved before anyone knew where files resume."""
    entry = file.entry
    if group.resumes != "checkpoints":
        entry = replace(entry, checkpoints=(), checkpoints_made=0)
    return replace(file, group=group.id, entry=entry, trimmable=group.resumes == "anywhere")


def _saving_to(plan: Plan, group: CompatGroup) -> Plan:
    steps = list(plan.steps)
    for index, step in enumerate(steps):
        if isinstance(step, Save):
            steps[index] = replace(step, file=_moved(step.file, group))
    return replace(plan, steps=tuple(steps), group=group.id)


def _as_long_as(entry: Entry, tokens: int) -> Entry:
    """Fit an entry to the length that its file turned out to have, as after a cancelled request."""
    if not entry.checkpoints and not entry.output and tokens > entry.length:
        return entry  # Strata's file resumes before its output, however long that was
    output = max(tokens - entry.prompt.tokens, 0)
    return replace(entry, prompt=entry.prompt.cut(tokens), output=output, checkpoints=entry.checkpoints_to(tokens))


def _taken(plan: Plan) -> list[Tombstone]:
    """List the dropped files that a plan overwrites or discards."""
    discarded = [step.tombstone for step in plan.steps if isinstance(step, Discard)]
    return discarded + [save.over for save in plan.saves if save.over]
