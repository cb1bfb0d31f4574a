"""Find out, before llama.cpp has loaded a model, whether that has a sliding window. It blocks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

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


def has_window(model: Path) -> bool:
    """Tell whether a GGUF file declares a sliding window. A pipe is left for the engine to read."""
    with suppress(OSError):
        if model.is_file():
            with model.open("rb") as file:
                return WINDOW_KEY in file.read(GGUF_HEAD_BYTES)
    return False


def may_have_window(files: Sequence[Path]) -> bool:
    """Tell whether a repository's model may have a window. One that is yet to be fetched may."""
    return not files or any(map(has_window, files))


def downloaded_files(repository: str, environ: Mapping[str, str], folder: Path) -> list[Path]:
    """List the models of `OWNER/NAME[:QUANT]` that an engine which runs in `folder` has fetched."""
    name, _, _ = repository.partition(":")
    for variable, below in HUB_FOLDERS.items():
        if base := environ.get(variable):
            snapshots = folder / base / below / f"models--{name.replace('/', '--')}" / "snapshots"
            files = snapshots.rglob("*.gguf")
            return [file for file in files if "mmproj" not in file.name and file.is_file()]
    return []
