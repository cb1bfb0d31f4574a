"""Prompts from a request's structure, for when the model's template is unknown.

Keys hash the request's own bytes, so they are the same whatever counts the tokens and however counts are scaled.
"""

import json
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_128_intdigest, xxh32_digest

from milepost.core.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.fields import UNKNOWN
from milepost.dialects.media import MARKER, MEDIA_TOKENS
from milepost.dialects.request import SYSTEM_ROLES, Message, texts
from milepost.prompts.memory import Memory
from milepost.prompts.message_hashes import utf8
from milepost.prompts.pieces import Piece, Row
from milepost_tokenizers.counters import Counter
from milepost_tokenizers.steps import Steps

_BLOCK_BYTES = 256
_PIECE_BYTES = 32 * _BLOCK_BYTES  # a long text is several pieces, so that only its end is new when it grows
_MEMORY_BYTES = 8 << 20
_HEADER_TOKENS = 5  # the role and the marks around a message
_CALL_TOKENS = 16  # the wrapping of a tool call


def _header(role: str) -> Piece:
    return Piece.opaque(utf8(f"role {role}"), _HEADER_TOKENS)


_HEADERS = {role: _header(role) for role in (*SYSTEM_ROLES, "user", "assistant", "tool")}


class Outlaid(NamedTuple):
    prompt: Prompt
    blocks: list[int]  # how many precede each message, and then how many precede the reply
    user_starts: list[int]


class Structural:
    def __init__(self, count: Counter) -> None:
        self._count = count
        self._memory: Memory[Piece] = Memory(_MEMORY_BYTES)

    def raw(self, scope: bytes, request: Raw) -> Steps[Prompt]:
        row = Row()
        row.add(Piece.opaque(scope))
        for part in request.parts:
            if isinstance(part, str):
                yield from self._text(row, part, request.media)
            else:
                row.add(Piece.of_ids(array("I", part)))
                yield
        return row.raw_prompt()

    def chat(self, scope: bytes, chat: Chat, earlier: Outlaid | None = None, kept: int = 0) -> Steps[Outlaid]:
        """`earlier` has the same scope, tools, options and first `kept` messages."""
        if earlier:
            row, blocks = Row.start_of(earlier.prompt, earlier.blocks[kept]), earlier.blocks[:kept]
        else:
            row, blocks = Row(), []
            row.add(Piece.opaque(scope))
            for tool in chat.tools:
                yield from self._text(row, json.dumps(tool, ensure_ascii=False), media=False)
            if chat.options:
                row.add(Piece.opaque(json.dumps(chat.options, sort_keys=True).encode()))
        blocks += yield from self._messages(row, chat, len(blocks))
        starts = _starts(row, chat, blocks)
        marks = _landmarks(starts, chat.messages)
        prompt = Prompt(bytes(row.keys), row.ends, *marks, starts if starts[0] else starts[1:])
        return Outlaid(prompt, blocks, _user_starts(starts, chat.messages))

    def extend(self, earlier: Prompt, chat: Chat, covered: int) -> Steps[tuple[Prompt, list[int]]]:
        """Returns `earlier`, which holds the first `covered` messages, with the rest, and the user starts in those."""
        if covered == len(chat.messages):
            return earlier, []
        replied = earlier.tokens > earlier.system_end  # it is a whole request, which ends by opening a reply
        opened = replied and chat.messages[covered]["role"] == "assistant"
        row = Row.start_of(earlier, len(earlier.ends))
        starts = _starts(row, chat, (yield from self._messages(row, chat, covered, opened)))
        opening = earlier.first_turn_end if replied else _landmarks(starts, chat.messages[covered:])[1]
        boundaries = [*earlier.boundaries, *filter(None, starts[opened:])]
        settled = boundaries[-1] if boundaries else 0
        prompt = Prompt(bytes(row.keys), row.ends, earlier.system_end, opening, settled, boundaries)
        return prompt, _user_starts(starts, chat.messages[covered:])

    def extend_raw(self, earlier: Prompt, rest: bytes) -> Steps[Prompt]:
        row = Row.start_of(earlier, len(earlier.ends))
        yield from self._blocks(row, rest)
        return row.raw_prompt()

    def _messages(self, row: Row, chat: Chat, start: int, opened: bool = False) -> Steps[list[int]]:
        blocks = []
        for message in chat.messages[start:]:
            blocks.append(len(row.ends))
            if not opened:
                row.add(_HEADERS.get(message["role"]) or _header(message["role"]))
            opened = False
            yield from self._message(row, message, chat.media)
        blocks.append(len(row.ends))
        if chat.messages[-1]["role"] != "assistant":  # the next turn's reply will start with this same header
            row.add(_HEADERS["assistant"])
        return blocks

    def _message(self, row: Row, message: Message, media: bool) -> Steps[None]:
        if UNKNOWN in message:
            row.add(Piece.opaque(message[UNKNOWN].encode()))
        if "name" in message or "tool_call_id" in message:
            row.add(Piece.opaque(utf8(f"from {message.get('name')} {message.get('tool_call_id')}")))
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            row.add(Piece.opaque(b"reasoning"))
            yield from self._blocks(row, utf8(reasoning))
        for text in texts(message):
            yield from self._text(row, text, media)
        for call in message.get("tool_calls", ()):
            row.add(Piece.opaque(utf8(f"call {call['function']['name']} {call.get('id')}"), _CALL_TOKENS))
            yield from self._blocks(row, utf8(call["function"]["arguments"]))
        yield

    def _text(self, row: Row, text: str, media: bool) -> Steps[None]:
        for index, part in enumerate(MARKER.split(text) if media else [text]):
            if index % 2:
                row.add(Piece.opaque(utf8(part), MEDIA_TOKENS))
            else:
                yield from self._blocks(row, utf8(part))

    def _blocks(self, row: Row, data: bytes) -> Steps[None]:
        for start in range(0, len(data), _PIECE_BYTES):
            text = data[start : start + _PIECE_BYTES]
            if len(text) <= _BLOCK_BYTES:  # counted sooner than looked up
                row.add_block(xxh32_digest(text), self._count(text))
                continue
            piece = self._memory.get(digest := xxh3_128_intdigest(text))
            if piece is None:
                blocks = [text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES)]
                sizes = array("I", map(self._count, blocks))
                piece = Piece(b"".join(map(xxh32_digest, blocks)), sizes, sum(sizes))
                self._memory.put(digest, piece, piece.weight)
            row.add(piece)
            yield


def _starts(row: Row, chat: Chat, blocks: Sequence[int]) -> list[int]:
    """Where each message starts, and the reply unless it continues the last message."""
    ends = row.ends
    return [ends[count - 1] for count in (blocks[:-1] if chat.messages[-1]["role"] == "assistant" else blocks)]


def _user_starts(starts: Sequence[int], messages: Sequence[Message]) -> list[int]:
    return [at for at, message in zip(starts, messages, strict=False) if message["role"] == "user"]


def _landmarks(starts: Sequence[int], messages: Sequence[Message]) -> tuple[int, int, int]:
    """The root, the opening and the settled position."""
    root, asked = None, False
    for at, message in zip(starts, messages, strict=False):
        role = message["role"]
        if role == "assistant" and asked and root is not None:
            return root, at, starts[-1]
        if root is None and role not in SYSTEM_ROLES:
            root = at
        asked = asked or role == "user"
    return starts[-1] if root is None else root, starts[-1], starts[-1]
