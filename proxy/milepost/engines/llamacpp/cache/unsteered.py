"""The server as it would be with no hints and no restores, by which Milepost's gain is judged."""

from collections.abc import Callable
from dataclasses import replace

from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.llamacpp.cache.mirror import LlamaMirror
from milepost.engines.llamacpp.cache.prompt_cache import Cached, PromptCache
from milepost.engines.llamacpp.cache.rules import SlotRules


class UnsteeredMirror(LlamaMirror):
    """A mirror of a server that never runs, so no count of cached tokens can correct it.

    It takes its flags and sizes from the real server's best mirror, which `steered` returns.
    Where Milepost has added flags to the engine's command, `direct_rules` are those without them.
    """

    def __init__(
        self,
        n_slots: int,
        steered: Callable[[], LlamaMirror],
        direct_rules: SlotRules | None = None,
    ) -> None:
        super().__init__(n_slots, direct_rules or steered().rules, steered().memory_type)
        self._steered = steered
        self._direct_rules = direct_rules

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the candidates, after taking up the steered mirror's latest rules and limit."""
        steered = self._steered()
        self.rules = self._direct_rules or steered.rules
        limit = steered.memory.limit
        cache = self.memory.cache
        if limit.checkpoint_tokens != self.memory.limit.checkpoint_tokens:  # sizes are now known
            cache = PromptCache.of(map(Cached, cache.surviving(self.memory.limit)), limit)
        self.memory = replace(self.memory, cache=cache, limit=limit)
        return super().match(request)
