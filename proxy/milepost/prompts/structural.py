"""Makes prompts from a request's structure, for when the model's template is unknown.

Keys hash the request's own bytes, so they are the same whatever counts the tokens. The counts are estimates, which are
*calibrated*: scaled by how the backend's counts have compared with them.
"""

import json
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_intdigest, xxh32_digest

from milepost.core.prompt import Prompt
from milepost.dialects import SYSTEM_ROLES, Chat, Raw
from milepost.dialects.request import MARKER, MEDIA_TOKENS, UNKNOWN, Message, texts, utf8
from milepost.prompts.counts import Counts
from milepost.prompts.pieces import ByteCache, Piece, Row
from milepost.prompts.reading import ATTRIBUTION
from milepost_tokenizers.counters import Counter
from milepost_tokenizers.steps import Steps

_BLOCK_BYTES = 256
_PIECE_BYTES = 32 * _BLOCK_BYTES  # a long text is several pieces, so that only its end is new when it grows
_CACHE_BYTES = 8 << 20
_HEADER_TOKENS = 5  # the role and the marks around a message
_CALL_TOKENS = 16  # the wrapping of a tool call
_FADING = 0.95  # what is left of the calibration's sums at each observation
_LARGEST_RATIO = 4.0  # no two tokenizers differ by more
_TOLERANCE = 0.01  # positions in successive turns are compared, so the scale holds still until it is this far out
_BLOCKS_PER_STEP = 4096


def _header(role: str) -> Piece:
    return Piece.opaque(utf8(f"role {role}"), _HEADER_TOKENS)


_HEADERS = {role: _header(role) for role in (*SYSTEM_ROLES, "user", "assistant", "tool")}


class Estimate(NamedTuple):
    prompt: Prompt  # calibrated
    user_starts: list[int]
    scale: float
    row: Row  # before calibration
    blocks: list[int]  # how many precede each message, and then how many precede the reply
    counted: int = 0  # how many blocks end where the engine has said
    closed_loop: int | None = None  # see `_closed_loop`


class Structural:
    def __init__(self, count: Counter, counts: Counts | None = None, *, drops_attribution: bool = False) -> None:
        """`drops_attribution` says that the engine leaves Claude Code's billing line out of the system prompt."""
        self._count, self.counts, self._drops_attribution = count, counts, drops_attribution
        self._pieces = ByteCache(_CACHE_BYTES, Piece.weight)
        self._scale = 1.0
        self._counted = self._reported = 0.0

    def calibrate(self, counted: int, reported: int) -> None:
        """Takes a backend's count. The scale is a ratio of sums, so that long prompts count most."""
        believable = min(max(reported, counted / _LARGEST_RATIO), counted * _LARGEST_RATIO)
        self._counted = self._counted * _FADING + counted
        self._reported = self._reported * _FADING + believable
        ratio = self._reported / self._counted
        if abs(ratio / self._scale - 1) > _TOLERANCE:
            self._scale = ratio

    def raw(self, scope: bytes, request: Raw) -> Steps[Estimate]:
        row, scale = Row.of_scope(scope), 1.0  # token ids alone need no scaling
        for part in request.parts:
            if isinstance(part, str):
                scale = self._scale
                yield from self._add(row, _text(part, request.media))
            else:
                yield from row.add_each([Piece.of_ids(array("I", part))])
        counted = self.counts.positions(bytes(row.keys)) if self.counts else array("I")
        ends = yield from _continued_ends(row, scale, counted) if counted else _scaled_ends(row, scale, None)
        prompt = Row(row.keys, ends).raw_prompt()
        if scale != 1:
            ends[-1] = max(ends[-1], prompt.last_message_end + 1)
        return Estimate(prompt, [], scale, row, [], len(counted))

    def chat(self, scope: bytes, chat: Chat, earlier: Estimate | None = None, kept: int = 0) -> Steps[Estimate]:
        """Estimates a chat. `earlier` has the same scope, tools, options and first `kept` messages."""
        scale = self._scale
        if earlier:
            row, blocks = earlier.row.cut(earlier.blocks[kept]), earlier.blocks[:kept]
        else:
            row, blocks = Row.of_scope(scope), []
            if chat.tools:
                yield from self._add(row, (utf8(json.dumps(tool, ensure_ascii=False)) for tool in chat.tools))
            if chat.options:
                row.add(Piece.opaque(json.dumps(chat.options, sort_keys=True).encode()))
        blocks_before = len(row.ends)
        blocks += yield from self._add_messages(row, chat, len(blocks))
        keys = bytes(row.keys)
        counted = self.counts.positions(keys) if self.counts else array("I")
        if counted:
            ends = yield from _continued_ends(row, scale, counted)
        elif earlier and earlier.scale == scale and not earlier.counted:
            # The earlier prompt's last end may have been raised, as it is below.
            ends = yield from _scaled_ends(row, scale, earlier.prompt.ends[:-1][:blocks_before])
        else:
            ends = yield from _scaled_ends(row, scale, None)
        starts = _starts(ends, chat, blocks)
        system_end, first_turn_end = _first_turn(starts, chat.messages)
        if scale != 1:
            ends[-1] = max(ends[-1], starts[-1] + 1)
        boundaries = starts if row.ends[blocks[0] - 1] else starts[1:]
        prompt = Prompt(keys, ends, system_end, first_turn_end, starts[-1], boundaries)
        closed_loop = _closed_loop(starts, chat.messages, counted[-1]) if counted else None
        user_starts = _user_starts(starts, chat.messages)
        return Estimate(prompt, user_starts, scale, row, blocks, counted=len(counted), closed_loop=closed_loop)

    def extend(self, earlier: Prompt, chat: Chat, covered: int) -> Steps[tuple[Prompt, list[int]]]:
        """Returns `earlier`, which holds the first `covered` messages, with the rest, and the user starts in those."""
        if covered == len(chat.messages):
            return earlier, []
        replied = earlier.tokens > earlier.system_end  # it is a whole request, which ends by opening a reply
        opened = replied and chat.messages[covered]["role"] == "assistant"
        row = Row.of(earlier)
        blocks = yield from self._add_messages(row, chat, covered, opened=opened)
        starts = _starts(row.ends, chat, blocks)
        first_turn_end = earlier.first_turn_end if replied else _first_turn(starts, chat.messages[covered:])[1]
        boundaries = [*earlier.boundaries, *filter(None, starts[opened:])]
        last_message_end = boundaries[-1] if boundaries else 0
        prompt = Prompt(bytes(row.keys), row.ends, earlier.system_end, first_turn_end, last_message_end, boundaries)
        return prompt, _user_starts(starts, chat.messages[covered:])

    def extend_raw(self, earlier: Prompt, rest: bytes) -> Steps[Prompt]:
        row = Row.of(earlier)
        yield from self._add(row, [rest])
        return row.raw_prompt()

    def _add_messages(self, row: Row, chat: Chat, start: int, *, opened: bool = False) -> Steps[list[int]]:
        """Adds the messages from `start` on, and returns how many blocks precede each, and then the reply."""
        blocks = []
        for message in chat.messages[start:]:
            blocks.append(len(row.ends))
            is_attributed = self._drops_attribution and message["role"] == "system"
            parts = _parts(_unattributed(message) if is_attributed else message, chat.media)
            yield from self._add(row, parts[1:] if opened else parts)  # an opened reply has its header already
            opened = False
        blocks.append(len(row.ends))
        if chat.messages[-1]["role"] != "assistant":  # the next turn's reply will start with this same header
            row.add(_HEADERS["assistant"])
        return blocks

    def _add(self, row: Row, parts: Iterable[Piece | bytes]) -> Steps[None]:
        for part in parts:
            if isinstance(part, Piece):
                row.add(part)
                continue
            for start in range(0, len(part), _PIECE_BYTES):
                text = part[start : start + _PIECE_BYTES]
                if len(text) <= _BLOCK_BYTES:  # it is counted sooner than it could be looked up
                    row.keys += xxh32_digest(text)
                    row.ends.append(row.ends[-1] + self._count(text))
                else:
                    row.add(self._piece(text))
                    yield
        yield

    def _piece(self, text: bytes) -> Piece:
        digest = xxh3_128_intdigest(text)
        piece = self._pieces.get(digest)
        if piece is None:
            blocks = [text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES)]
            piece = Piece(b"".join(map(xxh32_digest, blocks)), array("I", map(self._count, blocks)), array("I"))
            self._pieces.put(digest, piece)
        return piece


def _unattributed(message: Message) -> Message:
    first, *others = texts(message) or [""]
    line = ATTRIBUTION.match(first)
    if line is None:
        return message
    kept = filter(None, [first[line.end() :].removeprefix("\n"), *others])
    return {**message, "content": [{"type": "text", "text": text} for text in kept]}


def _parts(message: Message, media: bool) -> list[Piece | bytes]:
    """Returns a message's header, and then all else that a template may write of it."""
    parts: list[Piece | bytes] = [_HEADERS.get(message["role"]) or _header(message["role"])]
    if UNKNOWN in message:
        parts.append(Piece.opaque(message[UNKNOWN].encode()))
    if "name" in message or "tool_call_id" in message:
        parts.append(Piece.opaque(utf8(f"from {message.get('name')} {message.get('tool_call_id')}")))
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        parts += [Piece.opaque(b"reasoning"), utf8(reasoning)]
    for text in texts(message):
        parts += _text(text, media)
    for call in message.get("tool_calls", ()):
        parts.append(Piece.opaque(utf8(f"call {call['function']['name']} {call.get('id')}"), _CALL_TOKENS))
        parts.append(utf8(call["function"]["arguments"]))
    return parts


def _text(text: str, media: bool) -> list[Piece | bytes]:
    if not media:
        return [utf8(text)]
    parts = map(utf8, MARKER.split(text))
    return [Piece.opaque(part, MEDIA_TOKENS) if index % 2 else part for index, part in enumerate(parts)]


def _scaled_ends(row: Row, scale: float, known: "array[int] | None") -> "Steps[array[int]]":
    """Returns the row's ends, calibrated. The first of them may be `known` from an earlier turn."""
    if scale == 1:
        return row.ends
    ends = known or array("I")
    for start in range(len(ends), len(row.ends), _BLOCKS_PER_STEP):
        ends.fromlist([int(end * scale + 0.5) for end in row.ends[start : start + _BLOCKS_PER_STEP]])
        yield
    return ends


def _continued_ends(row: Row, scale: float, counted: "array[int]") -> "Steps[array[int]]":
    """Returns the ends that the engine has `counted`, and then the row's others, calibrated."""
    ends, estimated, known = counted[:], row.ends[len(counted) - 1], counted[-1]
    for start in range(len(ends), len(row.ends), _BLOCKS_PER_STEP):
        batch = row.ends[start : start + _BLOCKS_PER_STEP]
        ends.fromlist([known + int((end - estimated) * scale + 0.5) for end in batch])
        yield
    return ends


def _closed_loop(starts: Sequence[int], messages: Sequence[Message], known: int) -> int | None:
    """Returns where the replies to the last question before `known` start, if another question has come since."""
    asked, first_reply = False, None
    for index in reversed(range(len(messages))):
        role = messages[index]["role"]
        if starts[index] >= known:
            asked = asked or role == "user"
        elif role == "user" or not asked:
            break
        elif role == "assistant":
            first_reply = starts[index]
    return first_reply


def _starts(ends: "array[int]", chat: Chat, blocks: Sequence[int]) -> list[int]:
    """Returns where each message starts, and the reply unless it continues the last message."""
    return [ends[count - 1] for count in (blocks[:-1] if chat.messages[-1]["role"] == "assistant" else blocks)]


def _user_starts(starts: Sequence[int], messages: Sequence[Message]) -> list[int]:
    return [at for at, message in zip(starts, messages, strict=False) if message["role"] == "user"]


def _first_turn(starts: Sequence[int], messages: Sequence[Message]) -> tuple[int, int]:
    """Returns where the system prompt ends, and where the first user turn does."""
    system_end, asked = None, False
    for at, message in zip(starts, messages, strict=False):
        role = message["role"]
        if system_end is None and role not in SYSTEM_ROLES:
            system_end = at
        elif role == "assistant" and asked and system_end is not None:
            return system_end, at
        asked = asked or role == "user"
    return starts[-1] if system_end is None else system_end, starts[-1]
