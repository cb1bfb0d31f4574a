"""Several guesses at how a llama.cpp server was started, of which the one that has predicted best speaks."""

from collections.abc import Callable, Iterable, Sequence

from milepost.core.entry import Entry
from milepost.core.protocols import Capacity, MirrorSnapshot
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.engines.llamacpp.mirror import LlamaMirror
from milepost.engines.llamacpp.rules import LAST_TOKENS, SCRUBBED, SlotRules, wants_reuse
from milepost.engines.llamacpp.unsteered import UnsteeredMirror
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.insight.gain import DirectMirror

HEAD_START = 0.5  # of each guess over the next, in mispredictions
HOPELESS = 8.0


class ConfigEstimator:
    """A `SlotMirror` for a server whose cache flags no route shows. It runs one mirror for each guess."""

    def __init__(
        self,
        n_slots: int,
        guesses: Sequence[SlotRules],
        memory_type: MemoryTypeEstimator,
        shares_pool: Callable[[], bool | None] = lambda: None,
    ) -> None:
        self.memory_type = memory_type
        self._n_slots = n_slots
        self._guesses = guesses
        self._shares_pool = shares_pool  # by the engine's flags; None if they are not known
        self.clear()

    def clear(self) -> None:
        """Forget the contents, and the flags too: a server that has lost its cache may have been given others."""
        mirrors = [LlamaMirror(self._n_slots, rules, self.memory_type) for rules in self._guesses]
        self._errors = {mirror: rank * HEAD_START for rank, mirror in enumerate(mirrors)}
        self._bystanders: dict[int, list[int]] = {}  # by ticket: the slots whose fate shows if the pool is unified
        self._seen_unified = False  # requests are held for a shared pool, so a guess is not enough
        self.leader = mirrors[0]
        unsteered = UnsteeredMirror(self._n_slots, lambda: self.leader)
        self.direct = DirectMirror(unsteered, primer_tail=self.leader.rules.ubatch + LAST_TOKENS)

    @property
    def output_reused(self) -> bool:
        return self.memory_type.output_reused

    @property
    def capacity(self) -> Capacity:
        rules, limit = self.leader.rules, self.leader.memory.limit
        by_flags = self._shares_pool()
        return Capacity(
            tokens=limit.capacity if rules.prompt_cache else 0,
            entries=1 if rules.clears_idle else self._n_slots,
            tokens_per_entry=2 * limit.checkpoint_tokens,
            shares_prefixes=False,
            pooled=self._seen_unified if by_flags is None else by_flags,
        )

    def entries(self) -> Iterable[Entry]:
        return self.leader.entries()

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return [(index, self.leader.memory.slots[index].entry) for index in self.leader.memory.idle()]

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        return wants_reuse(request)

    def match(self, request: RoutingRequest) -> list[Candidate]:
        candidates = self.leader.match(request)
        if not self._pool_is_known():
            for candidate in candidates:
                candidate.read_back |= bool(self._others(candidate.slot))
        return candidates

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        others = [] if self._pool_is_known() else self._others(None)
        self._bystanders.clear()  # this task may overwrite them
        for mirror in self._errors:
            mirror.begin(ticket, request, hint, now)
        if others := [index for index in others if self.leader.memory.slots[index].ticket is None]:
            self._bystanders[ticket] = others

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        wrong = {mirror: mirror.finish(ticket, usage, now, teach=mirror is self.leader) for mirror in self._errors}
        if len(set(wrong.values()) - {None}) > 1:
            self._rank({mirror: error + bool(wrong[mirror]) for mirror, error in self._errors.items()})
        bystanders, lengths = self._bystanders.pop(ticket, ()), usage.slot_lengths
        seen = [lengths[index] for index in bystanders if index < len(lengths) and lengths[index] is not None]
        if seen and usage.cached is not None:
            unified = not any(seen)
            self._seen_unified = unified
            fitting = {mirror: error for mirror, error in self._errors.items() if mirror.rules.clears_idle == unified}
            self._rank(fitting or self._errors)

    def load(self, slot: int, entry: Entry | None) -> None:
        for mirror in self._errors:
            mirror.load(slot, entry)

    def scrub(self, slot: int) -> None:
        for mirror in self._errors:
            mirror.scrub(slot)

    def task_started(self) -> None:
        for mirror in self._errors:
            mirror.task_started()

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        self.memory_type.settle(rewinds)
        for mirror in self._errors:
            mirror.calibrate(max(token_bytes, 1.0), checkpoint_bytes)

    def snapshot(self) -> MirrorSnapshot:
        return self.leader.snapshot()

    def restore(self, snapshot: MirrorSnapshot) -> None:
        for mirror in self._errors:
            mirror.restore(snapshot)
        leader = next((mirror for mirror in self._errors if mirror.rules.guess == snapshot.guess), self.leader)
        if leader is not self.leader:
            self._errors[leader], self.leader = self._errors[self.leader] - HEAD_START, leader

    def _pool_is_known(self) -> bool:
        """Tell whether asking could show no more. An old build's /slots gives no lengths."""
        return self.leader.rules.old_build or len({mirror.rules.clears_idle for mirror in self._errors}) == 1

    def _others(self, slot: int | None) -> list[int]:
        return [index for index, entry in self.idle() if entry and entry is not SCRUBBED and index != slot]

    def _rank(self, errors: dict[LlamaMirror, float]) -> None:
        self.leader = min(errors, key=errors.__getitem__)
        self._errors = {mirror: error for mirror, error in errors.items() if error < errors[self.leader] + HOPELESS}
