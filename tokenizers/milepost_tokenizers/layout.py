"""How a template marks its messages, learned from one short conversation rendered with it."""

import re
from dataclasses import dataclass
from itertools import pairwise, takewhile

from milepost_tokenizers.vocabulary import Vocabulary

_TURNS = {"Alpha": "system", "Bravo": "user", "Charlie": "assistant", "Delta": "user"}
SAMPLE = tuple({"role": role, "content": f"{word}Sample"} for word, role in _TURNS.items())

# What looks like a marker, MiniMax's two among them, though the vocabulary may have no such token.
_MARKER = re.compile(r"<(?![^<>]*think)[^<>\s'\"{}]{1,48}>|\[/?[A-Za-z_]{2,32}\]|\]~b\]|\[e~\[")
_CLOSER = re.compile("end|close|sep", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Layout:
    openers: tuple[str, ...] = ()  # the markers with which messages start; special tokens, where there are any
    user: str = ""  # how a user's message starts
    assistant: str = ""  # how a reply starts, whether it is past or yet to be generated
    generation: str = ""  # all that follows the last message

    @classmethod
    def learn(cls, rendered: str, vocabulary: Vocabulary) -> "Layout":
        """Finds the headers in `rendered`, which is SAMPLE, with or without its system message."""
        words = [message["content"] for message in SAMPLE]
        if not all(word in rendered for word in words[1:]):
            return cls()
        starts = [*(rendered.find(word) for word in words[1:]), len(rendered)]
        spans = zip(words[1:], pairwise(starts), strict=True)
        gaps = [rendered[start + len(word) : end] for word, (start, end) in spans]
        reply, user, generation = headers = [_header(gap, vocabulary) for gap in gaps]
        shared = sum(takewhile(bool, map(str.__eq__, reply, generation))) if generation else len(reply)
        openers = {_opener(header, vocabulary) for header in headers}
        return cls(tuple(sorted(filter(None, openers))), user.rstrip(), reply[:shared].rstrip(), generation)


def _header(gap: str, vocabulary: Vocabulary) -> str:
    """Returns what follows the closing of one message, in the gap between two texts.

    Of several markers the first closes the last message, as does any further one whose name says so. A lone marker
    opens the next message, unless its name says otherwise.
    """
    gap = gap.partition(SAMPLE[0]["content"])[0]  # some templates move the system prompt into the last message
    found = [*_MARKER.finditer(gap), *vocabulary.special.finditer(gap)]
    markers = sorted({each.start(): each[0] for each in found}.items())
    start = 0
    for index, (at, marker) in enumerate(markers):
        rest = gap[at + len(marker) :]
        is_first_of_several = index == 0 and len(markers) > 1
        if not (rest.strip() and (is_first_of_several or _CLOSER.search(marker))):
            break
        start = at + len(marker)
    return gap[start:].lstrip()


def _opener(header: str, vocabulary: Vocabulary) -> str:
    found = vocabulary.special.match(header) or _MARKER.match(header)
    return found[0] if found else header.rstrip()
