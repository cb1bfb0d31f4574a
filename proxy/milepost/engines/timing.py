"""Infer how much an engine that gives no count has reused, from how long its prefill took."""

SHORTEST_SAVING = 0.1  # seconds; less is lost in the noise of queues and sockets
SMALLEST_SHARE = 0.25  # of the prompt; a measured rate is not good enough to show less
NEAR = 0.25  # of the prompt; an estimate this close to an expected figure is taken to be that figure


def inferred_reuse(tokens: int, predicted: int, shared: int, *, seconds: float, rate: float) -> int | None:
    """Give the tokens reused, or None if a hit and a miss would have taken too nearly the same time.

    `shared` is the longest common prefix with anything that the engine has cached, and so the most that it can reuse.
    """
    most = max(predicted, shared)
    if most / rate < SHORTEST_SAVING or most < tokens * SMALLEST_SHARE:
        return None
    estimate = min(max(tokens - seconds * rate, 0), most)
    for expected in (predicted, most, 0):
        if abs(estimate - expected) <= min(tokens * NEAR, most / 2):
            return expected
    return round(estimate)
