"""Ollama's caches: one for each model, which lasts for as long as that model stays in memory."""

from collections.abc import Sequence

from milepost.cache.beliefs import Habits
from milepost.cache.contents import Contents, Held
from milepost.cache.entry import Entry, Rewind
from milepost.cache.entry_mirror import EntryMirror
from milepost.cache.mirror import Ask, Offer, Outcome

MOST_MODELS = 32


class ModelMirrors:
    def __init__(self, backend: str, kinds: Sequence[Rewind], slots: int) -> None:
        self._backend = backend
        self._kinds = tuple(kinds)
        self._slots = slots
        self._mirrors: dict[str, EntryMirror] = {}  # least recently used first

    def entries(self) -> list[Entry]:
        return [entry for mirror in self._mirrors.values() for entry in mirror.entries()]

    def offers(self, ask: Ask) -> Sequence[Offer]:
        mirror = self._mirrors.get(ask.model)
        return [Offer()] if mirror is None or self._unloaded(mirror, ask) else mirror.offers(ask)

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        mirror = self._mirrors.pop(ask.model, None) or EntryMirror(Habits(self._kinds), self._slots)
        if self._unloaded(mirror, ask):
            mirror.relieve("critical")
        self._mirrors[ask.model] = mirror
        if len(self._mirrors) > MOST_MODELS:
            del self._mirrors[next(iter(self._mirrors))]
        mirror.begin(ticket, ask, hint, now)

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        for mirror in self._mirrors.values():
            mirror.finish(ticket, outcome, now)

    def clear(self) -> None:
        for mirror in self._mirrors.values():
            mirror.clear()

    def contents(self) -> Contents:
        mirrors = self._mirrors.items()
        return Contents(tuple(Held(entry, model=model) for model, mirror in mirrors for entry in mirror.entries()))

    def adopt(self, contents: Contents) -> None:
        for held in contents.held:
            if held.model not in self._mirrors and len(self._mirrors) < MOST_MODELS:
                self._mirrors[held.model] = EntryMirror(Habits(self._kinds), self._slots)
            if mirror := self._mirrors.get(held.model):
                mirror.adopt(Contents((held,)))

    def _unloaded(self, mirror: EntryMirror, ask: Ask) -> bool:
        return any(entry.used < ask.sighting(self._backend).unloaded for entry in mirror.entries()[-1:])
