"""Work out what `milepost cache clear` is to delete, and delete it. It all blocks."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from milepost.cli.admin_client import AdminClient
from milepost.cli.cache import idle, live
from milepost.cli.cache.homes import Home, Saved, conversations_in, distinct_folders
from milepost.cli.cache.live import NotDone
from milepost.cli.running import find_running
from milepost.config.errors import ConfigError, quoted
from milepost.store import pins
from milepost.store.io.ram_folder import remove_abandoned

ID = re.compile(r"[0-9a-f]{4,16}")
OUT_OF_REACH = (
    "{count} files of {path} are in a folder that Milepost was not shown; give that as "
    "--checkpoint-dir, or start `milepost serve`, which has the engine overwrite them"
)


@dataclass(slots=True)
class Target:
    """What is to go from one home."""

    home: Home
    conversations: list[Saved]
    is_whole: bool = False  # so are any that have come since, and whatever its catalogue has lost

    @property
    def chains(self) -> set[int] | None:
        """Return the chains to delete, or None for all."""
        if self.is_whole:
            return None
        return {chain for saved in self.conversations for chain in saved.chains}


@dataclass(slots=True)
class Clearing:
    """One `milepost cache clear`. `admin_key` is that of a `milepost serve`."""

    homes: Sequence[Home]
    admin_key: str | None = field(repr=False)
    problems: list[str] = field(default_factory=list)  # each says what was left, and why
    _unasked: list[str] = field(default_factory=list)  # why running Mileposts could not be asked

    def everything(self) -> list[Target]:
        """Choose all that there is."""
        return [Target(home, conversations_in(home), is_whole=True) for home in self.homes]

    def of_model(self, name: str) -> list[Target]:
        """Choose a model's conversations, by its name or its path. Raises ConfigError."""
        targets = []
        for home in self.homes:
            if home.model and _is_named(name, home.model, home.path.name):
                targets.append(Target(home, conversations_in(home), is_whole=True))
            else:
                targets += self._choose(home, lambda saved: _is_named(name, saved.model))
        if not targets:
            raise self._not_found(f"no conversation of the model {quoted(name)} is saved")
        return targets

    def of_id(self, typed: str) -> list[Target]:
        """Choose the conversation whose id starts as typed. Raises ConfigError."""
        start = typed.strip().lower().removesuffix("*")  # a star marks a pinned one
        if not ID.fullmatch(start):
            fix = "give 4 to 16 of an id's hex digits, or --model NAME, or --all"
            raise ConfigError(f"{quoted(typed)} is not a conversation's id; {fix}")
        targets = []
        for home in self.homes:
            targets += self._choose(home, lambda saved: saved.id.startswith(start))
        ids = sorted({saved.id for target in targets for saved in target.conversations})
        if not ids:
            raise self._not_found(f"no conversation has the id {start}")
        if len(ids) > 1:
            raise ConfigError(f"{start} could be {' or '.join(ids)}; give more of the id")
        return targets

    def delete(self, targets: Sequence[Target], *, with_strays: bool) -> None:
        """Delete what was chosen. A home that fails is noted, and the others are still cleared."""
        groups_in_use: set[str] = set()
        for target in targets:
            try:
                if not self._delete_if_idle(target):
                    groups_in_use.update(target.home.catalogue().groups)
                    self._delete_live(target)
            except (NotDone, OSError) as error:
                self.problems.append(str(error))
        remove_abandoned(os.environ)
        for folder in distinct_folders(self.homes):
            try:
                if with_strays and not folder.is_models:
                    idle.delete_strays(folder, groups_in_use)
            except OSError as error:
                self.problems.append(str(error))

    def _choose(self, home: Home, is_wanted: Callable[[Saved], bool]) -> list[Target]:
        """Return a target for a home's wanted conversations, if it has any.

        A running Milepost may know some that it has yet to save.
        """
        by_id = {saved.id: saved for saved in conversations_in(home)}
        with idle.locked(home) as is_idle:
            pass
        if not is_idle:
            try:
                for saved in live.conversations(self._client(home)):
                    by_id.setdefault(saved.id, saved)
            except NotDone as error:
                self._unasked.append(str(error))
        if wanted := list(filter(is_wanted, by_id.values())):
            return [Target(home, wanted)]
        return []

    def _not_found(self, message: str) -> ConfigError:
        return ConfigError("; ".join([message, *self._unasked, "see `milepost cache list`"]))

    def _delete_if_idle(self, target: Target) -> bool:
        """Delete from a home, unless a Milepost is using it. Tell whether it was idle."""
        with idle.locked(target.home) as is_idle:
            if is_idle and (count := idle.clear(target.home, target.chains)):
                self.problems.append(OUT_OF_REACH.format(count=count, path=target.home.path))
        return is_idle

    def _delete_live(self, target: Target) -> None:
        home = target.home
        client = self._client(home)
        conversations = target.conversations
        if target.is_whole:
            conversations = [*conversations, *live.conversations(client)]
        catalogue = home.catalogue()
        names = set(catalogue.files)
        if target.chains is not None:
            for chain in target.chains:
                pins.forget(catalogue, chain)
            names -= catalogue.files.keys()
        live.clear(home, client, {saved.id for saved in conversations}, names)
        idle.delete_texts(home, target.chains)  # a text can outlive all else that it knows of one

    def _client(self, home: Home) -> AdminClient:
        return live.client_for(home, find_running(os.environ), self.admin_key)


def _is_named(typed: str, *names: str) -> bool:
    """Tell whether a model has a name, whether that is given with its folder and suffix or not."""
    return any(name and _short_name(name) == _short_name(typed) for name in names)


def _short_name(model: str) -> str:
    return Path(model.strip()).name.removesuffix(".gguf").casefold()
