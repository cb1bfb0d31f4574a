"""Strata's cache: one live history with a chain of checkpoints along it, and perhaps some parked ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.cache.beliefs import Habits
from milepost.cache.chain import FEWEST_FOR_A_PIN, Spacing, best_pin, grow, stops
from milepost.cache.contents import PARKED, Held
from milepost.cache.entry import HYBRID, Entry
from milepost.cache.mirror import Ask, Loss, Offer
from milepost.cache.shelf import ShelfMirror
from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint, Retention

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


class ChainMirror(ShelfMirror):
    def __init__(self, retention: Retention, tail: bool = False, rules: ChainRules = PLAIN) -> None:
        super().__init__(Habits([HYBRID]))
        self._retention = retention
        self._spacing = Spacing(retention.every, tail, rules.shortest_root, rules.chunk)
        self._rules = rules
        self._live: Entry | None = None
        self._live_is_fleeting = False
        self._client_pinned = False  # the latest pin was the client's own
        self._parked: tuple[Entry, ...] = ()  # oldest first

    def entries(self) -> tuple[Entry, ...]:
        return (*self._parked, self._live) if self._live else self._parked

    def offers(self, ask: Ask) -> Sequence[Offer]:
        (offer,) = super().offers(ask)
        if not self._rules.steerable:
            return [offer]
        leaving = ((0, self._live),) if self._live and not self._live_is_fleeting else ()
        return [replace(offer, hint=self._hint(ask, offer.source), slot=0, leaving=leaving)]

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        if hint == NO_CHECKPOINTS:
            ask = replace(ask, fleeting=True)
        elif hint is not None or ask.pin is not None:
            self._client_pinned = hint is None
            ask = replace(ask, pin=hint or ask.pin)
        super().begin(ticket, ask, hint, now)

    @property
    def replies_return(self) -> bool:
        return self.habits.replies_return

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return [] if self._visits else [(0, self._live)]

    def load(self, slot: int, entry: Entry | None) -> None:
        """A file was restored. It holds only the deepest checkpoint, and what it replaces is not parked."""
        if entry is not None:
            entry = replace(entry, checkpoints=(Checkpoint(entry.prompt.last_message_end or entry.length, entry.used),))
        self._live, self._live_is_fleeting = entry, False

    def scrub(self, slot: int) -> None:
        """Strata is never scrubbed."""

    def task_started(self) -> None:
        """It has no other slot to disturb."""

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        """Strata never rewinds, whatever its model, and its parking is counted in conversations."""

    def _hint(self, ask: Ask, source: Entry | None) -> int | None:
        if not ask.steers:
            return None
        if ask.side:
            return NO_CHECKPOINTS
        # The other policies keep the middle by themselves. Parked pins are never evicted, and would fill the pool.
        retention = self._retention
        if (
            retention.policy != "lru"
            or retention.capacity <= FEWEST_FOR_A_PIN
            or self._rules.parking.slots
            or ask.media
        ):
            return None
        start = self._reuse(source, ask.prompt) if source else 0
        kept = source.checkpoints_to(start) if source else ()
        if self._client_pinned and any(checkpoint.pinned for checkpoint in kept):
            return None
        # `start` is in the source's tokens. The prompt's own are an estimate, and too early a pin would be lost.
        read_from = min(start + ask.tolerance, ask.prompt.common(source.prompt)) if source and start else 0
        return best_pin(ask.prompt, read_from, kept)

    def _reuse(self, entry: Entry, prompt: Prompt) -> int:
        return super()._reuse(entry, prompt) if self._retention.capacity else 0

    def _candidates(self, prompt: Prompt) -> tuple[Entry, ...]:
        return self.entries()  # the live one comes last, and so wins a tie

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        prompt, chain = ask.prompt, source.checkpoints if source and reuse else ()
        start = self._reuse(source, prompt) if source and reuse else 0
        if abs(reuse - start) > SLACK and reuse < (prompt.last_message_end or prompt.tokens):
            start = reuse  # the engine had a checkpoint where the mirror had none
            chain = (*(c for c in chain if c.position < start - SLACK), Checkpoint(start, now))
        pin = None if ask.media or ask.fleeting or self._retention.capacity < FEWEST_FOR_A_PIN else ask.pin
        if pin is not None and source and pin > source.common(prompt):
            pin = max(pin, start + 1)  # it follows the reply, whose length is not known to the token
        elif pin is not None:
            pin = next((c.position for c in chain if abs(c.position - pin) <= SLACK), pin)
        chain = grow(chain, start, stops(prompt, start, self._spacing, pin, ask.fleeting), self._retention, now, pin)
        if ask.fleeting:
            prompt = prompt.cut(chain[-1].position if chain else 0)
        return Entry(prompt, now, ask.last_message_hash, checkpoints=chain)

    def _losses(self, ask: Ask, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        parked = self._parked_after(ask, source)
        losses = (
            Loss(entry, self._credit.scale(entry, entry.length - self._still_usable(entry, source, ask.prompt, result)))
            for entry in self.entries()
            if entry not in parked
        )
        return tuple(losses)

    def _still_usable(self, entry: Entry, source: Entry | None, prompt: Prompt, result: Entry) -> int:
        if entry is source and (reuse := self._reuse(entry, prompt)):
            return reuse
        return min(result.resume(result.common(entry.prompt), HYBRID), entry.length)

    def _store(self, ask: Ask, result: Entry, hit: Entry | None, reply: int) -> None:
        self._parked = self._parked_after(ask, hit)
        self._live = result if ask.fleeting else replace(result, reply=reply)
        self._live_is_fleeting = ask.fleeting

    def _parked_after(self, ask: Ask, source: Entry | None) -> tuple[Entry, ...]:
        live, parking = self._live, self._rules.parking
        reuse = self._reuse(source, ask.prompt) if source else 0
        parked = tuple(entry for entry in self._parked if entry is not source or not reuse)
        if live is None or not parking.slots or self._live_is_fleeting or live.length < parking.shortest:
            return parked
        if source is live and (reuse >= live.length or (ask.pin is not None and abs(reuse - ask.pin) <= SLACK)):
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

    def _holdings(self) -> list[Held]:
        return [Held(entry, 0 if entry is self._live else PARKED) for entry in self.entries()]

    def _adopt(self, held: Held) -> None:
        if held.place == PARKED:
            self._parked += (held.entry,)
        else:
            self._live, self._live_is_fleeting = held.entry, False

    def _empty(self) -> None:
        self._live, self._parked = None, ()
