"""The server as it would be with no hints and no restores, by which Milepost's gain is judged."""

from collections.abc import Callable
from dataclasses import replace

from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.llamacpp.mirror import LlamaMirror


class UnsteeredMirror(LlamaMirror):
    """A mirror that no count can correct, so it takes the flags and sizes of the `steered` one."""

    def __init__(self, n_slots: int, steered: Callable[[], LlamaMirror]) -> None:
        super().__init__(n_slots, steered().rules, steered().memory_type)
        self._steered = steered

    def match(self, request: RoutingRequest) -> list[Candidate]:
        steered = self._steered()
        self.rules = steered.rules
        self.memory = replace(self.memory, limit=steered.memory.limit)
        return super().match(request)
