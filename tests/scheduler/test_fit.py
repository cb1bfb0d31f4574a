"""Fit comes before price: context sizes, and room in a KV pool that the slots share."""

import asyncio
import random

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import RoutingRequest
from milepost.scheduler.fit import with_room_in_context
from rig.agents import say
from tests.support.client import client_of
from tests.support.prompts import prompt, text


def fitting(tokens, *contexts, reserves_output=False, **request):
    backends = [
        BackendState(str(each), NullMirror(), context=each, reserves_output=reserves_output) for each in contexts
    ]
    return [
        each.context for each in with_room_in_context(RoutingRequest(prompt(text("a", tokens)), **request), backends)
    ]


def test_a_backend_whose_context_cannot_hold_the_prompt_is_no_candidate():
    assert fitting(1_500, 1_024, 8_192, None) == [8_192, None]
    assert fitting(1_000, 1_024, 8_192) == [1_024, 8_192]


def test_a_prompt_that_fits_nowhere_goes_to_the_largest_context_for_the_engines_own_error():
    assert fitting(9_000, 1_024, 8_192, 8_192) == [8_192, 8_192]


def test_an_estimated_prompt_keeps_clear_of_a_context_that_it_only_just_fits():
    assert fitting(1_000, 1_024, 8_192, exact=False) == [8_192]


@pytest.mark.parametrize(("reserves_output", "left"), [(True, [8_192]), (False, [1_024, 8_192])])
def test_the_limit_on_output_counts_only_where_the_engine_reserves_it(reserves_output, left):
    assert fitting(500, 1_024, 8_192, reserves_output=reserves_output, max_output=2_000) == left


async def statuses(proxy, *lengths, at_once=False, **fields):
    bodies = [
        {"model": "tiny", "messages": [say("user", each, random.Random())], "max_tokens": 4, **fields}
        for each in lengths
    ]
    async with client_of(proxy.url) as client:
        if at_once:
            return [result.status for result in await asyncio.gather(*map(client.post, bodies))]
        return [(await client.post(body)).status for body in bodies]


async def test_f1_f2_long_prompts_go_to_the_larger_server_and_take_turns_in_its_shared_pool(llama, milepost_process):
    small, large = await asyncio.gather(llama("hybrid", "-c", 1024), llama("hybrid", "-c", 4096))
    proxy = await milepost_process(small, large)
    assert await statuses(proxy, *[1_500] * 6) == [200] * 6
    assert await statuses(proxy, 2_400, 2_400, at_once=True, max_tokens=64) == [200, 200]
    assert 500 in await statuses(large, 2_400, 2_400, at_once=True, max_tokens=64)
