"""Infer how much an engine that gives no count has reused, from how long its prefill took."""

MIN_SAVING_SECONDS = 0.1  # less is lost in the noise of queues and sockets
MIN_SAVING_SHARE = 0.25  # of the prompt; a measured rate is not good enough to show less
# An estimate within this share of the prompt of an expected figure is taken to be that figure.
MAX_ERROR_SHARE = 0.25


def inferred_reuse(
    tokens: int,
    predicted: int,
    shared: int,
    *,
    seconds: float,
    rate: float,
) -> int | None:
    """Return how many of a prompt's `tokens` were reused, if its prefill took `seconds` at `rate`.

    Return None if a hit and a miss would have taken too nearly the same time. `predicted` is the
    mirror's figure. `shared` is the longest common prefix with anything that the engine has
    cached, and so the most that it can reuse.
    """
    max_reuse = max(predicted, shared)
    if max_reuse / rate < MIN_SAVING_SECONDS or max_reuse < tokens * MIN_SAVING_SHARE:
        return None
    prefilled = seconds * rate
    estimate = min(max(tokens - prefilled, 0), max_reuse)
    tolerance = min(tokens * MAX_ERROR_SHARE, max_reuse / 2)
    for expected in (predicted, max_reuse, 0):
        if abs(estimate - expected) <= tolerance:
            return expected
    return round(estimate)
