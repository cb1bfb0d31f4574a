"""Keep the token counts and ids that an engine has given for recent prompts.

vLLM and SGLang hide their templates, and asking for a prompt's tokens costs them as much as taking
the request. So keys come from the request's structure, and the engine's answers are learnt once the
request is on its way. The conversation's next prompt takes the positions and token ids of the part
that it shares with a counted prompt, and only the rest is estimated.

One thing can make a shared part differ all the same. A *tool loop* is the calls and results that
follow one question. Templates such as Qwen's rewrite it without its reasoning once the user asks
again, which *closes* the loop. Below, `closed_loop` is the position at which a loop starts that the
prompt's new question has closed, or None if there is no such loop.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt, common_blocks
from milepost.core.stretching import is_believable, stretched_ends
from milepost.prompts.pieces import common_length

_CAPACITY_BYTES = 64 << 20  # about fifteen million token ids
_ENTRY_BYTES = 500  # what an entry takes besides its arrays
_MIN_LOOP_TOKENS = 64  # a shorter tool loop cannot show whether the template rewrote it
_NO_TOKEN = array("I", [2**32 - 1])  # an id that matches nothing


@dataclass(slots=True, eq=False)
class _Counted:
    """A prompt whose tokens the engine has counted."""

    keys: bytes
    ends: "array[int]"  # of its blocks: exact where a request ended, and interpolated in between
    ids: "array[int]"  # all of its tokens, or as many of the first as are known
    from_usage: bool  # the count is from a response's usage, which outranks a tokenizer's

    @property
    def tokens(self) -> int:
        return self.ends[-1]

    @property
    def weight(self) -> int:
        return _ENTRY_BYTES + 2 * len(self.keys) + self.ids.itemsize * len(self.ids)


class Counts:
    """One model's counted prompts, within a bound in bytes. The oldest are dropped first."""

    def __init__(self) -> None:
        self._index = PrefixIndex[_Counted](attrgetter("keys"))
        self._by_age = OrderedDict[_Counted, None]()
        self._weight = 0
        self._rewrites_loops = False  # the template rewrote the last closed tool loop that was seen

    def positions(self, keys: bytes) -> "array[int]":
        """Return the ends of as many of a prompt's first blocks as the engine has counted."""
        nearest, shared_blocks = self._nearest(keys)
        if nearest is None:
            return array("I")
        return nearest.ends[:shared_blocks]

    def token_ids(self, prompt: Prompt, closed_loop: int | None) -> "array[int]":
        """Return as many of a prompt's first tokens as are known.

        If the template will rewrite a closed loop, all from there on is known to be in no cache. It
        is filled with an id that matches nothing.
        """
        nearest, shared_blocks = self._nearest(prompt.keys)
        if nearest is None:
            return array("I")
        if self._rewrites_loops and closed_loop is not None:
            is_known_up_to_loop = closed_loop <= len(nearest.ids)
            if is_known_up_to_loop:
                return nearest.ids[:closed_loop] + _NO_TOKEN * (prompt.tokens - closed_loop)
        shared_tokens = nearest.ends[shared_blocks - 1]
        return nearest.ids[:shared_tokens]

    def learn_count(self, prompt: Prompt, count: int, closed_loop: int | None) -> None:
        """Record the count in a response's usage. If the prompt's ids contradict it, drop them."""
        same = self._find(prompt.keys)
        if same is None:
            ids = self.token_ids(prompt, closed_loop=None)[:closed_loop]
        elif same.tokens == count:
            ids = same.ids
        else:
            ids = array("I")
        self._keep(prompt, count, ids, from_usage=True)

    def learn_ids(
        self,
        prompt: Prompt,
        ids: "array[int]",
        closed_loop: int | None,
        earlier_ids: "array[int]",
    ) -> None:
        """Record the tokens that the engine's tokenizer gave, unless usage has contradicted them.

        `earlier_ids` are those of the turn before, which show whether a closed loop was rewritten.
        """
        same = self._find(prompt.keys)
        from_usage = False
        if same is not None and same.from_usage:
            if same.tokens != len(ids):
                return
            from_usage = True
        if closed_loop is not None and len(earlier_ids) - closed_loop > _MIN_LOOP_TOKENS:
            common_tokens = common_length(earlier_ids.tobytes(), ids.tobytes()) // ids.itemsize
            middle_of_loop = (closed_loop + len(earlier_ids)) // 2
            self._rewrites_loops = common_tokens < middle_of_loop
        self._keep(prompt, len(ids), ids, from_usage=from_usage)

    def _find(self, keys: bytes) -> _Counted | None:
        """Return the counted prompt that has exactly these keys, if there is one."""
        nearest, _ = self._nearest(keys)
        if nearest is not None and nearest.keys == keys:
            return nearest
        return None

    def _nearest(self, keys: bytes) -> tuple[_Counted | None, int]:
        """Return the counted prompt that shares the most blocks with `keys`, and how many.

        Only its neighbours in the order of keys can be that one. If two share as many, the one with
        more token ids wins. Return (None, 0) if none shares more than the first block, which stands
        for the model and the tenant.
        """
        best = None
        best_blocks = 0
        for counted in self._index.near(keys):
            blocks = common_blocks(keys, counted.keys)
            if blocks <= 1:  # the first block is only the scope
                continue
            if best is None or (blocks, len(counted.ids)) > (best_blocks, len(best.ids)):
                best = counted
                best_blocks = blocks
        return best, best_blocks

    def _keep(self, prompt: Prompt, count: int, ids: "array[int]", *, from_usage: bool) -> None:
        """Remember the engine's count of a prompt, spread over the blocks not counted before."""
        if not is_believable(count, prompt.tokens):
            return
        known_ends = array("I")
        nearest, shared_blocks = self._nearest(prompt.keys)
        if nearest is not None:
            known_ends = nearest.ends[:shared_blocks]
            is_earlier_turn = shared_blocks == len(nearest.ends)
            if is_earlier_turn:  # the new entry says all that it did
                self._drop(nearest)

        ends = stretched_ends(prompt.ends, known_ends, count)
        counted = _Counted(prompt.keys, ends, ids, from_usage)
        self._index.add(counted)
        self._by_age[counted] = None
        self._weight += counted.weight
        while self._weight > _CAPACITY_BYTES:
            self._drop(next(iter(self._by_age)))

    def _drop(self, counted: _Counted) -> None:
        self._index.remove(counted)
        del self._by_age[counted]
        self._weight -= counted.weight
