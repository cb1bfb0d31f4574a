"""Read from a llama-server's process which files it loaded, and which flags change its state.

Every flag counts unless it is known to be harmless. So a flag of a later build may cost a miss, but
never an answer. Stored fingerprints are made from what is read here. Every function blocks.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milepost.engines.launch import Flag
from milepost.engines.llamacpp import config_ini, flags
from milepost.engines.local_process import LocalProcess
from milepost.engines.slots.weights import FileVersion, ModelFiles, is_unchanged_since

PROGRAM = re.compile(r"llama(-server.*)?")
HEADER_BYTES = 32 * 1024**2  # the names of a model's tensors come after its vocabulary
LONG_ROPE = b"rope_factors_long"  # a model with this tensor rotates its keys by the context's size

_ANY_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<total>\d{5})\.gguf")


class Setting(NamedTuple):
    """Any flag, variable or line of config.ini that a process was given, known or not."""

    name: str  # its `flags.plain_name`
    values: tuple[str, ...]


class Installation(NamedTuple):
    """What a llama-server's process shows of it."""

    files: ModelFiles | None = None  # None if one of them cannot be found
    slot_folder: Path | None = None
    projector_seen: bool = False


def read_installation(process: LocalProcess, model_path: str, context: int | None) -> Installation:
    """Return a server's files and its folder for slots.

    `model_path` is the one that the server reports, which it may have downloaded.
    """
    settings = [*_from_config(process), *_from_environment(process), *_from_arguments(process)]
    slot_folder = None
    if folders := _values_of(settings, flags.SLOT_SAVE_PATH):
        slot_folder = process.folder / folders[-1]
    model = process.folder / model_path
    try:
        named, described = _describe(settings, process.folder)
        downloaded: list[Path] = []
        projectors: list[Path] = []
        if _values_of(settings, flags.MODEL):
            named = [model, *named]
        else:  # the server writes these itself, after it has started
            downloaded = [model]
            if not _values_of(settings, flags.PROJECTOR, flags.PROJECTOR_URL):
                projectors = sorted(model.parent.glob("*mmproj*.gguf"))
        versions = tuple(map(FileVersion.of, _with_shards([*downloaded, *named, *projectors])))
        if _depends_on_context(model):
            described.append(context)
        read_at_start = [*_with_shards(named), *_config_files(process)]
        loaded = all(is_unchanged_since(path, process.started) for path in read_at_start)
    except OSError:
        return Installation(slot_folder=slot_folder)
    projector_seen = bool(projectors or _values_of(settings, flags.PROJECTOR))
    return Installation(ModelFiles(versions, tuple(described), loaded), slot_folder, projector_seen)


def _describe(settings: Sequence[Setting], folder: Path) -> tuple[list[Path], list[object]]:
    """Return the files that the settings name, and the settings without those files' paths.

    Harmless settings are left out of both. Raises FileNotFoundError if a file has gone.
    """
    files: list[Path] = []
    described: list[object] = []
    for name, values in settings:
        if flags.is_harmless(name):
            continue
        described.append(name)
        for item in _comma_separated(values):
            path = item
            scale = ""
            if name.endswith("-scaled"):  # as in `--lora-scaled FILE:SCALE`
                path, _, scale = item.partition(":")
            if (folder / path).is_file():
                files.append(folder / path)
                described.append(("file", scale))
            elif path.endswith(".gguf"):
                raise FileNotFoundError(path)
            else:
                described.append(item)
    return files, described


def _comma_separated(values: Sequence[str]) -> Iterator[str]:
    """Yield the items of each value, which may be a list in the form of a row of CSV."""
    for value in values:
        for row in csv.reader([value.replace("\n", " ")]):
            yield from row


def _values_of(settings: Sequence[Setting], *wanted: Flag) -> list[str]:
    names = {flags.plain_name(name) for flag in wanted for name in flag.names}
    return [value for setting in settings if setting.name in names for value in setting.values]


def _from_arguments(process: LocalProcess) -> list[Setting]:
    """Return each flag with all the words up to the next, since any flag may be an unknown one."""
    settings: list[Setting] = []
    for word in process.arguments:
        if _ANY_FLAG.fullmatch(word):
            settings.append(Setting(flags.plain_name(word), ()))
        elif settings:
            last = settings[-1]
            settings[-1] = Setting(last.name, (*last.values, word))
    return settings


def _from_environment(process: LocalProcess) -> Iterator[Setting]:
    for name, value in sorted(process.environ.items()):
        if name.startswith(flags.VARIABLE_PREFIX):
            yield Setting(flags.plain_name(name), (value,))


def _from_config(process: LocalProcess) -> Iterator[Setting]:
    for path in _config_files(process):
        for name, value in config_ini.parse_entries(path.read_text(errors="replace")):
            yield Setting(flags.plain_name(name), (value,))


def _config_files(process: LocalProcess) -> list[Path]:
    found = []
    for possible in config_ini.possible_paths(process.environ):
        path = process.folder / possible
        with suppress(OSError):
            if path.is_file():
                found.append(path)
    return found


def _with_shards(paths: Sequence[Path]) -> list[Path]:
    """Return the paths, with all the parts of a split file in place of the one that is named."""
    found = []
    for path in paths:
        shard = _SHARD.fullmatch(path.name)
        if shard is None:
            found.append(path)
            continue
        for number in range(1, int(shard["total"]) + 1):
            name = f"{shard['stem']}-{number:05}-of-{shard['total']}.gguf"
            found.append(path.with_name(name))
    return found


def _depends_on_context(model: Path) -> bool:
    with model.open("rb") as file:
        return LONG_ROPE in file.read(HEADER_BYTES)
