"""Text to pieces of tokens. Each piece is tokenised once and remembered, wherever it turns up again."""

from array import array
from dataclasses import dataclass, field

from xxhash import xxh3_128_intdigest

from milepost.dialects.media import MARKER, MEDIA_TOKENS
from milepost.prompts.memory import Memory
from milepost.prompts.message_hashes import utf8
from milepost.prompts.pieces import Piece
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.tokenizer import Tokenizer
from milepost_tokenizers.vocabulary import Vocabulary

_PIECES_BYTES = 32 << 20  # about six million tokens
_SEGMENTS_BYTES = 8 << 20


@dataclass(slots=True)
class _Draft:
    """Holds on to what was found, which the memories may drop while the rest is being tokenised."""

    found: list[tuple[str, Piece | None]] = field(default_factory=list)
    segments: dict[str, list[str]] = field(default_factory=dict)  # of each new piece
    ids: "dict[str, array[int]]" = field(default_factory=dict)  # by segment
    missing: dict[str, None] = field(default_factory=dict)


class Encoder:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._pieces: Memory[Piece] = Memory(_PIECES_BYTES)
        self._segments: Memory[array[int]] = Memory(_SEGMENTS_BYTES)

    async def of_text(self, text: str, media: bool) -> list[tuple[str, Piece]]:
        draft = await sliced(self._draft(text, media))
        if draft.missing:
            draft.ids.update(zip(draft.missing, await self._tokenizer.encode(list(draft.missing)), strict=True))
        return await sliced(self._complete(draft))

    def _draft(self, whole: str, media: bool) -> Steps[_Draft]:
        draft = _Draft()
        for index, part in enumerate(MARKER.split(whole) if media else [whole]):
            if index % 2:
                draft.found.append((part, Piece.opaque(part.encode(), MEDIA_TOKENS)))
                continue
            for text in self._vocabulary.split(part):
                piece = self._pieces.get(_digest(text))
                draft.found.append((text, piece))
                if piece is None:
                    draft.segments[text] = segments = self._vocabulary.segments(text)
                    for segment in segments:
                        if (known := self._segments.get(_digest(segment))) is None:
                            draft.missing[segment] = None
                        else:
                            draft.ids[segment] = known
                        yield
                yield
        return draft

    def _complete(self, draft: _Draft) -> Steps[list[tuple[str, Piece]]]:
        made = {}
        for text, segments in draft.segments.items():
            ids = array("I")
            for segment in segments[:-1]:  # a piece that grows keeps all but its last
                ids += draft.ids[segment]
                self._segments.put(_digest(segment), draft.ids[segment], 4 * len(draft.ids[segment]))
                yield
            made[text] = Piece.of_ids(ids + draft.ids[segments[-1]])
            self._pieces.put(_digest(text), made[text], made[text].weight)
            yield
        return [(text, piece or made[text]) for text, piece in draft.found]


def id_pieces(ids: "array[int]", vocabulary: Vocabulary) -> Steps[list[Piece]]:
    """The same pieces, of a prompt that is already tokens."""
    pieces = []
    for part in (yield from vocabulary.split_ids(ids)):
        pieces.append(Piece.of_ids(part))
        yield
    return pieces


def _digest(text: str) -> int:
    return xxh3_128_intdigest(utf8(text))
