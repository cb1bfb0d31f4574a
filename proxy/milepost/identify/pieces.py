"""A piece is a run of blocks whose keys do not depend on what precedes it, so a prompt is a join of pieces."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from xxhash import xxh32_digest

from milepost.cache.prompt import Prompt

# Fine at first, so that a generation header matches the next turn's assistant header to the token.
_FIRST_CUTS = (0, 1, 2, 3, 4, 8, 16, *range(32, 1024, 32))
_LATER_CUTS = (1024, 64)


@dataclass(frozen=True, slots=True)
class Piece:
    keys: bytes
    sizes: "array[int]"  # tokens in each block
    tokens: int
    ids: "array[int] | None" = None

    @classmethod
    def of_ids(cls, ids: "array[int]") -> "Piece":
        count, (start, step) = len(ids), _LATER_CUTS
        cuts = [*(cut for cut in _FIRST_CUTS if cut < count), *range(start, count, step), count]
        view = memoryview(ids)
        keys = b"".join([xxh32_digest(view[start:end]) for start, end in pairwise(cuts)])
        return cls(keys, array("I", [end - start for start, end in pairwise(cuts)]), count, ids)

    @classmethod
    def opaque(cls, name: bytes, tokens: int = 0) -> "Piece":
        """One block that matches whole or not at all. Its seed sets it apart from text that reads the same."""
        return cls(xxh32_digest(name, seed=1), array("I", [tokens]), tokens)

    @classmethod
    def of_prompt(cls, prompt: Prompt) -> "Piece":
        sizes = array("I", [end - start for start, end in pairwise(chain([0], prompt.ends))])
        return cls(prompt.keys, sizes, prompt.tokens)

    @property
    def weight(self) -> int:
        return 2 * len(self.keys) + (4 * self.tokens if self.ids else 0)


def join(pieces: Iterable[Piece]) -> tuple[bytes, "array[int]"]:
    keys, sizes = [], array("I")
    for piece in pieces:
        keys.append(piece.keys)
        sizes.extend(piece.sizes)
    return b"".join(keys), array("I", accumulate(sizes))


def raw_prompt(pieces: Sequence[Piece]) -> Prompt:
    keys, ends = join(pieces)
    settled = ends[-2] if len(ends) > 1 else 0
    return Prompt(keys, ends, 0, settled, settled, raw=True)
