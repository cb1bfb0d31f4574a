"""The mirror of Strata's cache: one live history with its checkpoints, and any parked ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.core.entry import HYBRID, Entry
from milepost.core.prompt import Prompt
from milepost.core.protocols import PROMPT_CACHE, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, Loss, RoutingRequest, Usage
from milepost.core.retention import Checkpoint, Retention
from milepost.engines.mirrors.alignment import moved
from milepost.engines.mirrors.base import BaseMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.strata.checkpoints import (
    MIN_CAPACITY_FOR_PIN,
    Chain,
    Spacing,
    best_pin,
    checkpoints_taken,
    grow,
    pinned_position,
)
from milepost.engines.strata.parking import Parked, Parking, park
from milepost.insight.gain import DirectMirror

# The keys of `RoutingRequest.engine`.
PIN = "strata_prefix"  # the position to pin, or None if the client's own could not be placed
CHECKPOINT = "strata_checkpoint"  # False if the request is transient

NO_CHECKPOINTS = -1  # the hint that makes a request transient; any other is a position to pin
LIVE_SLOT = 0  # the store sees the live history as the engine's only slot
SLACK = 64  # tokens by which a position may differ from a checkpoint's and still mean that one


@dataclass(frozen=True, slots=True)
class ChainRules:
    """The engine's settings, besides those that choose which checkpoints stay."""

    min_root_tokens: int = 2048
    chunk: int = 1
    parking: Parking = Parking()
    steerable: bool = False  # it takes hints, and its one slot can be saved


DEFAULT_RULES = ChainRules()


class StrataMirror(BaseMirror):
    """A `SlotMirror` of one Strata server, which also chooses the hints for its requests."""

    has_slots = True

    def __init__(
        self,
        retention: Retention,
        tail: bool = False,
        rules: ChainRules = DEFAULT_RULES,
    ) -> None:
        super().__init__(MemoryTypeEstimator([HYBRID]))
        self._retention = retention
        self._spacing = Spacing(retention.every, tail, rules.min_root_tokens, rules.chunk)
        self._rules = rules
        self._live: Entry | None = None
        self._live_is_transient = False
        self._client_pinned = False  # the latest pin was the client's own
        self._parked: Parked = ()
        self.direct = self._new_direct()

    # The `Mirror` protocol

    def entries(self) -> tuple[Entry, ...]:
        """List the parked histories, and last the live one, so that it wins a tie."""
        if self._live is None:
            return self._parked
        return (*self._parked, self._live)

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the one way to serve a request, with its hint and the history that it displaces."""
        (candidate,) = super().match(request)
        if self._rules.steerable:
            candidate.hint = self._hint(request, candidate.source)
            candidate.slot = LIVE_SLOT
            if self._live and not self._live_is_transient:
                candidate.leaving = ((LIVE_SLOT, self._live),)
        return [candidate]

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request as the engine will see it, with the hint among its own fields."""
        if hint == NO_CHECKPOINTS:
            request = replace(request, engine={CHECKPOINT: False})
        elif hint is not None:
            request = _with_pin(request, hint)
            self._client_pinned = False
        elif request.engine.get(PIN) is not None:
            self._client_pinned = True
        super().begin(ticket, request, hint, now)

    def snapshot(self) -> MirrorSnapshot:
        """Return the histories for another replica. A parked one's place is PROMPT_CACHE."""
        places = dict.fromkeys(self._parked, PROMPT_CACHE)
        if self._live:
            places[self._live] = LIVE_SLOT
        stored = (SnapshotEntry(entry, place) for entry, place in places.items())
        return self.memory_type.snapshot(stored)

    def clear(self) -> None:
        """Forget every history, here and in the mirror of a direct connection."""
        super().clear()
        self.direct = self._new_direct()

    def _new_direct(self) -> DirectMirror | None:
        """Return a mirror of the same server without steering, to show what steering gains."""
        if not self._rules.steerable:
            return None
        unsteered = replace(self._rules, steerable=False)
        return DirectMirror(StrataMirror(self._retention, self._spacing.tail, unsteered))

    # The `SlotMirror` protocol

    @property
    def output_reused(self) -> bool:
        """Tell whether output comes back in the next prompt as it was generated."""
        return self.memory_type.output_reused

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        """List the one slot with the live history, unless a request is running."""
        if self._running:
            return []
        return [(LIVE_SLOT, self._live)]

    def load(self, slot: int, entry: Entry | None) -> None:
        """Follow a restore from a file, which holds only the deepest checkpoint.

        The history that it replaces is not parked.
        """
        if entry is not None:
            deepest = Checkpoint(entry.history_end, entry.used)
            entry = replace(entry, checkpoints=(deepest,))
        self._live = entry
        self._live_is_transient = False

    def may_resume(self, request: RoutingRequest, entry: Entry) -> bool:
        """Return True, since Strata lets any request resume from a restored history."""
        return True

    def scrub(self, slot: int) -> None:
        """Do nothing, since Strata is never scrubbed."""

    def task_started(self) -> None:
        """Do nothing, since Strata has no other slot for a task to disturb."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Do nothing: Strata never rewinds, and its parking is counted in conversations."""

    # Choosing a hint

    def _hint(self, request: RoutingRequest, source: Entry | None) -> int | None:
        """Return NO_CHECKPOINTS, a position to pin, or None to send the request as it is."""
        client_steers = PIN in request.engine or CHECKPOINT in request.engine
        if client_steers or not request.steer:
            return None
        if request.origin.side:
            return NO_CHECKPOINTS  # nothing will continue it
        if request.media or not self._pins_help():
            return None

        prompt = request.prompt
        if source is None:
            return best_pin(prompt, 0, ())
        start = self._reuse(source, prompt)
        kept = source.checkpoints_to(start)
        if self._client_pinned and pinned_position(kept) is not None:
            return None  # a new pin would undo the client's
        if start:
            # `start` is in the source's tokens. The prompt's own are an estimate, and too early a
            # pin would be lost.
            start = min(start + request.tolerance, prompt.common(source.prompt))
        return best_pin(prompt, start, kept)

    def _pins_help(self) -> bool:
        """Tell whether the engine's settings make a pin of Milepost's worth having."""
        if self._retention.policy != "lru":
            return False  # the other policies keep the middle of a history by themselves
        if self._rules.parking.slots:
            return False  # parked pins are never evicted, and would fill the pool
        return self._retention.capacity > MIN_CAPACITY_FOR_PIN

    # What a request leaves

    def _reuse(self, entry: Entry | None, prompt: Prompt) -> int:
        if not self._retention.capacity:
            return 0  # the cache is off
        return super()._reuse(entry, prompt)

    def _aligned(
        self,
        request: RoutingRequest,
        usage: Usage,
        source: Entry | None,
    ) -> tuple[RoutingRequest, Usage]:
        """Move the request's pin along with its other positions."""
        stretched, usage = super()._aligned(request, usage, source)
        if pin := request.engine.get(PIN):
            (pin,) = moved(request.prompt.ends, stretched.prompt.ends, [pin])
            stretched = _with_pin(stretched, pin)
        return stretched, usage

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        prompt = request.prompt
        transient = _is_transient(request)
        start, chain = self._resumed_chain(prompt, source, reuse, now)
        pin = self._effective_pin(request, source, start, chain)
        taken = checkpoints_taken(prompt, start, self._spacing, pin, transient)
        chain = grow(chain, start, taken, self._retention, now, pin)
        if transient:  # nothing past its last checkpoint can be resumed from
            deepest = max((checkpoint.position for checkpoint in chain), default=0)
            prompt = prompt.cut(deepest)
        return Entry(prompt, now, request.last_message_hash, checkpoints=chain)

    def _resumed_chain(
        self,
        prompt: Prompt,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> tuple[int, Chain]:
        """Return where a prefill that reused `reuse` tokens started, and the chain it had then."""
        start = 0
        chain: Chain = ()
        if source and reuse:
            start = self._reuse(source, prompt)
            chain = source.checkpoints
        is_as_expected = abs(reuse - start) <= SLACK
        if is_as_expected or reuse >= prompt.history_end:
            return start, chain
        # The engine had a checkpoint where the mirror had none.
        earlier = [checkpoint for checkpoint in chain if checkpoint.position < reuse - SLACK]
        return reuse, (*earlier, Checkpoint(reuse, now))

    def _effective_pin(
        self,
        request: RoutingRequest,
        source: Entry | None,
        start: int,
        chain: Chain,
    ) -> int | None:
        """Return the position that the engine pins for a request, or None if it pins none."""
        pin: int | None = request.engine.get(PIN)
        if pin is None or self._retention.capacity < MIN_CAPACITY_FOR_PIN:
            return None
        if request.media or _is_transient(request):
            return None
        if source and pin > source.common(request.prompt):
            # It follows the source's output, whose length is not known to the token.
            return max(pin, start + 1)
        for checkpoint in chain:
            if abs(checkpoint.position - pin) <= SLACK:
                return checkpoint.position
        return pin

    # What a request displaces

    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        """List a loss for every history that will not be parked afterwards."""
        parked = self._parked_after(request, source)
        losses = []
        for entry in self.entries():
            if entry not in parked:
                usable = self._still_usable(entry, source, request.prompt, result)
                losses.append(Loss(entry, entry.length - usable))
        return tuple(losses)

    def _still_usable(
        self,
        entry: Entry,
        source: Entry | None,
        prompt: Prompt,
        result: Entry,
    ) -> int:
        """Count the tokens of a displaced history that live on in the new one, `result`."""
        if entry is source:
            reuse = self._reuse(entry, prompt)
            if reuse:
                return reuse
        resumable = result.resume(result.common(entry.prompt), HYBRID)
        return min(resumable, entry.length)

    def _parked_after(self, request: RoutingRequest, source: Entry | None) -> Parked:
        """Return the histories that are parked once a request has resumed from `source`."""
        reuse = self._reuse(source, request.prompt)
        parked = self._parked
        if reuse:  # a parked history leaves the pool when it is used
            parked = tuple(entry for entry in parked if entry is not source)
        live = self._live
        if live is None or self._live_is_transient:
            return parked
        if source is live:
            pin = request.engine.get(PIN)
            extends_live = reuse >= live.length
            resumes_at_its_pin = pin is not None and abs(reuse - pin) <= SLACK
            if extends_live or resumes_at_its_pin:
                return parked
        return park(parked, live, self._rules.parking)

    # Changing the histories

    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        self._parked = self._parked_after(request, hit)
        self._live_is_transient = _is_transient(request)
        if self._live_is_transient:
            self._live = result
        else:
            self._live = replace(result, output=output)

    def _restore(self, stored: SnapshotEntry) -> None:
        if stored.place == PROMPT_CACHE:
            self._parked += (stored.entry,)
        else:
            self._live = stored.entry
            self._live_is_transient = False

    def _empty(self) -> None:
        self._live = None
        self._parked = ()


def _is_transient(request: RoutingRequest) -> bool:
    """Tell whether a request takes no checkpoints and is not kept."""
    return request.engine.get(CHECKPOINT) is False


def _with_pin(request: RoutingRequest, position: int) -> RoutingRequest:
    return replace(request, engine={**request.engine, PIN: position})
