"""Learn how a template marks its messages, from one short conversation rendered with it.

The gap between two messages' words holds what closes the first, and then the second's *header*. In
ChatML, the gap before a reply is `<|im_end|>`, and then the header `<|im_start|>assistant`. The
header's *opener* is the marker with which it starts, here `<|im_start|>`.
"""

import re
from dataclasses import dataclass
from os.path import commonprefix

from milepost_tokenizers.vocabulary import Vocabulary

_SYSTEM_WORD = "AlphaSample"
_QUESTION_WORD = "BravoSample"
_REPLY_WORD = "CharlieSample"
_LAST_WORD = "DeltaSample"
SAMPLE = (
    {"role": "system", "content": _SYSTEM_WORD},
    {"role": "user", "content": _QUESTION_WORD},
    {"role": "assistant", "content": _REPLY_WORD},
    {"role": "user", "content": _LAST_WORD},
)

# What looks like a marker, though the vocabulary may have no such token. Two are MiniMax's.
_MARKER = re.compile(r"<(?![^<>]*think)[^<>\s'\"{}]{1,48}>|\[/?[A-Za-z_]{2,32}\]|\]~b\]|\[e~\[")
_CLOSING_NAME = re.compile("end|close|sep", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Layout:
    """The headers of one template. They are empty where they could not be learnt."""

    openers: tuple[str, ...] = ()  # special tokens, where the template has any
    user: str = ""  # how a user's message starts
    assistant: str = ""  # how a reply starts, whether it is past or yet to be generated
    generation: str = ""  # the whole header after the last message, which prompts the reply

    @classmethod
    def learn(cls, rendered: str, vocabulary: Vocabulary) -> "Layout":
        """Find the headers in `rendered`, which is SAMPLE, with or without its system message."""
        question = rendered.find(_QUESTION_WORD)
        reply = rendered.find(_REPLY_WORD)
        last = rendered.find(_LAST_WORD)
        if -1 in (question, reply, last):
            return cls()
        past_reply = _header_in(rendered[question + len(_QUESTION_WORD) : reply], vocabulary)
        user = _header_in(rendered[reply + len(_REPLY_WORD) : last], vocabulary)
        generation = _header_in(rendered[last + len(_LAST_WORD) :], vocabulary)

        assistant = past_reply
        if generation:
            assistant = commonprefix([past_reply, generation])  # noqa: RUF071 (they are no paths)
        openers = {_opener_of(header, vocabulary) for header in (past_reply, user, generation)}
        openers.discard("")
        return cls(tuple(sorted(openers)), user.rstrip(), assistant.rstrip(), generation)


def _header_in(gap: str, vocabulary: Vocabulary) -> str:
    """Return the header in the gap between two messages' words: all after the closing markers.

    Of several markers, the first closes the message before, as does any further one whose name says
    so. A lone marker opens the next message, unless its name says otherwise.
    """
    gap, _, _ = gap.partition(_SYSTEM_WORD)  # some templates move it into the last message
    matches = [*_MARKER.finditer(gap), *vocabulary.special.finditer(gap)]
    markers_by_start = {match.start(): match[0] for match in matches}
    header_start = 0
    for index, (start, marker) in enumerate(sorted(markers_by_start.items())):
        end = start + len(marker)
        is_first_of_several = index == 0 and len(markers_by_start) > 1
        looks_closing = is_first_of_several or _CLOSING_NAME.search(marker)
        leaves_a_header = gap[end:].strip()
        if not looks_closing or not leaves_a_header:
            break
        header_start = end
    return gap[header_start:].lstrip()


def _opener_of(header: str, vocabulary: Vocabulary) -> str:
    """Return the marker with which a header starts, or all of a header that has no marker."""
    marker = vocabulary.special.match(header) or _MARKER.match(header)
    if marker:
        return marker[0]
    return header.rstrip()
