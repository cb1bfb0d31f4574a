"""Count tokens roughly, for a model whose own tokenizer is not at hand.

The counts are meant to be scaled by those that the model's engine reports.
"""

import os
import tempfile
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path

import tiktoken

Counter = Callable[[bytes], int]  # takes UTF-8 that may be cut inside a character

_BYTES_PER_TOKEN = 4
# tiktoken names a cached file by a digest of its address. These are o200k_base and cl100k_base.
_CACHED = ("fb374d419588a4632f3f557e76b4b70aebbca790", "9b5ad71b2ce5302211f9c61530b329a4922fc6a4")
# A rank file does not say how text is split before merging. Splitting it into words, short numbers,
# punctuation and white space comes close to what every encoding does.
_SPLIT = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def estimate(text: bytes) -> int:
    """Return a count of tokens from a text's length alone, rounded up."""
    return (len(text) + _BYTES_PER_TOKEN - 1) // _BYTES_PER_TOKEN


def load_tiktoken(name: str) -> Counter:
    """Return the counter for an encoding's name or a rank file. This blocks, and may download."""
    path = Path(name).expanduser()
    if path.is_file():
        encoding = _read_rank_file(path)
    else:
        encoding = tiktoken.get_encoding(name)

    def count(text: bytes) -> int:
        # Unlike `encode`, this takes the text of a special token as ordinary text.
        return len(encoding.encode_ordinary(text.decode(errors="replace")))

    return count


def cached_tiktoken() -> Path | None:
    """Return a rank file that tiktoken has already downloaded, if there is one."""
    folder = _tiktoken_cache_folder()
    for name in _CACHED:
        if (folder / name).is_file():
            return folder / name
    return None


def _tiktoken_cache_folder() -> Path:
    for variable in ("TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR"):
        if os.environ.get(variable):
            return Path(os.environ[variable])
    return Path(tempfile.gettempdir(), "data-gym-cache")


def _read_rank_file(path: Path) -> tiktoken.Encoding:
    """Return the encoding in a file whose lines each hold a token, in base64, and its rank."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    covers_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not covers_every_byte:  # tiktoken would panic on meeting a missing one
        raise ValueError("the rank file does not cover every byte")
    return tiktoken.Encoding(path.name, pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
