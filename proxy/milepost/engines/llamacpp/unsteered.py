"""The server as it would be with no hints and no restores, by which Milepost's gain is judged."""

from collections.abc import Callable
from dataclasses import replace

from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.llamacpp.mirror import LlamaMirror


class UnsteeredMirror(LlamaMirror):
    """No count can correct this mirror, so it takes the flags and the cache's size from the one that is `steered`."""

    def __init__(self, n_slots: int, steered: Callable[[], LlamaMirror]) -> None:
        super().__init__(n_slots, steered().rules, steered().memory_type)
        self._steered = steered

    def match(self, request: RoutingRequest) -> list[Candidate]:
        steered = self._steered()
        self.rules, self.memory = steered.rules, replace(self.memory, limit=steered.memory.limit)
        return super().match(request)
