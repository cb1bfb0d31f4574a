"""In a large fleet, find the few backends that are worth pricing."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from heapq import nsmallest
from operator import itemgetter

from milepost.core.backend_state import BackendState
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import RAW_FIRST_TURN, Prompt, common_blocks
from milepost.core.request import RoutingRequest
from milepost.scheduler.choice import Queue
from milepost.scheduler.sessions import Sessions

SMALL_FLEET = 8  # every backend of one is priced
WARM, IDLE = 3, 3  # places on the list
MOST_FIRST_TURNS = 20_000


class Shortlist:
    """Remembers which backends were lately sent which first turns."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._index = PrefixIndex[tuple[bytes, str]](itemgetter(0))
        self._by_age = OrderedDict[tuple[bytes, str], None]()

    def note(self, prompt: Prompt, backend: str) -> None:
        sent = _first_turn(prompt).keys, backend
        if sent not in self._by_age:
            self._index.add(sent)
        self._by_age[sent] = None
        self._by_age.move_to_end(sent)
        if len(self._by_age) > MOST_FIRST_TURNS:
            self._index.remove(self._by_age.popitem(last=False)[0])

    def narrow(
        self, request: RoutingRequest, backends: Sequence[BackendState], queues: Mapping[str, Queue], sessions: Sessions
    ) -> list[BackendState]:
        """Keep the session's own backend, those that were sent the most of its start, and the least busy."""
        loads = {each.name: len(each.running) / (each.n_slots or 1) for each in backends}
        loads |= {name: loads[name] + queue.count for name, queue in queues.items() if name in loads}
        keys = _first_turn(request.prompt).keys
        near = [(-common_blocks(keys, sent), name) for sent, name in self._index.near(keys, 2 * WARM) if name in loads]
        warm = list(dict.fromkeys(name for _, name in sorted(near, key=lambda each: (each[0], loads[each[1]]))))
        idle = nsmallest(IDLE, loads, key=lambda name: (loads[name], sessions.count(name)))
        listed = {sessions.backend_of(sessions.parent(request)), *warm[:WARM], *idle}
        return [each for each in backends if each.name in listed]


def _first_turn(prompt: Prompt) -> Prompt:
    return prompt.cut(prompt.first_turn_end or RAW_FIRST_TURN)
