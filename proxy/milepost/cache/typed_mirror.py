"""mlx-lm's cache: a request leaves up to three entries, and the kind of which there are most makes room."""

from dataclasses import replace

from milepost.cache.beliefs import Habits
from milepost.cache.contents import Held
from milepost.cache.entry import ATTENTION, Entry
from milepost.cache.mirror import Ask, Loss
from milepost.cache.shelf import ShelfMirror
from milepost.core.prompt import Prompt

ASSISTANT, USER, SYSTEM = range(3)

Typed = tuple[tuple[int, Entry], ...]  # oldest first; a hit does not make an entry younger


def victim(held: Typed) -> int:
    kinds = [kind for kind, _ in held]
    for kind in (ASSISTANT, USER):
        if kind in kinds and kinds.count(kind) >= kinds.count(kind + 1):
            return kinds.index(kind)
    return kinds.index(SYSTEM)


class TypedMirror(ShelfMirror):
    def __init__(self, habits: Habits, capacity: int) -> None:
        super().__init__(habits)
        self._capacity = capacity
        self._held: Typed = ()

    def entries(self) -> list[Entry]:
        return [entry for _, entry in self._held]

    def _candidates(self, prompt: Prompt) -> list[Entry]:
        return self.entries()

    def _result(self, ask: Ask, source: Entry | None, reuse: int, now: float) -> Entry:
        return Entry(ask.prompt, now, ask.last_message_hash)

    def _losses(self, ask: Ask, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        kept = [entry for _, entry in self._after(ask, result, source)]
        losses = []
        for entry in self.entries():
            if entry not in kept:
                saved = max((other.resume(other.common(entry.prompt), self.habits.rewind) for other in kept), default=0)
                losses.append(Loss(entry, self._credit.scale(entry, max(entry.length - saved, 0))))
        return tuple(losses)

    def _store(self, ask: Ask, result: Entry, hit: Entry | None, reply: int) -> None:
        self._held = self._after(ask, replace(result, reply=reply), hit)

    def _after(self, ask: Ask, result: Entry, source: Entry | None) -> Typed:
        prompt, held = ask.prompt, self._held
        reuse = self._reuse(source, prompt) if source else 0
        if ask.user_last and not ask.media:
            for kind, end in ((SYSTEM, prompt.system_end), (USER, prompt.last_message_end)):
                if end > reuse:
                    held = self._inserted(held, kind, Entry(prompt.cut(end), result.used, ask.last_message_hash))
        return self._inserted(held, ASSISTANT, result)

    def _inserted(self, held: Typed, kind: int, new: Entry) -> Typed:
        def redundant(old: Entry) -> bool:
            if self.habits.common(old, new.prompt) >= old.length:
                rewind = self.habits.rewind
                return rewind == ATTENTION or new.length <= rewind.whole or old.length == new.length
            return False

        held = (*(item for item in held if not redundant(item[1])), (kind, new))
        if len(held) <= self._capacity:
            return held
        leaving = victim(held)
        return held[:leaving] + held[leaving + 1 :]

    def _holdings(self) -> list[Held]:
        return [Held(entry, kind) for kind, entry in self._held]

    def _adopt(self, held: Held) -> None:
        self._held = (*self._held, (held.place, held.entry))[-self._capacity :]

    def _empty(self) -> None:
        self._held = ()
