"""Keeps what an engine has said of recent prompts, so that the next turn is placed without asking it anything.

vLLM and SGLang hide their templates, and asking for a prompt's tokens costs them as much as taking the request. So keys
come from the request's structure, and the engine's answers are learnt behind the request. A new prompt takes the
positions and token ids of the part that it shares with a counted one, and only the rest is estimated.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt, common_blocks
from milepost.prompts.pieces import common_length

_CAPACITY_BYTES = 64 << 20  # about fifteen million token ids
_ENTRY_BYTES = 500
_LARGEST_RATIO = 4  # no two tokenizers differ by more
_TELLING_TOKENS = 64  # a shorter loop of calls cannot show whether the template rewrote it
_NO_TOKEN = array("I", [2**32 - 1])


@dataclass(slots=True, eq=False)
class _Counted:
    keys: bytes
    ends: "array[int]"  # exact where a request ended, and interpolated in between
    ids: "array[int]"  # all of them, or as many of the first as are known
    reported: bool  # the count comes from usage, which outranks a tokenizer's

    @property
    def weight(self) -> int:
        return _ENTRY_BYTES + 2 * len(self.keys) + self.ids.itemsize * len(self.ids)


class Counts:
    def __init__(self) -> None:
        self._index = PrefixIndex[_Counted](attrgetter("keys"))
        self._by_age = OrderedDict[_Counted, None]()
        self._weight = 0
        # Templates such as Qwen's write a loop of tool calls without its reasoning, once the user has spoken again.
        self._rewrites_loops = False

    def positions(self, keys: bytes) -> "array[int]":
        """Returns the ends of as many of a prompt's first blocks as the engine has counted."""
        nearest, shared = self._nearest(keys)
        return nearest.ends[:shared] if nearest else array("I")

    def token_ids(self, prompt: Prompt, closed_loop: int | None) -> "array[int]":
        """Returns as many of a prompt's first tokens as are known.

        `closed_loop` is where the loop of calls starts that this prompt's new question ends. If the template will
        rewrite it, the rest is known to be new, and is filled with an id that matches nothing.
        """
        nearest, shared = self._nearest(prompt.keys)
        if nearest is None:
            return array("I")
        if self._rewrites_loops and closed_loop is not None and closed_loop <= len(nearest.ids):
            return nearest.ids[:closed_loop] + _NO_TOKEN * (prompt.tokens - closed_loop)
        return nearest.ids[: nearest.ends[shared - 1]]

    def learn_count(self, prompt: Prompt, count: int, closed_loop: int | None) -> None:
        """Takes the count in a response's usage. Token ids that it contradicts are dropped, for this prompt alone."""
        nearest, _ = self._nearest(prompt.keys)
        if nearest and nearest.keys == prompt.keys:
            ids = nearest.ids if nearest.ends[-1] == count else array("I")
        else:
            ids = self.token_ids(prompt, None)[:closed_loop]
        self._keep(prompt, count, ids, reported=True)

    def learn_ids(self, prompt: Prompt, ids: "array[int]", closed_loop: int | None, earlier: "array[int]") -> None:
        """Takes a prompt's tokens. `earlier` are those that it was expected to start with, were nothing rewritten."""
        nearest, _ = self._nearest(prompt.keys)
        reported = nearest is not None and nearest.keys == prompt.keys and nearest.reported
        if nearest and reported and nearest.ends[-1] != len(ids):
            return
        if closed_loop is not None and len(earlier) - closed_loop > _TELLING_TOKENS:
            common = common_length(earlier.tobytes(), ids.tobytes()) // ids.itemsize
            self._rewrites_loops = common < (closed_loop + len(earlier)) // 2
        self._keep(prompt, len(ids), ids, reported=reported)

    def _nearest(self, keys: bytes) -> tuple[_Counted | None, int]:
        """Finds the counted prompt that shares the most blocks, and how many. Of two, it takes the one with ids."""
        best, most = None, (1, -1)  # the first block is only the scope
        for counted in self._index.near(keys):
            worth = common_blocks(keys, counted.keys), len(counted.ids)
            if worth[0] > 1 and worth > most:
                best, most = counted, worth
        return best, most[0] if best else 0

    def _keep(self, prompt: Prompt, count: int, ids: "array[int]", *, reported: bool) -> None:
        if not count / _LARGEST_RATIO <= prompt.tokens <= count * _LARGEST_RATIO:
            return
        nearest, shared = self._nearest(prompt.keys)
        known = nearest.ends[: min(shared, len(prompt.ends) - 1)] if nearest else array("I")
        if nearest and shared == len(nearest.ends):  # it is an earlier turn, and this one says all that it did
            self._drop(nearest)
        counted = _Counted(prompt.keys, _stretched(prompt.ends, known, count), ids, reported)
        self._index.add(counted)
        self._by_age[counted] = None
        self._weight += counted.weight
        while self._weight > _CAPACITY_BYTES:
            self._drop(next(iter(self._by_age)))

    def _drop(self, counted: _Counted) -> None:
        self._index.remove(counted)
        del self._by_age[counted]
        self._weight -= counted.weight


def _stretched(ends: "array[int]", known: "array[int]", count: int) -> "array[int]":
    """Returns the `known` ends, and then the others in proportion, so that the last is `count`."""
    if not known or known[-1] >= count or ends[len(known) - 1] == ends[-1]:
        known = ends[:1]
    was, now = ends[len(known) - 1], known[-1]
    stretch = (count - now) / (ends[-1] - was)
    return known + array("I", [now + round((end - was) * stretch) for end in ends[len(known) :]])
