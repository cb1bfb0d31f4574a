"""Fit comes before price: context sizes, and room in a KV pool that the slots share."""

import asyncio
import random

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.scheduler.fit import has_room_in_pool, with_room_in_context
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


def request(tokens, **fields):
    return RoutingRequest(prompt(text("a", tokens)), **{"dialect": "chat", **fields})


def pool_running(running, streamed_events=0):
    """Return a backend with a pool of 8,192 tokens, on which one request has just begun."""
    backend = BackendState("x", NullMirror(), 4, context=8_192)
    backend.start(Lease(1, running, Candidate(), 0.0, streamed_events=streamed_events))
    return backend


def has_room(wanted, backend, now=0.0):
    return has_room_in_pool(wanted, backend, None, now)


@pytest.mark.parametrize("max_output", [None, 4, 32_000])
def test_a_pool_keeps_no_room_for_output_that_may_never_come(max_output):
    backend = pool_running(request(6_260, max_output=max_output))
    assert has_room(request(1_700, max_output=max_output), backend)
    assert not has_room(request(2_000, max_output=max_output), backend)


@pytest.mark.parametrize(("max_output", "fits"), [(40, True), (100, False), (None, False)])
def test_long_prompts_that_only_just_fit_need_room_for_their_replies(max_output, fits):
    backend = pool_running(request(4_050, max_output=max_output))
    assert has_room(request(4_050, max_output=max_output), backend) == fits


def test_a_greeting_and_a_prompt_that_nearly_fills_the_pool_do_not_hold_each_other():
    assert has_room(request(20), pool_running(request(8_150)))
    assert has_room(request(8_150), pool_running(request(20)))


def test_what_a_stream_has_written_takes_up_room_in_the_pool():
    assert not has_room(request(1_700), pool_running(request(6_260), streamed_events=100))


@pytest.mark.parametrize(("max_output", "fits"), [(None, False), (20, True)])
def test_an_unstreamed_answer_takes_up_room_at_the_measured_speed_up_to_its_limit(max_output, fits):
    backend = pool_running(request(6_260, max_output=max_output))
    backend.start(Lease(2, request(10), Candidate(), 0.0))
    backend.end(2, Usage(10, output=100, output_seconds=2.0), 0.0)
    assert has_room(request(1_600), backend, now=0.5)
    assert has_room(request(1_600), backend, now=5.0) == fits


def test_an_estimate_s_error_holds_no_request():
    backend = pool_running(request(6_500, exact=False))
    assert has_room(request(6_500, exact=False), backend)
    assert not has_room(request(10_000, exact=False), backend)


def test_a_prompt_that_is_known_only_by_its_bytes_neither_waits_nor_holds_others():
    unread = request(8_000, exact=False, dialect="")
    assert has_room(unread, pool_running(request(4_000)))
    assert has_room(request(4_000), pool_running(unread))


def test_a_prompt_larger_than_the_pool_does_not_wait_to_be_refused():
    assert has_room(request(9_000), pool_running(request(4_000)))


@pytest.mark.parametrize(("tokens", "fits"), [(1_000, True), (1_001, False), (8_191, False), (8_192, True)])
def test_a_request_may_fill_the_pool_to_the_last_token_of_its_margin(tokens, fits):
    assert has_room(request(tokens), pool_running(request(7_067))) == fits


def test_the_store_s_own_work_takes_no_room_and_hides_no_request():
    backend = pool_running(None)
    assert has_room(request(8_000), backend)
    backend.start(Lease(2, request(4_000), Candidate(), 0.0))
    assert not has_room(request(8_000), backend)


@pytest.mark.parametrize(("now", "fits"), [(104.0, True), (106.0, False)])
def test_an_unstreamed_answer_grows_from_the_end_of_its_prefill(now, fits):
    backend = pool_running(request(7_017))
    backend.running[1].prefill_end = 100.0
    backend.decode.add(10, 1.0)
    assert has_room(request(1_000), backend, now) == fits


def test_a_stream_needs_room_only_for_what_is_left_of_its_limit():
    backend = pool_running(request(4_000, max_output=100), streamed_events=90)
    assert has_room(request(4_082, max_output=10), backend)
    assert not has_room(request(4_083, max_output=10), backend)


@pytest.mark.parametrize(
    ("running_arrived", "tokens", "passes"), [(1.0, 900, True), (1.0, 2_000, False), (3.0, 900, False)]
)
def test_a_request_passes_one_that_waits_only_if_all_who_passed_it_leave_it_room(running_arrived, tokens, passes):
    backend = pool_running(request(2_000, arrived=running_arrived))
    assert has_room_in_pool(request(tokens), backend, request(7_000, arrived=2.0), 4.0) == passes


async def statuses(proxy, *lengths, at_once=False, **fields):
    bodies = [
        {"model": "tiny", "messages": [say("user", each, random.Random())], "max_tokens": 4, **fields}
        for each in lengths
    ]
    async with client_of(proxy.url) as client:
        if at_once:
            return [result.status for result in await asyncio.gather(*map(client.post, bodies))]
        return [(await client.post(body)).status for body in bodies]


async def test_long_prompts_go_to_the_larger_server_and_take_turns_in_its_shared_pool(llama, milepost_process):
    small, large = await asyncio.gather(llama("hybrid", "-c", 1024), llama("hybrid", "-c", 4096))
    proxy = await milepost_process(small, large)
    assert await statuses(proxy, *[1_500] * 6) == [200] * 6
    assert await statuses(proxy, 2_400, 2_400, at_once=True, max_tokens=64) == [200, 200]
    assert 500 in await statuses(large, 2_400, 2_400, at_once=True, max_tokens=64)
