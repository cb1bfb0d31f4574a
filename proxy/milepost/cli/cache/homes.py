"""Find the homes of saved conversations, and read what each holds. It all blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from milepost.cli.model_folder import CATALOGUE, LOCK_FILE
from milepost.clock import now
from milepost.core.slot_files import SlotFile
from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.history_files import read_conversations
from milepost.state.system_prompt_files import FOLDER as TEXTS
from milepost.state.wire import StateFolder
from milepost.store.catalogue import Catalogue
from milepost.store.io.places import all_folders
from milepost.store.io.saved_folder import SavedFolder, is_own_folder
from milepost.store.tree import FileTree
from milepost.store.upkeep import catalogue_format

_MODEL_FOLDER = re.compile(r"(?P<label>.+)-[0-9a-f]{8}(-\d+)?")
_TEXT_FILE = re.compile(r"(?P<chain>[0-9a-f]{16})-.*\.json")


@dataclass(frozen=True, slots=True)
class Home:
    """A catalogue, which need not exist, and the folders that its files may lie in."""

    catalogue_path: Path
    folders: tuple[SavedFolder, ...]
    model: str = ""  # the label of a model's folder; empty in a state folder

    @property
    def path(self) -> Path:
        """Return the model's folder, or the state folder."""
        return self.catalogue_path.parent

    def stored(self) -> StateFolder | None:
        """Read the catalogue's file. Return None if it is missing, damaged or a later release's."""
        try:
            return catalogue_format.load(self.catalogue_path.read_bytes())
        except (FileNotFoundError, Corrupt, NewerFormat):
            return None

    def catalogue(self) -> Catalogue:
        """Return the catalogue as it is on disk now."""
        catalogue = Catalogue()
        if stored := self.stored():
            catalogue.take_in(stored.contents)
        return catalogue

    def port(self) -> int:
        """Return the port in the names of the files that lie beside the catalogue."""
        stored = self.stored()
        if stored is None:
            return 0
        return stored.port or 0

    def text_folders(self) -> list[Path]:
        """List the folders in which `--repair system-prompt` has kept text."""
        named = [self.path / TEXTS, *self.path.glob(f"{TEXTS}-[0-9]*")]
        return [path for path in named if is_own_folder(path)]


@dataclass(slots=True)
class Saved:
    """One conversation in one home."""

    id: str  # as the dashboard has it
    model: str
    client: str | None = None
    chains: set[int] = field(default_factory=set)  # several, if its system prompt has changed
    tokens: int = 0
    size: int = 0  # with all that it shares with others
    last_used: float = 0.0
    pinned: bool = False


def find_homes(models: Path, state: Path | None, slot_folders: Sequence[Path]) -> list[Home]:
    """List this user's homes. Any may have files in `slot_folders`, which the user has named."""
    homes = []
    for path in filter(is_own_folder, model_folders(models)):
        own = SavedFolder(path, is_models=True)
        homes += _homes_in(path, [own, *_folders_of(path, slot_folders)], _label(path))
    if state and is_own_folder(state.resolve()):
        homes += _homes_in(state, _folders_of(state, slot_folders), model="")
    return homes


def model_folders(models: Path) -> list[Path]:
    """List the folders that `milepost run` has made, whoever ran it."""
    named = [path for path in sorted(models.glob("*")) if _MODEL_FOLDER.fullmatch(path.name)]
    return [path for path in named if not is_own_folder(path) or (path / LOCK_FILE).exists()]


def distinct_folders(homes: Iterable[Home]) -> list[SavedFolder]:
    """List the folders of some homes, each once."""
    return list(dict.fromkeys(folder for home in homes for folder in home.folders))


def conversations_in(home: Home) -> list[Saved]:
    """List the conversations of which a home has files or text."""
    catalogue = home.catalogue()
    tree = FileTree(catalogue.files.values())
    known = read_conversations(home.path)
    by_id: dict[int, Saved] = {}

    def conversation_of(chain: int, model: str) -> Saved:
        record = known.get(chain)
        if record is None:
            return by_id.setdefault(chain, Saved(f"{chain:016x}", model, chains={chain}))
        new = Saved(f"{record.id:016x}", record.model or model, record.client, {*record.all_chains})
        return by_id.setdefault(record.id, new)

    files = defaultdict[str, set[SlotFile]](set)
    for leaf in tree.leaves:
        saved = conversation_of(leaf.entry.prompt.chain, _model_of(leaf, catalogue, home))
        saved.tokens = max(saved.tokens, leaf.tokens)
        saved.last_used = max(saved.last_used, leaf.entry.used)
        saved.pinned |= leaf.pinned_until > now()
        files[saved.id].update(tree.chain(leaf))
    for saved in by_id.values():
        saved.size = sum(file.size for file in files[saved.id])
    for chain, path in _texts(home):
        saved = conversation_of(chain, home.model)
        status = path.stat()
        saved.size += status.st_size
        saved.last_used = max(saved.last_used, status.st_mtime)
    return list(by_id.values())


def _homes_in(path: Path, folders: Sequence[SavedFolder], model: str) -> list[Home]:
    """Return a home for each catalogue in a folder. One that has none may still hold prompts."""
    catalogues = sorted(path.glob("catalogue*.msgpack")) or [path / CATALOGUE]
    return [Home(catalogue, tuple(folders), model) for catalogue in catalogues]


def _folders_of(home: Path, named: Sequence[Path]) -> list[SavedFolder]:
    """List the folders of the user's own that a home has on record, and those that were `named`."""
    paths = dict.fromkeys(path.resolve() for path in (*all_folders(home), *named))
    others = [path for path in paths if path != home.resolve() or not (path / LOCK_FILE).exists()]
    return [SavedFolder(path) for path in others if path.is_dir()]


def _label(model_folder: Path) -> str:
    return _MODEL_FOLDER.sub(r"\g<label>", model_folder.name)


def _model_of(file: SlotFile, catalogue: Catalogue, home: Home) -> str:
    """Name a file's model as well as a catalogue can: by a router's name for it, or its home."""
    group = catalogue.groups.get(file.group)
    if group is None or not group.members:
        return home.model
    backend = group.members[-1]
    _, _, routers_name = backend.partition("/")
    return routers_name or home.model or backend


def _texts(home: Home) -> list[tuple[int, Path]]:
    """List a home's files of text, each with its chain."""
    paths = [path for folder in home.text_folders() for path in folder.iterdir()]
    named = [(_TEXT_FILE.fullmatch(path.name), path) for path in paths]
    return [(int(name["chain"], 16), path) for name, path in named if name]
