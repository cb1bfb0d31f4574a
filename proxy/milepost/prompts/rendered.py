"""Prompts from the tokens that the engine will read. Only text that has not been seen before is tokenised."""

import re
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.prompts.common import common_length
from milepost.prompts.encoder import Encoder, id_pieces
from milepost.prompts.landmarks import Header, marked_prompt
from milepost.prompts.offsets import Anchors, Offsets
from milepost.prompts.pieces import Piece, Row
from milepost.prompts.placing import with_unknown_fields
from milepost.prompts.rendering import Renderer
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.template import Prepared
from milepost_tokenizers.tokenizer import Tokenizer
from milepost_tokenizers.vocabulary import Vocabulary

_MARKER_CHARACTERS = 64  # no media marker is longer, and no delimiter of the engine's own
_OPTIONS_CHARACTERS = 32  # what a request's options may add to a generation header, such as empty reasoning
_PIECE_BYTES = 500  # what a piece, and its share of the prepared messages, takes beside its text and ids


class DelimiterIds(NamedTuple):
    """The delimiters of a template's `Family`, in tokens, since that is how the engine looks for them."""

    user: "array[int]"
    tool: "array[int]"


@dataclass(slots=True)
class _Places:
    """Where the pieces and the messages of a rendered text lie."""

    offsets: list[int] = field(default_factory=list)  # of each piece, in characters
    positions: list[int] = field(default_factory=list)  # of each, in tokens
    blocks: list[int] = field(default_factory=list)  # how many precede each
    ids: "list[array[int]]" = field(default_factory=list)  # of each
    headers: list[Header] = field(default_factory=list)

    def cut(self, pieces: int) -> "_Places":
        headers = self.headers[: bisect_left(self.headers, self.offsets[pieces], key=lambda header: header.offset)]
        return _Places(self.offsets[:pieces], self.positions[:pieces], self.blocks[:pieces], self.ids[:pieces], headers)

    def has_at(self, position: int, wanted: "array[int]") -> bool:
        """Tells whether the tokens from `position` on start with the `wanted` ones, of which there must be some."""
        piece = bisect_right(self.positions, position) - 1
        if piece < 0:
            return False
        start = position - self.positions[piece]
        found = self.ids[piece][start : start + len(wanted)]
        for ids in self.ids[piece + 1 : piece + len(wanted)]:
            found += ids[: len(wanted) - len(found)]
        return bool(wanted) and found == wanted


@dataclass(slots=True)
class Tokenised:
    prompt: Prompt
    ids: "Sequence[array[int]]"
    user_starts: Sequence[int] = ()
    plain: Prompt | None = None  # before the messages' unknown fields changed its keys; the next turn starts from it
    text: str = ""
    prepared: Prepared = field(default_factory=Prepared)
    places: _Places = field(default_factory=_Places)

    @property
    def weight(self) -> int:
        return sys.getsizeof(self.text) + 4 * self.prompt.tokens + _PIECE_BYTES * len(self.ids)


class Rendered:
    def __init__(
        self, renderer: Renderer, tokenizer: Tokenizer, vocabulary: Vocabulary, layout: Layout, delimiters: DelimiterIds
    ) -> None:
        self.renderer = renderer
        self._vocabulary, self._layout, self._delimiters = vocabulary, layout, delimiters
        self._encoder, self._offsets = Encoder(tokenizer, vocabulary), Offsets(tokenizer, vocabulary)
        self._prefix, self._suffix = Piece.of_ids(vocabulary.prefix), Piece.of_ids(vocabulary.suffix)
        self._opener = re.compile("|".join(map(re.escape, layout.openers)) or "(?!)")
        self._lookahead = max(vocabulary.longest, len(layout.user), len(layout.assistant)) + _MARKER_CHARACTERS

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
        if earlier and earlier.plain and (pieces := self._unchanged(earlier, text)) > 0:
            row, places = Row.start_of(earlier.plain, earlier.places.blocks[pieces]), earlier.places.cut(pieces)
            start = earlier.places.offsets[pieces]
        else:
            row, places = Row(), _Places()
            row.add(Piece.opaque(scope))
            row.add(self._prefix)
        await sliced(_lay(row, places, start, await self._encoder.of_text(text[start:], chat.media)))
        anchors = Anchors(places.offsets or [0], places.positions or [0])
        offsets = [found.start() for found in self._opener.finditer(text, start)]
        positions = await self._offsets.positions(text, anchors, offsets)
        await sliced(self._add_headers(places, text, zip(offsets, positions, strict=True), row.tokens))
        row.add(self._suffix)

        headers = places.headers
        prompt = plain = marked_prompt(bytes(row.keys), row.ends, headers, self._opens_reply(chat, text, headers))
        if chat.has_unknown_in_messages:
            prompt = await with_unknown_fields(
                plain,
                chat,
                text=text,
                headers=[header.offset for header in headers],
                layout=self._layout,
                anchors=anchors,
                offsets=self._offsets,
            )
        ids = list(filter(None, [self._vocabulary.prefix, *places.ids, self._vocabulary.suffix]))
        user_starts = [header.position for header in headers if header.user_start]
        return Tokenised(prompt, ids, user_starts, plain, text, rendering.prepared, places)

    def _unchanged(self, earlier: Tokenised, text: str) -> int:
        """A piece stands if its text does, and so does whatever could mark its end or complete its header."""
        return bisect_right(earlier.places.offsets, common_length(earlier.text, text) - self._lookahead) - 1

    def _add_headers(self, places: _Places, text: str, found: Iterable[tuple[int, int]], tokens: int) -> Steps[None]:
        layout, delimiters, headers = self._layout, self._delimiters, places.headers
        for offset, counted in found:
            # White space before a marker that is plain text may have been counted as one token too few or too many.
            near = (counted,) if self._vocabulary.special_at(text, offset) else (counted, counted + 1, counted - 1)
            delimited = next((at for at in near if places.has_at(at, delimiters.user)), None)
            position = counted if delimited is None else delimited
            user_start = delimited is not None and not places.has_at(position, delimiters.tool)
            role = ""
            if user_start or (layout.user and text.startswith(layout.user, offset)):
                role = "user"
            elif layout.assistant and text.startswith(layout.assistant, offset):
                role = "assistant"
            if position < tokens and (not headers or position > headers[-1].position):
                headers.append(Header(position, role, offset, user_start))
            yield

    def _opens_reply(self, chat: Chat, text: str, headers: Sequence[Header]) -> bool:
        if not headers or headers[-1].role != "assistant":
            return False
        is_bare = len(text) - headers[-1].offset <= len(self._layout.generation) + _OPTIONS_CHARACTERS
        return is_bare or chat.messages[-1]["role"] == "assistant"


def _lay(row: Row, places: _Places, offset: int, pieces: Sequence[tuple[str, Piece]]) -> Steps[None]:
    for text, piece in pieces:
        places.offsets.append(offset)
        places.positions.append(row.tokens)
        places.blocks.append(len(row.ends))
        places.ids.append(piece.ids or array("I"))
        row.add(piece)
        offset += len(text)
        yield
