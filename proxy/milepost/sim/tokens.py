"""The simulated model's tokenizer: one token a word, and no vocabulary to load."""

import re
import zlib
from functools import lru_cache
from itertools import chain

Tokens = tuple[int, ...]

SPECIAL = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
TURN_START = SPECIAL["<|im_start|>"]
_AT_SPECIAL = re.compile("(" + "|".join(map(re.escape, SPECIAL)) + ")")
_PIECE = re.compile(r" ?\w+|.", re.DOTALL)


def pieces(text: str, parse_special: bool = True) -> list[str]:
    """The text of each token. Joined, they give `text` back."""
    if not parse_special:
        return _PIECE.findall(text)
    return [piece for run in _AT_SPECIAL.split(text) for piece in ([run] if run in SPECIAL else _PIECE.findall(run))]


def tokenize(text: str, parse_special: bool = True) -> Tokens:
    if not parse_special:
        return _plain(text)
    runs = _AT_SPECIAL.split(text)
    return tuple(chain.from_iterable((SPECIAL[run],) if run in SPECIAL else _plain(run) for run in runs))


@lru_cache(maxsize=512)  # conversations repeat their messages, and the simulation shares the proxy's CPU
def _plain(text: str) -> Tokens:
    return tuple(
        len(SPECIAL) + (zlib.crc32(piece.encode(errors="surrogatepass")) >> 2) for piece in _PIECE.findall(text)
    )


def common_prefix(a: Tokens, b: Tokens) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return tokens[: len(prefix)] == prefix
