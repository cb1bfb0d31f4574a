"""Every file that the store has written, and the bytes that they take up.

A name is in one of three places:

    files   confirmed by an engine and ready to restore
    junk    dropped or failed; it keeps its bytes until it is overwritten or unlinked
    a plan  being written or discarded, and so restored by nobody
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

from milepost.cache.entries import Pressure
from milepost.cache.prompt import Prompt
from milepost.steering.saved import BLANK_BYTES, Junk, Saved
from milepost.steering.stems import Stems
from milepost.steering.steps import Discard, Plan, Progress, Save, Written
from milepost.steering.tree import Tree
from milepost.steering.vault import Vault


@dataclass(slots=True)
class Catalogue:
    vaults: dict[str, Vault] = field(default_factory=dict)
    files: dict[str, Saved] = field(default_factory=dict)
    junk: dict[str, Junk] = field(default_factory=dict)
    plans: dict[int, Plan] = field(default_factory=dict)  # in progress, by ticket
    revision: int = 0  # rises with every change
    _stems: dict[str, Stems] = field(default_factory=dict, compare=False)  # by vault; made on demand

    @property
    def size(self) -> int:
        """The most bytes that the folders hold, now or during the plans in progress."""
        held = sum(vault.marker_bytes for vault in self.vaults.values())
        held += sum(file.size for file in self.files.values()) + sum(junk.size for junk in self.junk.values())
        return held + sum(plan.reserved + sum(junk.size for junk in _taken(plan)) for plan in self.plans.values())

    @property
    def names(self) -> set[str]:
        writing = (save.file.name for plan in self.plans.values() for save in plan.saves)
        return {
            *self.files,
            *self.junk,
            *writing,
            *(junk.name for plan in self.plans.values() for junk in _taken(plan)),
        }

    @property
    def being_read(self) -> set[str]:
        return {restore.file.name for plan in self.plans.values() if (restore := plan.restore)}

    def best(self, vault: str, prompt: Prompt, replies_return: bool = False) -> tuple[Saved | None, int]:
        """The file that spares the most of a prompt, the smaller on a tie, and how many tokens that is."""
        best, most = None, 0
        stems = self._stems_of(vault)
        for file in (*islice(stems.along(prompt.keys), 2), *stems.near(prompt.keys)):  # the first may equal the prompt
            reuse = file.reuse(prompt, replies_return)
            if reuse > most or (best and reuse == most and file.size < best.size):
                best, most = file, reuse
        return best, most

    def chain(self, vault: str, prompt: Prompt) -> list[Saved]:
        """The files that lie along a prompt, from the root."""
        return sorted(self._stems_of(vault).along(prompt.keys), key=lambda file: file.position)

    def _stems_of(self, vault: str) -> Stems:
        if vault not in self._stems:
            self._stems[vault] = Stems(file for file in self.files.values() if file.vault == vault)
        return self._stems[vault]

    def put(self, file: Saved) -> None:
        self.files[file.name] = file
        self._stems.clear()
        self.revision += 1

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            if file := self.files.pop(name, None):
                self.junk[name] = Junk(name, file.vault, file.size)
                self._stems.clear()
                self.revision += 1

    def take_in(self, vaults: Iterable[Vault], files: Iterable[Saved], junk: Iterable[Junk]) -> None:
        """What is already known under the same name stands."""
        names = self.names
        self.vaults = {vault.id: vault for vault in vaults} | self.vaults
        self.files |= {file.name: file for file in files if file.name not in names}
        self.junk |= {each.name: each for each in junk if each.name not in names}
        self._stems.clear()
        self.revision += 1

    def relieve(self, pressure: Pressure, now: float, vault: str | None = None) -> int:
        """Returns how many conversations were dropped. A warning spares the latest, and those that are pinned."""
        tree = Tree(file for file in self.files.values() if vault in (None, file.vault))
        leaves = sorted(tree.leaves, key=lambda leaf: leaf.entry.used)
        pinned = [file for file in tree.files if file.pinned_until > now]
        spared = (
            {file for end in (*leaves[-1:], *pinned) for file in tree.chain(end)} if pressure == "warning" else set()
        )
        self.drop(file.name for file in tree.files if file not in spared)
        return sum(leaf not in spared for leaf in leaves)

    def lease(self, ticket: int, plan: Plan) -> None:
        if plan.touches_files:
            self.drop([*plan.drops, *(save.file.name for save in plan.saves)])
            for junk in _taken(plan):
                self.junk.pop(junk.name, None)
            self.plans[ticket] = plan
            self.revision += 1

    def settle(self, ticket: int, progress: Progress) -> None:
        plan = self.plans.pop(ticket, None)
        if plan is None:
            return
        self.revision += 1
        self.junk |= {junk.name: junk for junk in _taken(plan)}
        for step in plan.steps:
            if isinstance(step, Discard) and step.junk.name in progress.discarded:
                self.junk[step.junk.name] = replace(step.junk, size=BLANK_BYTES)
                if step.slot is None:
                    del self.junk[step.junk.name]
            elif isinstance(step, Save) and step.file.name in progress.begun:
                self._confirm(step, progress.written.get(step.file.name))

    def _confirm(self, save: Save, written: Written | None) -> None:
        file, vault = save.file, self.vaults.get(save.file.vault)
        if written is None or vault is None:
            self.junk[file.name] = Junk(file.name, file.vault, max(file.size, save.over.size if save.over else 0))
            return
        self.vaults[vault.id] = replace(vault, sizes=vault.sizes.learn(written.tokens, written.size))
        twins = [other for other in self.files.values() if (other.vault, other.stem) == (file.vault, file.stem)]
        if file.trimmable and not vault.sizes.is_whole(written.tokens, written.size):
            self.junk[file.name] = Junk(file.name, file.vault, written.size)
            return
        self.junk.pop(file.name, None)
        self.drop(twin.name for twin in twins)  # two backends read the same root at once
        pinned_until = max([file.pinned_until, *(twin.pinned_until for twin in twins)])
        self.put(replace(file, size=written.size, tokens=written.tokens, pinned_until=pinned_until))


def _taken(plan: Plan) -> list[Junk]:
    """The files that a plan overwrites or discards."""
    discarded = [step.junk for step in plan.steps if isinstance(step, Discard)]
    return discarded + [save.over for save in plan.saves if save.over]
