"""Work out how a llama.cpp server was started, where neither its routes nor the settings say.

There is a mirror for each guess at its flags, and the *leader* of their `Contest` makes the
decisions. Where the flags are known, as under `milepost run`, there is only one guess.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from milepost.core.entry import Entry
from milepost.core.protocols import WITH_STORE, CacheKind, Capacity, MirrorSnapshot
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.llamacpp.cache.contest import Contest
from milepost.engines.llamacpp.cache.mirror import LlamaMirror
from milepost.engines.llamacpp.cache.rules import LAST_TOKENS, SCRUBBED, SlotRules, wants_reuse
from milepost.engines.llamacpp.cache.unsteered import UnsteeredMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.insight.gain import SHORT_PROMPT, DirectMirror, Steerable

MAX_BLANK_READ_BACKS = 8  # in a row, after which the server is taken to have `/slots` turned off


class ConfigEstimator(Steerable):
    """The `SlotMirror` of a llama.cpp server."""

    has_slots = True

    def __init__(
        self,
        n_slots: int,
        guesses: Sequence[SlotRules],
        memory_type: MemoryTypeEstimator,
        shares_pool: Callable[[], bool | None] = lambda: None,
        direct_rules: SlotRules | None = None,
    ) -> None:
        self.memory_type = memory_type
        self._n_slots = n_slots
        self._guesses = guesses
        self._shares_pool = shares_pool  # by the engine's flags; None if they are not known
        self._direct_rules = direct_rules  # without the flags that `milepost run` has added
        self.clear()

    def clear(self) -> None:
        """Forget the contents, and the flags too: a server that has restarted may have others."""
        mirrors = [LlamaMirror(self._n_slots, rules, self.memory_type) for rules in self._guesses]
        self._contest = Contest(mirrors)
        # By ticket, the other idle slots. If its start has emptied them, the KV pool is unified.
        self._watched_slots: dict[int, list[int]] = {}
        self._seen_unified = False
        self._blank_read_backs = 0
        unsteered = UnsteeredMirror(self._n_slots, lambda: self.leader, self._direct_rules)
        self.direct = DirectMirror(unsteered, primer_tail=self.leader.rules.ubatch + LAST_TOKENS)

    @property
    def leader(self) -> LlamaMirror:
        """Return the mirror of the guess that has predicted best."""
        return self._contest.leader

    @property
    def output_reused(self) -> bool:
        """Tell whether output comes back in the next prompt as it was generated."""
        return self.memory_type.output_reused

    @property
    def cache_kind(self) -> CacheKind:
        """Return whether the model rewinds, as far as its counts have shown."""
        return CacheKind(self.memory_type.rewinds)

    @property
    def capacity(self) -> Capacity:
        """Return what the slots and the prompt cache hold at once, by the leader's guess."""
        rules = self.leader.rules
        limit = self.leader.memory.limit
        cache_tokens = 0
        if rules.prompt_cache:
            cache_tokens = limit.capacity
        lasting_slots = self._n_slots
        if rules.clears_idle:
            lasting_slots = 1
        pooled = self._shares_pool()
        if pooled is None:  # requests are held for a shared pool, so a guess is not enough
            pooled = self._seen_unified
        return Capacity(
            tokens=cache_tokens,
            entries=lasting_slots,
            tokens_per_entry=2 * limit.checkpoint_tokens,
            shares_prefixes=False,
            pooled=pooled,
            empties_idle=rules.clears_idle,
        )

    def entries(self) -> Iterable[Entry]:
        """Return what the leader believes the slots and the prompt cache to hold."""
        return self.leader.entries()

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the slots that run nothing, with their contents."""
        memory = self.leader.memory
        return [(index, memory.slots[index].entry) for index in memory.idle()]

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        """Tell whether a request allows reuse. If so, any entry in its slot may serve it."""
        return wants_reuse(request)

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the leader's candidates, and mark those whose slots would tell guesses apart."""
        candidates = self.leader.match(request)
        if self._may_be_cached_unseen(request):  # the first of equal candidates wins
            candidates.sort(key=lambda candidate: candidate.hint is not None)
        if self._may_show_pool(request):
            filled = self._filled_slots()
            for candidate in candidates:
                if any(index != candidate.slot for index in filled):
                    candidate.doubt = candidate.doubt._replace(read_back=True)
        return candidates

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent, and watch the idle slots that it may empty."""
        filled = []
        if self._may_show_pool(request):
            filled = self._filled_slots()
        self._watched_slots.clear()  # this task may overwrite them
        self._contest.begin(ticket, request, hint, now)
        slots = self.leader.memory.slots
        if watched := [index for index in filled if slots[index].ticket is None]:
            self._watched_slots[ticket] = watched

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end, and judge the guesses by what it has shown."""
        self._contest.finish(ticket, usage, now)
        self._learn_pool(self._watched_slots.pop(ticket, []), usage)

    def load(self, slot: int, entry: Entry | None) -> None:
        """Note that an idle slot has been restored or erased."""
        for mirror in self._contest.caught_up():
            mirror.load(slot, entry)

    def scrub(self, slot: int) -> None:
        """Note that an idle slot has run a task of one token."""
        for mirror in self._contest.caught_up():
            mirror.scrub(slot)

    def task_started(self) -> None:
        """Note that a task starts now, which may save and empty the idle slots."""
        for mirror in self._contest.caught_up():
            mirror.task_started()

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Take what slot files have shown: whether the model rewinds, and its state's size."""
        self.memory_type.settle(rewinds)
        for mirror in self._contest.caught_up():
            mirror.calibrate(max(token_bytes, 1.0), checkpoint_bytes)

    def snapshot(self) -> MirrorSnapshot:
        """Return the leader's contents and guess, for another replica."""
        return self.leader.snapshot()

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Take in another replica's snapshot, and let the guess that led there lead here."""
        mirrors = self._contest.caught_up()
        for mirror in mirrors:
            mirror.restore(snapshot)
        same_guess = (mirror for mirror in mirrors if mirror.rules.guess == snapshot.guess)
        self._contest.promote(next(same_guess, self.leader))

    def _may_be_cached_unseen(self, request: RoutingRequest) -> bool:
        """Tell whether naming no slot might load a request from a cache that seems to be off.

        Under `--slot-prompt-similarity 0` a named slot never consults the prompt cache, just as if
        there were none. Only a request that names no slot can tell the two apart.
        """
        if self.leader.rules.prompt_cache or WITH_STORE in request.engine:
            return False
        for mirror in self._contest.mirrors:
            if mirror.rules.prompt_cache and not mirror.rules.similarity:
                unnamed = mirror.match(replace(request, steer=False))
                return any(candidate.doubt.risk for candidate in unnamed)
        return False

    def _may_show_pool(self, request: RoutingRequest) -> bool:
        """Tell whether the slots are worth reading after a request, to see if it has emptied them.

        They are while the guesses differ on that, unless it and all that they hold are short.
        """
        if len({mirror.rules.clears_idle for mirror in self._contest.mirrors}) == 1:
            return False
        if self._blank_read_backs >= MAX_BLANK_READ_BACKS:
            return False
        held = [slot.entry.length for slot in self.leader.memory.slots if slot.entry]
        return max([request.prompt.tokens, *held]) > SHORT_PROMPT

    def _filled_slots(self) -> list[int]:
        return [index for index, entry in self.idle() if entry and entry is not SCRUBBED]

    def _learn_pool(self, watched: Sequence[int], usage: Usage) -> None:
        """Keep only the guesses that agree with whether a request has emptied the watched slots."""
        lengths = usage.slot_lengths
        if lengths:
            self._blank_read_backs = 0
        elif watched and usage.finished:
            self._blank_read_backs += 1
        shown = [lengths[index] for index in watched if index < len(lengths)]
        idle_lengths = [length for length in shown if length is not None]
        if not idle_lengths or usage.cached is None:
            return
        unified = not any(idle_lengths)
        self._seen_unified = unified
        mirrors = self._contest.caught_up()
        fitting = [mirror for mirror in mirrors if mirror.rules.clears_idle == unified]
        self._contest.keep(fitting or mirrors)
