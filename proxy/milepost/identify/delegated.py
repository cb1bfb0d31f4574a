"""Prompts from an engine that tokenises whole requests. Its ids are cut at special tokens, just as text would be."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from milepost.cache.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.identify.encoder import id_pieces
from milepost.identify.pieces import Piece, Row
from milepost.identify.rendered import Tokenised
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.vocabulary import Vocabulary
from milepost_tokenizers.whole import WholeTokenizer


class Headers(NamedTuple):
    """A `Layout`, in token ids."""

    openers: frozenset[int]
    user: "array[int]"
    assistant: "array[int]"


class Delegated:
    def __init__(self, tokenizer: WholeTokenizer, vocabulary: Vocabulary, headers: Headers) -> None:
        self._tokenizer, self._vocabulary, self._headers = tokenizer, vocabulary, headers

    async def raw(self, scope: bytes, request: Raw) -> Tokenised:
        ids = array("I")
        for part in request.parts:
            if isinstance(part, list):
                ids.fromlist(part)
            else:
                ids += (await self._tokenizer.encode([part]))[0] if ids else await self._tokenizer.encode_prompt(part)
        row, _ = await sliced(self._lay(scope, ids))
        return Tokenised(row.raw_prompt(), [ids])

    async def chat(self, scope: bytes, chat: Chat, earlier: Tokenised | None = None, kept: int = 0) -> Tokenised:
        """An earlier turn is no help, since only the engine knows what its template makes of this one."""
        ids = await self._tokenizer.encode_chat(chat.messages, chat.tools, chat.options)
        row, starts = await sliced(self._lay(scope, ids))
        if not starts:
            settled = row.ends[max(len(row.ends) - 2, 0)]
            return Tokenised(Prompt(bytes(row.keys), row.ends, 0, settled, settled), [ids])
        root = _first(ids, starts, self._headers.user, -1)
        opening = _first(ids, starts, self._headers.assistant, root)
        boundaries = starts if starts[0] else starts[1:]
        return Tokenised(Prompt(bytes(row.keys), row.ends, root, opening, starts[-1], boundaries), [ids])

    def _lay(self, scope: bytes, ids: "array[int]") -> Steps[tuple[Row, list[int]]]:
        row, starts = Row(), []
        row.add(Piece.opaque(scope))
        for piece in (yield from id_pieces(ids, self._vocabulary)):
            if ids[row.tokens] in self._headers.openers:
                starts.append(row.tokens)
            row.add(piece)
            yield
        return row, starts


def _first(ids: "array[int]", starts: Sequence[int], header: "array[int]", after: int) -> int:
    return next((at for at in starts if at > after and ids[at : at + len(header)] == header), starts[-1])
