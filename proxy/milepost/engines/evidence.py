"""What a reply shows about the cache, given what is known of the engine that sent it."""

from dataclasses import replace

from milepost.cache.inference import inferred_reuse
from milepost.cache.mirror import Ask
from milepost.dialects import Reply
from milepost.engines.engine import Description
from milepost.routing.choice import Bid


def interpret(
    reply: Reply, description: Description | None, ask: Ask, bid: Bid, rate: float | None, sent: float
) -> Reply:
    """`rate` is the backend's prefill rate, if that is known."""
    source, seconds = bid.offer.source, reply.prefill_seconds
    had_to_load = ask.sighting(bid.backend).loading and source is None
    if seconds is None and reply.first_token is not None and not had_to_load:
        seconds = reply.first_token - sent
    if description is None or not description.silent:
        return replace(reply, prefill_seconds=seconds)
    reused = None
    if seconds is not None and rate and source is not None:
        tokens = reply.prompt_tokens or ask.prompt.tokens
        predicted, shared = (min(each, tokens - 1) for each in (bid.offer.reuse, source.common(ask.prompt)))
        reused = inferred_reuse(tokens, predicted, shared, seconds, rate)
    return replace(reply, prefill_seconds=seconds, cached_tokens=reused, inferred=reused is not None)
