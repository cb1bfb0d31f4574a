"""Finds places in a rendered text that fall inside its pieces, and their positions in tokens.

Most prompts need none of this. It is for templates whose headers are plain text, and for messages with unknown fields,
which count in the keys from where the message starts. A template does not say where it wrote a message, so its words
are looked for. A search can err on the early side, which costs a little of a match, and errs alike in each later turn.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.dialects import Chat
from milepost.dialects.request import UNKNOWN, Message, texts
from milepost.prompts.pieces import Encoder
from milepost_tokenizers.steps import Steps, sliced

_WORDS = re.compile(r"\w(?:[\w ]{0,62}\w)?")  # no template escapes or trims these
_FARTHEST = 1 << 18  # characters between one text and the next, where there may be tools or reasoning
_CLOSING = 64  # characters between the end of a text and the next message's header
_LONGEST_RECOUNTED = 8192  # characters; without seams, each offset would need all the text before it counted again


@dataclass(slots=True)
class Ruler:
    """Measures a text in tokens, from *anchors*: places whose positions are known. The first is the text's start."""

    encoder: Encoder
    text: str
    offsets: Sequence[int]  # of the anchors, in characters
    positions: Sequence[int]  # of the anchors, in tokens

    async def measure(self, offsets: Sequence[int]) -> list[int]:
        """Returns the position of each of the ascending offsets. It is exact if a token starts there, else close."""
        legs = await sliced(self._legs(offsets))
        ids = await self.encoder.tokenise([text for _, passed, rest in legs for text in (*passed, rest)])
        positions, position = [], 0
        for anchor, passed, rest in legs:
            position = (position if anchor is None else anchor) + sum(len(ids[text]) for text in passed)
            positions.append(position + len(ids[rest]))
        return positions

    def _legs(self, offsets: Sequence[int]) -> Steps[list[tuple[int | None, list[str], str]]]:
        """Returns the way to each offset, as three things.

        They are its anchor's position, or None if it goes on from the leg before; the texts that it passes, whose
        tokens precede the later offsets too; and the text that is left.
        """
        legs = []
        for index, group in groupby(offsets, lambda offset: bisect_right(self.offsets, offset) - 1):
            wanted, start = list(group), self.offsets[index]
            anchor: int | None = self.positions[index]
            lengths = map(len, self.encoder.segments(self.text[start : wanted[-1]])[:-1])
            seams = list(accumulate(lengths, initial=start))[:0:-1]  # the nearest is last
            for offset in wanted:
                cuts = [start]
                while seams and seams[-1] <= offset:
                    cuts.append(seams.pop())
                if offset - cuts[-1] > _LONGEST_RECOUNTED:
                    cuts.append(offset)
                legs.append((anchor, [self.text[at:end] for at, end in pairwise(cuts)], self.text[cuts[-1] : offset]))
                anchor, start = None, cuts[-1]
                yield
        return legs


async def with_unknown_fields(prompt: Prompt, chat: Chat, ruler: Ruler, *, headers: Sequence[int], skip: int) -> Prompt:
    """Returns the prompt with another key for the block in which each message that has unknown fields starts.

    `headers` are the offsets at which the template opens a message, and `skip` is the length of a generation header.
    """
    found = await sliced(_places(chat.messages, ruler.text, headers, skip))
    positions = await ruler.measure([offset for offset, _ in found])
    keys = bytearray(prompt.keys)
    for position, (_, digest) in zip(positions, found, strict=True):
        at = KEY_BYTES * min(bisect_right(prompt.ends, position), len(prompt.ends) - 1)
        keys[at : at + KEY_BYTES] = xxh32_digest(keys[at : at + KEY_BYTES] + digest.encode())
    return replace(prompt, keys=bytes(keys))


def _places(messages: Sequence[Message], text: str, headers: Sequence[int], skip: int) -> Steps[list[tuple[int, str]]]:
    """Returns the offset and the digest of each message that has unknown fields.

    An offset lies `skip` characters into the message, unless its words come sooner. So a reply's fields leave alone
    the header with which the turn before it ended.
    """
    places, cursor = [], 0
    for message in messages:
        start, end = _span(message, text, cursor)
        first = bisect_left(headers, cursor)
        if start is None:
            is_near = first < len(headers) and headers[first] - cursor < _CLOSING
            start = end = min(headers[first] + skip, len(text)) if is_near else cursor
        elif own := headers[first : bisect_right(headers, start)]:  # a reply's reasoning may have a header of its own
            start = min(start, own[0 if message["role"] == "assistant" else -1] + skip)
        if UNKNOWN in message:
            places.append((start, message[UNKNOWN]))
        cursor = end
        yield
    return places


def _span(message: Message, text: str, cursor: int) -> tuple[int | None, int]:
    """Returns where a message's words start, if they are there, and an offset that is not past their end."""
    said = texts(message)
    if message["role"] == "assistant":  # a template may drop the reasoning, and writes arguments in its own way
        said = [part.rpartition("</think>")[2] for part in said]
        said += [call["function"]["name"] for call in message.get("tool_calls", ())]
    start = None
    for part in map(str.strip, said):
        words = _WORDS.search(part)
        at = text.find(words[0], cursor, cursor + _FARTHEST) if words else -1
        if words and at >= 0:
            begins = max(at - words.start(), cursor)
            start = begins if start is None else start
            cursor = min(begins + len(part), len(text))
    return start, cursor
