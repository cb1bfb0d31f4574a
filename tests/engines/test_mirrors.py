"""The mirrors of engines without slots."""

import pytest

from milepost.core.entry import ATTENTION, HYBRID
from milepost.core.request import Usage
from milepost.core.retention import Retention
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.engines.strata.mirror import StrataMirror
from tests.support.prompts import prefill, request_for, reuse, text

A, B, C = text("a", 50_000), text("b", 50_000), text("c", 50_000)


def paged(*kinds, block=16, capacity=None, most=100):
    return PagedMirror(MemoryTypeEstimator(kinds or [ATTENTION]), block, capacity, most)


@pytest.mark.parametrize(("entries", "reused"), [(4, 12_681), (1, 0)])
def test_a_side_request_costs_the_conversation_only_when_there_is_one_entry(entries, reused):
    mirror = EntryMirror(MemoryTypeEstimator([HYBRID]), entries)
    prefill(mirror, request_for(A[:12_684], last_message_end=12_681))
    prefill(mirror, request_for(B[:2_700], last_message_end=2_697))
    assert reuse(mirror, A[:12_681] + C[:1_976]) == reused


def test_a_chain_resumes_at_the_deepest_checkpoint_that_survived():
    mirror = StrataMirror(Retention("lru", capacity=3, every=10_000))
    prefill(mirror, request_for(A[:45_000], system_end=3_000, last_message_end=44_996))
    assert [reuse(mirror, A[:at] + B[:9]) for at in (2_999, 39_999, 40_000, 44_999)] == [0, 3_000, 40_000, 44_996]


def test_a_branch_drops_the_checkpoints_beyond_it():
    mirror = StrataMirror(Retention("lru", capacity=9, every=10_000))
    prefill(mirror, request_for(A[:45_000]))
    prefill(mirror, request_for(A[:25_000] + B[:100]))
    assert reuse(mirror, A) == 20_000


def test_large_hybrid_blocks_give_nothing_short_of_a_kept_state():
    mirror = paged(HYBRID, block=528)
    prefill(mirror, request_for(A[:1_600]))
    prefill(mirror, request_for(A[:2_200]))
    assert [state.position for entry in mirror.entries() for state in entry.checkpoints] == [1_584, 2_112]
    assert reuse(mirror, A[:1_500] + B[:700]) == 0
    assert reuse(mirror, A[:1_600] + B[:700]) == 1_584


def test_pages_count_a_shared_prefix_once_and_leave_oldest_first():
    mirror = paged(capacity=3_500)
    for own in (A, B):
        prefill(mirror, request_for(C[:1_024] + own[:1_024]))
    assert mirror.tokens == 3_072
    prefill(mirror, request_for(C[:2_048]))
    assert (reuse(mirror, C[:1_024] + A[:2_000]), reuse(mirror, C[:1_024] + B[:2_000])) == (1_440, 2_048)


def test_pages_stay_bounded_and_keep_the_chat_that_is_in_use():
    mirror = paged(most=50)
    for number in range(20_000):
        prefill(mirror, request_for([number + 7] * 4))
        if number % 40 == 0:
            prefill(mirror, request_for(A[:64]))
    assert len(list(mirror.entries())) == 50
    assert reuse(mirror, A[:100]) == 64


def test_a_running_request_already_draws_its_siblings():
    mirror = paged()
    mirror.begin(1, request_for(A[:1_600]), None, 0)
    assert reuse(mirror, A[:1_600] + B[:10]) == 1_600


def test_a_refused_request_leaves_nothing_and_evicts_nothing():
    mirror = EntryMirror(MemoryTypeEstimator([ATTENTION]), 1)
    prefill(mirror, request_for(A[:500]))
    mirror.begin(1, request_for(B), None, 1e9)
    mirror.finish(1, Usage(reached=0), 1e9)
    assert (reuse(mirror, A), reuse(mirror, B)) == (500, 0)


def test_a_missing_count_of_cached_tokens_corrects_nothing_in_the_mirror():
    mirror = paged()
    prefill(mirror, request_for(B[:8_000]))
    prefill(mirror, request_for(A))
    prefill(mirror, request_for(A + B[:9]), cached=None)
    assert reuse(mirror, B) == 8_000


@pytest.mark.parametrize(("cached", "kind", "next_branch"), [(0, HYBRID, 0), (3_000, ATTENTION, 1_000)])
def test_the_first_branch_shows_whether_the_model_can_rewind(cached, kind, next_branch):
    mirror = EntryMirror(MemoryTypeEstimator([ATTENTION, HYBRID]), 4)
    prefill(mirror, request_for(C[:5_000]))
    prefill(mirror, request_for(A[:5_000]))
    prefill(mirror, request_for(A[:3_000] + B[:100]), cached=cached)
    assert (mirror.memory_type.current, reuse(mirror, A[:1_000] + B[:5])) == (kind, next_branch)
    assert reuse(mirror, C) == 5_000  # the miss was explained, so nothing else is doubted


def test_pages_hold_the_output_for_the_next_turn_and_lose_it_first():
    mirror = paged(capacity=3_008)
    mirror.begin(1, request_for(A[:1_600]), None, 0)
    mirror.finish(1, Usage(reached=1_600, output=800), 0)
    assert (mirror.tokens, reuse(mirror, A[:2_500])) == (2_400, 2_400)
    prefill(mirror, request_for(B[:1_008]))
    assert reuse(mirror, A[:2_500]) == 2_000


def test_a_count_that_is_rounded_to_blocks_does_not_pass_for_a_model_that_cannot_rewind():
    mirror = paged(ATTENTION, HYBRID)
    prefill(mirror, request_for(A[:1_610]))
    mirror.begin(2, request_for(A[:2_000]), None, 0)
    mirror.finish(2, Usage(reached=2_000, cached=1_600), 0)
    assert reuse(mirror, A[:800] + B[:100]) == 800
