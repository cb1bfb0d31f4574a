"""Learn where text can be cut so that its parts, tokenised apart, give the tokens of the whole.

It can be cut before a special token, and with most tokenizers at a *seam* between two words. Each
rule is tried on the tokenizer before it is relied on.
"""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

_LOOKS_SPECIAL = re.compile(r"<[^<>\s'\"{}]{1,48}>|\[/?[A-Za-z_]{2,32}\]")
# A token that starts like this is a control token, even where a tokenizer.json does not flag it.
_CONTROL_PREFIXES = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")
_MAX_CANDIDATES = 128
_TEXT_BEFORE = "One line. \n"
_TEXT_AFTER = " \nand more"

SEAM = re.compile(r"[a-z](?= [a-z])")  # the seam is at the end of the match
_SEAM_SAMPLE = (
    "It is one of the best, isn't it?\n\n"  # prose
    "  if x in range(10): return a or b\n"  # code
    "naïve words in the end"
)


class Tokenizer(Protocol):
    """Turns text into one model's token ids."""

    async def encode(self, texts: Sequence[str], parse_special: bool = True) -> "list[array[int]]":
        """Return each text's own tokens, with nothing added."""

    async def encode_prompt(self, text: str) -> "array[int]":
        """Return a text's tokens with whatever the model puts around a prompt, such as BOS."""


class Vocabulary(NamedTuple):
    """Where one tokenizer's text can be cut, and what the tokenizer adds around a prompt."""

    specials: Mapping[str, int]  # the ids of the special tokens before which text can be cut
    special: re.Pattern[str]  # finds any of them
    prefix: "array[int]"  # added before every prompt of text
    suffix: "array[int]"  # added after it
    has_seams: bool

    @classmethod
    async def discover(cls, tokenizer: Tokenizer, samples: str) -> "Vocabulary":
        """Try out a tokenizer. `samples` is text that holds its special tokens, like a template."""
        [text_ids] = await tokenizer.encode(["a"])
        prompt_ids = await tokenizer.encode_prompt("a")
        text_start = prompt_ids.index(text_ids[0])
        specials = await _find_specials(tokenizer, samples)
        return cls(
            specials,
            special=any_of(sorted(specials, key=len, reverse=True)),
            prefix=prompt_ids[:text_start],
            suffix=prompt_ids[text_start + len(text_ids) :],
            has_seams=await _has_seams(tokenizer),
        )


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the texts, the earlier first, or none if empty."""
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


async def _find_specials(tokenizer: Tokenizer, samples: str) -> dict[str, int]:
    """Return the ids of the control tokens in `samples` before which text can be cut."""
    candidates = dict.fromkeys(_LOOKS_SPECIAL.findall(samples))
    # Reasoning tags come and go inside a message, so they are no place to cut.
    names = [name for name in candidates if "think" not in name.lower()][:_MAX_CANDIDATES]
    controls = await _control_tokens(tokenizer, names)

    # A token that swallows the space before it cannot start a piece.
    trials = []
    for name in controls:
        trials += [name + _TEXT_AFTER, _TEXT_BEFORE + name + _TEXT_AFTER]
    before_ids, *trial_ids = await tokenizer.encode([_TEXT_BEFORE, *trials])
    results = zip(controls, trial_ids[::2], trial_ids[1::2], strict=True)
    return {name: controls[name] for name, alone, whole in results if before_ids + alone == whole}


async def _control_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> dict[str, int]:
    """Return the ids of the names that are control tokens, which plain text never encodes to."""
    encoded = zip(names, await tokenizer.encode(names), strict=True)
    single_tokens = {name: ids for name, ids in encoded if len(ids) == 1}
    as_plain_text = await tokenizer.encode(list(single_tokens), parse_special=False)
    controls = {}
    for (name, ids), plain_ids in zip(single_tokens.items(), as_plain_text, strict=True):
        if plain_ids != ids or name.startswith(_CONTROL_PREFIXES):
            controls[name] = ids[0]
    return controls


async def _has_seams(tokenizer: Tokenizer) -> bool:
    """Tell whether text can be cut between words.

    It cannot where the tokenizer starts every text with a space, or has tokens that span words.
    """
    seams = [seam.end() for seam in SEAM.finditer(_SEAM_SAMPLE)]
    parts = [_SEAM_SAMPLE[start:end] for start, end in pairwise([0, *seams, len(_SEAM_SAMPLE)])]
    whole_ids, *part_ids = await tokenizer.encode([_SEAM_SAMPLE, *parts])
    return list(whole_ids) == [token for ids in part_ids for token in ids]
