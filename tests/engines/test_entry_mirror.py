"""The rules for several conversations in one cache, each on a case worked from its text."""

import pytest

from milepost.core.entry import ATTENTION, HYBRID, Entry, sliding_window
from milepost.core.protocols import MirrorSnapshot, SnapshotEntry
from milepost.engines.mirrors.entries import EntryMirror, best_match, refresh, save
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from tests.support.prompts import prompt, text

A, B, C = text("a", 100), text("b", 100), text("c", 100)
WINDOW = sliding_window(64)


def entry(tokens):
    return Entry(prompt(tokens), used=0)


def test_the_least_recently_used_entry_leaves():
    a, b, c = entry(A), entry(B), entry(C)
    assert save((a, b), c, ATTENTION, capacity=2) == ((b, c), (a,))


def test_a_hit_is_refreshed_and_a_rejected_candidate_is_not():
    rejected, hit, other = entry(A[:50] + B), entry(A), entry(C)
    held = (rejected, hit, other)
    found, _ = best_match(held, prompt(A + C), ATTENTION)
    assert [each.prompt for each in refresh(held, found, now=5)] == [rejected.prompt, other.prompt, hit.prompt]


def test_a_capacity_below_one_keeps_one_entry():
    new = entry(B)
    assert save((entry(A),), new, ATTENTION, capacity=0)[0] == (new,)


@pytest.mark.parametrize("rewind", [ATTENTION, HYBRID, WINDOW])
def test_a_growing_conversation_holds_one_place(rewind):
    other, grown = entry(C), entry(A + B)
    assert save((entry(A[:70]), other, entry(A)), grown, rewind, capacity=4) == ((other, grown), ())


@pytest.mark.parametrize(
    ("rewind", "shared", "lost", "replaced"),
    [
        (ATTENTION, 80, 16, True),
        (ATTENTION, 80, 17, False),
        (ATTENTION, 11, 10, True),
        (ATTENTION, 10, 10, False),
        (HYBRID, 80, 1, False),
        (WINDOW, 80, 1, False),
        (WINDOW, 30, 5, True),  # not wrapped yet
    ],
)
def test_a_short_differing_tail_is_replaced_only_where_it_can_be_trimmed(rewind, shared, lost, replaced):
    old = entry(A[:shared] + B[:lost])
    kept, _ = save((old,), entry(A[:shared] + C[:20]), rewind, capacity=4)
    assert (old not in kept) == replaced


def test_each_kind_of_model_uses_its_longest_usable_match():
    prefix, one_over, far_over = entry(A[:70]), entry(A[:80] + B[:1]), entry(A[:90] + B[:2])
    held, incoming = (prefix, one_over, far_over), prompt(A)
    assert best_match(held, incoming, ATTENTION) == (far_over, 90)
    assert best_match(held, incoming, WINDOW) == (one_over, 80)
    assert best_match(held, incoming, HYBRID) == (prefix, 70)
    assert best_match((far_over,), incoming, HYBRID) == (None, 0)


@pytest.mark.parametrize(("held", "pressure", "left"), [(3, "warning", 1), (3, "critical", 0), (0, "warning", 0)])
def test_memory_pressure_spares_at_most_the_newest_entry_and_counts_the_rest(held, pressure, left):
    mirror, entries = EntryMirror(MemoryTypeEstimator([ATTENTION]), 3), [entry(A), entry(B), entry(C)][:held]
    mirror.restore(MirrorSnapshot(tuple(map(SnapshotEntry, entries))))
    assert mirror.relieve(pressure) == held - left
    assert list(mirror.entries()) == entries[held - left :]
