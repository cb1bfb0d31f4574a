"""Cuts prompts into pieces, and joins pieces into prompts.

A *piece* is a run of blocks whose keys do not depend on what precedes it. So it is worked out once and cached, wherever
it turns up again. In rendered text, a piece is a special token and the text up to the next.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import sub
from typing import Any, AnyStr, TypeVar

from cachetools import LRUCache
from xxhash import xxh3_128_intdigest, xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.dialects.request import MARKER, MEDIA_TOKENS, utf8
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.vocabulary import SEAM, Tokenizer, Vocabulary

_Value = TypeVar("_Value")
_Found = list[tuple[str, "Piece | None"]]

# Blocks are short at first, so that a generation header matches the next turn's assistant header to the token.
_FIRST_CUTS = (0, 1, 2, 3, 4, 8, 16, *range(32, 1024, 32))
_LATER_START, _LATER_BLOCK = 1024, 64
SCOPE_BREAK = b"\0"  # between the two blocks of a tenant's scope
_SEGMENT_CHARACTERS = 4096
_PIECES_BYTES = 32 << 20  # about six million tokens
_SEGMENTS_BYTES = 12 << 20
_ENTRY_BYTES = 500  # a cache's own cost for an entry, and the headers of the objects in it


class ByteCache(LRUCache[Hashable, _Value]):
    """An LRU cache that is bounded in bytes, and in which one giant cannot flush everything else."""

    def __init__(self, capacity: int, weigh: Callable[[_Value], int]) -> None:
        super().__init__(capacity, lambda value: _ENTRY_BYTES + weigh(value))

    def put(self, key: Hashable, value: _Value) -> None:
        if self.getsizeof(value) <= self.maxsize // 2:
            self[key] = value


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Piece:
    keys: bytes
    sizes: "array[int]"  # tokens in each block
    ids: "array[int]"  # empty unless it was tokenised

    @classmethod
    def of_ids(cls, ids: "array[int]") -> "Piece":
        count, view = len(ids), memoryview(ids)
        cuts = [*_FIRST_CUTS[: bisect_left(_FIRST_CUTS, count)], *range(_LATER_START, count, _LATER_BLOCK), count]
        keys = b"".join([xxh32_digest(view[start:end]) for start, end in pairwise(cuts)])
        return cls(keys, array("I", map(sub, cuts[1:], cuts)), ids)

    @classmethod
    def opaque(cls, name: bytes, tokens: int = 0) -> "Piece":
        """Returns one block that matches whole or not at all. Its seed sets it apart from text that reads the same."""
        return cls(xxh32_digest(name, seed=1), array("I", [tokens]), array("I"))

    def weight(self) -> int:
        return 2 * len(self.keys) + 4 * len(self.ids)


@dataclass(slots=True)
class Row:
    """A prompt's keys and the ends of its blocks, while pieces are being added."""

    keys: bytearray
    ends: "array[int]"

    @classmethod
    def of_scope(cls, scope: bytes) -> "Row":
        keys = [xxh32_digest(part, seed=1) for part in scope.split(SCOPE_BREAK, 1)]
        return cls(bytearray().join(keys), array("I", [0] * len(keys)))

    @classmethod
    def of(cls, prompt: Prompt) -> "Row":
        return cls(bytearray(prompt.keys), prompt.ends[:])

    def cut(self, blocks: int) -> "Row":
        return Row(self.keys[: blocks * KEY_BYTES], self.ends[:blocks])

    def add(self, piece: Piece) -> None:
        self.keys += piece.keys
        position, append = self.ends[-1], self.ends.append
        for size in piece.sizes:
            position += size
            append(position)

    def add_each(self, pieces: Iterable[Piece]) -> Steps[None]:
        for piece in pieces:
            self.add(piece)
            yield

    def raw_prompt(self) -> Prompt:
        """Returns a prompt with no messages. The next one may continue inside its last block."""
        whole = self.ends[-2] if len(self.ends) > 1 else 0
        return Prompt(bytes(self.keys), self.ends, first_turn_end=whole, last_message_end=whole, raw=True)


class Encoder:
    """Turns text into pieces of tokens, and asks the tokenizer only for text that it has not seen."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._tokenizer = vocabulary, tokenizer
        self._pieces = ByteCache(_PIECES_BYTES, Piece.weight)
        self._segments: ByteCache[array[int]] = ByteCache(_SEGMENTS_BYTES, lambda ids: 4 * len(ids))

    async def pieces(self, text: str, media: bool) -> list[tuple[str, Piece]]:
        """Returns each piece of a text, beside its own text."""
        found, new = await sliced(self._look_up_pieces(text, media))
        # A piece that grows keeps all its segments but the last, so only those are worth caching.
        lasting = [segment for segments in new.values() for segment in segments[:-1]]
        ids = await self.tokenise(lasting, uncached=[segments[-1] for segments in new.values()])
        return await sliced(self._make_pieces(found, new, ids))

    async def tokenise(self, texts: list[str], uncached: Iterable[str] = ()) -> "dict[str, array[int]]":
        """Returns the tokens of each of the `texts` and the `uncached` ones, with at most one call for them all."""
        ids = await sliced(self._look_up_texts(texts))
        missing = [text for text in dict.fromkeys([*texts, *uncached]) if text not in ids]
        if missing:
            ids.update(zip(missing, await self._tokenizer.encode(missing), strict=True))
            await sliced(self._keep_texts(set(missing).intersection(texts), ids))
        return ids

    def segments(self, piece: str) -> list[str]:
        """Cuts a long piece between words, at places that stay the same as it grows."""
        segments, start = [], 0
        while self.vocabulary.has_seams and (seam := SEAM.search(piece, start + _SEGMENT_CHARACTERS)):
            segments.append(piece[start : seam.end()])
            start = seam.end()
        return [*segments, piece[start:]]

    def pieces_of_ids(self, ids: "array[int]") -> Steps[list[Piece]]:
        """Cuts a prompt that is already tokens into the pieces that its text would give."""
        prefix, data = self.vocabulary.prefix, ids.tobytes()  # bytes are searched far faster than numbers
        cuts, pieces = {0, len(ids), len(prefix) if ids[: len(prefix)] == prefix else 0}, []
        for token in self.vocabulary.specials.values():
            mark, at = array("I", [token]).tobytes(), -1
            while (at := data.find(mark, at + 1)) >= 0:
                if not at % ids.itemsize:
                    cuts.add(at // ids.itemsize)
                yield
            yield
        for start, end in pairwise(sorted(cuts)):
            pieces.append(Piece.of_ids(ids[start:end]))
            yield
        return pieces

    def _look_up_pieces(self, whole: str, media: bool) -> Steps[tuple[_Found, dict[str, list[str]]]]:
        """Returns the text of every piece, with the piece if it is cached, and the segments of each that is not."""
        found: _Found = []
        new = {}
        for index, part in enumerate(MARKER.split(whole) if media else [whole]):
            if index % 2:
                found.append((part, Piece.opaque(part.encode(), MEDIA_TOKENS)))
                continue
            cuts = [special.start() for special in self.vocabulary.special.finditer(part)]
            for start, end in pairwise(dict.fromkeys([0, *cuts, len(part)])):
                text = part[start:end]
                piece = self._pieces.get(xxh3_128_intdigest(utf8(text)))
                found.append((text, piece))
                if piece is None:
                    new[text] = self.segments(text)
                yield
        return found, new

    def _make_pieces(
        self, found: _Found, new: dict[str, list[str]], ids: "dict[str, array[int]]"
    ) -> Steps[list[tuple[str, Piece]]]:
        made = {}
        for text, segments in new.items():
            made[text] = Piece.of_ids(array("I", b"".join([ids[segment] for segment in segments])))
            self._pieces.put(xxh3_128_intdigest(utf8(text)), made[text])
            yield
        return [(text, piece or made[text]) for text, piece in found]

    def _look_up_texts(self, texts: Iterable[str]) -> "Steps[dict[str, array[int]]]":
        ids = {"": array("I")}
        for text in texts:
            known = self._segments.get(xxh3_128_intdigest(utf8(text)))
            if known is not None:
                ids[text] = known
            yield
        return ids

    def _keep_texts(self, texts: Iterable[str], ids: "dict[str, array[int]]") -> Steps[None]:
        for text in texts:
            self._segments.put(xxh3_128_intdigest(utf8(text)), ids[text])
            yield


def common_length(left: AnyStr, right: AnyStr, left_start: int = 0, right_start: int = 0) -> int:
    """Returns how far two long strings agree from those places, at the speed of comparing memory."""
    view: Any = memoryview(left) if isinstance(left, bytes) else left
    most, length = min(len(left) - left_start, len(right) - right_start), 0
    stride = 1 << 15  # a slice of this size stays in the processor's cache, and needs no fresh pages
    while stride and length < most:
        stride = min(stride, most - length)
        if right.startswith(view[left_start + length : left_start + length + stride], right_start + length):
            length += stride
        else:
            stride //= 2
    return length
