"""Prompts from an engine that tokenises whole requests. Its ids are cut at special tokens, just as text would be."""

from array import array
from typing import NamedTuple

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.prompts.encoder import id_pieces
from milepost.prompts.landmarks import Header, marked_prompt
from milepost.prompts.offsets import Anchors, Offsets
from milepost.prompts.pieces import Piece, Row
from milepost.prompts.placing import with_unknown_fields
from milepost.prompts.rendered import Tokenised
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.vocabulary import Vocabulary
from milepost_tokenizers.whole import WholeTokenizer

_GENERATION_TOKENS = 16  # no template opens a reply with more


class Headers(NamedTuple):
    """A `Layout`, in token ids."""

    openers: frozenset[int]
    user: "array[int]"
    assistant: "array[int]"


class Delegated:
    def __init__(self, tokenizer: WholeTokenizer, vocabulary: Vocabulary, layout: Layout, headers: Headers) -> None:
        self._tokenizer, self._vocabulary, self._layout, self._headers = tokenizer, vocabulary, layout, headers
        self._offsets = Offsets(tokenizer, vocabulary)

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
        ids = await self._tokenizer.encode_chat(chat.messages_to_send(), chat.tools, chat.options)
        row, headers = await sliced(self._lay(scope, ids))
        is_bare = bool(headers) and len(ids) - headers[-1].position <= _GENERATION_TOKENS
        prompt = marked_prompt(bytes(row.keys), row.ends, headers, is_bare or chat.messages[-1]["role"] == "assistant")
        if chat.has_unknown_in_messages:
            prompt = await self._with_unknown_fields(prompt, chat, ids, headers)
        return Tokenised(prompt, [ids], [header.position for header in headers if header.role == "user"])

    async def _with_unknown_fields(self, prompt: Prompt, chat: Chat, ids: "array[int]", found: list[Header]) -> Prompt:
        text = await self._tokenizer.decode(ids)
        headers = [at for at in self._vocabulary.special_offsets(text) if text.startswith(self._layout.openers, at)]
        anchors = Anchors([0], [0])
        if len(headers) == len(found):  # else the text is not just that of the tokens, and is counted from its start
            anchors = Anchors([0, *headers], [0, *(header.position for header in found)])
        return await with_unknown_fields(
            prompt, chat, text=text, headers=headers, layout=self._layout, anchors=anchors, offsets=self._offsets
        )

    def _lay(self, scope: bytes, ids: "array[int]") -> Steps[tuple[Row, list[Header]]]:
        row, headers = Row(), []
        row.add(Piece.opaque(scope))
        for piece in (yield from id_pieces(ids, self._vocabulary)):
            if ids[row.tokens] in self._headers.openers:
                headers.append(Header(row.tokens, self._role(ids, row.tokens)))
            row.add(piece)
            yield
        return row, headers

    def _role(self, ids: "array[int]", at: int) -> str:
        for role, header in (("user", self._headers.user), ("assistant", self._headers.assistant)):
            if ids[at : at + len(header)] == header:
                return role
        return ""
