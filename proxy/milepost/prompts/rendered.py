"""Makes prompts from the tokens that the engine will prefill, by rendering the chat template and tokenising it.

Milepost's own rendering is fast, and the engine's is right by definition. So where the engine can render, it renders
the first request of each *shape*, and Milepost renders the later ones if the two agreed.
"""

import re
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.request import UNKNOWN, Message
from milepost.prompts.pieces import Encoder, Piece, Row, common_length
from milepost.prompts.placing import Ruler, with_unknown_fields
from milepost.prompts.reading import Reading
from milepost_tokenizers.engine import EngineTokenizer
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.template import Build, ChatTemplate, Prepared, RenderError, joined

_MARKER_CHARACTERS = 64  # no media marker is longer, and no delimiter of the engine's own
_OPTIONS_CHARACTERS = 32  # what a request's options may add to a generation header, such as empty reasoning
_PIECE_BYTES = 500  # what a piece, and its share of the prepared messages, takes beside its text and ids
_REPLY_TOKENS = 8  # of a prompt that opens its reply without a header, the most that the next turn may write otherwise
_MOST_SHAPES = 2048


class Rendering(NamedTuple):
    """A rendered text, with what the conversation's next turn can take from it."""

    text: str = ""
    prepared: Prepared = Prepared()
    kinds: Sequence[int] = ()  # of each message; see `_kinds`


class Renderer:
    def __init__(self, template: ChatTemplate | None, engine: EngineTokenizer | None, build: Build) -> None:
        self.template, self._engine, self._build = template, engine, build
        self.added_bos = ""  # the tokenizer adds this itself, so a template's own is dropped
        self._agrees: LRUCache[int, bool] = LRUCache(_MOST_SHAPES)

    async def render(self, chat: Chat, *, settings: int, earlier: Rendering, kept: int) -> Rendering:
        """Renders a chat whose tools and first `kept` messages are those of the `earlier` rendering."""
        if self._build.old:
            chat = await sliced(_without_deferred_tools(chat))
        known = Prepared(earlier.prepared.tools, earlier.prepared.messages[:kept])
        if self._engine is None:
            return Rendering(*await self._render(chat, known))
        kinds = await sliced(_kinds(chat.messages, list(earlier.kinds[:kept])))
        # Tools' schemas vary too much to classify, and a client sends the same ones every time.
        shape = hash((frozenset(kinds), _ends_of(chat.messages), settings))
        agrees, own, prepared = self._agrees.get(shape), None, Prepared()
        if agrees is not False:
            with suppress(RenderError):
                own, prepared = await self._render(chat, known)
        if agrees and own is not None:
            return Rendering(own, prepared, kinds)
        text = await self._engine.apply_template(chat.as_body())
        if own is not None and self._agrees.get(shape) is not False:
            self._agrees[shape] = own == text
        return Rendering(text, prepared, kinds)

    def is_sure_of(self, chat: Chat) -> bool:
        """Tells whether the text is the engine's. Before a reply to be continued, it may infer reasoning tags."""
        if self._engine or chat.messages[-1]["role"] != "assistant":
            return True
        return self.template is None or not any(word in self.template.source for word in ("reasoning", "think"))

    async def _render(self, chat: Chat, known: Prepared) -> tuple[str, Prepared]:
        if self.template is None:
            raise RenderError("NoTemplate")
        steps = self.template.render_in_steps(chat.messages, chat.tools, chat.options, known=known)
        text, prepared = await sliced(steps)
        return text.removeprefix(self.added_bos), prepared


def _without_deferred_tools(chat: Chat) -> Steps[Chat]:
    """Returns the chat as an old build reads it: with every tool described alike, and no references to them."""
    tools, messages = list(chat.tools), list(chat.messages)
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if isinstance(function, dict) and "defer_loading" in function:
            tools[index] = {**tool, "function": {name: function[name] for name in function if name != "defer_loading"}}
    for index, message in enumerate(messages):
        if _has_reference(message):
            messages[index] = {**message, "content": joined(message["content"], "")}
        yield
    return Chat(messages, tools, chat.options, chat.media)


def _has_reference(message: Message) -> bool:
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] == "tool_reference" for part in content)


def _kinds(messages: Sequence[Message], kinds: list[int]) -> Steps[list[int]]:
    """Extends `kinds` to every message. Messages of one kind take the same branches in a template and in the engine.

    A kind never leaves this process, so Python's own hash will do.
    """
    for message in messages[len(kinds) :]:
        role, content = message["role"], message["content"]
        parts = 3 if isinstance(content, str) else min(len(content), 2)
        is_late_system = role == "system" and bool(kinds)
        refers = role == "tool" and _has_reference(message)
        several_calls = len(message.get("tool_calls", ())) > 1
        kinds.append(hash((*message, role, parts, not content, is_late_system, refers, several_calls)))
        yield
    return kinds


def _ends_of(messages: Sequence[Message]) -> tuple[str, str, bool]:
    """Returns the first and last roles, and whether there is reasoning before the last question.

    A template keeps or drops such reasoning by a setting that the engine's flags may have changed.
    """
    asked = reasoned = False
    for message in reversed(messages):
        if asked and "reasoning_content" in message:
            reasoned = True
            break
        asked = asked or message["role"] == "user"
    return messages[0]["role"], messages[-1]["role"], reasoned


class Header(NamedTuple):
    """The start of a message."""

    position: int
    role: str  # "user", "assistant", or "" for any other
    offset: int = 0  # in the rendered text
    user_start: bool = False  # llama.cpp finds its delimiter for a user's message here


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

    def add(self, row: Row, offset: int, pieces: Sequence[tuple[str, Piece]]) -> Steps[None]:
        """Adds pieces to the row, and notes where each lies. The first starts at `offset` in the text."""
        for text, piece in pieces:
            self.offsets.append(offset)
            self.positions.append(row.ends[-1])
            self.blocks.append(len(row.ends))
            self.ids.append(piece.ids)
            row.add(piece)
            offset += len(text)
            yield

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


_NOTHING = (Rendering(), Row.of_scope(b""), _Places())  # what a first turn starts from


class Tokenised(NamedTuple):
    prompt: Prompt
    ids: "Sequence[array[int]]"
    is_sure: bool = True  # the messages were rendered just as the backend will render them
    user_starts: Sequence[int] = ()
    # The next turn starts from these. The row's keys are those from before the messages' unknown fields changed them.
    resume: tuple[Rendering, Row, _Places] | None = None

    @property
    def weight(self) -> int:
        text = sys.getsizeof(self.resume[0].text) if self.resume else 0
        return text + 5 * self.prompt.tokens + _PIECE_BYTES * len(self.ids)


class Rendered:
    def __init__(self, renderer: Renderer, encoder: Encoder, layout: Layout, delimiters: "list[array[int]]") -> None:
        """`delimiters` are the user's and the tool's of the template's `Family`, in tokens, as the engine has them."""
        self._renderer, self._encoder, self._layout = renderer, encoder, layout
        self._user_delimiter, self._tool_delimiter = delimiters
        vocabulary = encoder.vocabulary
        self._prefix, self._suffix = Piece.of_ids(vocabulary.prefix), Piece.of_ids(vocabulary.suffix)
        self._opener = re.compile("|".join(map(re.escape, layout.openers)) or "(?!)")
        # A piece stands if its text does, and so does whatever could mark its end or complete its header.
        self._lookahead = max(map(len, [*vocabulary.specials, layout.user, layout.assistant])) + _MARKER_CHARACTERS

    async def raw(self, scope: bytes, request: Raw) -> Tokenised:
        pieces = []
        for index, part in enumerate(request.parts):
            if isinstance(part, list):
                pieces += await sliced(self._encoder.pieces_of_ids(array("I", part)))
                continue
            own = [piece for _, piece in await self._encoder.pieces(part, request.media)]
            pieces += own if index else [self._prefix, *own, self._suffix]
        row = Row.of_scope(scope)
        await sliced(row.add_each(pieces))
        return Tokenised(row.raw_prompt(), [piece.ids for piece in pieces])

    async def chat(self, scope: bytes, chat: Chat, reading: Reading, earlier: Tokenised | None) -> Tokenised:
        """Tokenises a chat, from the first piece whose text differs from the `earlier` turn's."""
        before, old_row, old_places = earlier.resume if earlier and earlier.resume else _NOTHING
        rendering = await self._renderer.render(chat, settings=reading.settings, earlier=before, kept=reading.kept or 0)
        text = rendering.text
        unchanged = bisect_right(old_places.offsets, common_length(before.text, text) - self._lookahead) - 1
        if unchanged > 0:
            row, places = old_row.cut(old_places.blocks[unchanged]), old_places.cut(unchanged)
            start = old_places.offsets[unchanged]
        else:
            row, places, start = Row.of_scope(scope), _Places(), 0
            row.add(self._prefix)
        first_new = len(places.offsets)
        await sliced(places.add(row, start, await self._encoder.pieces(text[start:], chat.media)))

        ruler = Ruler(self._encoder, text, places.offsets or [0], places.positions or [0])
        offsets = [found.start() for found in self._opener.finditer(text, start)]
        positions = dict(zip(places.offsets[first_new:], places.positions[first_new:], strict=True))
        if not all(map(positions.__contains__, offsets)):  # some header is no special token
            positions = dict(zip(offsets, await ruler.measure(offsets), strict=True))
        found = [(offset, positions[offset]) for offset in offsets]
        await sliced(self._add_headers(places, text, found, tokens=row.ends[-1]))
        row.add(self._suffix)

        headers = places.headers
        prompt = marked_prompt(row, headers, self._opens_reply(chat, text, headers))
        has_unknown = has_unknown_fields(chat)
        if has_unknown:
            starts, skip = [header.offset for header in headers], len(self._layout.generation)
            prompt = await with_unknown_fields(prompt, chat, ruler, headers=starts, skip=skip)
        return Tokenised(
            prompt,
            ids=[self._prefix.ids, *places.ids, self._suffix.ids],
            is_sure=not has_unknown and self._renderer.is_sure_of(chat),
            user_starts=[header.position for header in headers if header.user_start],
            resume=(rendering, row, places),
        )

    def _add_headers(self, places: _Places, text: str, found: Iterable[tuple[int, int]], *, tokens: int) -> Steps[None]:
        """Notes a header at each offset and position that was `found`, with the role of its message."""
        layout, headers, special = self._layout, places.headers, self._encoder.vocabulary.special
        for offset, counted in found:
            # White space before a marker that is plain text may have been counted as one token too few or too many.
            near = (counted,) if special.match(text, offset) else (counted, counted + 1, counted - 1)
            delimited = next((at for at in near if places.has_at(at, self._user_delimiter)), None)
            position = counted if delimited is None else delimited
            user_start = delimited is not None and not places.has_at(position, self._tool_delimiter)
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


def has_unknown_fields(chat: Chat) -> bool:
    return any(UNKNOWN in message for message in chat.messages)


def marked_prompt(row: Row, headers: Sequence[Header], opens_reply: bool) -> Prompt:
    """Returns the row as a prompt. `opens_reply` says that the last header is that of the reply to come.

    It is not where a template keeps a whole loop of calls and results in one turn of the model's, as Gemma 4's does.
    """
    keys, ends = bytes(row.keys), row.ends
    last = headers[-1].position if headers and opens_reply else ends[-1] - _REPLY_TOKENS
    blocks = bisect_right(ends, last, hi=len(ends) - 1)  # only whole blocks are sure to match the next turn
    last_message_end = ends[blocks - 1] if blocks else 0
    if not headers:
        return Prompt(keys, ends, first_turn_end=last_message_end, last_message_end=last_message_end)
    system_end = next((header.position for header in headers if header.role == "user"), headers[-1].position)
    last_message_end = max(last_message_end, system_end)
    replies = (header.position for header in headers if header.role == "assistant" and header.position > system_end)
    first_turn_end = min(next(replies, last_message_end), last_message_end)
    boundaries = [header.position for header in headers if header.position]
    return Prompt(keys, ends, system_end, first_turn_end, last_message_end, boundaries)
