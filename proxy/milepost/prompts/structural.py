"""Make prompts from a request's structure, for when the model's own tokens cannot be had.

A chat is laid out as most templates would: its tools, its options, and then each message's header
and text. Keys hash the request's own bytes, so they are the same whatever counts the tokens. The
counts are estimates, which `calibration` scales.
"""

import json
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_intdigest, xxh32_digest

from milepost.core.prompt import Prompt
from milepost.dialects import SYSTEM_ROLES, Chat, Raw, billing_line
from milepost.dialects.request import MARKER, MEDIA_TOKENS, UNKNOWN, Message, texts, utf8
from milepost.prompts.calibration import Calibration, continued_ends, scaled_ends
from milepost.prompts.counts import Counts
from milepost.prompts.pieces import ByteCache, Piece, Row
from milepost_tokenizers.counters import Counter
from milepost_tokenizers.steps import Steps

_Part = Piece | bytes  # of a prompt: a ready piece, or UTF-8 text

_BLOCK_BYTES = 256
# A long text is several pieces, so that only its end is new when it grows.
_PIECE_BYTES = 32 * _BLOCK_BYTES
_CACHE_BYTES = 8 << 20
_HEADER_TOKENS = 5  # the role and the marks around a message
_CALL_TOKENS = 16  # the wrapping of a tool call


def _header(role: str) -> Piece:
    return Piece.opaque(utf8(f"role {role}"), _HEADER_TOKENS)


_HEADERS = {role: _header(role) for role in (*SYSTEM_ROLES, "user", "assistant", "tool")}


class Estimate(NamedTuple):
    """A prompt with estimated counts, and what the conversation's next turn can take from it."""

    prompt: Prompt  # calibrated
    row: Row  # the same blocks, before calibration
    scale: float  # by which it was calibrated
    counted_blocks: int  # how many of the first blocks end where the engine has said
    blocks_before: Sequence[int] = ()  # how many precede each message, and then the reply
    user_starts: Sequence[int] = ()
    closed_loop: int | None = None  # see `counts`


class Structural:
    """Makes one model's prompts without its template, and with any counter of tokens."""

    def __init__(
        self,
        count_tokens: Counter,
        counts: Counts | None = None,
        *,
        drops_attribution: bool = False,  # the engine leaves out Claude Code's billing line
    ) -> None:
        self.counts = counts
        self.calibration = Calibration()
        self._count_tokens = count_tokens
        self._drops_attribution = drops_attribution
        self._pieces = ByteCache(_CACHE_BYTES, Piece.weight)

    def raw(self, scope: bytes, request: Raw) -> Steps[Estimate]:
        """Estimate a prompt that passes through no template."""
        row = Row.of_scope(scope)
        scale = 1.0  # token ids alone need no scaling
        for part in request.parts:
            if isinstance(part, str):
                scale = self.calibration.scale
                yield from self._add(row, _text_parts(part, request.media))
            else:
                yield from row.add_all([Piece.of_ids(array("I", part))])

        counted_ends = self._counted_ends(bytes(row.keys))
        if counted_ends:
            ends = yield from continued_ends(row.ends, scale, counted_ends)
        else:
            ends = yield from scaled_ends(row.ends, scale, array("I"))
        if scale != 1 and len(ends) > 1:  # rounding must not leave the last block empty
            ends[-1] = max(ends[-1], ends[-2] + 1)
        prompt = Row(row.keys, ends).raw_prompt()
        return Estimate(prompt, row, scale, len(counted_ends))

    def chat(
        self,
        scope: bytes,
        chat: Chat,
        earlier: Estimate | None,
        kept_messages: int,
    ) -> Steps[Estimate]:
        """Estimate a chat. `earlier` has the same scope, tools, options and first messages."""
        scale = self.calibration.scale
        if earlier is None:
            row = yield from self._start_row(scope, chat)
            blocks_before = []
        else:
            row = earlier.row.cut(earlier.blocks_before[kept_messages])
            blocks_before = list(earlier.blocks_before[:kept_messages])
        kept_blocks = len(row.ends)
        yield from self._add_messages(row, chat, blocks_before)

        keys = bytes(row.keys)
        counted_ends = self._counted_ends(keys)
        if counted_ends:
            ends = yield from continued_ends(row.ends, scale, counted_ends)
        else:
            already_scaled = _reusable_ends(earlier, scale, kept_blocks)
            ends = yield from scaled_ends(row.ends, scale, already_scaled)

        starts = _message_starts(ends, chat, blocks_before)
        if scale != 1:  # rounding must not leave the prompt with nothing after its last header
            ends[-1] = max(ends[-1], starts[-1] + 1)
        boundaries = starts
        tokens_before_messages = row.ends[blocks_before[0] - 1]
        if not tokens_before_messages:
            boundaries = starts[1:]  # the start of the prompt is no boundary
        system_end, first_turn_end = _first_turn(starts, chat.messages)
        prompt = Prompt(keys, ends, system_end, first_turn_end, starts[-1], boundaries)

        closed_loop = None
        if counted_ends:
            closed_loop = _closed_loop(starts, chat.messages, counted_tokens=counted_ends[-1])
        return Estimate(
            prompt,
            row,
            scale,
            counted_blocks=len(counted_ends),
            blocks_before=blocks_before,
            user_starts=_user_starts(starts, chat.messages),
            closed_loop=closed_loop,
        )

    def extend(self, earlier: Prompt, chat: Chat, covered: int) -> Steps[tuple[Prompt, list[int]]]:
        """Extend a prompt that holds a chat's first `covered` messages by an estimate of the rest.

        Return the whole, and where the user's messages among the rest start.
        """
        added = chat.messages[covered:]
        if not added:
            return earlier, []
        was_whole_request = earlier.tokens > earlier.system_end  # and not a system prompt alone
        # A whole request ends with the header of its reply.
        has_first_header = was_whole_request and added[0]["role"] == "assistant"
        row = Row.of(earlier)
        blocks_before = []
        for index, message in enumerate(added):
            blocks_before.append(len(row.ends))
            parts = self._parts(message, chat.media)
            if index == 0 and has_first_header:
                del parts[0]
            yield from self._add(row, parts)
        _open_reply(row, chat, blocks_before)

        starts = _message_starts(row.ends, chat, blocks_before)
        first_turn_end = earlier.first_turn_end
        if not was_whole_request:
            _, first_turn_end = _first_turn(starts, added)
        new_boundaries = starts
        if has_first_header:
            new_boundaries = starts[1:]
        boundaries = [*earlier.boundaries, *filter(None, new_boundaries)]
        last_message_end = max(boundaries, default=0)
        prompt = Prompt(
            bytes(row.keys),
            row.ends,
            earlier.system_end,
            first_turn_end,
            last_message_end,
            boundaries,
        )
        return prompt, _user_starts(starts, added)

    def extend_raw(self, earlier: Prompt, rest: bytes) -> Steps[Prompt]:
        """Extend a raw prompt by an estimate of the bytes that follow it."""
        row = Row.of(earlier)
        yield from self._add(row, [rest])
        return row.raw_prompt()

    def _counted_ends(self, keys: bytes) -> "array[int]":
        """Return the ends of as many of a prompt's first blocks as the engine has counted."""
        if self.counts is None:
            return array("I")
        return self.counts.positions(keys)

    def _start_row(self, scope: bytes, chat: Chat) -> Steps[Row]:
        """Return a row of all that precedes a chat's messages: its scope, tools and options."""
        row = Row.of_scope(scope)
        if chat.tools:
            tools = (utf8(json.dumps(tool, ensure_ascii=False)) for tool in chat.tools)
            yield from self._add(row, tools)
        if chat.options:
            row.add(Piece.opaque(json.dumps(chat.options, sort_keys=True).encode()))
        return row

    def _add_messages(self, row: Row, chat: Chat, blocks_before: list[int]) -> Steps[None]:
        """Add the messages that `blocks_before` does not list yet, and extend it to the reply."""
        for message in chat.messages[len(blocks_before) :]:
            blocks_before.append(len(row.ends))
            yield from self._add(row, self._parts(message, chat.media))
        _open_reply(row, chat, blocks_before)

    def _parts(self, message: Message, media: bool) -> list[_Part]:
        if self._drops_attribution and message["role"] == "system":
            message = _without_attribution(message)
        return _message_parts(message, media)

    def _add(self, row: Row, parts: Iterable[_Part]) -> Steps[None]:
        """Append blocks for these parts to a row, and yield so that the event loop can run."""
        for part in parts:
            if isinstance(part, Piece):
                row.add(part)
                continue
            for start in range(0, len(part), _PIECE_BYTES):
                text = part[start : start + _PIECE_BYTES]
                if len(text) <= _BLOCK_BYTES:  # it is counted sooner than it could be looked up
                    row.keys += xxh32_digest(text)
                    row.ends.append(row.ends[-1] + self._count_tokens(text))
                else:
                    row.add(self._piece_of(text))
                    yield
        yield

    def _piece_of(self, text: bytes) -> Piece:
        """Return a text as keyed and counted blocks, from the cache if it has been seen."""
        cache_key = xxh3_128_intdigest(text)
        piece = self._pieces.get(cache_key)
        if piece is None:
            starts = range(0, len(text), _BLOCK_BYTES)
            blocks = [text[start : start + _BLOCK_BYTES] for start in starts]
            keys = b"".join(map(xxh32_digest, blocks))
            sizes = array("I", map(self._count_tokens, blocks))
            piece = Piece(keys, sizes, array("I"))
            self._pieces.put(cache_key, piece)
        return piece


def _open_reply(row: Row, chat: Chat, blocks_before: list[int]) -> None:
    """End a row with its reply's header, with which that reply also starts in the next turn."""
    blocks_before.append(len(row.ends))
    if not _continues_reply(chat):
        row.add(_HEADERS["assistant"])


def _continues_reply(chat: Chat) -> bool:
    """Tell whether the model is to continue the last message, so that no new reply is opened."""
    return bool(chat.messages[-1]["role"] == "assistant")


def _without_attribution(message: Message) -> Message:
    """Return a system message without Claude Code's billing line, if it starts with that."""
    first, *others = texts(message) or [""]
    rest_of_first = billing_line.after_line(first)
    if rest_of_first is None:
        return message
    content = [{"type": "text", "text": text} for text in (rest_of_first, *others) if text]
    return {**message, "content": content}


def _message_parts(message: Message, media: bool) -> list[_Part]:
    """Return a message's header, and then all else that a template may write of it."""
    role = message["role"]
    parts: list[_Part] = [_HEADERS.get(role) or _header(role)]
    if UNKNOWN in message:
        parts.append(Piece.opaque(message[UNKNOWN].encode()))
    if "name" in message or "tool_call_id" in message:
        sender = f"from {message.get('name')} {message.get('tool_call_id')}"
        parts.append(Piece.opaque(utf8(sender)))
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if reasoning:
        parts += [Piece.opaque(b"reasoning"), utf8(reasoning)]
    for text in texts(message):
        parts += _text_parts(text, media)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        parts.append(Piece.opaque(utf8(f"call {function['name']} {call.get('id')}"), _CALL_TOKENS))
        parts.append(utf8(function["arguments"]))
    return parts


def _text_parts(text: str, media: bool) -> list[_Part]:
    """Return a text as UTF-8. With `media`, each of its markers becomes an opaque piece."""
    if not media:
        return [utf8(text)]
    parts: list[_Part] = []
    for index, part in enumerate(MARKER.split(text)):
        is_marker = index % 2 == 1  # `split` gives text and markers in turn
        if is_marker:
            parts.append(Piece.opaque(utf8(part), MEDIA_TOKENS))
        else:
            parts.append(utf8(part))
    return parts


def _reusable_ends(earlier: Estimate | None, scale: float, kept_blocks: int) -> "array[int]":
    """Return a copy of the earlier turn's ends for the kept blocks, if they were scaled alike."""
    if earlier is None or earlier.counted_blocks:
        return array("I")
    if earlier.scale != scale:
        return array("I")
    ends = earlier.prompt.ends
    return ends[: min(kept_blocks, len(ends) - 1)]  # the last may have been raised after scaling


def _message_starts(ends: "array[int]", chat: Chat, blocks_before: Sequence[int]) -> list[int]:
    """Return the position at which each message starts, and then the new reply if there is one."""
    if _continues_reply(chat):
        blocks_before = blocks_before[:-1]
    return [ends[blocks - 1] for blocks in blocks_before]


def _user_starts(starts: Sequence[int], messages: Sequence[Message]) -> list[int]:
    pairs = zip(starts, messages, strict=False)
    return [start for start, message in pairs if message["role"] == "user"]


def _first_turn(starts: Sequence[int], messages: Sequence[Message]) -> tuple[int, int]:
    """Return where the system prompt ends, and where the first reply to the user starts."""
    system_end = None
    user_has_spoken = False
    for start, message in zip(starts, messages, strict=False):
        role = message["role"]
        if system_end is None:
            if role not in SYSTEM_ROLES:
                system_end = start
        elif role == "assistant" and user_has_spoken:
            return system_end, start
        if role == "user":
            user_has_spoken = True
    if system_end is None:
        system_end = starts[-1]
    return system_end, starts[-1]


def _closed_loop(
    starts: Sequence[int],
    messages: Sequence[Message],
    counted_tokens: int,
) -> int | None:
    """Return where the tool loop starts that a new question has closed, or None; see `counts`.

    The new question is a user's message after the counted tokens. The loop starts at the first
    reply to the last question within them.
    """
    has_new_question = False
    loop_start = None
    for index in reversed(range(len(messages))):
        role = messages[index]["role"]
        is_new = starts[index] >= counted_tokens
        if is_new:
            if role == "user":
                has_new_question = True
        elif role == "user" or not has_new_question:
            break
        elif role == "assistant":
            loop_start = starts[index]
    return loop_start
