"""Prompts from a request's structure, for when the model's template is unknown.

Keys hash the request's own bytes, so they are the same whatever counts the tokens and however counts are scaled.
"""

import json
from array import array
from collections.abc import Iterator, Sequence

from xxhash import xxh32_digest

from milepost.cache.prompt import Prompt
from milepost.dialects import Chat, Raw
from milepost.dialects.media import MARKER, MEDIA_TOKENS
from milepost.dialects.request import Message
from milepost.identify.memory import Memory
from milepost.identify.outline import SYSTEM_ROLES, texts, utf8
from milepost.identify.pieces import Piece, join, raw_prompt
from milepost_tokenizers.counters import Counter

_BLOCK_BYTES = 256
_PIECE_BYTES = 32 * _BLOCK_BYTES  # a long text is several pieces, so that only its end is new when it grows
_MEMORY_BYTES = 32 << 20
_HEADER_TOKENS = 5  # the role and the marks around a message
_CALL_TOKENS = 16  # the wrapping of a tool call


def _header(role: str) -> Piece:
    return Piece.opaque(utf8(f"role {role}"), _HEADER_TOKENS)


_REPLY = _header("assistant")


class Structural:
    def __init__(self, count: Counter) -> None:
        self._count = count
        self._memory: Memory[Piece] = Memory(_MEMORY_BYTES)

    def prompt(self, scope: bytes, request: Chat | Raw) -> Prompt:
        pieces = [Piece.opaque(scope)]
        if isinstance(request, Raw):
            for part in request.parts:
                pieces += self._text(part, request.media) if isinstance(part, str) else [Piece.of_ids(array("I", part))]
            return raw_prompt(pieces)
        for tool in request.tools:
            pieces += self._text(json.dumps(tool, ensure_ascii=False), media=False)
        if request.options:
            pieces.append(Piece.opaque(json.dumps(request.options, sort_keys=True).encode()))
        return self._conversation(pieces, request, 0)

    def extend(self, earlier: Prompt, chat: Chat, covered: int) -> Prompt:
        """`earlier`, which holds the first `covered` messages, followed by the rest."""
        if covered == len(chat.messages):
            return earlier
        replied = earlier.tokens > earlier.root  # it is a whole request, which ends by opening a reply
        opened = replied and chat.messages[covered]["role"] == "assistant"
        prompt = self._conversation([Piece.of_prompt(earlier)], chat, covered, opened)
        opening = earlier.opening if replied else prompt.opening
        boundaries = [*earlier.boundaries, *prompt.boundaries]
        settled = boundaries[-1] if boundaries else 0
        return Prompt(prompt.keys, prompt.ends, earlier.root, opening, settled, boundaries)

    def extend_raw(self, earlier: Prompt, rest: bytes) -> Prompt:
        return raw_prompt([Piece.of_prompt(earlier), *self._blocks(rest)])

    def _conversation(self, pieces: list[Piece], chat: Chat, start: int, opened: bool = False) -> Prompt:
        messages = list(chat.messages[start:])
        if messages[-1]["role"] != "assistant":  # the next turn's reply will start with this same header
            messages.append({"role": "assistant", "content": ""})
        position = sum(piece.tokens for piece in pieces)
        starts: list[tuple[int, str]] = []
        for message in messages:
            added = list(self._message(message, chat.media))
            if not opened:
                starts.append((position, message["role"]))
                added.insert(0, _REPLY if message["role"] == "assistant" else _header(message["role"]))
            opened = False
            pieces += added
            position += sum(piece.tokens for piece in added)
        return Prompt(*join(pieces), *_landmarks(starts), [at for at, _ in starts if at])

    def _message(self, message: Message, media: bool) -> Iterator[Piece]:
        if "name" in message or "tool_call_id" in message:
            yield Piece.opaque(utf8(f"from {message.get('name')} {message.get('tool_call_id')}"))
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            yield Piece.opaque(b"reasoning")
            yield from self._text(reasoning, media=False)
        for text in texts(message):
            yield from self._text(text, media)
        for call in message.get("tool_calls", ()):
            yield Piece.opaque(utf8(f"call {call['function']['name']} {call.get('id')}"), _CALL_TOKENS)
            yield from self._text(call["function"]["arguments"], media=False)

    def _text(self, text: str, media: bool) -> Iterator[Piece]:
        for index, part in enumerate(MARKER.split(text) if media else [text]):
            yield from [Piece.opaque(utf8(part), MEDIA_TOKENS)] if index % 2 else self._blocks(utf8(part))

    def _blocks(self, data: bytes) -> Iterator[Piece]:
        for start in range(0, len(data), _PIECE_BYTES):
            text = data[start : start + _PIECE_BYTES]
            piece = self._memory.get(text)
            if piece is None:
                blocks = [text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES)]
                sizes = array("I", map(self._count, blocks))
                piece = Piece(b"".join(map(xxh32_digest, blocks)), sizes, sum(sizes))
                self._memory.put(text, piece, len(text) + piece.weight)
            yield piece


def _landmarks(starts: Sequence[tuple[int, str]]) -> tuple[int, int, int]:
    """The root, the opening and the settled position, from where each message starts."""
    settled = starts[-1][0] if starts else 0
    root = next((at for at, role in starts if role not in SYSTEM_ROLES), settled)
    asked = next((at for at, role in starts if role == "user"), root)
    return root, next((at for at, role in starts if role == "assistant" and at > asked), settled), settled
