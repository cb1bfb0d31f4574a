"""Delete conversations from a home that no Milepost is using. It blocks, and may raise OSError."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from milepost.cli.cache.homes import Home
from milepost.cli.locks import alone_in, try_lock
from milepost.cli.slot_claims import group_of
from milepost.clock import now
from milepost.private_files import remove_drafts, replace_private
from milepost.state import system_prompt_files
from milepost.state.history_files import forget_conversations
from milepost.state.overrides_file import withdraw_pins
from milepost.store import pins
from milepost.store.catalogue import Catalogue
from milepost.store.io.manifests import is_marker
from milepost.store.io.places import all_folders
from milepost.store.io.saved_folder import SavedFolder
from milepost.store.upkeep import catalogue_format

# By which a save that a crash left unlisted may be later than the catalogue. One that is later
# still is a replica's.
MAX_UNLISTED_SECONDS = 60.0

Chains = Collection[int] | None  # None stands for all


@contextmanager
def locked(home: Home) -> Iterator[bool]:
    """Keep every Milepost from a home for the block. Yield False if one is using it already."""
    with ExitStack() as stack:
        if home.model:  # a run that starts meanwhile then waits, and takes no other catalogue
            stack.enter_context(alone_in(home.path.parent))
        lock = stack.enter_context(home.catalogue_path.with_suffix(".lock").open("ab"))
        yield try_lock(lock)


def clear(home: Home, chains: Chains) -> int:
    """Delete conversations from a locked home, and return how many files are out of reach.

    Those stay in the catalogue as dropped, so that the next start has the engine overwrite them.
    The files go before the catalogue changes, so a command that is cut short can be repeated.
    """
    catalogue = home.catalogue()
    if chains is None:
        catalogue.drop(list(catalogue.files))
    for chain in chains or ():
        pins.forget(catalogue, chain)

    is_emptied = chains is None and bool(home.model)
    found = {name for folder in home.folders for name in folder.files()}
    for folder in home.folders:
        if is_emptied and folder.is_models:
            folder.delete(folder.files())
        else:
            folder.delete({*catalogue.tombstones, *_unlisted(folder, catalogue, home)})
    delete_texts(home, chains)
    forget_conversations(home.path, chains)
    withdraw_pins(home.path, home.port(), chains, now())

    knows_its_folders = bool(home.model or all_folders(home.path))
    for name in list(catalogue.tombstones):
        if knows_its_folders or name in found:
            del catalogue.tombstones[name]
    remove_drafts(home.catalogue_path)
    if is_emptied:
        home.catalogue_path.unlink(missing_ok=True)
    else:
        _write(home, catalogue)
    return sum(not tombstone.blank for tombstone in catalogue.tombstones.values())


def delete_texts(home: Home, chains: Chains) -> None:
    """Delete the text that `--repair system-prompt` has kept of some conversations."""
    patterns = [system_prompt_files.pattern_for(None)]
    if chains is not None:
        patterns = [system_prompt_files.pattern_for(chain) for chain in chains]
    for folder in home.text_folders():
        for pattern in patterns:
            system_prompt_files.delete(folder, pattern)


def delete_strays(folder: SavedFolder, groups_in_use: Collection[str]) -> None:
    """Delete every conversation in a folder, whichever catalogue has listed it or lost it.

    Markers hold no prompt, and a Milepost that this command cannot see may need one.
    """
    strays = [name for name in folder.files() if group_of(name) not in groups_in_use]
    folder.delete({name for name in strays if not is_marker(name)})


def _unlisted(folder: SavedFolder, catalogue: Catalogue, home: Home) -> list[str]:
    """List the saves of a catalogue's own groups that a crash has kept out of it.

    Nothing can restore them, and any may be another copy of a conversation that is to go.
    """
    if not catalogue.groups:
        return []
    latest = home.catalogue_path.stat().st_mtime + MAX_UNLISTED_SECONDS
    early = [name for name, saved_at in folder.files().items() if saved_at <= latest]
    own = [name for name in early if group_of(name) in catalogue.groups]
    return [name for name in own if name not in catalogue.files and not is_marker(name)]


def _write(home: Home, catalogue: Catalogue) -> None:
    """Replace the catalogue's file, unless it is one that this release cannot read."""
    stored = home.stored()
    if stored is None:
        return
    key_names = catalogue_format.load_key_names(home.catalogue_path.read_bytes())
    changed = replace(stored, contents=catalogue.contents())
    replace_private(home.catalogue_path, catalogue_format.dump(changed, key_names))
