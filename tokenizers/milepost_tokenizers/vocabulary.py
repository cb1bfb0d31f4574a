"""Where text can be cut so that its parts, tokenised apart, give the tokens of the whole.

Each rule is tried on the tokenizer before it is relied on.
"""

import re
from array import array
from collections.abc import Iterable, Mapping
from itertools import pairwise

from milepost_tokenizers.steps import Steps
from milepost_tokenizers.tokenizer import Tokenizer

_CANDIDATE = re.compile(r"<[^<>\s'\"{}]{1,48}>|\[/?[A-Za-z_]{2,32}\]")
_BARRED = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")  # marks of a control token, even where a tokenizer.json omits the flag
_MAX_CANDIDATES = 128
_BEFORE, _AFTER = "One line. \n", " \nand more"

_SEAM = re.compile(r"[a-z](?= [a-z])")
_SEAM_SAMPLE = "It is one of the best, isn't it?\n\n  if x in range(10): return a or b\nnaïve words in the end"
_SEGMENT = 4096


class Vocabulary:
    def __init__(
        self, specials: Mapping[str, int], prefix: Iterable[int] = (), suffix: Iterable[int] = (), seams: bool = False
    ) -> None:
        self.specials = specials
        self.prefix, self.suffix = array("I", prefix), array("I", suffix)  # added around every prompt of text
        self._seams = seams
        self._marks = [array("I", [token]).tobytes() for token in specials.values()]
        self.longest = max(map(len, specials), default=0)  # of the special tokens, in characters
        self._pattern = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")

    @classmethod
    async def discover(cls, tokenizer: Tokenizer, samples: str) -> "Vocabulary":
        """`samples` is text in which the model's special tokens appear, such as its template."""
        (bare,), whole = await tokenizer.encode(["a"]), await tokenizer.encode_prompt("a")
        start = whole.index(bare[0])
        specials = await _specials(tokenizer, samples)
        return cls(specials, whole[:start], whole[start + len(bare) :], await _has_seams(tokenizer))

    def split(self, text: str) -> list[str]:
        """Pieces: each a special token and the text up to the next. Only the first may lack the token."""
        cuts = [0, *self.special_offsets(text), len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if start < end]

    def split_ids(self, ids: "array[int]") -> "Steps[list[array[int]]]":
        """The same pieces, of a prompt that is already tokens."""
        cuts = {0, len(ids), len(self.prefix) if ids[: len(self.prefix)] == self.prefix else 0}
        data = ids.tobytes()  # searched far faster than the numbers
        for mark in self._marks:
            at = -1
            while (at := data.find(mark, at + 1)) >= 0:
                if not at % ids.itemsize:
                    cuts.add(at // ids.itemsize)
                yield
            yield
        return [ids[start:end] for start, end in pairwise(sorted(cuts))]

    def special_offsets(self, text: str) -> list[int]:
        return [found.start() for found in self._pattern.finditer(text)]

    def special_at(self, text: str, offset: int = 0) -> str | None:
        found = self._pattern.match(text, offset)
        return found[0] if found else None

    def segments(self, piece: str) -> list[str]:
        """A long piece, cut between words at places that stay the same as it grows."""
        cuts = [0]
        while self._seams and (seam := _SEAM.search(piece, cuts[-1] + _SEGMENT)):
            cuts.append(seam.end())
        return [piece[start:end] for start, end in pairwise([*cuts, len(piece)])]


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
    """False for tokenizers that start every text with a space, or whose tokens span words."""
    cuts = [0, *(seam.end() for seam in _SEAM.finditer(_SEAM_SAMPLE)), len(_SEAM_SAMPLE)]
    whole, *parts = await tokenizer.encode([_SEAM_SAMPLE, *(_SEAM_SAMPLE[start:end] for start, end in pairwise(cuts))])
    return list(whole) == [token for part in parts for token in part]
