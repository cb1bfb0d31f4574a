"""Steer an older llama.cpp, such as build 9222, only where that needs no mirror of its rules.

The mirror follows today's engine. An older one picks other slots, and skips its prompt cache when
a slot is named. So it is left to pick every slot, as for a direct connection. Only the store, whose
files stand in for that cache, names them, since it has to know which slot to save.
"""

from dataclasses import replace

from milepost.core.protocols import WITH_STORE
from milepost.core.request import Candidate, RoutingRequest
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator


class OlderBuildMirror(ConfigEstimator):
    """Today's mirror, which offers either no named slot or only named ones, and never a scrub."""

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the named slots if the store asks, and otherwise the engine's own pick."""
        obeys_name = request.dialect != "messages"  # that route drops `id_slot`
        if WITH_STORE in request.engine and obeys_name:
            candidates = _prefer_named_slots(super().match(request))
        else:
            candidates = super().match(replace(request, steer=False))
        for candidate in candidates:
            # Its /slots shows no lengths.
            candidate.doubt = candidate.doubt._replace(read_back=False)
        return candidates


def _prefer_named_slots(candidates: list[Candidate]) -> list[Candidate]:
    """Drop the candidates that need a scrub, and keep all the rest unless some name a slot.

    Then keep only those, and the ones that wait for one particular request to free its slot.
    """
    without_scrub = [candidate for candidate in candidates if candidate.clearing.scrub is None]
    named = [candidate for candidate in without_scrub if candidate.hint is not None]
    if not named:
        return without_scrub
    return named + [candidate for candidate in without_scrub if candidate.after is not None]
