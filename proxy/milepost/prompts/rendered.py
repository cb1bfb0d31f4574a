"""Make prompts from the very tokens that the engine will prefill.

A chat is rendered (`renderer`), cut into pieces and tokenised (`pieces`). Its *headers*, with which
the template opens each message, are then looked for in the text, to tell where messages start.

An *offset* counts characters in the rendered text, and a *position* counts tokens in the prompt.
"""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.request import UNKNOWN
from milepost.prompts.pieces import Encoder, Piece, Row, common_length
from milepost.prompts.placing import Ruler, with_unknown_fields
from milepost.prompts.reading import Reading
from milepost.prompts.renderer import Renderer, Rendering
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.vocabulary import any_of

_MAX_MARKER_CHARACTERS = 64  # of a media marker, or of a delimiter of the engine's own
# What a request's options may add to the header of the reply, such as empty reasoning.
_MAX_OPTIONS_CHARACTERS = 32
# Where a prompt opens its reply without a header, the most that the next turn may write otherwise.
_MAX_REPLY_OPENING_TOKENS = 8
_TOKEN_BYTES = 5  # the memory that an id takes, with its share of its block
_PIECE_BYTES = 500  # what a piece takes besides, with its share of the prepared messages


class _Header(NamedTuple):
    """The start of a message in a rendered text."""

    position: int
    offset: int
    role: str  # "user", "assistant", or "" for any other
    is_user_start: bool  # llama.cpp finds its delimiter for a user's message here


@dataclass(slots=True)
class _Places:
    """Where the pieces and the headers of a rendered text lie. The first four lists go by piece."""

    offsets: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    blocks_before: list[int] = field(default_factory=list)
    ids: "list[array[int]]" = field(default_factory=list)
    headers: list[_Header] = field(default_factory=list)

    def cut(self, pieces: int) -> "_Places":
        """Return a copy that has only the first pieces, and the headers within those."""
        headers = bisect_left(self.headers, self.offsets[pieces], key=attrgetter("offset"))
        return _Places(
            self.offsets[:pieces],
            self.positions[:pieces],
            self.blocks_before[:pieces],
            self.ids[:pieces],
            self.headers[:headers],
        )

    def add(self, row: Row, offset: int, pieces: Sequence[tuple[str, Piece]]) -> Steps[None]:
        """Add pieces to a row, and note where each lies. The first starts at `offset`."""
        for text, piece in pieces:
            self.offsets.append(offset)
            self.positions.append(row.ends[-1])
            self.blocks_before.append(len(row.ends))
            self.ids.append(piece.ids)
            row.add(piece)
            offset += len(text)
            yield

    def has_tokens_at(self, position: int, wanted: "array[int]") -> bool:
        """Tell whether the `wanted` tokens start at a position. An empty list is never found."""
        piece = bisect_right(self.positions, position) - 1
        if piece < 0 or not wanted:
            return False
        start = position - self.positions[piece]
        found = self.ids[piece][start : start + len(wanted)]
        for next_ids in self.ids[piece + 1 : piece + len(wanted)]:
            found += next_ids[: len(wanted) - len(found)]
        return found == wanted


class _Resume(NamedTuple):
    """What the conversation's next turn starts from."""

    rendering: Rendering
    row: Row  # with the keys as they were before any message's unknown fields changed them
    places: _Places


_FIRST_TURN = _Resume(Rendering(), Row.of_scope(b""), _Places())


class Tokenised(NamedTuple):
    """A prompt that was made from the model's own tokens."""

    prompt: Prompt
    ids: "Sequence[array[int]]"  # piece by piece
    is_sure: bool = True  # the messages were rendered just as the backend will render them
    user_starts: Sequence[int] = ()
    resume: _Resume | None = None

    @property
    def weight(self) -> int:
        """Return roughly the bytes of memory that keeping this takes."""
        weight = _TOKEN_BYTES * self.prompt.tokens + _PIECE_BYTES * len(self.ids)
        if self.resume is not None:
            weight += sys.getsizeof(self.resume.rendering.text)
        return weight


class Rendered:
    """Makes one model's prompts with its own template and tokenizer."""

    def __init__(
        self,
        renderer: Renderer,
        encoder: Encoder,
        layout: Layout,
        *,
        user_delimiter: "array[int]",
        tool_delimiter: "array[int]",
    ) -> None:
        """Take the model's parts. The delimiters are the template's `Family`'s, as tokens."""
        self._renderer = renderer
        self._encoder = encoder
        self._layout = layout
        self._user_delimiter = user_delimiter
        self._tool_delimiter = tool_delimiter
        vocabulary = encoder.vocabulary
        self._prefix = Piece.of_ids(vocabulary.prefix)
        self._suffix = Piece.of_ids(vocabulary.suffix)
        self._opener = any_of(layout.openers)
        # A piece is unchanged only if the text after it is too, as far as that could mark the
        # piece's end or complete its header.
        longest_mark = max(map(len, [*vocabulary.specials, layout.user, layout.assistant]))
        self._lookahead_characters = longest_mark + _MAX_MARKER_CHARACTERS

    async def raw(self, scope: bytes, request: Raw) -> Tokenised:
        """Tokenise a prompt that passes through no template."""
        pieces = []
        for index, part in enumerate(request.parts):
            if isinstance(part, list):
                pieces += await sliced(self._encoder.pieces_of_ids(array("I", part)))
                continue
            text_pieces = [piece for _, piece in await self._encoder.pieces(part, request.media)]
            if index == 0:  # the engine adds tokens such as BOS only around a text that comes first
                text_pieces = [self._prefix, *text_pieces, self._suffix]
            pieces += text_pieces
        row = Row.of_scope(scope)
        await sliced(row.add_all(pieces))
        return Tokenised(row.raw_prompt(), [piece.ids for piece in pieces])

    async def chat(
        self,
        scope: bytes,
        chat: Chat,
        reading: Reading,
        earlier: Tokenised | None,
    ) -> Tokenised:
        """Render and tokenise a chat, from the first piece that differs from the `earlier` turn."""
        previous = _FIRST_TURN
        if earlier is not None and earlier.resume is not None:
            previous = earlier.resume
        rendering = await self._renderer.render(
            chat,
            settings=reading.settings,
            earlier=previous.rendering,
            kept=reading.kept_messages or 0,
        )
        text = rendering.text

        row, places, new_offset = self._unchanged_start(scope, previous, rendering)
        new_pieces = await self._encoder.pieces(text[new_offset:], chat.media)
        await sliced(places.add(row, new_offset, new_pieces))

        ruler = Ruler(self._encoder, text, places.offsets or [0], places.positions or [0])
        offsets = [opener.start() for opener in self._opener.finditer(text, new_offset)]
        positions = _piece_positions(places, offsets, new_offset)
        if positions is None:  # some header is no special token, and so lies inside a piece
            positions = await ruler.measure(offsets)
        openers = zip(offsets, positions, strict=True)
        await sliced(self._add_headers(places, text, openers, tokens=row.tokens))
        row.add(self._suffix)

        headers = places.headers
        prompt = _marked_prompt(row, headers, self._ends_with_reply_header(chat, text, headers))
        has_unknown_fields = any(UNKNOWN in message for message in chat.messages)
        if has_unknown_fields:
            prompt = await with_unknown_fields(
                prompt,
                chat,
                ruler,
                header_offsets=[header.offset for header in headers],
                header_length=len(self._layout.generation),
            )
        return Tokenised(
            prompt,
            ids=[self._prefix.ids, *places.ids, self._suffix.ids],
            is_sure=not has_unknown_fields and self._renderer.is_sure_of(chat),
            user_starts=[header.position for header in headers if header.is_user_start],
            resume=_Resume(rendering, row, places),
        )

    def _unchanged_start(
        self,
        scope: bytes,
        previous: _Resume,
        rendering: Rendering,
    ) -> tuple[Row, _Places, int]:
        """Return the previous turn's pieces that a text still starts with, and the offset after."""
        kept = rendering.kept_characters
        same_length = kept + common_length(previous.rendering.text, rendering.text, kept, kept)
        safe_length = same_length - self._lookahead_characters
        pieces = bisect_right(previous.places.offsets, safe_length) - 1
        if pieces <= 0:
            row = Row.of_scope(scope)
            row.add(self._prefix)
            return row, _Places(), 0
        row = previous.row.cut(previous.places.blocks_before[pieces])
        return row, previous.places.cut(pieces), previous.places.offsets[pieces]

    def _add_headers(
        self,
        places: _Places,
        text: str,
        openers: Iterable[tuple[int, int]],
        *,
        tokens: int,
    ) -> Steps[None]:
        """Note a header for each opener's offset and position, within the prompt's `tokens`."""
        headers = places.headers
        for offset, position in openers:
            header = self._header_at(places, text, offset, position)
            is_after_last = not headers or header.position > headers[-1].position
            if is_after_last and header.position < tokens:
                headers.append(header)
            yield

    def _header_at(self, places: _Places, text: str, offset: int, position: int) -> _Header:
        """Return the header that starts at an offset, whose position has been measured."""
        candidates = [position]
        is_special_token = self._encoder.vocabulary.special.match(text, offset)
        if not is_special_token:  # the white space before it may have been miscounted by a token
            candidates += [position + 1, position - 1]
        is_user_start = False
        for candidate in candidates:
            if places.has_tokens_at(candidate, self._user_delimiter):
                position = candidate
                is_user_start = not places.has_tokens_at(position, self._tool_delimiter)
                break

        layout = self._layout
        if is_user_start or _is_at(text, offset, layout.user):
            role = "user"
        elif _is_at(text, offset, layout.assistant):
            role = "assistant"
        else:
            role = ""
        return _Header(position, offset, role, is_user_start)

    def _ends_with_reply_header(self, chat: Chat, text: str, headers: Sequence[_Header]) -> bool:
        """Tell whether the last header is that of the reply which the model is about to write.

        It is not where a template keeps a whole tool loop in one turn of the model's, as Gemma 4's.
        """
        if not headers or headers[-1].role != "assistant":
            return False
        if chat.messages[-1]["role"] == "assistant":  # the model is to continue that message
            return True
        last_message_length = len(text) - headers[-1].offset
        return last_message_length <= len(self._layout.generation) + _MAX_OPTIONS_CHARACTERS


def _is_at(text: str, offset: int, header: str) -> bool:
    """Tell whether a header stands at an offset. One that is unknown, and so empty, never does."""
    return bool(header) and text.startswith(header, offset)


def _piece_positions(places: _Places, offsets: Sequence[int], start: int) -> list[int] | None:
    """Return the positions of offsets from `start` on, or None unless a piece starts at each."""
    first = bisect_left(places.offsets, start)
    by_offset = dict(zip(places.offsets[first:], places.positions[first:], strict=True))
    try:
        return [by_offset[offset] for offset in offsets]
    except KeyError:
        return None


def _marked_prompt(row: Row, headers: Sequence[_Header], ends_with_reply_header: bool) -> Prompt:
    """Return a row as a prompt, with the ends of its system prompt, first turn and last message."""
    keys = bytes(row.keys)
    ends = row.ends
    reply_start = row.tokens - _MAX_REPLY_OPENING_TOKENS
    if ends_with_reply_header:
        reply_start = headers[-1].position
    # Only whole blocks are sure to match the next turn, and the last block never counts.
    whole_blocks = bisect_right(ends, reply_start, hi=len(ends) - 1)
    last_message_end = 0
    if whole_blocks:
        last_message_end = ends[whole_blocks - 1]
    if not headers:
        return Prompt(
            keys,
            ends,
            first_turn_end=last_message_end,
            last_message_end=last_message_end,
        )

    questions = (header.position for header in headers if header.role == "user")
    system_end = next(questions, headers[-1].position)
    last_message_end = max(last_message_end, system_end)
    replies = (header.position for header in headers if header.role == "assistant")
    first_reply = next((start for start in replies if start > system_end), last_message_end)
    first_turn_end = min(first_reply, last_message_end)
    boundaries = [header.position for header in headers if header.position > 0]
    return Prompt(keys, ends, system_end, first_turn_end, last_message_end, boundaries)
