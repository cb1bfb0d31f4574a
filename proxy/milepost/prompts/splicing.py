"""Render only the end of a long chat while its tool loop grows.

A template is a program over all the messages, and a later one can change how an earlier one is
written: a new question, or a final answer, may drop the reasoning before it. More calls and results
change only the last few messages. So an *excerpt* is rendered, which leaves out the chat's middle,
and its end is joined to the text of the turn before.

That is done only after the excerpt has been seen to end just as the whole chat does, which it does
not with a template that numbers its calls. Every few turns the whole chat is rendered again.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from milepost.dialects import Chat
from milepost.dialects.request import Message
from milepost.prompts.pieces import common_length

_Item = TypeVar("_Item")

_MIN_LEFT_OUT = 32  # messages; fewer are rendered sooner than an excerpt could be checked
_MIN_TAIL = 4  # messages at the end of an excerpt; a client may rewrite the last few
_MAX_TAIL = 32


class Gap(NamedTuple):
    """The messages that an excerpt leaves out."""

    start: int
    end: int

    def excerpt(self, messages: Sequence[_Item]) -> list[_Item]:
        """Return the messages before the gap and after it."""
        return [*messages[: self.start], *messages[self.end :]]

    def suits(self, chat: Chat) -> bool:
        """Tell whether all that follows the gap is a short tool loop, which awaits the model."""
        tail = chat.messages[self.end :]
        if chat.media or not 0 < len(tail) <= _MAX_TAIL:  # a template may number pictures
            return False
        starts_with_call = tail[0]["role"] == "assistant"
        ends_with_result = tail[-1]["role"] == "tool"
        return starts_with_call and ends_with_result and all(map(_is_in_loop, tail))


class Splice(NamedTuple):
    """Where an excerpt's text lacks a part of the whole chat's."""

    gap: Gap
    start: int  # the offset in both texts at which that part begins
    end: int  # the offset in the whole text at which it ends

    @classmethod
    def between(cls, gap: Gap, whole: str, excerpt: str) -> "Splice | None":
        """Compare the two texts of one chat. Return None unless they differ by one missing part."""
        start = common_length(excerpt, whole)
        rest = excerpt[start:]
        if len(excerpt) >= len(whole) or not rest or not whole.endswith(rest):
            return None
        return cls(gap, start, len(whole) - len(rest))

    def joined(self, earlier: str, excerpt: str) -> str | None:
        """Return a later turn's whole text, or None if its excerpt starts otherwise than before."""
        if len(excerpt) <= self.start or not earlier.startswith(excerpt[: self.start]):
            return None
        return earlier[: self.end] + excerpt[self.start :]


def gap_in(chat: Chat) -> Gap | None:
    """Return what lies between a chat's first question and its last few calls, if that is much."""
    messages = chat.messages
    if len(messages) < _MIN_LEFT_OUT + _MIN_TAIL:
        return None
    questions = (index for index, message in enumerate(messages) if message["role"] == "user")
    start = next(questions, len(messages)) + 1
    for end in reversed(range(start + _MIN_LEFT_OUT, len(messages) - _MIN_TAIL + 1)):
        if messages[end]["role"] == "assistant":
            gap = Gap(start, end)
            if gap.suits(chat):
                return gap
            break
    return None


def _is_in_loop(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))
