from rig.engines import ChainCache, EntryCache, PagedCache, SlotCache
from rig.engines.caches.base import Task
from rig.engines.llama import Slots
from rig.engines.tokens import TURN_START

K = 1024


def text(letter, length):
    return (ord(letter),) * length


def turn(letter, length):
    return (TURN_START, *text(letter, length - 1))


def reused(cache, tokens, output=(), **options):
    task = Task(tokens, **options)
    cache = Slots(cache) if isinstance(cache, SlotCache) else cache
    start = cache.begin(task)
    cache.end(task, start, output)
    return start.cached


def test_a_side_request_takes_the_only_entry_but_not_one_of_two():
    for entries, expected in ((1, 0), (2, 100)):
        cache = EntryCache(entries)
        reused(cache, text("a", 100))
        reused(cache, text("b", 30))
        assert reused(cache, text("a", 120)) == expected


def test_a_growing_conversation_holds_one_entry():
    cache = EntryCache(2)
    reused(cache, text("b", 30))
    for length in (100, 200, 300):
        reused(cache, text("a", length))
    assert reused(cache, text("b", 40)) == 30


def test_an_entry_that_cannot_be_trimmed_serves_only_extensions():
    cache = EntryCache(4, trimmable=False)
    reused(cache, turn("a", 100) + turn("r", 3))
    assert reused(cache, turn("a", 99) + turn("r", 3)) == 0
    assert reused(cache, turn("a", 100) + turn("x", 50) + turn("r", 3)) == 100


def grown(policy):
    """A chain after turns that end at 3K, 4K, ... 20K."""
    cache, history = ChainCache(6, every=4 * K, policy=policy), turn("s", 2 * K)
    for _ in range(18):
        history += turn("u", K)
        reused(cache, history + turn("r", 3))
    return cache, history


def test_an_lru_chain_keeps_its_first_and_last_checkpoints():
    cache, history = grown("lru")
    assert [position // K for position in cache.checkpoints] == [2, 16, 17, 18, 19, 20]
    assert reused(cache, history[: 13 * K] + turn("x", 9)) == 2 * K


def test_a_spread_chain_keeps_milestones_and_a_branch_deletes_the_later_ones():
    cache, history = grown("spread")
    # At 18K the milestone at 16K has the closest neighbours and leaves, which makes 17K the first in its span.
    assert [position // K for position in cache.checkpoints] == [2, 8, 12, 17, 19, 20]
    assert reused(cache, history[: 13 * K] + text("x", 9)) == 12 * K
    assert reused(cache, history + turn("r", 3)) == 12 * K


def test_pages_match_in_whole_blocks_and_leave_tail_first():
    cache = PagedCache(160, block_size=16)
    reused(cache, text("a", 100))
    assert reused(cache, text("a", 50) + text("x", 5)) == 48
    reused(cache, text("b", 128))
    assert reused(cache, text("a", 100)) == 32


def test_a_hybrid_slot_rewinds_only_to_a_checkpoint():
    for shared, expected in ((1998, 1996), (1995, 1484), (1483, 0)):
        cache = SlotCache(hybrid=True)
        reused(cache, text("a", 2000))
        assert reused(cache, text("a", shared) + text("b", 100)) == expected


def test_a_simulated_slot_holds_the_output_as_well_as_the_prompt():
    cache = SlotCache(hybrid=True)
    reused(cache, text("a", 100), output=text("r", 5))
    assert reused(cache, text("a", 100) + text("r", 6) + text("b", 9)) == 105


def test_a_named_slot_takes_from_the_prompt_cache_only_if_it_holds_something():
    for slot, expected in ((0, 100), (1, 0)):
        cache = SlotCache(2, host_tokens=1000)
        reused(cache, text("a", 100), slot=0)
        reused(cache, text("b", 100), slot=0)
        assert reused(cache, text("a", 120), slot=slot) == expected


def test_a_full_prompt_cache_drops_its_oldest():
    for letter, expected in (("a", 0), ("c", 100)):
        cache = SlotCache(host_tokens=250)
        for other in "abcd":
            reused(cache, text(other, 100))
        assert reused(cache, text(letter, 120)) == expected
