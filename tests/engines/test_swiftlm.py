import pytest

from milepost.core.entry import ATTENTION
from milepost.dialects import ROUTED, ReplyWatcher
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.timing import inferred_reuse
from milepost.engines.swiftlm import SwiftLmMirror
from rig.engines import Speed, SwiftEngine, TurnCache
from rig.published import side_request
from rig.simulated import conversation, rigged, say
from tests.support.client import Client
from tests.support.prompts import prefill, request_for, reuse, text

TURNS = conversation(3_000, [1_000] * 14, "agent")


@pytest.mark.parametrize("kind", ["attention", "hybrid", "window"])
async def test_with_two_backends_of_one_entry_the_side_request_goes_to_the_other(kind):
    async with rigged(*(SwiftEngine(TurnCache(1, kind=kind)) for _ in "AB")) as rig:
        first, side, second = [await rig.chat(messages) for messages in side_request()]
    assert first.backend == second.backend != side.backend
    assert second.reused >= 12_681


@pytest.mark.parametrize(("kind", "reused"), [("attention", 15_014), ("hybrid", 15_000), ("window", 0)])
async def test_a_branch_resumes_as_the_kind_of_model_allows(kind, reused):
    async with rigged((SwiftEngine(TurnCache(kind=kind)), {"model_kind": kind})) as rig:
        served = [await rig.chat(messages) for messages in (*TURNS, [*TURNS[12][:-1], say("user", 100, "edit")])]
    assert served[-1].reused == reused
    assert max(each.error for each in served) < 0.01


async def test_a_request_that_bypasses_the_cache_neither_hits_nor_evicts():
    async with rigged(SwiftEngine(TurnCache())) as rig:
        await rig.chat(TURNS[0])
        bypass = await rig.chat(conversation(3_000, [50], "agent")[0], kv_bits=4)
        after = await rig.chat(TURNS[1])
    assert (bypass.predicted, bypass.reused) == (0, 0)
    assert after.predicted == after.reused == 4_003


async def test_a_falling_count_of_requests_shows_a_restart():
    async with rigged(engine := SwiftEngine(TurnCache())) as rig:
        await rig.chat(TURNS[0])
        await rig.probe()
        await engine.__aexit__()
        await engine.__aenter__()
        await rig.probe()
        assert (await rig.chat(TURNS[1])).predicted == 0


@pytest.mark.parametrize(
    ("predicted", "shared", "seconds", "inferred"),
    [
        (12_681, 12_684, 29.8, 12_681),  # the published times, at the published rate
        (12_681, 12_684, 209.5, 0),
        (0, 12_681, 29.8, 12_681),
        (12_681, 12_684, 120.0, 6_257),
        (1_000, 1_000, 200.0, None),
    ],
)
def test_the_time_to_the_first_token_shows_the_reuse(predicted, shared, seconds, inferred):
    assert inferred_reuse(14_657, predicted, shared, seconds=seconds, rate=70) == inferred


def test_nothing_is_inferred_when_even_a_miss_would_be_quick():
    assert inferred_reuse(500, 450, 450, seconds=0.08, rate=10_000) is None


@pytest.mark.parametrize(("delta", "first_token"), [(b'"content":"Hi"', 3.0), (b'"tool_calls":[{"index":0}]', None)])
def test_comments_and_progress_are_not_the_first_token_and_a_held_tool_call_hides_it(delta, first_token):
    watcher = ReplyWatcher(ROUTED["/v1/chat/completions"], streamed=True)
    watcher.feed(b": connected\r\n\r\n", 1.0)
    watcher.feed(b'event: prefill_progress\r\ndata: {"n_past":512,"n_prompt_tokens":9000}\r\n\r\n', 2.0)
    watcher.feed(b'data: {"choices":[{"delta":{' + delta + b"}}]}\r\n\r\n", 3.0)
    watcher.feed(b'data: {"choices":[{"delta":{"content":"!"}}]}\r\n\r\n', 4.0)
    assert watcher.reply.first_token == first_token


async def test_swiftlm_s_hits_and_misses_are_counted_as_inferred():
    """The hit takes no time and the miss three times as long as expected, so a busy machine changes neither."""
    engine = SwiftEngine(TurnCache())
    async with rigged((engine, {"prefill_rate": 10_000})) as rig:
        await rig.chat(TURNS[0], stream=False, max_tokens=100)
        rig.proxy.context.state.ledger.backends["A"].prefill.add(10**9, 10**9 / 5_000)
        await rig.chat(TURNS[0], stream=True)
        engine.wipe()
        engine.model.speed = Speed(prefill=1_700)
        await rig.chat(TURNS[0], stream=True)
        client = Client(rig.proxy.url, rig.http)
        counts = [
            await client.metric("cache_lookups_total", result=each) for each in ("inferred_hit", "inferred_miss", "hit")
        ]
        assert (counts, await client.metric("cached_tokens_total")) == ([1, 1, 0], 0)


@pytest.mark.parametrize(("lost", "newest_survives"), [("b", True), ("c", False)])
def test_an_unexpected_miss_on_swiftlm_is_taken_for_memory_pressure(lost, newest_survives):
    mirror = SwiftLmMirror(MemoryTypeEstimator([ATTENTION]), 4)
    for name in "abc":
        prefill(mirror, request_for(text(name, 2_000)))
    prefill(mirror, request_for(text(lost, 1_500)), cached=0)
    assert reuse(mirror, text("a", 2_100)) == 0
    assert any(entry.length == 2_000 for entry in mirror.entries()) == newest_survives
