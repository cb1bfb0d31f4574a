"""How a template marks its messages, learned from one short conversation rendered with it."""

from dataclasses import dataclass
from itertools import pairwise, takewhile

from milepost_tokenizers.vocabulary import Vocabulary

_TURNS = {"Alpha": "system", "Bravo": "user", "Charlie": "assistant", "Delta": "user"}
SAMPLE = tuple({"role": role, "content": f"{word}Sample"} for word, role in _TURNS.items())


@dataclass(frozen=True, slots=True)
class Layout:
    openers: tuple[str, ...] = ()  # the special tokens with which messages start
    user: str = ""  # how a user's message starts
    assistant: str = ""  # how a reply starts, whether it is past or yet to be generated

    @classmethod
    def learn(cls, rendered: str, vocabulary: Vocabulary) -> "Layout":
        """`rendered` is SAMPLE, with or without its system message, and a generation header."""
        words = [message["content"] for message in SAMPLE]
        if not all(word in rendered for word in words[1:]):
            return cls()
        starts = [rendered.find(word) for word in words]
        gaps = [rendered[start:end] if start >= 0 else "" for start, end in pairwise([*starts, len(rendered)])]
        first_user, reply, user, generation = (_header(gap, vocabulary) for gap in gaps)
        openers = {vocabulary.special_at(header) for header in (first_user, reply, user, generation)}
        shared = sum(takewhile(bool, map(str.__eq__, reply, generation)))
        return cls(tuple(sorted(filter(None, openers))), user.rstrip(), reply[:shared].rstrip())


def _header(gap: str, vocabulary: Vocabulary) -> str:
    """Between two texts, a lone special token opens the next message. Of several, the first closes the last one."""
    pieces = vocabulary.split(gap)[1:]
    return "".join(pieces[1:] or pieces)
