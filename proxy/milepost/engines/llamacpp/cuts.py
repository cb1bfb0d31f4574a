"""Prefill a request's cuts, and count that work in its answer as if the request had done it.

A *cut* is a start of the prompt that is sent ahead of it, since the engine takes a checkpoint near
the end of any prompt.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from milepost.core.protocols import StepFailed
from milepost.engines.base import Prefilled
from milepost.engines.llamacpp.driver import LlamaDriver

# Within a reply's text every quotation mark is escaped, so these match nothing there.
_CACHED_TOKENS = re.compile(rb'(?<="cached_tokens":)\d+')
_TIMINGS = re.compile(rb'(?<="timings":)\{"cache_n":\d+,"prompt_n":\d+,"prompt_ms":[^{}]+\}')


async def prefill_cuts(
    driver: LlamaDriver,
    slot: int,
    ids: Sequence[int],
    lengths: Sequence[int],
) -> Callable[[bytes], bytes] | None:
    """Prefill each cut until one fails. Return the correction for the answer, if any succeeded."""
    done = []
    with suppress(StepFailed):
        for length in lengths:
            prefilled = await driver.prefill(slot, ids[:length])
            done.append(prefilled)
    if not done:
        return None
    total = Prefilled(cached=done[0].cached, seconds=sum(cut.seconds for cut in done))
    return partial(as_uncut, cuts=total)


def as_uncut(chunk: bytes, cuts: Prefilled) -> bytes:
    """Return part of a chat's answer with the counts that it would have had without cuts.

    The engine reports the cuts as cached, but it had to prefill them.
    """

    def cached_tokens(found: re.Match[bytes]) -> bytes:
        return b"%d" % min(cuts.cached, int(found[0]))

    def timings(found: re.Match[bytes]) -> bytes:
        fields = json.loads(found[0])
        cached = min(cuts.cached, fields["cache_n"])
        prefilled = max(fields["cache_n"] + fields["prompt_n"] - cached, 1)
        milliseconds = fields["prompt_ms"] + 1000 * cuts.seconds
        fields |= {"cache_n": cached, "prompt_n": prefilled, "prompt_ms": milliseconds}
        if milliseconds:
            fields["prompt_per_token_ms"] = milliseconds / prefilled
            fields["prompt_per_second"] = 1000 * prefilled / milliseconds
        return json.dumps(fields, separators=(",", ":")).encode()

    return _TIMINGS.sub(timings, _CACHED_TOKENS.sub(cached_tokens, chunk))
