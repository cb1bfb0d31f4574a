"""A cache of whole prompts, several at a time, under the rules of `entries`."""

from milepost.cache import entries
from milepost.cache.beliefs import Habits
from milepost.cache.contents import Held
from milepost.cache.entries import Entries, Pressure
from milepost.cache.entry import ATTENTION, Entry
from milepost.cache.mirror import Ask, Loss
from milepost.cache.shelf import ShelfMirror
from milepost.core.prompt import Prompt


class EntryMirror(ShelfMirror):
    def __init__(self, habits: Habits, capacity: int) -> None:
        super().__init__(habits)
        self._capacity = capacity
        self._entries: Entries = ()

    def entries(self) -> Entries:
        return self._entries

    def relieve(self, pressure: Pressure) -> int:
        self._entries, dropped = entries.relieve(self._entries, pressure)
        return dropped

    def _candidates(self, prompt: Prompt) -> Entries:
        return self._entries

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        # A state that cannot be rewound is kept from before the reply's header, where the next turn still agrees.
        whole = self.habits.rewind == ATTENTION or not ask.prompt.last_message_end
        return Entry(ask.prompt if whole else ask.prompt.cut(ask.prompt.last_message_end), now, ask.last_message_hash)

    def _losses(self, ask: Ask, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        hit, _ = entries.best_match(self._entries, result.prompt, self.habits.rewind)
        _, evicted = self._saved(result, hit)
        return tuple(self._loss(entry, result) for entry in evicted)

    def _store(self, ask: Ask, result: Entry, hit: Entry | None, reply: int) -> None:
        self._entries, _ = self._saved(result, hit)

    def _saved(self, result: Entry, hit: Entry | None) -> tuple[Entries, Entries]:
        held = entries.refresh(self._entries, hit, result.used) if hit else self._entries
        return entries.save(held, result, self.habits.rewind, self._capacity)

    def _adopt(self, held: Held) -> None:
        self._entries = (*self._entries, held.entry)[-self._capacity :]

    def _empty(self) -> None:
        self._entries = ()
