"""Makes prompts through an engine that tokenises whole chats. Its ids are cut at special tokens, as text would be."""

from array import array

from milepost.dialects import Chat, Raw
from milepost.prompts.pieces import Encoder, Row
from milepost.prompts.placing import Ruler, with_unknown_fields
from milepost.prompts.reading import Reading
from milepost.prompts.rendered import Header, Tokenised, has_unknown_fields, marked_prompt
from milepost_tokenizers.engine import ChatTokenizer
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced

_GENERATION_TOKENS = 16  # no template opens a reply with more


class Delegated:
    def __init__(self, tokenizer: ChatTokenizer, encoder: Encoder, layout: Layout, roles: "list[array[int]]") -> None:
        """`roles` are the layout's headers of a user's message and of a reply, in tokens."""
        self._tokenizer, self._encoder, self._layout = tokenizer, encoder, layout
        self._roles = dict(zip(("user", "assistant"), roles, strict=True))
        self._openers = {encoder.vocabulary.specials.get(opener) for opener in layout.openers}

    async def raw(self, scope: bytes, request: Raw) -> Tokenised:
        ids = array("I")
        for part in request.parts:
            if isinstance(part, list):
                ids.fromlist(part)
            else:
                ids += (await self._tokenizer.encode([part]))[0] if ids else await self._tokenizer.encode_prompt(part)
        row, _ = await sliced(self._lay_out(scope, ids))
        return Tokenised(row.raw_prompt(), [ids])

    async def chat(self, scope: bytes, chat: Chat, reading: Reading, earlier: Tokenised | None) -> Tokenised:
        """Tokenises a chat whole. An earlier turn is no help, since only the engine knows its template."""
        ids = await self._tokenizer.encode_request(chat.as_body())
        row, headers = await sliced(self._lay_out(scope, ids))
        is_bare = bool(headers) and len(ids) - headers[-1].position <= _GENERATION_TOKENS
        prompt = marked_prompt(row, headers, is_bare or chat.messages[-1]["role"] == "assistant")
        has_unknown = has_unknown_fields(chat)
        if has_unknown:
            text = await self._tokenizer.decode(ids)
            specials = (found.start() for found in self._encoder.vocabulary.special.finditer(text))
            starts = [at for at in specials if text.startswith(self._layout.openers, at)]
            ruler = Ruler(self._encoder, text, [0], [0])
            if len(starts) == len(headers):  # else the text is not just that of the tokens, and is counted whole
                ruler = Ruler(self._encoder, text, [0, *starts], [0, *(header.position for header in headers)])
            prompt = await with_unknown_fields(prompt, chat, ruler, headers=starts, skip=len(self._layout.generation))
        user_starts = [header.position for header in headers if header.role == "user"]
        return Tokenised(prompt, [ids], is_sure=not has_unknown, user_starts=user_starts)

    def _lay_out(self, scope: bytes, ids: "array[int]") -> Steps[tuple[Row, list[Header]]]:
        row, headers = Row.of_scope(scope), []
        for piece in (yield from self._encoder.pieces_of_ids(ids)):
            at = row.ends[-1]
            if ids[at] in self._openers:
                roles = (role for role, header in self._roles.items() if ids[at : at + len(header)] == header)
                headers.append(Header(at, next(roles, "")))
            row.add(piece)
            yield
        return row, headers
