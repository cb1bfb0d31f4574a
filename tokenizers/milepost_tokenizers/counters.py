"""Counts for a model whose own tokenizer is not at hand. They are meant to be scaled by what its engine reports."""

import os
import tempfile
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path

import tiktoken

Counter = Callable[[bytes], int]  # takes UTF-8 that may be cut inside a character

# tiktoken names a cached file by a digest of its address. These are o200k_base and cl100k_base.
_CACHED = ("fb374d419588a4632f3f557e76b4b70aebbca790", "9b5ad71b2ce5302211f9c61530b329a4922fc6a4")
# A rank file does not say how text is split before merging. Words, short numbers, signs and space come close to all.
_SPLIT = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def estimate(text: bytes) -> int:
    return (len(text) + 3) // 4


def load_tiktoken(name: str) -> Counter:
    """Returns the counter for an encoding's name or a rank file. It blocks, and for a name may download."""
    path = Path(name).expanduser()
    encoding = _from_ranks(path) if path.is_file() else tiktoken.get_encoding(name)
    # Unlike `encode`, this takes the text of a special token as ordinary text.
    return lambda text: len(encoding.encode_ordinary(text.decode(errors="replace")))


def cached_tiktoken() -> Path | None:
    """Returns a rank file that tiktoken has already downloaded, if there is one."""
    default = Path(tempfile.gettempdir(), "data-gym-cache")
    folder = Path(os.environ.get("TIKTOKEN_CACHE_DIR") or os.environ.get("DATA_GYM_CACHE_DIR") or default)
    return next((folder / name for name in _CACHED if (folder / name).is_file()), None)


def _from_ranks(path: Path) -> tiktoken.Encoding:
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    if not all(bytes([byte]) in ranks for byte in range(256)):  # tiktoken would panic on meeting a missing one
        raise ValueError("the rank file does not cover every byte")
    return tiktoken.Encoding(path.name, pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
