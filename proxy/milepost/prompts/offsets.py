"""Turns offsets in a rendered text into positions in its tokens, where they fall inside a piece."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from milepost.prompts.memory import Memory
from milepost.prompts.message_hashes import utf8
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.tokenizer import Tokenizer
from milepost_tokenizers.vocabulary import Vocabulary

_MEMORY_BYTES = 4 << 20
_LONGEST_RECOUNTED = 8192  # characters; without seams, each offset would need all the text before it counted again


class Anchors(NamedTuple):
    """Places in a text, the first of them its start, whose positions are known."""

    offsets: Sequence[int]  # in characters
    positions: Sequence[int]  # in tokens


class _Leg(NamedTuple):
    """The way to one offset: from an anchor, or from where the leg before it had passed to."""

    anchor: int | None  # its position
    passed: list[int]  # digests of texts, whose tokens precede the later offsets too
    rest: int


class Offsets:
    """Counts the text from an anchor to an offset. That is exact if a token starts there, and close otherwise."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._counts: Memory[int] = Memory(_MEMORY_BYTES)

    async def positions(self, text: str, anchors: Anchors, offsets: Sequence[int]) -> list[int]:
        """Returns the position of each of the ascending `offsets`."""
        counts: dict[int, int] = {}
        missing: dict[int, str] = {}
        legs = await sliced(self._plan(text, anchors, offsets, counts, missing))
        if missing:
            for key, ids in zip(missing, await self._tokenizer.encode(list(missing.values())), strict=True):
                counts[key] = len(ids)
                self._counts.put(key, len(ids))
        positions, passed = [], 0
        for leg in legs:
            if leg.anchor is not None:
                passed = leg.anchor
            passed += sum(counts[key] for key in leg.passed)
            positions.append(passed + counts[leg.rest])
        return positions

    def _plan(
        self, text: str, anchors: Anchors, offsets: Sequence[int], counts: dict[int, int], missing: dict[int, str]
    ) -> Steps[list[_Leg]]:
        """Fills in the `counts` that are remembered, and the texts whose counts are `missing`."""

        def look_up(part: str) -> int:
            key = xxh3_128_intdigest(utf8(part))
            count = self._counts.get(key) if part else 0
            if count is None:
                missing[key] = part
            else:
                counts[key] = count
            return key

        legs = []
        for index, group in groupby(offsets, lambda offset: bisect_right(anchors.offsets, offset) - 1):
            wanted, start = list(group), anchors.offsets[index]
            anchor: int | None = anchors.positions[index]
            lengths = map(len, self._vocabulary.segments(text[start : wanted[-1]])[:-1])
            seams = list(accumulate(lengths, initial=start))[:0:-1]  # the nearest is last
            for offset in wanted:
                passed = []
                while seams and seams[-1] <= offset:
                    passed.append(look_up(text[start : seams[-1]]))
                    start = seams.pop()
                    yield
                if offset - start > _LONGEST_RECOUNTED:
                    passed.append(look_up(text[start:offset]))
                    start = offset
                legs.append(_Leg(anchor, passed, look_up(text[start:offset])))
                anchor = None
                yield
        return legs
