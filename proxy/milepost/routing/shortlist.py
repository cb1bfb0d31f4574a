"""In a large fleet, the few backends that are worth pricing."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest

from xxhash import xxh3_64_intdigest

from milepost.cache.mirror import Ask
from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads

SMALL_FLEET = 8  # every backend of one is priced
WARM, IDLE = 3, 3  # places on the list
GROWTH = 4  # between the lengths, in blocks, of the prefixes that are remembered
MOST_PREFIXES = 400_000
HOLDERS = 8  # remembered for each prefix


class Prefixes:
    """Which backends were lately sent a prompt's first 4, 16, 64... blocks."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def note(self, prompt: Prompt, backend: str) -> None:
        for prefix in _prefixes(prompt):
            others = (name for name in self._holders.pop(prefix, ()) if name != backend)
            self._holders[prefix] = (backend, *others)[:HOLDERS]
        while len(self._holders) > MOST_PREFIXES:
            self._holders.popitem(last=False)

    def holders(self, prompt: Prompt) -> list[tuple[str, ...]]:
        """Of the longest prefix first."""
        return [self._holders[prefix] for prefix in _prefixes(prompt) if prefix in self._holders][::-1]

    def clear(self) -> None:
        self._holders.clear()


def shortlist(
    ask: Ask,
    home: str | None,
    standings: Sequence[Standing],
    queues: Mapping[str, Queue],
    threads: Threads,
    prefixes: Prefixes,
) -> list[Standing]:
    """Its home, those that hold the most of it, and the least busy."""
    loads = {each.name: len(each.running) / (each.seats or 1) for each in standings}
    loads |= {name: loads[name] + queue.count for name, queue in queues.items() if name in loads}
    seen = [each.backend for each in nsmallest(WARM, ask.sightings, key=lambda each: -each.held) if each.held]
    sent = (
        sorted((name for name in names if name in loads), key=loads.__getitem__)
        for names in prefixes.holders(ask.prompt)
    )
    warm = list(dict.fromkeys([*seen, *(name for names in sent for name in names)]))[:WARM]
    idle = nsmallest(IDLE, loads, key=lambda name: (loads[name], threads.residents(name)))
    listed = {home, *warm, *idle}
    return [each for each in standings if each.name in listed]


def _prefixes(prompt: Prompt) -> Iterator[int]:
    keys, length = memoryview(prompt.keys), GROWTH * KEY_BYTES
    while length <= len(keys):
        yield xxh3_64_intdigest(keys[:length])
        length *= GROWTH
