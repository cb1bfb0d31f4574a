"""Find the few backends of a large fleet that are worth pricing, since pricing all is too slow."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt, common_blocks
from milepost.core.request import RoutingRequest
from milepost.scheduler.choice import Queue
from milepost.scheduler.sessions import Sessions

SMALL_FLEET = 8  # in a fleet up to this size, every backend is priced
WARM_PLACES = 3  # on the list, for the backends that were sent the most of a prompt's start
IDLE_PLACES = 3  # for the least busy
MAX_FIRST_TURNS = 20_000  # that are remembered


class _Sent(NamedTuple):
    """A first turn that was sent to a backend."""

    keys: bytes
    backend: str


class Shortlist:
    """Narrows a fleet down, by remembering which backends were lately sent which first turns."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all that was sent."""
        self._index = PrefixIndex[_Sent](attrgetter("keys"))
        self._by_age = OrderedDict[_Sent, None]()  # the same items, the oldest first

    def note(self, prompt: Prompt, backend: str) -> None:
        """Remember that a backend was sent a prompt."""
        sent = _Sent(prompt.first_turn_keys, backend)
        if sent not in self._by_age:
            self._index.add(sent)
        self._by_age[sent] = None
        self._by_age.move_to_end(sent)
        if len(self._by_age) > MAX_FIRST_TURNS:
            oldest, _ = self._by_age.popitem(last=False)
            self._index.remove(oldest)

    def narrow(
        self,
        request: RoutingRequest,
        backends: Sequence[BackendState],
        queues: Mapping[str, Queue],
        sessions: Sessions,
    ) -> list[BackendState]:
        """Return the session's own backend, those sent the most of its start, and the idlest."""
        loads = {
            backend.name: len(backend.running) / (backend.n_slots or 1) for backend in backends
        }
        for name, queue in queues.items():
            if name in loads:
                loads[name] += queue.count

        own = sessions.backend_of(sessions.parent(request))
        warm = self._warmest(request.prompt, loads)
        idle = nsmallest(IDLE_PLACES, loads, key=lambda name: (loads[name], sessions.count(name)))
        listed = {own, *warm, *idle}
        return [backend for backend in backends if backend.name in listed]

    def _warmest(self, prompt: Prompt, loads: Mapping[str, float]) -> list[str]:
        """Name the backends in `loads` that were sent the most of a prompt. Load breaks a tie."""
        keys = prompt.first_turn_keys
        neighbours = self._index.near(keys, each_side=2 * WARM_PLACES)
        eligible = [sent for sent in neighbours if sent.backend in loads]
        eligible.sort(key=lambda sent: (-common_blocks(keys, sent.keys), loads[sent.backend]))
        distinct_names = list(dict.fromkeys(sent.backend for sent in eligible))
        return distinct_names[:WARM_PLACES]
