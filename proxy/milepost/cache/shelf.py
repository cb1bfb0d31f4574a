"""What the mirrors of engines without slots have in common: following a request and learning from its count."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from milepost.cache.alignment import aligned
from milepost.cache.beliefs import Credit, Habits
from milepost.cache.contents import Contents, Held
from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Loss, Offer, Outcome
from milepost.core.prompt import Prompt
from milepost.core.value import value

MOST_PENDING = 16  # running requests that a new one is compared with
LARGEST_RATIO = 4  # no two tokenizers differ by more


@value()
class Visit:
    ask: Ask
    source: Entry | None
    result: Entry


class ShelfMirror(ABC):
    """A request leaves its entry only when it ends, because a refused one leaves nothing."""

    def __init__(self, habits: Habits) -> None:
        self.habits = habits
        self._credit = Credit()
        self._visits: dict[int, Visit] = {}

    @abstractmethod
    def entries(self) -> Iterable[Entry]: ...

    @abstractmethod
    def _candidates(self, prompt: Prompt) -> Iterable[Entry]:
        """Entries that may be the best match, least recently used first."""

    @abstractmethod
    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        """The entry that reading this prompt leaves."""

    @abstractmethod
    def _losses(self, ask: Ask, source: Entry | None, result: Entry) -> tuple[Loss, ...]: ...

    @abstractmethod
    def _store(self, ask: Ask, result: Entry, hit: Entry | None, reply: int) -> None: ...

    @abstractmethod
    def _empty(self) -> None: ...

    @abstractmethod
    def _adopt(self, held: Held) -> None: ...

    def _holdings(self) -> Iterable[Held]:
        return map(Held, self.entries())

    def contents(self) -> Contents:
        return self.habits.describe(self._holdings())

    def adopt(self, contents: Contents) -> None:
        self.habits.adopt(contents)
        for held in contents.held:
            self._adopt(held)

    def _reuse(self, entry: Entry, prompt: Prompt) -> int:
        return self.habits.reuse(entry, prompt)

    def _needs_aligning(self, tokens: int, counted: int) -> bool:
        return True

    def _vanished(self, entry: Entry) -> None:  # noqa: B027 - most engines have no rule for it
        """The engine should have held `entry` and did not."""

    def offers(self, ask: Ask) -> Sequence[Offer]:
        source, reuse = self._best([*self._candidates(ask.prompt), *self._pending()], ask)
        return [Offer(reuse, source, self._losses(ask, source, self._expected(ask, source, 0.0)))]

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        source, _ = self._best(self._candidates(ask.prompt), ask)
        self._visits[ticket] = Visit(ask, source, self._expected(ask, source, now))

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        visit = self._visits.pop(ticket, None)
        if visit is None or not outcome.reached:
            return
        ask, source, reuse = visit.ask, visit.source, outcome.cached
        reached, reply = outcome.reached, outcome.reply
        whole = not ask.exact and reached == ask.prompt.tokens
        plausible = reached / LARGEST_RATIO <= (outcome.counted or 0) <= reached * LARGEST_RATIO
        if outcome.counted and whole and plausible and self._needs_aligning(reached, outcome.counted):
            ask = aligned(ask, outcome.counted, source.prompt if source else None)
            scale, reached = ask.prompt.tokens / reached, ask.prompt.tokens
            reuse, reply = reuse and round(reuse * scale), round(reply * scale)
        if source and reuse is not None and ask.use_cache:
            self._learn(source, ask, reuse, now)
        if reuse is None:
            reuse = self._reuse(source, ask.prompt) if source else 0
        read = ask if reached >= ask.prompt.tokens else replace(ask, prompt=ask.prompt.cut(reached))
        self._store(read, self._result(read, source, reuse, now), source if reuse else None, reply)

    def _learn(self, source: Entry, ask: Ask, cached: int, now: float) -> None:
        self.habits.learn(source, ask, cached)
        expected = self._reuse(source, ask.prompt)
        self._credit.learn(source, ask, expected, cached, now)
        if expected > 2 * ask.tolerance and cached < expected // 2:
            self._vanished(source)

    def _pending(self) -> list[Entry]:
        return [visit.result for visit in islice(reversed(self._visits.values()), MOST_PENDING)]

    def _expected(self, ask: Ask, source: Entry | None, now: float) -> Entry:
        return self._result(ask, source, self._reuse(source, ask.prompt) if source else 0, now)

    def clear(self) -> None:
        self._visits.clear()
        self._credit = Credit()
        self._empty()

    def _best(self, entries: Iterable[Entry], ask: Ask) -> tuple[Entry | None, int]:
        """With nothing usable, the nearest entry is still the source: its count may show that the model rewinds."""
        best, most = None, (0, 0)
        for entry in entries if ask.use_cache else ():
            if not (common := entry.common(ask.prompt)) or common + entry.reply < most[0]:
                continue
            if (worth := (self._credit.scale(entry, self._reuse(entry, ask.prompt)), common)) >= most:
                best, most = entry, worth
        return best, most[0]

    def _loss(self, entry: Entry, survivor: Entry) -> Loss:
        lost = entry.length - survivor.resume(survivor.common(entry.prompt), self.habits.rewind)
        return Loss(entry, self._credit.scale(entry, max(lost, 0)))
