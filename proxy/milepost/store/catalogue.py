"""Every file that the store has written, and the bytes that they take up.

A file's life, with where its name is listed and what it counts for in the budget:

    state           listed in            counts for   next
    reserved        a plan's Save        its bound    being written; nothing, if the save is skipped
    being written   a plan's Save        its bound    thinning; ready; dropped, if the save fails
    thinning        a plan's Save        its bound    ready; dropped, if that fails or is unreported
    ready           `files`              its size     being restored; dropped, if evicted
    being restored  a plan's Restore     its size     ready; dropped, but kept until the plan ends
    being replaced  a Save's `replaces`  its size     unlinked or dropped; ready, if that save fails
    dropped         `tombstones`         its size     unlinked; blanked; reserved, to be overwritten

Its *bound* is the most that it could take up. Only a ready file is offered for a restore, so no
engine ever reads one that is being changed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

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

PREFIXES = 2  # the longest ones of a prompt that are looked at, since the first may equal it
NEIGHBOURS = 4  # on each side; the file that shares most may lack a checkpoint that another has


class Backing(NamedTuple):
    """The file that has the most of what a slot holds, if any has some."""

    file: SlotFile | None
    tokens: int  # that the file has of it


@dataclass(slots=True)
class Catalogue:
    """The groups, files and tombstones, each by its name, and the plans that are changing them."""

    groups: dict[str, CompatGroup] = field(default_factory=dict)
    files: dict[str, SlotFile] = field(default_factory=dict)
    tombstones: dict[str, Tombstone] = field(default_factory=dict)
    plans: dict[int, Plan] = field(default_factory=dict)  # in progress, by ticket
    spent: dict[str, Spent] = field(default_factory=dict)  # against the daily limit, by disk
    # The records of `store.key_names`. Replicas do not share them.
    key_names: dict[str, str] = field(default_factory=dict)
    recorded: frozenset[str] = frozenset()  # the files that a start after a crash may find listed
    revision: int = 0  # rises with every change that should outlive the process
    # The files of each group, by their prompts. An index is made when it is first needed.
    _indexes: dict[str, PrefixIndex[SlotFile]] = field(default_factory=dict, compare=False)

    # Sizes and names

    @property
    def size(self) -> int:
        """Return the most bytes that the folders hold, now or during the plans in progress."""
        size = self.marker_bytes
        size += sum(file.size for file in self.files.values())
        size += sum(tombstone.size for tombstone in self.tombstones.values())
        for plan in self.plans.values():
            size += plan.reserved + sum(tombstone.size for tombstone in _tombstones_of(plan))
        return size

    @property
    def marker_bytes(self) -> int:
        """Return the bytes of all the groups' markers."""
        return sum(group.marker_bytes for group in self.groups.values())

    @property
    def names(self) -> set[str]:
        """Return the name of every file, in whatever state, but for the groups' markers."""
        names = {*self.files, *self.tombstones, *self.being_replaced}
        names.update(file.name for file in self.being_written)
        for plan in self.plans.values():
            names.update(tombstone.name for tombstone in _tombstones_of(plan))
        return names

    @property
    def being_written(self) -> list[SlotFile]:
        """List the drafts of the saves in progress."""
        return [save.file for plan in self.plans.values() for save in plan.saves]

    @property
    def being_replaced(self) -> set[str]:
        """Name the files that go once the saves in progress have succeeded."""
        saves = (save for plan in self.plans.values() for save in plan.saves)
        return {name for save in saves for name in save.replaces}

    @property
    def being_restored(self) -> set[str]:
        """Name the files that the plans in progress restore."""
        restores = (plan.restore for plan in self.plans.values())
        return {restore.file.name for restore in restores if restore}

    # Finding files

    def matching(self, group: str, prompt: Prompt) -> list[SlotFile]:
        """List the few files among which is the one that serves a prompt best."""
        index = self._index(group)
        prefixes = islice(index.along(prompt.keys), PREFIXES)
        return [*prefixes, *index.near(prompt.keys, NEIGHBOURS)]

    def backing(self, group: str, entry: Entry) -> Backing:
        """Find the file that has the most of what a slot holds."""
        best = Backing(None, 0)
        for file in self.matching(group, entry.prompt):
            tokens = file.covers(entry)
            if tokens > best.tokens:
                best = Backing(file, tokens)
        return best

    def unsaved(self, group: str, entry: Entry) -> int:
        """Count the tokens of an entry that no file would bring back."""
        return entry.length - self.backing(group, entry).tokens

    def chain(self, group: str, prompt: Prompt) -> list[SlotFile]:
        """List the files whose conversations a prompt goes on from, the shortest first."""
        return sorted(self._index(group).along(prompt.keys), key=lambda file: file.position)

    def _index(self, group: str) -> PrefixIndex[SlotFile]:
        if group not in self._indexes:
            own = (file for file in self.files.values() if file.group == group)
            self._indexes[group] = PrefixIndex(attrgetter("stem"), own)
        return self._indexes[group]

    def key_name(self, model: str, props: Mapping[str, Any]) -> str:
        """Return the name by which a model's prompts are keyed, and remember it."""
        chosen, records = key_name(self.key_names, model, props)
        if records != self.key_names:
            self.revision += 1
        self.key_names = records
        return chosen

    # Changing files

    def put(self, file: SlotFile) -> None:
        """List a file as ready, in place of any of the same name."""
        self.files[file.name] = file
        self._indexes.clear()
        self.revision += 1

    def touch(self, file: SlotFile, last_message_hash: int, now: float) -> None:
        """Note that a file's conversation has gone on. That is not worth a new `revision`."""
        entry = replace(file.entry, last_message_hash=last_message_hash, used=now)
        self.files[file.name] = replace(file, entry=entry)
        self._indexes.clear()

    def drop(self, names: Iterable[str]) -> None:
        """Turn files into tombstones. A name that is not a ready file's is ignored."""
        for name in names:
            if file := self.files.pop(name, None):
                self.tombstones[name] = Tombstone(name, file.group, file.size)
                self._indexes.clear()
                self.revision += 1

    def note_synced(self, names: Iterable[str]) -> None:
        """Note that these files must have reached their disk by now."""
        for name in names:
            if file := self.files.get(name):
                self.put(replace(file, synced=True))

    def hand_over(self, old: str, new: CompatGroup) -> None:
        """Move a group's files to another group, or to itself once it has been measured.

        They keep their names. Those that are still being written go too: left behind, they would
        be in a group that no engine can ever join.
        """
        for file in list(self.files.values()):
            if file.group == old:
                self.put(_in_group(file, new))
        for ticket, plan in self.plans.items():
            if plan.group == old:
                self.plans[ticket] = _saving_to(plan, new)
        for tombstone in list(self.tombstones.values()):
            if tombstone.group == old and tombstone.name != marker_name(old):
                self.tombstones[tombstone.name] = replace(tombstone, group=new.id)

    def contents(self) -> CatalogueContents:
        """Return the groups, files and tombstones, as a value that can be stored."""
        return CatalogueContents(
            tuple(self.groups.values()), tuple(self.files.values()), tuple(self.tombstones.values())
        )

    def take_in(self, contents: CatalogueContents) -> None:
        """Add another catalogue's contents. What is already known under the same name stands."""
        known = self.names
        self.groups = {group.id: group for group in contents.groups} | self.groups
        for file in contents.files:
            if file.name not in known:
                self.files[file.name] = file
        for tombstone in contents.tombstones:
            if tombstone.name not in known:
                self.tombstones[tombstone.name] = tombstone
        self._indexes.clear()
        self.revision += 1

    def relieve(self, pressure: Pressure, now: float, group: str | None = None) -> int:
        """Drop the conversations of one group or of all, and return how many.

        A warning spares the latest conversation, and those that are pinned.
        """
        tree = FileTree(file for file in self.files.values() if group in (None, file.group))
        leaves = sorted(tree.leaves, key=lambda leaf: leaf.entry.used)
        spared: set[SlotFile] = set()
        if pressure == "warning":
            pinned = [file for file in tree.files if file.pinned_until > now]
            for last in (*leaves[-1:], *pinned):
                spared.update(tree.chain(last))
        self.drop(file.name for file in tree.files if file not in spared)
        return sum(leaf not in spared for leaf in leaves)

    # The life of a plan

    def reserve(self, ticket: int, plan: Plan) -> None:
        """Reserve the names and the bytes that a plan needs."""
        if not plan.touches_files:
            return
        self.drop(plan.drops)
        self.drop(save.file.name for save in plan.saves)
        for tombstone in _tombstones_of(plan):
            self.tombstones.pop(tombstone.name, None)
        self.plans[ticket] = plan
        self.revision += 1

    def settle(self, ticket: int, progress: Progress) -> None:
        """End a plan's reservation, and record what it did to each file."""
        plan = self.plans.pop(ticket, None)
        if plan is None:
            return
        self.revision += 1
        for tombstone in _tombstones_of(plan):
            self.tombstones[tombstone.name] = tombstone
        for step in plan.steps:
            if isinstance(step, Discard) and step.tombstone.name in progress.discarded:
                self._settle_discard(step)
            elif isinstance(step, Save) and step.file.name in progress.begun:
                self._settle_save(step, progress)
                self._forget(name for name in step.replaces if name in progress.discarded)

    def _settle_discard(self, discard: Discard) -> None:
        name = discard.tombstone.name
        was_unlinked = discard.slot is None
        if was_unlinked:
            self.tombstones.pop(name, None)
        else:
            self.tombstones[name] = replace(discard.tombstone, size=BLANK_BYTES)

    def _settle_save(self, save: Save, progress: Progress) -> None:
        """List a saved file in place of those that it replaces, or drop it if the save failed."""
        draft = save.file
        group = self.groups.get(draft.group)
        written = progress.written.get(draft.name)
        if written is None or group is None:
            self.tombstones[draft.name] = _left_by_failure(save)
            return

        entry = draft.entry
        if written.tokens != draft.tokens:
            entry = _fit_to_length(entry, written.tokens)
        size = written.size
        engine_checkpoints = draft.checkpoints
        if thinned := progress.thinned.get(draft.name):
            entry = with_checkpoints(entry, thinned.after)
            size = thinned.size
            engine_checkpoints = list(thinned.before)
        sizes = group.sizes.learn(written.tokens, engine_checkpoints, written.size, draft.size)
        self.groups[group.id] = replace(group, sizes=sizes)

        self.tombstones.pop(draft.name, None)
        for older in self.chain(group.id, draft.entry.prompt):
            if older.name in save.replaces or older.stem == draft.stem:
                self.drop([older.name])
        digest = progress.hashes.get(draft.name, "")
        synced = draft.synced or bool(digest)
        self.put(
            replace(
                draft, entry=entry, size=size, tokens=written.tokens, hash=digest, synced=synced
            )
        )

    def _forget(self, unlinked: Iterable[str]) -> None:
        """Remove files that are no longer on disk, and so leave no tombstone."""
        for name in unlinked:
            self.drop([name])
            self.tombstones.pop(name, None)


def _left_by_failure(save: Save) -> Tombstone:
    """Describe what a failed save may have left: any part of the new file, or the old one."""
    size = save.file.size
    if save.over:
        size = max(size, save.over.size)
    return Tombstone(save.file.name, save.file.group, size)


def _in_group(file: SlotFile, group: CompatGroup) -> SlotFile:
    """Describe a file as one of a measured group.

    It may have been saved before anyone knew where that group's files resume.
    """
    entry = file.entry
    if group.resumes != "checkpoints":
        entry = replace(entry, checkpoints=(), checkpoints_made=0)
    return replace(file, group=group.id, entry=entry, trimmable=group.resumes == "anywhere")


def _saving_to(plan: Plan, group: CompatGroup) -> Plan:
    """Return a plan whose saves belong to another group."""
    steps = list(plan.steps)
    for index, step in enumerate(steps):
        if isinstance(step, Save):
            steps[index] = replace(step, file=_in_group(step.file, group))
    return replace(plan, steps=tuple(steps), group=group.id)


def _fit_to_length(entry: Entry, tokens: int) -> Entry:
    """Fit an entry to the length that its file turned out to have, as after a cancelled request."""
    if not entry.checkpoints and not entry.output and tokens > entry.length:
        return entry  # Strata's file resumes before its output, however long that was
    return replace(
        entry,
        prompt=entry.prompt.cut(tokens),
        output=max(tokens - entry.prompt.tokens, 0),
        checkpoints=entry.checkpoints_to(tokens),
    )


def _tombstones_of(plan: Plan) -> list[Tombstone]:
    """List the dropped files that a plan discards or overwrites. It holds them while it runs."""
    discarded = [step.tombstone for step in plan.steps if isinstance(step, Discard)]
    overwritten = [save.over for save in plan.saves if save.over]
    return discarded + overwritten
