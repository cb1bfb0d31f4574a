"""Prompts from the tokens that the engine will read. Only pieces that have not been seen before are tokenised."""

import sys
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.cache.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.media import MARKER, MEDIA_TOKENS
from milepost.identify.memory import Memory
from milepost.identify.pieces import Piece, join, raw_prompt
from milepost.identify.rendering import Renderer
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.tokenizer import Run, Tokenizer
from milepost_tokenizers.vocabulary import Vocabulary

_PIECES_BYTES = 64 << 20  # about seven million tokens
_SEGMENTS_BYTES = 16 << 20


class Tokenised(NamedTuple):
    prompt: Prompt
    ids: "Sequence[array[int]]"
    unchecked: Hashable | None  # see Rendering


@dataclass(slots=True)
class _Draft:
    """Holds on to what was found, which the memories may drop while the rest is being tokenised."""

    texts: list[str] = field(default_factory=list)  # one for each piece; empty for one that came as ids
    pieces: list[Piece | None] = field(default_factory=list)
    segments: dict[str, list[str]] = field(default_factory=dict)  # of each new piece
    ids: "dict[str, array[int]]" = field(default_factory=dict)  # by segment
    missing: list[str] = field(default_factory=list)

    def add(self, piece: Piece | None, text: str = "") -> None:
        self.texts.append(text)
        self.pieces.append(piece)


class Rendered:
    def __init__(self, renderer: Renderer, tokenizer: Tokenizer, vocabulary: Vocabulary, layout: Layout) -> None:
        self.renderer = renderer
        self._tokenizer, self._vocabulary, self._layout = tokenizer, vocabulary, layout
        self._pieces: Memory[Piece] = Memory(_PIECES_BYTES)
        self._segments: Memory[array[int]] = Memory(_SEGMENTS_BYTES)

    async def prompt(self, scope: bytes, request: Chat | Raw, run: Run) -> Tokenised:
        text, unchecked = await self.renderer.render(request, run) if isinstance(request, Chat) else ("", None)
        draft = await run(self._draft, scope, request.parts if isinstance(request, Raw) else [text], request.media)
        if draft.missing:
            draft.ids.update(zip(draft.missing, await self._tokenizer.encode(draft.missing), strict=True))
        pieces = await run(self._complete, draft)
        prompt = await (run(raw_prompt, pieces) if isinstance(request, Raw) else run(self._chat, text, draft, pieces))
        return Tokenised(prompt, [piece.ids for piece in pieces if piece.ids], unchecked)

    def _draft(self, scope: bytes, parts: Sequence[str | list[int]], media: bool) -> _Draft:
        draft, vocabulary = _Draft(), self._vocabulary
        draft.add(Piece.opaque(scope))
        wrapped = isinstance(parts[0], str)
        for part in parts:
            if isinstance(part, list):
                for ids in vocabulary.split_ids(part):
                    draft.add(Piece.of_ids(ids))
                continue
            if wrapped:
                draft.add(Piece.of_ids(vocabulary.prefix))
            self._draft_text(draft, part, media)
            if wrapped:
                draft.add(Piece.of_ids(vocabulary.suffix))
            wrapped = False
        for segment in dict.fromkeys(segment for segments in draft.segments.values() for segment in segments):
            if (known := self._segments.get(segment)) is None:
                draft.missing.append(segment)
            else:
                draft.ids[segment] = known
        return draft

    def _draft_text(self, draft: _Draft, whole: str, media: bool) -> None:
        for index, part in enumerate(MARKER.split(whole) if media else [whole]):
            if index % 2:
                draft.add(Piece.opaque(part.encode(), MEDIA_TOKENS), part)
                continue
            for text in self._vocabulary.split(part):
                piece = self._pieces.get(text)
                if piece is None:
                    draft.segments[text] = self._vocabulary.segments(text)
                draft.add(piece, text)

    def _complete(self, draft: _Draft) -> list[Piece]:
        made = {}
        for text, segments in draft.segments.items():
            ids = array("I")
            for segment in segments:
                ids.extend(draft.ids[segment])
            for segment in segments[:-1]:  # a piece that grows keeps all but its last
                self._segments.put(segment, draft.ids[segment], sys.getsizeof(segment) + 4 * len(draft.ids[segment]))
            made[text] = Piece.of_ids(ids)
            self._pieces.put(text, made[text], sys.getsizeof(text) + made[text].weight)
        return [piece or made[text] for piece, text in zip(draft.pieces, draft.texts, strict=True)]

    def _chat(self, whole: str, draft: _Draft, pieces: Sequence[Piece]) -> Prompt:
        layout = self._layout
        starts: list[tuple[int, int]] = []  # of each message, in tokens and in characters
        position = offset = last_piece = 0
        for text, piece in zip(draft.texts, pieces, strict=True):
            if text.startswith(layout.openers):
                starts.append((position, offset))
            last_piece = position if text else last_piece
            position += piece.tokens
            offset += len(text)
        keys, ends = join(pieces)
        if not starts:  # the template has no special tokens between messages
            settled = last_piece or ends[max(len(ends) - 2, 0)]
            return Prompt(keys, ends, 0, settled, settled)
        settled = starts[-1][0]
        root = next((at for at, offset in starts if whole.startswith(layout.user, offset)), settled)
        opening = next(
            (at for at, offset in starts if at > root and whole.startswith(layout.assistant, offset)), settled
        )
        return Prompt(keys, ends, root, opening, settled, [at for at, _ in starts if at])
