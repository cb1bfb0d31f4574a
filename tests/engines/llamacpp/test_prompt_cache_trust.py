"""When the mirror counts on llama.cpp's prompt cache, and which misses make it doubt that cache's size."""

from dataclasses import replace

import pytest

from milepost.core import tuning
from milepost.core.request import Usage
from milepost.engines.llamacpp.cache.prompt_cache import UNLIMITED
from tests.engines.llamacpp.test_mirror import mirror_of
from tests.support.prompts import request_for, text


def turn(name, system=0):
    tokens = text("system", system) + text(name, 1_000)
    positions = {"system_end": system, "first_turn_end": system + 500, "last_message_end": len(tokens)}
    return replace(request_for(tokens, **positions), steer=True)


def serve(mirror, request, cached, slot=0):
    mirror.begin(1, request, slot, 0.0)
    mirror.finish(1, Usage(reached=request.prompt.tokens, cached=cached, finished=True), 0.0)


def risk(mirror, request):
    return max(candidate.doubt.risk for candidate in mirror.match(request))


def test_a_busy_server_is_known_to_have_a_conversation_that_only_a_scrub_would_load():
    mirror = mirror_of(1)
    serve(mirror, turn("a", 4_000), 0)
    mirror.scrub(0)
    mirror.load(0, None)
    mirror.begin(2, turn("b", 4_000), 0, 0.0)
    (waiting,) = mirror.match(turn("a", 4_000))
    assert (waiting.reuse, waiting.clearing.scrub) == (4_999, 0)


def test_trust_in_the_prompt_cache_grows_with_each_load_that_works():
    mirror = mirror_of(1)
    serve(mirror, turn("a"), 0)
    serve(mirror, turn("b"), 0)
    assert risk(mirror, turn("a")) == tuning.UNPROVEN_RISK
    for name in "aba":
        serve(mirror, turn(name), 999)
    assert risk(mirror, turn("b")) == pytest.approx(tuning.MIN_RISK / 4)
    serve(mirror, turn("b"), 0)
    assert mirror.memory.limit.hits == 0


@pytest.mark.parametrize("overtaken", [True, False])
def test_a_miss_shrinks_the_cache_unless_an_erase_may_have_come_before_the_copy(overtaken):
    mirror = mirror_of(2, saves_idle=True)
    serve(mirror, turn("a"), 0)
    mirror.begin(2, turn("b"), 1, 0.0)  # its start copies slot 0
    if overtaken:
        mirror.load(0, None)
    mirror.finish(2, Usage(reached=1_000, cached=0), 0.0)
    mirror.load(0, None)
    serve(mirror, turn("a"), 0, slot=1)
    assert (mirror.memory.limit.capacity == UNLIMITED) == overtaken
