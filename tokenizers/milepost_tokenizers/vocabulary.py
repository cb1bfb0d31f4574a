"""Learns where text can be cut so that its parts, tokenised apart, give the tokens of the whole.

It can be cut before a special token, and with most tokenizers at a *seam* between two words. Each rule is tried on the
tokenizer before it is relied on.
"""

import re
from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

_CANDIDATE = re.compile(r"<[^<>\s'\"{}]{1,48}>|\[/?[A-Za-z_]{2,32}\]")
_BARRED = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")  # marks of a control token, even where a tokenizer.json omits the flag
_MAX_CANDIDATES = 128
_BEFORE, _AFTER = "One line. \n", " \nand more"

SEAM = re.compile(r"[a-z](?= [a-z])")
_SEAM_SAMPLE = "It is one of the best, isn't it?\n\n  if x in range(10): return a or b\nnaïve words in the end"


class Tokenizer(Protocol):
    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """Returns each text's own tokens, with nothing added."""

    async def encode_prompt(self, text: str) -> "array[int]":
        """Returns the tokens with whatever the model puts around a whole prompt, such as BOS."""


class Vocabulary(NamedTuple):
    specials: Mapping[str, int]  # the ids of the special tokens before which text can be cut
    special: re.Pattern[str]  # finds any of them
    prefix: "array[int]"  # added before every prompt of text
    suffix: "array[int]"  # added after it
    has_seams: bool

    @classmethod
    async def discover(cls, tokenizer: Tokenizer, samples: str) -> "Vocabulary":
        """Tries the tokenizer on `samples`, which is text that holds its special tokens, such as its template."""
        (bare,), whole = await tokenizer.encode(["a"]), await tokenizer.encode_prompt("a")
        start = whole.index(bare[0])
        specials = await _specials(tokenizer, samples)
        pattern = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        return cls(specials, pattern, whole[:start], whole[start + len(bare) :], await _has_seams(tokenizer))


async def _specials(tokenizer: Tokenizer, samples: str) -> dict[str, int]:
    # Reasoning tags come and go inside a message, so they are no place to cut even where they are control tokens.
    names = [name for name in dict.fromkeys(_CANDIDATE.findall(samples)) if "think" not in name.lower()]
    names = names[:_MAX_CANDIDATES]
    single = {name: ids for name, ids in zip(names, await tokenizer.encode(names), strict=True) if len(ids) == 1}
    as_text = await tokenizer.encode(list(single), parse_special=False)
    controls = [
        name for name, ids in zip(single, as_text, strict=True) if ids != single[name] or name.startswith(_BARRED)
    ]
    # A token that swallows the space before it cannot start a piece.
    trials = [text for name in controls for text in (name + _AFTER, _BEFORE + name + _AFTER)]
    before, *results = await tokenizer.encode([_BEFORE, *trials])
    return {
        name: single[name][0]
        for name, alone, together in zip(controls, results[::2], results[1::2], strict=True)
        if before + alone == together
    }


async def _has_seams(tokenizer: Tokenizer) -> bool:
    """Tries cutting between words. It fails where every text starts with a space, or tokens span words."""
    cuts = [0, *(seam.end() for seam in SEAM.finditer(_SEAM_SAMPLE)), len(_SEAM_SAMPLE)]
    whole, *parts = await tokenizer.encode([_SEAM_SAMPLE, *(_SEAM_SAMPLE[start:end] for start, end in pairwise(cuts))])
    return list(whole) == [token for part in parts for token in part]
