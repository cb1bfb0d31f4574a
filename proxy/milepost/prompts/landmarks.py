"""Works out a rendered prompt's root, opening and settled position from the headers of its messages."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.prompt import Prompt

_REPLY_TOKENS = 8  # of a prompt that opens its reply without a header, the most that the next turn may write otherwise


class Header(NamedTuple):
    """The start of a message."""

    position: int
    role: str  # "user", "assistant", or "" for any other
    offset: int = 0  # in the rendered text
    user_start: bool = False  # llama.cpp finds its delimiter for a user's message here


def marked_prompt(keys: bytes, ends: "array[int]", headers: Sequence[Header], opens_reply: bool) -> Prompt:
    """Returns the prompt of these blocks. `opens_reply` says that the last header is that of the reply to come.

    It is not where a template keeps a whole loop of calls and results in one turn of the model's, as Gemma 4's does.
    """
    last = headers[-1].position if headers and opens_reply else ends[-1] - _REPLY_TOKENS
    blocks = bisect_right(ends, last, hi=len(ends) - 1)  # only whole blocks are sure to match the next turn
    settled = ends[blocks - 1] if blocks else 0
    if not headers:
        return Prompt(keys, ends, 0, settled, settled)
    root = next((header.position for header in headers if header.role == "user"), headers[-1].position)
    settled = max(settled, root)
    replies = (header.position for header in headers if header.role == "assistant" and header.position > root)
    opening = min(next(replies, settled), settled)
    return Prompt(keys, ends, root, opening, settled, [header.position for header in headers if header.position])
