"""The flags with which llama.cpp answers wrongly after it has loaded a sliding window's state.

A window's cells lie in a ring, and are meant to be overwritten oldest first. A state is saved in
the ring's order, and loaded as one run, so afterwards newer cells come before older ones. That
holds for a slot file, a checkpoint and the engine's own prompt cache alike.

Before the engine computes a batch, it tries out where each of its physical batches will go
(`llama_kv_cache::prepare`). To overwrite a cell there also frees all older ones, and only the
overwritten cells are put back. So a later physical batch can free cells that the first still needs.
A batch has several if `--batch-size` exceeds `--ubatch-size`, or if slots with pools of their own
share it. The cells stay out of order after the request, so no later turn is safe either.

With `--swa-full` the engine takes any cached token for one that it can resume at. But a saved state
has only the last window, so a prompt that parts from it there goes on with too few cells.

The functions that take a path or a folder block.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from milepost.engines.llamacpp import flags
from milepost.engines.llamacpp.sources import FlagSources

WINDOW_KEY = b".attention.sliding_window"
GGUF_HEAD_BYTES = 1024**2  # a model's own keys come before its vocabulary
# Where the engine keeps what `-hf` downloads: under the first of these variables that is set.
HUB_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}


class WindowFlags(NamedTuple):
    """The flags of one server that decide whether a restored window gives the right answers."""

    batch: int
    ubatch: int
    separate_pools: bool  # it has several slots, and each has a KV pool of its own
    swa_full: bool

    @classmethod
    def of(cls, sources: FlagSources) -> Self:
        """Read them from a command."""
        parallel = sources.in_force(flags.PARALLEL)
        has_one_pool = flags.has_automatic_slots(parallel) or parallel == "1"
        return cls(
            batch=_size(sources.in_force(flags.BATCH), flags.DEFAULT_BATCH),
            ubatch=_size(sources.in_force(flags.UBATCH), flags.DEFAULT_UBATCH),
            separate_pools=not has_one_pool and not sources.is_on(flags.KV_UNIFIED),
            swa_full=sources.is_on(flags.SWA_FULL),
        )

    def remedy(self) -> str | None:
        """Say how the server has to be started instead, or return None if it is sound."""
        changes = []
        if self.batch > self.ubatch:
            changes.append(f"with --batch-size {self.ubatch}")
        if self.separate_pools:
            changes.append("with --kv-unified")
        if self.swa_full:
            changes.append("without --swa-full")
        return " and ".join(changes) or None


def safe_batch(sources: FlagSources, working_folder: Path) -> str | None:
    """Return the batch size to add to a command, or None if it is to be left alone."""
    if sources.is_set(flags.BATCH) or not _may_have_window(sources, working_folder):
        return None
    if ubatch := sources.in_force(flags.UBATCH):
        return ubatch
    if sources.presets_set(flags.UBATCH, working_folder):
        return None  # the batch would cap it, which an embedder cannot bear
    return str(flags.DEFAULT_UBATCH)


def stays_unsound(sources: FlagSources, working_folder: Path) -> bool:
    """Tell whether a command may start a model that cannot be restored, despite `safe_batch`."""
    given = WindowFlags.of(sources)
    if not sources.is_set(flags.BATCH):
        given = given._replace(batch=given.ubatch)
    return given.remedy() is not None and _may_have_window(sources, working_folder)


def has_window(model: Path) -> bool:
    """Tell whether a GGUF file declares a sliding window. A pipe is left for the engine to read."""
    with suppress(OSError):
        if model.is_file():
            with model.open("rb") as file:
                return WINDOW_KEY in file.read(GGUF_HEAD_BYTES)
    return False


def _may_have_window(sources: FlagSources, working_folder: Path) -> bool:
    """Tell whether a command's model may have a window. Any may, unless its file is seen."""
    if sources.shorthand:
        return True
    if repository := sources.value(flags.REPOSITORY):
        files = _downloaded_files(repository, sources.command.environ, working_folder)
        return not files or any(map(has_window, files))
    path = sources.value(flags.MODEL)
    if not path or any(map(sources.value, flags.DOWNLOADS)):
        return True
    return has_window(working_folder / path)


def _size(text: str | None, default: int) -> int:
    """Read a flag's number. The engine itself reports one that is no number."""
    if text and text.isdecimal():
        return int(text)
    return default


def _downloaded_files(repository: str, environ: Mapping[str, str], folder: Path) -> list[Path]:
    """List the models of `OWNER/NAME[:QUANT]` that an engine which runs in `folder` has fetched."""
    name, _, _ = repository.partition(":")
    for variable, below in HUB_FOLDERS.items():
        if base := environ.get(variable):
            snapshots = folder / base / below / f"models--{name.replace('/', '--')}" / "snapshots"
            files = snapshots.rglob("*.gguf")
            return [file for file in files if "mmproj" not in file.name and file.is_file()]
    return []
