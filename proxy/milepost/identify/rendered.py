"""Prompts from the tokens that the engine will read. Only text that has not been seen before is tokenised."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from milepost.cache.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.identify.common import common_length
from milepost.identify.encoder import Encoder, id_pieces
from milepost.identify.pieces import Piece, Row
from milepost.identify.rendering import Renderer
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.template import Prepared
from milepost_tokenizers.vocabulary import Vocabulary

_MARKER_CHARACTERS = 32  # no media marker is longer
_PIECE_BYTES = 400  # what a piece, and its share of the prepared messages, takes beside its text and ids


@dataclass(slots=True)
class _Places:
    """Where the pieces of a rendered text lie."""

    offsets: list[int] = field(default_factory=list)  # of each, in characters
    blocks: list[int] = field(default_factory=list)  # how many precede each
    ids: "list[array[int]]" = field(default_factory=list)  # of each
    openers: list[int] = field(default_factory=list)  # the pieces that start a message

    def cut(self, pieces: int) -> "_Places":
        openers = self.openers[: bisect_left(self.openers, pieces)]
        return _Places(self.offsets[:pieces], self.blocks[:pieces], self.ids[:pieces], openers)


@dataclass(slots=True)
class Tokenised:
    prompt: Prompt
    ids: "Sequence[array[int]]"
    unchecked: Hashable | None = None  # see Rendering
    text: str = ""
    prepared: Prepared = field(default_factory=Prepared)
    places: _Places = field(default_factory=_Places)

    @property
    def weight(self) -> int:
        return sys.getsizeof(self.text) + 4 * self.prompt.tokens + _PIECE_BYTES * len(self.ids)


class Rendered:
    def __init__(self, renderer: Renderer, encoder: Encoder, vocabulary: Vocabulary, layout: Layout) -> None:
        self.renderer = renderer
        self._encoder, self._vocabulary, self._layout = encoder, vocabulary, layout
        self._prefix, self._suffix = Piece.of_ids(vocabulary.prefix), Piece.of_ids(vocabulary.suffix)

    async def raw(self, scope: bytes, request: Raw) -> Tokenised:
        pieces = [Piece.opaque(scope)]
        for index, part in enumerate(request.parts):
            if isinstance(part, list):
                pieces += await sliced(id_pieces(array("I", part), self._vocabulary))
                continue
            own = [piece for _, piece in await self._encoder.of_text(part, request.media)]
            pieces += own if index else [self._prefix, *own, self._suffix]
        row = await sliced(Row.of(pieces))
        return Tokenised(row.raw_prompt(), [piece.ids for piece in pieces if piece.ids])

    async def chat(self, scope: bytes, chat: Chat, earlier: Tokenised | None = None, kept: int = 0) -> Tokenised:
        """`earlier` has the same scope, tools and first `kept` messages."""
        rendering = await self.renderer.render(chat, earlier.prepared.cut(kept) if earlier else Prepared())
        text, start = rendering.text, 0
        if earlier and (pieces := self._unchanged(earlier, text)) > 0:
            row, places = Row.start_of(earlier.prompt, earlier.places.blocks[pieces]), earlier.places.cut(pieces)
            start = earlier.places.offsets[pieces]
        else:
            row, places = Row(), _Places()
            row.add(Piece.opaque(scope))
            row.add(self._prefix)
        await sliced(self._lay(row, places, start, await self._encoder.of_text(text[start:], chat.media)))
        row.add(self._suffix)
        ids = list(filter(None, [self._vocabulary.prefix, *places.ids, self._vocabulary.suffix]))
        return Tokenised(self._prompt(row, places, text), ids, rendering.unchecked, text, rendering.prepared, places)

    def _unchanged(self, earlier: Tokenised, text: str) -> int:
        """A piece stands if its text does, and so does whatever could mark its end."""
        safe = common_length(earlier.text, text) - self._vocabulary.longest - _MARKER_CHARACTERS
        return bisect_right(earlier.places.offsets, safe) - 1

    def _lay(self, row: Row, places: _Places, offset: int, pieces: Sequence[tuple[str, Piece]]) -> Steps[None]:
        for text, piece in pieces:
            if text.startswith(self._layout.openers):
                places.openers.append(len(places.offsets))
            places.offsets.append(offset)
            places.blocks.append(len(row.ends))
            places.ids.append(piece.ids or array("I"))
            row.add(piece)
            offset += len(text)
            yield

    def _prompt(self, row: Row, places: _Places, text: str) -> Prompt:
        keys, ends, blocks, layout = bytes(row.keys), row.ends, places.blocks, self._layout
        starts = [ends[blocks[piece] - 1] for piece in places.openers]
        if not starts:  # the template has no special tokens between messages
            settled = (ends[blocks[-1] - 1] if blocks else 0) or ends[max(len(ends) - 2, 0)]
            return Prompt(keys, ends, 0, settled, settled)

        def first(header: str, after: int) -> int:
            found = zip(starts, places.openers, strict=True)
            return next(
                (at for at, piece in found if at > after and text.startswith(header, places.offsets[piece])), starts[-1]
            )

        root = first(layout.user, -1)
        return Prompt(keys, ends, root, first(layout.assistant, root), starts[-1], starts if starts[0] else starts[1:])
