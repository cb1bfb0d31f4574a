"""Find places that lie inside the pieces of a rendered text, and their positions in tokens.

Most prompts need none of this. It serves two cases:

- A template's headers are plain text, so no piece starts at them.
- A message has unknown fields, which must change the keys from where that message starts.

A template does not say where it wrote a message, so the message's words are looked for. The search
can err on the early side. That costs a little of a match, and it errs alike in each later turn.
"""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.dialects import Chat
from milepost.dialects.request import UNKNOWN, Message, texts
from milepost.prompts.pieces import Encoder
from milepost_tokenizers.steps import Steps, sliced

_PLAIN_WORDS = re.compile(r"\w(?:[\w ]{0,62}\w)?")  # no template escapes or trims these
_MAX_GAP_CHARACTERS = 1 << 18  # between one text and the next, which may hold tools or reasoning
_MAX_CLOSING_CHARACTERS = 64  # between the end of a text and the next message's header
# Without seams to cut at, each offset would need all the text before it tokenised again.
_MAX_RECOUNTED_CHARACTERS = 8192


@dataclass(slots=True)
class _Leg:
    """The texts whose tokens lead to one offset, from an anchor or from the leg before."""

    anchor_position: int | None  # None if it goes on from the texts that the leg before passed
    passed: list[str]  # texts whose tokens precede the later offsets too
    rest: str  # from there to the offset; the next leg tokenises it again, with what follows


@dataclass(slots=True)
class Ruler:
    """Measures a text in tokens, from *anchors*: places whose positions are known.

    The first anchor is the start of the text.
    """

    encoder: Encoder
    text: str
    anchor_offsets: Sequence[int]  # in characters
    anchor_positions: Sequence[int]  # in tokens

    async def measure(self, offsets: Sequence[int]) -> list[int]:
        """Return the positions of ascending offsets: exact where a token starts, and else close."""
        legs = await sliced(self._legs(offsets))
        leg_texts = [text for leg in legs for text in (*leg.passed, leg.rest)]
        ids = await self.encoder.tokenise(leg_texts)
        positions = []
        position = 0
        for leg in legs:
            if leg.anchor_position is not None:
                position = leg.anchor_position
            position += sum(len(ids[text]) for text in leg.passed)
            positions.append(position + len(ids[leg.rest]))
        return positions

    def _legs(self, offsets: Sequence[int]) -> Steps[list[_Leg]]:
        """Return the way to each offset from the anchor before it, cut at the encoder's seams."""
        legs = []
        for anchor, group in groupby(offsets, self._anchor_before):
            targets = list(group)
            start = self.anchor_offsets[anchor]
            anchor_position: int | None = self.anchor_positions[anchor]
            seams = self._seams(start, targets[-1])
            for target in targets:
                cuts = [start]
                while seams and seams[0] <= target:
                    cuts.append(seams.popleft())
                if target - cuts[-1] > _MAX_RECOUNTED_CHARACTERS:
                    cuts.append(target)
                passed = [self.text[begin:end] for begin, end in pairwise(cuts)]
                start = cuts[-1]
                legs.append(_Leg(anchor_position, passed, rest=self.text[start:target]))
                anchor_position = None
                yield
        return legs

    def _anchor_before(self, offset: int) -> int:
        return bisect_right(self.anchor_offsets, offset) - 1

    def _seams(self, start: int, end: int) -> deque[int]:
        """Return the offsets at which the encoder cuts this part of the text into segments."""
        seams: deque[int] = deque()
        offset = start
        for segment in self.encoder.segments(self.text[start:end])[:-1]:
            offset += len(segment)
            seams.append(offset)
        return seams


class _UnknownFields(NamedTuple):
    """The unknown fields of one message."""

    offset: int  # from which they count in the keys
    digest: str


async def with_unknown_fields(
    prompt: Prompt,
    chat: Chat,
    ruler: Ruler,
    *,
    header_offsets: Sequence[int],
    header_length: int,
) -> Prompt:
    """Return a prompt in which each message's unknown fields change the key of its first block.

    `header_offsets` are where the template opens a message. `header_length` is the length of the
    header with which it opens a reply at the end of a prompt.
    """
    steps = _locate_unknown_fields(chat.messages, ruler.text, header_offsets, header_length)
    located = await sliced(steps)
    positions = await ruler.measure([fields.offset for fields in located])
    keys = bytearray(prompt.keys)
    for position, fields in zip(positions, located, strict=True):
        block = min(bisect_right(prompt.ends, position), len(prompt.ends) - 1)
        key = slice(block * KEY_BYTES, (block + 1) * KEY_BYTES)
        keys[key] = xxh32_digest(keys[key] + fields.digest.encode())
    return replace(prompt, keys=bytes(keys))


def _locate_unknown_fields(
    messages: Sequence[Message],
    text: str,
    header_offsets: Sequence[int],
    header_length: int,
) -> Steps[list[_UnknownFields]]:
    """Find where each message that has unknown fields starts in the rendered text.

    That is taken to be after its header, unless its words come sooner. So a reply's fields leave
    alone the header with which the turn before it ended.
    """
    located = []
    cursor = 0  # the messages so far end here or later
    for message in messages:
        next_header = bisect_left(header_offsets, cursor)
        start, end = _find_words(message, text, cursor)
        if start is None:  # it has no words, so take the next header if that comes straight away
            start = cursor
            has_header = next_header < len(header_offsets)
            if has_header and header_offsets[next_header] - cursor < _MAX_CLOSING_CHARACTERS:
                start = min(header_offsets[next_header] + header_length, len(text))
            end = start
        else:
            headers_before_words = header_offsets[next_header : bisect_right(header_offsets, start)]
            if headers_before_words:
                start = min(start, _own_header(message, headers_before_words) + header_length)
        if UNKNOWN in message:
            located.append(_UnknownFields(start, message[UNKNOWN]))
        cursor = end
        yield
    return located


def _own_header(message: Message, header_offsets: Sequence[int]) -> int:
    """Return the header that opens a message, of those between the message before and its words."""
    if message["role"] == "assistant":  # its reasoning may come first, under a header of its own
        return header_offsets[0]
    return header_offsets[-1]


def _find_words(message: Message, text: str, cursor: int) -> tuple[int | None, int]:
    """Return where a message's words start, if found, and an offset that is not past their end."""
    start = None
    for part in _sure_texts(message):
        words = _PLAIN_WORDS.search(part)
        if words is None:
            continue
        found_at = text.find(words[0], cursor, cursor + _MAX_GAP_CHARACTERS)
        if found_at < 0:
            continue
        part_start = max(found_at - words.start(), cursor)
        if start is None:
            start = part_start
        cursor = min(part_start + len(part), len(text))
    return start, cursor


def _sure_texts(message: Message) -> list[str]:
    """Return the texts of a message that any template writes as they are.

    A template may drop a reply's reasoning, and writes the arguments of its calls in its own way.
    """
    parts = texts(message)
    if message["role"] == "assistant":
        parts = [part.rpartition("</think>")[2] for part in parts]
        parts += [call["function"]["name"] for call in message.get("tool_calls", ())]
    return [part.strip() for part in parts]
