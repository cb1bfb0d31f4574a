"""Strata's cache: one live history with a chain of checkpoints along it, and perhaps some parked ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.core.entry import HYBRID, Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import PROMPT_CACHE, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.core.retention import Checkpoint, Retention
from milepost.engines.alignment import moved
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.mirror import BaseMirror
from milepost.engines.strata.checkpoints import FEWEST_FOR_A_PIN, Spacing, best_pin, grow, stops
from milepost.insight.gain import DirectMirror

PIN, CHECKPOINT = "strata_prefix", "strata_checkpoint"  # in `RoutingRequest.engine`, a position and a boolean
NO_CHECKPOINTS = -1  # the hint for a request that nothing will continue; any other is a position to pin
SLACK = 64  # tokens by which a count may differ from a checkpoint's position and still mean that checkpoint


@dataclass(frozen=True, slots=True)
class Parking:
    slots: int = 0
    shortest: int = 0


@dataclass(frozen=True, slots=True)
class ChainRules:
    shortest_root: int = 2048
    chunk: int = 1
    parking: Parking = Parking()
    steerable: bool = False  # it takes hints, and its one slot can be saved


PLAIN = ChainRules()


class StrataMirror(BaseMirror):
    def __init__(self, retention: Retention, tail: bool = False, rules: ChainRules = PLAIN) -> None:
        super().__init__(MemoryTypeEstimator([HYBRID]))
        self._retention = retention
        self._spacing = Spacing(retention.every, tail, rules.shortest_root, rules.chunk)
        self._rules = rules
        self._live: Entry | None = None
        self._live_is_transient = False
        self._client_pinned = False  # the latest pin was the client's own
        self._parked: tuple[Entry, ...] = ()  # oldest first
        self.direct = self._new_direct()

    def entries(self) -> tuple[Entry, ...]:
        return (*self._parked, self._live) if self._live else self._parked  # the live one is last, to win a tie

    def match(self, request: RoutingRequest) -> list[Candidate]:
        (candidate,) = super().match(request)
        if self._rules.steerable:
            candidate.hint, candidate.slot = self._hint(request, candidate.source), 0
            if self._live and not self._live_is_transient:
                candidate.leaving = ((0, self._live),)
        return [candidate]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        if hint == NO_CHECKPOINTS:
            request = replace(request, engine={CHECKPOINT: False})
        elif hint is not None or request.engine.get(PIN) is not None:
            self._client_pinned = hint is None
            request = replace(request, engine={**request.engine, PIN: hint or request.engine[PIN]})
        super().begin(ticket, request, hint, now)

    @property
    def output_reused(self) -> bool:
        return self.memory_type.output_reused

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return [] if self._running else [(0, self._live)]

    def load(self, slot: int, entry: Entry | None) -> None:
        """Follow a restore. A file holds only the deepest checkpoint, and what it replaces is not parked."""
        if entry is not None:
            entry = replace(entry, checkpoints=(Checkpoint(entry.prompt.last_message_end or entry.length, entry.used),))
        self._live, self._live_is_transient = entry, False

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        return True

    def scrub(self, slot: int) -> None:
        """Strata is never scrubbed."""

    def task_started(self) -> None:
        """It has no other slot to disturb."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Strata never rewinds, whatever its model, and its parking is counted in conversations."""

    def clear(self) -> None:
        super().clear()
        self.direct = self._new_direct()

    def _new_direct(self) -> DirectMirror | None:
        if not self._rules.steerable:
            return None
        return DirectMirror(StrataMirror(self._retention, self._spacing.tail, replace(self._rules, steerable=False)))

    def _hint(self, request: RoutingRequest, source: Entry | None) -> int | None:
        if not request.steer or PIN in request.engine or CHECKPOINT in request.engine:
            return None
        if request.side:
            return NO_CHECKPOINTS
        # The other policies keep the middle by themselves. Parked pins are never evicted, and would fill the pool.
        retention = self._retention
        if (
            retention.policy != "lru"
            or retention.capacity <= FEWEST_FOR_A_PIN
            or self._rules.parking.slots
            or request.media
        ):
            return None
        start = self._reuse(source, request.prompt)
        kept = source.checkpoints_to(start) if source else ()
        if self._client_pinned and any(checkpoint.pinned for checkpoint in kept):
            return None
        # `start` is in the source's tokens. The prompt's own are an estimate, and too early a pin would be lost.
        prefill_from = min(start + request.tolerance, request.prompt.common(source.prompt)) if source and start else 0
        return best_pin(request.prompt, prefill_from, kept)

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        return super()._reuse(entry, prompt) if self._retention.capacity else 0

    def _aligned(self, request: RoutingRequest, usage: Usage, source: Entry | None) -> tuple[RoutingRequest, Usage]:
        new, usage = super()._aligned(request, usage, source)
        if pin := request.engine.get(PIN):
            new = replace(new, engine={**new.engine, PIN: moved(request.prompt.ends, new.prompt.ends, [pin])[0]})
        return new, usage

    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        prompt, chain = request.prompt, source.checkpoints if source and reuse else ()
        start = self._reuse(source, prompt) if source and reuse else 0
        if abs(reuse - start) > SLACK and reuse < (prompt.last_message_end or prompt.tokens):
            start = reuse  # the engine had a checkpoint where the mirror had none
            chain = (*(c for c in chain if c.position < start - SLACK), Checkpoint(start, now))
        pin = (
            None
            if request.media or _is_transient(request) or self._retention.capacity < FEWEST_FOR_A_PIN
            else request.engine.get(PIN)
        )
        if pin is not None and source and pin > source.common(prompt):
            pin = max(pin, start + 1)  # it follows the output, whose length is not known to the token
        elif pin is not None:
            pin = next((c.position for c in chain if abs(c.position - pin) <= SLACK), pin)
        chain = grow(
            chain, start, stops(prompt, start, self._spacing, pin, _is_transient(request)), self._retention, now, pin
        )
        if _is_transient(request):
            prompt = prompt.cut(chain[-1].position if chain else 0)
        return Entry(prompt, now, request.last_message_hash, checkpoints=chain)

    def _losses(self, request: RoutingRequest, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        parked = self._parked_after(request, source)
        losses = (
            Loss(entry, entry.length - self._still_usable(entry, source, request.prompt, result))
            for entry in self.entries()
            if entry not in parked
        )
        return tuple(losses)

    def _still_usable(self, entry: Entry, source: Entry | None, prompt: Prompt, result: Entry) -> int:
        if entry is source and (reuse := self._reuse(entry, prompt)):
            return reuse
        return min(result.resume(result.common(entry.prompt), HYBRID), entry.length)

    def _store(self, request: RoutingRequest, result: Entry, hit: Entry | None, output: int) -> None:
        self._parked = self._parked_after(request, hit)
        self._live = result if _is_transient(request) else replace(result, output=output)
        self._live_is_transient = _is_transient(request)

    def _parked_after(self, request: RoutingRequest, source: Entry | None) -> tuple[Entry, ...]:
        live, parking = self._live, self._rules.parking
        reuse = self._reuse(source, request.prompt)
        parked = tuple(entry for entry in self._parked if entry is not source or not reuse)
        if live is None or not parking.slots or self._live_is_transient or live.length < parking.shortest:
            return parked
        if source is live and (
            reuse >= live.length or (request.engine.get(PIN) is not None and abs(reuse - request.engine[PIN]) <= SLACK)
        ):
            return parked
        others = [
            entry for entry in parked if entry.common(live.prompt) < (entry.prompt.last_message_end or entry.length)
        ]
        if len(others) >= parking.slots:
            oldest = next((entry for entry in others if not any(c.pinned for c in entry.checkpoints)), None)
            if oldest is None:
                return parked
            others.remove(oldest)
        return (*others, live)

    def snapshot(self) -> MirrorSnapshot:
        places = {entry: 0 if entry is self._live else PROMPT_CACHE for entry in self.entries()}
        return self.memory_type.snapshot(SnapshotEntry(entry, place) for entry, place in places.items())

    def _restore(self, stored: SnapshotEntry) -> None:
        if stored.place == PROMPT_CACHE:
            self._parked += (stored.entry,)
        else:
            self._live, self._live_is_transient = stored.entry, False

    def _empty(self) -> None:
        self._live, self._parked = None, ()


def _is_transient(request: RoutingRequest) -> bool:
    """Tell whether a request takes no checkpoints and is not kept."""
    return request.engine.get(CHECKPOINT) is False
