"""A piece is a run of blocks whose keys do not depend on what precedes it, so a prompt is a join of pieces."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost_tokenizers.steps import Steps

# Fine at first, so that a generation header matches the next turn's assistant header to the token.
_FIRST_CUTS = (0, 1, 2, 3, 4, 8, 16, *range(32, 1024, 32))
_LATER_CUTS = (1024, 64)


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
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

    @property
    def weight(self) -> int:
        return 2 * len(self.keys) + (4 * self.tokens if self.ids else 0)


@dataclass(slots=True)
class Row:
    """Pieces, joined as they come."""

    keys: bytearray = field(default_factory=bytearray)
    ends: "array[int]" = field(default_factory=lambda: array("I"))
    tokens: int = 0

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Steps[Row]":
        row = cls()
        for piece in pieces:
            row.add(piece)
            yield
        return row

    @classmethod
    def start_of(cls, prompt: Prompt, blocks: int) -> "Row":
        return cls(bytearray(prompt.keys[: blocks * KEY_BYTES]), prompt.ends[:blocks], prompt.ends[blocks - 1])

    def add(self, piece: Piece) -> None:
        self.keys += piece.keys
        position, append = self.tokens, self.ends.append
        for size in piece.sizes:
            position += size
            append(position)
        self.tokens = position

    def add_block(self, key: bytes, tokens: int) -> None:
        self.keys += key
        self.tokens += tokens
        self.ends.append(self.tokens)

    def raw_prompt(self) -> Prompt:
        settled = self.ends[-2] if len(self.ends) > 1 else 0
        return Prompt(bytes(self.keys), self.ends, 0, settled, settled, raw=True)
