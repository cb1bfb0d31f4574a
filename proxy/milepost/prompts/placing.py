"""Makes a message's unknown fields count in a rendered prompt's keys, from the place where that message starts.

A template does not say where it wrote a message, so the message's own words are looked for in the text. A search can
err on the early side, which costs a little of a match. The place is the same in each later turn that has the same text.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.dialects import Chat
from milepost.dialects.fields import UNKNOWN
from milepost.dialects.request import Message, texts
from milepost.prompts.offsets import Anchors, Offsets
from milepost_tokenizers.layout import Layout
from milepost_tokenizers.steps import Steps, sliced

_WORDS = re.compile(r"\w(?:[\w ]{0,62}\w)?")  # no template escapes or trims these
_FARTHEST = 1 << 18  # characters between one text and the next, where there may be tools or reasoning
_CLOSING = 64  # characters between the end of a text and the next message's header


async def with_unknown_fields(
    prompt: Prompt, chat: Chat, *, text: str, headers: Sequence[int], layout: Layout, anchors: Anchors, offsets: Offsets
) -> Prompt:
    """Returns the prompt with another key for the block in which each message that has unknown fields starts.

    `headers` are the offsets in `text` at which the template opens a message.
    """
    found = await sliced(_places(chat.messages, text, headers, len(layout.generation)))
    positions = await offsets.positions(text, anchors, [offset for offset, _ in found])
    keys = bytearray(prompt.keys)
    for position, (_, digest) in zip(positions, found, strict=True):
        at = KEY_BYTES * min(bisect_right(prompt.ends, position), len(prompt.ends) - 1)
        keys[at : at + KEY_BYTES] = xxh32_digest(keys[at : at + KEY_BYTES] + digest.encode())
    return Prompt(
        bytes(keys), prompt.ends, prompt.system_end, prompt.first_turn_end, prompt.last_message_end, prompt.boundaries
    )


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
