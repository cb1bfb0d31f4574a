"""The first request in a line waits in llama.cpp's own queue, where waiting in Milepost would change nothing."""

import asyncio
import json

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.request import SLOTS, Origin
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.scheduler.send_ahead import ARRIVAL_MARGIN
from rig.dialogues import dialogue, extended
from rig.paced import Pace
from rig.redis_servers import until
from rig.servers import counter
from tests.state.test_queue import Proxy, admitted, turn, virtual
from tests.support.client import client_of

TOKENS = 1000


def llama_cpp(name="x", n_slots=1, context=None, **rules):
    mirror = ConfigEstimator(n_slots, [SlotRules(**rules)], MemoryTypeEstimator([ATTENTION]), lambda: bool(context))
    return BackendState(name, mirror, n_slots, given_prefill_rate=100, context=context)


async def busy(*backends, **settings):
    """Return a proxy whose backend `x` has `a` and `b` in its prompt cache, and the leases that fill its slots."""
    proxy = Proxy(*backends, **settings)
    for name in "ab":
        await proxy.serve(turn(name, TOKENS), 1, among=["x"])
    slots = range(backends[0].n_slots)
    leases = [await proxy.admit(turn(f"running{slot}", TOKENS), among=["x"]) for slot in slots]
    await asyncio.sleep(2 * ARRIVAL_MARGIN)
    return proxy, leases


@virtual
async def test_none_is_sent_ahead_of_a_request_that_is_still_on_its_way_to_the_slot_that_it_names():
    proxy, running = await busy(llama_cpp(n_slots=2))
    proxy.end(running[0])
    named = await proxy.admit(turn("running0", TOKENS, 2))
    assert named.candidate.hint is not None
    behind = proxy.admit(turn("a", TOKENS, 2))
    assert await admitted(behind) == [False]
    await asyncio.sleep(2 * ARRIVAL_MARGIN)
    assert await admitted(behind) == [True]


@virtual
async def test_one_turn_is_sent_ahead_and_the_next_as_soon_as_that_one_has_its_slot():
    proxy, (running,) = await busy(llama_cpp())
    first, second = (proxy.admit(turn(name, TOKENS, 2)) for name in "ab")
    assert await admitted(first, second) == [True, False]
    assert (first.result().candidate.hint, first.result().candidate.plan) == (None, None)
    assert first.result().prefill_end >= running.prefill_end
    proxy.end(running)
    assert await admitted(second) == [True]


@virtual
async def test_the_mirror_follows_it_into_the_slot_that_comes_free_and_then_names_none():
    backend = llama_cpp(n_slots=2)
    proxy, running = await busy(backend)
    ahead = await proxy.admit(turn("a", TOKENS, 2))
    proxy.end(running[1])
    assert not backend.mirror.idle()
    proxy.end(running[0])
    assert [candidate.hint for candidate in backend.mirror.match(turn("c", TOKENS))] == [None]
    proxy.end(ahead)
    assert dict(backend.mirror.idle())[running[1].candidate.slot].last_message_hash == ahead.request.last_message_hash


@virtual
async def test_one_that_is_cancelled_in_the_engine_s_queue_takes_no_slot():
    backend = llama_cpp()
    proxy, (running,) = await busy(backend)
    proxy.end(await proxy.admit(turn("a", TOKENS, 2)))
    proxy.end(running)
    assert len(backend.mirror.idle()) == 1


@pytest.mark.parametrize(
    ("backend", "settings", "fields"),
    [
        pytest.param({"prompt_cache": False}, {}, {}, id="no prompt cache"),
        pytest.param({}, {"queue_timeout": 60}, {}, id="a limit on the wait"),
        pytest.param({"n_slots": 2, "context": 2900}, {}, {}, id="no room in the pool"),
        pytest.param({"n_slots": 2}, {}, {"engine": {SLOTS: 2}}, id="several completions"),
        pytest.param({}, {}, {"origin": Origin(isolated=True)}, id="a slot that must be erased first"),
    ],
)
@virtual
async def test_a_turn_that_needs_more_than_a_slot_waits_in_milepost(backend, settings, fields):
    proxy, _ = await busy(llama_cpp(**backend), **settings)
    assert await admitted(proxy.admit(turn("a", TOKENS, 2, **fields))) == [False]


@virtual
async def test_none_is_sent_ahead_of_an_earlier_request():
    proxy, _ = await busy(llama_cpp())
    assert await admitted(proxy.admit(turn("new", TOKENS)), proxy.admit(turn("a", TOKENS, 2))) == [False, False]


@virtual
async def test_beside_a_free_backend_a_turn_waits_in_milepost_so_that_it_can_still_move():
    proxy, _ = await busy(llama_cpp(), llama_cpp("y"))
    lease = await proxy.admit(turn("a", TOKENS, 2))
    assert lease.candidate.backend == "y"
    assert lease.started > lease.request.arrived


async def test_a_real_engine_tokenises_it_during_the_wait_and_resumes_it_from_the_prompt_cache(llama, milepost_process):
    engine = await llama("hybrid", "-np", 1, pace=Pace(100_000, step_ms=50))
    proxy = await milepost_process(engine)
    first, other = dialogue(20, 2000, 1), dialogue(20, 2000, 1, seed=2)
    async with client_of(proxy.url) as milepost:
        await milepost.post({"messages": first, "max_tokens": 1})
        async with milepost.open({"messages": other, "stream": True, "ignore_eos": True}) as endless:
            await endless.content.readline()
            second = extended(first, 50)
            ahead = milepost.start({"messages": second, "max_tokens": 1})

            async def is_in_the_engines_queue():
                return await counter(engine.url, "llamacpp:requests_deferred") == 1

            await until(is_in_the_engines_queue)
        results = [await ahead, await milepost.post({"messages": extended(second, 50), "max_tokens": 1})]
    for result in results:
        cached = json.loads(result.body)["timings"]["cache_n"]
        assert cached > 2000
        assert result.predicted == pytest.approx(cached, abs=32)
