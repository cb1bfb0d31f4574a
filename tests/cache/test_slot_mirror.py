"""llama.cpp's mirror, on worked cases and against the real server."""

import random
from dataclasses import replace

import aiohttp
import pytest

from milepost.cache.beliefs import Habits
from milepost.cache.entry import ATTENTION, HYBRID
from milepost.cache.mirror import Outcome
from milepost.cache.slot_mirror import SlotMirror
from milepost.cache.slot_rules import SlotRules
from milepost.config import BackendSettings
from milepost.engines.engine import Description
from milepost.engines.llamacpp import LlamaCpp
from tests.support.prompts import ask, read, reuse, text

A, B, C, ROOT = text("a", 12_000), text("b", 12_000), text("c", 12_000), text("r", 2_000)


def mirror_of(slots, rewind=ATTENTION, **rules):
    return SlotMirror(slots, SlotRules(**rules), Habits([rewind]))


def test_a_hybrid_resumes_near_the_end_or_at_a_periodic_checkpoint():
    mirror = mirror_of(1, HYBRID)
    read(mirror, ask(A[:11_000]))
    assert [reuse(mirror, A[:at] + B[:20]) for at in (10_999, 10_995, 9_000, 8_000)] == [10_996, 10_484, 8_192, 0]


def test_the_host_cache_keeps_a_conversation_through_a_side_request():
    for host_cache, kept in ((True, 3_000), (False, 0)):
        mirror = mirror_of(1, host_cache=host_cache)
        read(mirror, ask(A[:3_000]))
        read(mirror, ask(B[:300]))
        assert reuse(mirror, A) == kept


def test_naming_an_empty_slot_spares_the_chat_that_the_engine_would_overwrite():
    mirror = mirror_of(2)
    read(mirror, ask(ROOT + A[:500]), hint=0)
    own, _, empty = mirror.offers(replace(ask(ROOT + B[:100]), may_hint=True))
    assert (own.hint, own.reuse, [loss.tokens for loss in own.losses]) == (None, 2_000, [500])
    assert (empty.hint, empty.reuse, empty.losses) == (1, 0, ())


def test_a_busy_slot_is_offered_with_what_it_will_hold():
    mirror = mirror_of(1)
    mirror.begin(7, ask(A[:3_000]), None, 0)
    assert [(offer.after, offer.reuse) for offer in mirror.offers(ask(A))] == [(7, 3_000)]


def test_the_size_of_the_host_cache_is_learnt_from_a_miss_and_corrected_by_a_hit():
    mirror = mirror_of(1)
    for tokens in (A, B, C, ROOT):
        read(mirror, ask(tokens[:2_000]))
    read(mirror, ask(A[:2_100]), cached=0)
    assert mirror.capacity == 5_999
    assert (reuse(mirror, B), reuse(mirror, C)) == (0, 2_000)
    read(mirror, ask(B[:2_100]), cached=2_000)
    assert mirror.capacity >= 6_000


def test_a_miss_that_would_leave_hardly_any_host_cache_is_believed_the_second_time():
    mirror = mirror_of(1)
    for tokens in (A, B, C):
        read(mirror, ask(tokens[:2_000]))
    read(mirror, ask(A[:2_100]), cached=0)
    assert reuse(mirror, B) == 2_000
    read(mirror, ask(B[:2_100]), cached=0)
    assert (mirror.capacity, reuse(mirror, C)) == (3_999, 0)


@pytest.mark.parametrize(("arrives", "lengths"), [(9, [2_100, 2_500]), (11, [None, 2_100])])
def test_a_request_that_is_still_on_its_way_finds_the_slot_that_has_just_come_free(arrives, lengths):
    mirror = mirror_of(2)
    mirror.begin(1, ask(ROOT + A[:500]), None, 0)
    mirror.begin(2, ask(ROOT + B[:100]), None, arrives)
    mirror.finish(1, Outcome(2_500), 10)
    mirror.finish(2, Outcome(2_100), 20)
    assert [slot.entry and slot.entry.length for slot in mirror.slots] == lengths


@pytest.mark.parametrize("seed", range(10))
def test_in_whatever_order_requests_arrive_and_end_just_the_running_ones_hold_slots(seed):
    rng, mirror, running = random.Random(seed), mirror_of(4), []
    for now in range(200):
        if running and (len(running) == 4 or rng.random() < 0.5):
            mirror.finish(running.pop(rng.randrange(len(running))), Outcome(60, cached=rng.choice((0, 50))), now)
        else:
            mirror.begin(now, ask(ROOT[:50] + text(rng.choice("abcdef"), 10)), None, now + rng.randint(-3, 8))
            running.append(now)
        assert sorted(slot.ticket for slot in mirror.slots if slot.ticket is not None) == running


def test_a_count_reveals_a_checkpoint_in_the_system_prompt_that_the_mirror_had_missed():
    mirror = mirror_of(1, HYBRID, host_cache=False)
    read(mirror, ask(ROOT + A[:100], root=2_000), cached=0)
    assert reuse(mirror, ROOT + C[:900]) == 1_584
    read(mirror, ask(ROOT + B[:900], root=2_000), cached=1_990)
    assert reuse(mirror, ROOT + C[:900]) == 1_990


def test_a_miss_that_still_found_the_system_prompt_casts_no_doubt_on_other_chats():
    mirror = mirror_of(2)
    read(mirror, ask(ROOT + A[:5_000]), hint=0)
    read(mirror, ask(ROOT + B[:5_000]), hint=1)
    read(mirror, ask(ROOT + A[:5_100]), cached=2_000)
    assert reuse(mirror, ROOT + B) == 7_000


def test_a_count_that_fits_the_other_slot_puts_swapped_slots_right():
    mirror = mirror_of(2, HYBRID)
    read(mirror, ask(ROOT + A[:100]), hint=0)
    read(mirror, ask(ROOT + B[:400]), hint=1)
    read(mirror, ask(ROOT + C[:100]), hint=0, cached=1_884)
    assert (reuse(mirror, ROOT + A), reuse(mirror, ROOT + B)) == (2_100, 1_884)


def test_a_checkpoint_just_short_of_the_match_is_no_sign_that_the_model_can_rewind():
    mirror = SlotMirror(1, SlotRules(), Habits([ATTENTION, HYBRID]))
    read(mirror, ask(A[:2_000]), cached=0)
    read(mirror, ask(A[:1_490] + B[:500]), cached=1_484)
    assert mirror.habits.rewind == HYBRID


def test_a_request_that_outlives_a_restart_leaves_nothing():
    mirror = mirror_of(1)
    mirror.begin(1, ask(A), None, 0)
    mirror.clear()
    mirror.finish(1, Outcome(len(A)), 1)
    assert list(mirror.entries()) == []


def traffic(rng, requests):
    """Four chats on one system prompt, with retries, branches and side requests."""

    def words(low, high):
        return [rng.randrange(100, 40_000) for _ in range(rng.randint(low, high))]

    system = words(600, 600)
    chats = [system + words(100, 900) for _ in range(4)]
    for _ in range(requests):
        chat, luck = rng.randrange(4), rng.random()
        if luck < 0.12:
            yield words(200, 300)
            continue
        if luck < 0.24:
            chats[chat] = chats[chat][: rng.randint(600, len(chats[chat]))]
        if luck < 0.92:
            chats[chat] = chats[chat] + words(20, 200)
        yield chats[chat]


@pytest.mark.parametrize(
    ("kind", "flags", "slots"),
    [
        ("attention", ("-np", "2"), 2),
        ("hybrid", ("-np", "2"), 2),
        ("hybrid", ("-np", "2", "--cache-ram", "0"), 2),
        ("hybrid", ("-np", "1", "--cache-ram", "1"), 1),
        ("hybrid", (), 4),
        ("attention", ("-np", "4"), 4),
        ("window", ("-np", "2"), 2),
    ],
)
async def test_it_learns_a_real_server_without_being_told_its_flags(llama, kind, flags, slots):
    server = await llama(kind, *flags)
    mirror = LlamaCpp().mirror(BackendSettings(server.url, "x"), Description(slots=slots), 100)
    rng, right = random.Random(5), []
    async with aiohttp.ClientSession() as http:
        for tokens in traffic(rng, 70):
            asked = replace(ask(tokens), may_hint=True)
            offers = mirror.offers(asked)
            offer = rng.choice(offers) if rng.random() < 0.2 else offers[0]
            body = {
                "prompt": tokens,
                "n_predict": 2,
                "temperature": 0,
                "id_slot": -1 if offer.hint is None else offer.hint,
            }
            async with http.post(f"{server.url}/completion", json=body) as response:
                cached = (await response.json())["timings"]["cache_n"]
            read(mirror, asked, cached, reply=2, hint=offer.hint)
            right.append(abs(offer.reuse - cached) <= 4)
    assert sum(right[30:]) >= 36, "".join(".X"[not each] for each in right)
