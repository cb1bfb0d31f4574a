"""What Milepost knows about a request's prompt once it has identified it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from milepost.core.prompt import Prompt
from milepost.dialects import Traits


@dataclass(slots=True)
class Identity:
    """A request's prompt as keys and positions, with what is known of its tokens."""

    prompt: Prompt
    # One chained 64-bit hash for each message, over the scope, roles, text and tool calls. System
    # messages, tools and reasoning are left out, so that a conversation is recognised even when its
    # prompt has changed near the start.
    message_hashes: Sequence[int] = ()
    exact: bool = False  # the count of tokens is the engine's own
    media: bool = False  # it has a picture or a sound, whose tokens can only be guessed
    # The token ids, piece by piece. Unless `exact`, they are only the first ones, as far as known.
    pieces: "Sequence[array[int]]" = ()
    traits: Traits | None = None
    # The ascending positions at which llama.cpp sees a user's message start, and so may take a
    # checkpoint. A tool's result counts only where the engine takes it for a user's turn. These are
    # estimates, unless a template was rendered.
    user_starts: Sequence[int] = ()
    unscaled: int = 0  # the count before calibration, or 0 if the backend's is not comparable

    # The rest is for an engine whose counts are learnt after the request is sent; see `counts`.
    learns: bool = False  # the backend's count of this prompt is to be kept
    counted: int = 0  # the first tokens, which the engine has counted before; not in `unscaled`
    wants_ids: bool = False  # its tokens are not all known, and have not been asked for
    closed_loop: int | None = None  # where the tool loop starts that its new question closes
    earlier_ids: "array[int] | None" = None  # with a closed loop: the tokens of the turn before

    def token_ids(self) -> "array[int]":
        """Return the known token ids in one array, which may be shared and must not be changed."""
        if len(self.pieces) == 1:
            return self.pieces[0]
        ids = array("I")
        for piece in self.pieces:
            ids.extend(piece)
        return ids
