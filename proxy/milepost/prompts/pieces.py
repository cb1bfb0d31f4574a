"""Cut prompts into pieces, and join pieces into prompts.

A *block* is a few tokens with one key. A *piece* is a run of blocks whose keys do not depend on
what precedes it, so it is worked out once and cached, wherever it turns up. In rendered text, a
piece is a special token and the text up to the next one.

A long piece is tokenised in *segments*, which are cached too. So when a piece grows, only its end
goes to the tokenizer again.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import sub
from typing import Any, AnyStr, TypeAlias, TypeVar

from cachetools import LRUCache
from xxhash import xxh3_128_intdigest, xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.dialects.request import MARKER, MEDIA_TOKENS, utf8
from milepost.prompts.scope import SCOPE_BREAK
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.vocabulary import SEAM, Tokenizer, Vocabulary

_Value = TypeVar("_Value")
_IdsByText: TypeAlias = "dict[str, array[int]]"

# Where a piece's blocks start, in tokens. They are short at first, so that the header which ends
# one prompt matches the header of the reply in the next turn to the token.
_FIRST_BLOCK_STARTS = (0, 1, 2, 3, 4, 8, 16, *range(32, 1024, 32))
_LATER_BLOCKS_START = 1024
_LATER_BLOCK_TOKENS = 64
_NOT_TEXT_SEED = 1  # sets the key of a scope or a marker apart from text that reads the same

_MIN_SEGMENT_CHARACTERS = 4096
_PIECE_CACHE_BYTES = 32 << 20  # about six million tokens
_SEGMENT_CACHE_BYTES = 12 << 20
_ENTRY_BYTES = 500  # a cache's own cost for an entry, and the headers of the objects in it
_MAX_STRIDE = 1 << 15  # a slice this long stays in the processor's cache, and needs no fresh pages


class ByteCache(LRUCache[Hashable, _Value]):
    """An LRU cache that is bounded in bytes, in which one giant cannot flush everything else."""

    def __init__(self, capacity: int, weigh: Callable[[_Value], int]) -> None:
        super().__init__(capacity, lambda value: _ENTRY_BYTES + weigh(value))

    def put(self, key: Hashable, value: _Value) -> None:
        """Store a value, unless it would take more than half of the cache."""
        if self.getsizeof(value) <= self.maxsize // 2:
            self[key] = value


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Piece:
    """A run of blocks that has the same keys wherever it stands in a prompt."""

    keys: bytes  # KEY_BYTES for each block
    sizes: "array[int]"  # the tokens in each block
    ids: "array[int]"  # empty unless it was tokenised

    @classmethod
    def of_ids(cls, ids: "array[int]") -> "Piece":
        """Return the piece that these tokens make."""
        count = len(ids)
        first_starts = _FIRST_BLOCK_STARTS[: bisect_left(_FIRST_BLOCK_STARTS, count)]
        later_starts = range(_LATER_BLOCKS_START, count, _LATER_BLOCK_TOKENS)
        cuts = [*first_starts, *later_starts, count]
        view = memoryview(ids)
        keys = b"".join([xxh32_digest(view[start:end]) for start, end in pairwise(cuts)])
        sizes = array("I", map(sub, cuts[1:], cuts))
        return cls(keys, sizes, ids)

    @classmethod
    def opaque(cls, name: bytes, tokens: int = 0) -> "Piece":
        """Return one block for something that is not text, and matches whole or not at all."""
        return cls(xxh32_digest(name, seed=_NOT_TEXT_SEED), array("I", [tokens]), array("I"))

    def weight(self) -> int:
        """Return the bytes that the piece's arrays take. A size takes as many as a key."""
        return 2 * len(self.keys) + self.ids.itemsize * len(self.ids)


@dataclass(slots=True)
class Row:
    """A prompt under construction: the keys of its blocks, and the positions at which they end."""

    keys: bytearray
    ends: "array[int]"

    @classmethod
    def of_scope(cls, scope: bytes) -> "Row":
        """Return the start of every prompt in a scope: one or two blocks that hold no tokens."""
        keys = [xxh32_digest(part, seed=_NOT_TEXT_SEED) for part in scope.split(SCOPE_BREAK, 1)]
        return cls(bytearray().join(keys), array("I", [0] * len(keys)))

    @classmethod
    def of(cls, prompt: Prompt) -> "Row":
        """Return a row that goes on from a prompt."""
        return cls(bytearray(prompt.keys), prompt.ends[:])

    @property
    def tokens(self) -> int:
        """Return how many tokens the row holds so far."""
        return self.ends[-1]

    def cut(self, blocks: int) -> "Row":
        """Return a copy of the row's first blocks."""
        return Row(self.keys[: blocks * KEY_BYTES], self.ends[:blocks])

    def add(self, piece: Piece) -> None:
        """Append a piece's blocks."""
        self.keys += piece.keys
        ends = self.ends
        position = ends[-1]
        for size in piece.sizes:
            position += size
            ends.append(position)

    def add_all(self, pieces: Iterable[Piece]) -> Steps[None]:
        """Append several pieces, one in each step."""
        for piece in pieces:
            self.add(piece)
            yield

    def raw_prompt(self) -> Prompt:
        """Return the row as a prompt that has no messages.

        The next prompt may continue inside the last block, so only the others are sure to match.
        """
        last_block_start = 0
        if len(self.ends) > 1:
            last_block_start = self.ends[-2]
        return Prompt(
            bytes(self.keys),
            self.ends,
            first_turn_end=last_block_start,
            last_message_end=last_block_start,
            raw=True,
        )


@dataclass(slots=True)
class _Lookup:
    """What the cache of pieces has of one text."""

    found: list[tuple[str, Piece | None]]  # the text of each piece, and the piece if it is cached
    missing: dict[str, list[str]]  # the text of each piece that is not, and its segments


class Encoder:
    """Turns text into pieces of tokens, and asks the tokenizer only for text that is new."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._pieces = ByteCache(_PIECE_CACHE_BYTES, Piece.weight)
        self._segments = ByteCache(_SEGMENT_CACHE_BYTES, _ids_weight)

    async def pieces(self, text: str, media: bool) -> list[tuple[str, Piece]]:
        """Return a text's pieces, each with its own text. With `media`, markers are opaque."""
        lookup = await sliced(self._look_up_pieces(text, media))
        # A piece that grows keeps all its segments but the last, so only those are worth caching.
        lasting_segments = []
        last_segments = []
        for segments in lookup.missing.values():
            lasting_segments += segments[:-1]
            last_segments.append(segments[-1])
        ids = await self.tokenise(lasting_segments, uncached=last_segments)
        return await sliced(self._make_pieces(lookup, ids))

    async def tokenise(self, texts: list[str], uncached: Iterable[str] = ()) -> _IdsByText:
        """Return the tokens of the `texts`, which are cached, and of the `uncached` ones.

        The tokenizer is called at most once for them all, since a call may go over HTTP.
        """
        ids = await sliced(self._look_up_segments(texts))
        missing = [text for text in dict.fromkeys([*texts, *uncached]) if text not in ids]
        if missing:
            encoded = await self._tokenizer.encode(missing)
            ids.update(zip(missing, encoded, strict=True))
            await sliced(self._keep_segments(set(missing).intersection(texts), ids))
        return ids

    def segments(self, text: str) -> list[str]:
        """Cut a long piece's text between words, at places that stay the same as it grows."""
        if not self.vocabulary.has_seams:
            return [text]
        segments = []
        start = 0
        while seam := SEAM.search(text, start + _MIN_SEGMENT_CHARACTERS):
            segments.append(text[start : seam.end()])
            start = seam.end()
        segments.append(text[start:])
        return segments

    def pieces_of_ids(self, ids: "array[int]") -> Steps[list[Piece]]:
        """Cut a prompt that is already tokens into the pieces that its text would give."""
        cuts = {0, len(ids)}
        prefix = self.vocabulary.prefix
        if ids[: len(prefix)] == prefix:
            cuts.add(len(prefix))

        data = ids.tobytes()  # bytes are searched far faster than numbers
        for special_id in self.vocabulary.specials.values():
            wanted = array("I", [special_id]).tobytes()
            offset = data.find(wanted)
            while offset >= 0:
                is_one_token = offset % ids.itemsize == 0  # and not the halves of two
                if is_one_token:
                    cuts.add(offset // ids.itemsize)
                offset = data.find(wanted, offset + 1)
                yield
            yield

        pieces = []
        for start, end in pairwise(sorted(cuts)):
            pieces.append(Piece.of_ids(ids[start:end]))
            yield
        return pieces

    def _look_up_pieces(self, whole: str, media: bool) -> Steps[_Lookup]:
        """Cut a text before each special token and around each marker, and look up the parts."""
        lookup = _Lookup(found=[], missing={})
        parts = [whole]
        if media:
            parts = MARKER.split(whole)
        for index, part in enumerate(parts):
            is_marker = index % 2 == 1  # `split` gives text and markers in turn
            if is_marker:
                lookup.found.append((part, Piece.opaque(part.encode(), MEDIA_TOKENS)))
                continue
            special_starts = [special.start() for special in self.vocabulary.special.finditer(part)]
            cuts = dict.fromkeys([0, *special_starts, len(part)])  # in order, and none twice
            for start, end in pairwise(cuts):
                text = part[start:end]
                piece = self._pieces.get(_cache_key(text))
                lookup.found.append((text, piece))
                if piece is None:
                    lookup.missing[text] = self.segments(text)
                yield
        return lookup

    def _make_pieces(self, lookup: _Lookup, ids: _IdsByText) -> Steps[list[tuple[str, Piece]]]:
        """Make and cache the missing pieces from their segments' ids, and return all in order."""
        made = {}
        for text, segments in lookup.missing.items():
            piece_ids = array("I", b"".join([ids[segment] for segment in segments]))
            made[text] = Piece.of_ids(piece_ids)
            self._pieces.put(_cache_key(text), made[text])
            yield
        return [(text, cached or made[text]) for text, cached in lookup.found]

    def _look_up_segments(self, texts: Iterable[str]) -> Steps[_IdsByText]:
        ids = {"": array("I")}
        for text in texts:
            cached = self._segments.get(_cache_key(text))
            if cached is not None:
                ids[text] = cached
            yield
        return ids

    def _keep_segments(self, texts: Iterable[str], ids: _IdsByText) -> Steps[None]:
        for text in texts:
            self._segments.put(_cache_key(text), ids[text])
            yield


def common_length(left: AnyStr, right: AnyStr, left_start: int = 0, right_start: int = 0) -> int:
    """Return how far two long strings agree, from the given offset in each.

    They are compared in slices, at the speed of comparing memory. After a slice that differs, the
    slices halve, until they have closed in on the first difference.
    """
    view: Any = left
    if isinstance(left, bytes):
        view = memoryview(left)  # whose slices are not copies
    max_length = min(len(left) - left_start, len(right) - right_start)
    length = 0
    stride = _MAX_STRIDE
    while stride and length < max_length:
        stride = min(stride, max_length - length)
        start = left_start + length
        if right.startswith(view[start : start + stride], right_start + length):
            length += stride
        else:
            stride //= 2
    return length


def _cache_key(text: str) -> int:
    return xxh3_128_intdigest(utf8(text))


def _ids_weight(ids: "array[int]") -> int:
    return ids.itemsize * len(ids)
