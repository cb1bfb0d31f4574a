"""llama.cpp's mirror, on worked cases and against the real server."""

import random
from dataclasses import replace

import aiohttp
import pytest

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.core.entry import ATTENTION, HYBRID, Entry
from milepost.core.protocols import WITH_STORE
from milepost.core.request import Usage
from milepost.engines.base import BackendInfo
from milepost.engines.llamacpp import LlamaCpp
from milepost.engines.llamacpp.cache.mirror import TRUSTED_AFTER, LlamaMirror
from milepost.engines.llamacpp.cache.prompt_cache import MAX_ENTRIES
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.llamacpp.files.slot_file import thin
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.settings import backend_settings
from rig.dialogues import dialogue
from rig.one_server import ONE_SLOT, Rig
from tests.support.prompts import prefill, request_for, reuse, text

A, B, C, SYSTEM = text("a", 12_000), text("b", 12_000), text("c", 12_000), text("r", 2_000)


def unconfigured(n_slots):
    """The mirror of a server whose flags Milepost has not been told."""
    engine = LlamaCpp(BackendSettings(), None)
    engine.info = BackendInfo(n_slots=n_slots)
    return engine.mirror(100)


def mirror_of(slots, kind=ATTENTION, **rules):
    """Its slots are known to be empty."""
    mirror = LlamaMirror(slots, SlotRules(**rules), MemoryTypeEstimator([kind]))
    for slot in range(slots):
        mirror.load(slot, None)
    return mirror


def candidates(mirror, tokens, **positions):
    return mirror.match(replace(request_for(tokens, **positions), steer=True))


def lengths(mirror):
    return [slot.entry and slot.entry.length for slot in mirror.memory.slots]


def test_a_hybrid_resumes_near_the_end_and_has_no_periodic_checkpoints():
    mirror = mirror_of(1, HYBRID)
    prefill(mirror, request_for(A[:11_000]))
    assert [reuse(mirror, A[:at] + B[:20]) for at in (10_999, 10_995, 9_000, 8_000)] == [10_996, 10_484, 0, 0]


def test_the_first_and_the_last_user_message_get_checkpoints_and_others_only_a_step_apart():
    mirror = mirror_of(1, HYBRID, min_step=3_000)
    prefill(mirror, replace(request_for(A[:11_000]), user_starts=range(1_000, 11_000, 1_000)))
    assert [each.position for each in mirror.memory.slots[0].entry.checkpoints] == [
        1_000,
        5_000,
        9_000,
        10_000,
        10_484,
        10_996,
    ]


def test_the_prompt_cache_keeps_a_conversation_through_a_side_request():
    for prompt_cache, kept in ((True, 3_000), (False, 0)):
        mirror = mirror_of(1, prompt_cache=prompt_cache)
        prefill(mirror, request_for(A[:3_000]))
        prefill(mirror, request_for(B[:300]))
        assert reuse(mirror, A) == kept


def test_a_chat_is_spared_by_naming_an_empty_slot_or_by_a_scrub_that_copies_it_to_the_prompt_cache():
    mirror = mirror_of(2, saves_idle=True)
    prefill(mirror, request_for(SYSTEM + A[:500]), hint=0)
    found = {
        (candidate.hint, candidate.clearing.scrub): (
            candidate.reuse,
            [loss.tokens for loss in candidate.losses if not loss.cached],
        )
        for candidate in candidates(mirror, SYSTEM + B[:100])
    }
    assert found == {(None, None): (2_000, [500]), (0, None): (2_000, [500]), (1, None): (0, []), (0, 1): (2_000, [])}


def test_only_a_scrub_brings_back_a_chat_whose_system_prompt_is_most_of_the_slot():
    mirror = mirror_of(1)
    for tokens in (SYSTEM + A[:500], C[:100]):
        prefill(mirror, request_for(tokens))
    mirror.load(0, Entry(request_for(SYSTEM + B[:100]).prompt, 0.0))
    assert {candidate.clearing.scrub: candidate.reuse for candidate in candidates(mirror, SYSTEM + A[:600])} == {
        None: 2_000,
        0: 2_500,
    }


def test_no_slot_is_named_while_a_request_runs_whose_slot_is_unsure():
    mirror = LlamaMirror(3, SlotRules(), MemoryTypeEstimator([ATTENTION]))
    mirror.begin(1, replace(request_for(A[:500]), steer=True), None, 0)
    assert {candidate.hint for candidate in candidates(mirror, B[:500])} == {None}
    mirror.finish(1, Usage(500, slot_lengths=[500, 0, 0]), 1)
    assert candidates(mirror, B[:500])[0].hint == 1


def test_the_lengths_that_are_read_back_show_where_a_request_ran_and_what_else_is_there():
    mirror = LlamaMirror(3, SlotRules(), MemoryTypeEstimator([ATTENTION]))
    mirror.begin(1, request_for(A[:500]), None, 0)
    mirror.finish(1, Usage(500, 4, slot_lengths=[9_000, 0, 503], finished=True), 1)
    assert lengths(mirror) == [None, None, 503]
    assert [slot.unknown for slot in mirror.memory.slots] == [True, False, False]


@pytest.mark.parametrize("seen", [[0, None, 0], [0, 900, 0], [9_000, None, 0], [9_000, 900, 0]])
def test_a_cancelled_request_is_found_in_the_slot_that_is_busy_or_has_grown(seen):
    mirror = LlamaMirror(3, SlotRules(), MemoryTypeEstimator([ATTENTION]))
    mirror.begin(1, request_for(A[:500]), None, 0)
    mirror.finish(1, Usage(500, slot_lengths=seen), 1)
    assert lengths(mirror) == [None, 500, None]


@pytest.mark.parametrize("seen_first", [[510, 500], [None, 500]], ids=["both have ended", "one still runs"])
def test_two_requests_that_took_each_other_s_slots_are_put_right(seen_first):
    mirror = mirror_of(2)
    mirror.begin(1, request_for(A[:500]), None, 0)
    mirror.begin(2, request_for(B[:510]), None, 0)
    mirror.finish(1, Usage(500, slot_lengths=seen_first, finished=True), 1)
    mirror.finish(2, Usage(510, slot_lengths=[510, 500], finished=True), 2)
    assert lengths(mirror) == [510, 500]


def test_a_miscounted_prompt_is_kept_at_the_engine_s_length():
    mirror = mirror_of(1, HYBRID)
    mirror.begin(1, request_for(A[:2_000]), None, 0)
    mirror.finish(1, Usage(2_000, 4, 0, counted=2_007), 1)
    entry = mirror.memory.slots[0].entry
    assert (entry.length, entry.checkpoints[-1].position, entry.exact) == (2_010, 2_003, False)


def test_a_busy_slot_is_a_candidate_with_the_prompt_that_it_will_hold():
    mirror = mirror_of(1)
    mirror.begin(7, request_for(A[:3_000]), None, 0)
    assert [(candidate.after, candidate.reuse) for candidate in mirror.match(request_for(A))] == [(7, 3_000)]


def test_one_candidate_stands_for_all_the_busy_slots_that_share_next_to_nothing():
    mirror = mirror_of(4)
    for ticket, tokens in enumerate((A[:10] + B[:500], A[:10] + C[:500], A[:3_000])):
        mirror.begin(ticket, request_for(tokens), ticket, 0)
    assert [(found.after, found.waits_for) for found in mirror.match(request_for(A))] == [(None, None), (2, None)]
    mirror.begin(3, request_for(SYSTEM), 3, 0)
    assert [(found.after, found.waits_for) for found in mirror.match(request_for(A))] == [(2, None), (None, "slot")]


def test_one_candidate_stands_for_all_the_empty_slots():
    mirror = mirror_of(4)
    prefill(mirror, request_for(A[:500]), hint=0)
    assert [candidate.hint for candidate in candidates(mirror, B[:500])] == [1, 0, None]


def test_a_long_chat_that_only_the_mirror_s_own_list_has_no_room_for_is_no_loss():
    mirror = mirror_of(1)
    prefill(mirror, request_for(A))
    for number in range(MAX_ENTRIES):
        prefill(mirror, request_for(B[number : number + 20]))
    assert len(A) in [entry.length for entry in mirror.entries()]
    (candidate,) = mirror.match(request_for(C[:20]))
    assert [loss.entry.length for loss in candidate.losses] == [20]


def chat_turn(name, length):
    return replace(request_for(text(name, length), first_turn_end=100, last_message_end=length - 4), steer=True)


@pytest.mark.parametrize(("length", "hints"), [(100, [1]), (2_000, [None])])
def test_a_new_chat_that_the_engine_would_put_in_an_empty_slot_needs_no_other_candidate(length, hints):
    mirror = mirror_of(4, saves_idle=True, clears_idle=True)
    prefill(mirror, request_for(SYSTEM), hint=0)
    assert [candidate.hint for candidate in candidates(mirror, A[:length])] == hints
    assert len(candidates(mirror, SYSTEM[:100] + A[:2_000])) > 1


def test_turns_that_load_from_the_prompt_cache_are_read_back_until_the_mirror_has_long_been_right():
    mirror = mirror_of(4, saves_idle=True, clears_idle=True)
    for turn in range(TRUSTED_AFTER):
        assert mirror.match(chat_turn("ab"[turn % 2], 2_000 + turn))[0].doubt.read_back
        prefill(mirror, chat_turn("ab"[turn % 2], 2_000 + turn))
    following = chat_turn("a", 2_100)
    assert not mirror.match(following)[0].doubt.read_back
    assert mirror.match(replace(following, engine={WITH_STORE: True}))[0].doubt.read_back
    prefill(mirror, following, cached=1_000)
    assert mirror.match(chat_turn("b", 2_100))[0].doubt.read_back


def test_a_server_that_shows_no_slots_is_not_asked_for_good_whether_they_share_a_pool():
    mirror, asked = unconfigured(4), []
    for ticket in range(TRUSTED_AFTER + 2):
        request = chat_turn("ab"[ticket % 2], 2_000 + ticket)
        asked.append(mirror.match(request)[0].doubt.read_back)
        mirror.begin(ticket, request, None, ticket)
        mirror.finish(ticket, Usage(request.prompt.tokens, finished=True), ticket)
    assert asked == [True] * TRUSTED_AFTER + [False] * 2


def test_the_size_of_the_prompt_cache_is_learnt_from_a_miss_and_corrected_by_a_hit():
    mirror = mirror_of(1)
    for name in "abcde":
        prefill(mirror, request_for(text(name, 2_000)))
    prefill(mirror, request_for(A[:2_100]), cached=0)
    assert (reuse(mirror, B), reuse(mirror, text("e", 2_100))) == (0, 2_000)
    learnt = mirror.memory.limit.capacity
    prefill(mirror, request_for(B[:2_100]), cached=2_000)
    assert mirror.memory.limit.capacity > learnt


@pytest.mark.parametrize(
    ("beside_another", "missed", "small"), [(False, "a", True), (True, "ab", False), (True, "abc", True)]
)
def test_on_a_unified_pool_a_miss_beside_another_request_shows_a_small_cache_only_if_it_recurs(
    beside_another, missed, small
):
    mirror = mirror_of(4, saves_idle=True, clears_idle=True)
    for name in "abcde":
        prefill(mirror, request_for(text(name, 2_000)))
    if beside_another:
        mirror.begin(0, request_for(text("f", 2_000)), None, 0)
    for name in missed:
        prefill(mirror, request_for(text(name, 2_100)), cached=0)
    assert (mirror.memory.limit.capacity < 20_000) == small


@pytest.mark.parametrize("seed", range(10))
def test_in_whatever_order_requests_arrive_and_end_just_the_running_ones_hold_slots(seed):
    rng, mirror, running = random.Random(seed), mirror_of(4), []
    for now in range(200):
        if running and (len(running) == 4 or rng.random() < 0.5):
            seen = [rng.choice((None, 0, 60, 900)) for _ in range(4)]
            outcome = Usage(60, cached=rng.choice((0, 50)), slot_lengths=seen)
            mirror.finish(running.pop(rng.randrange(len(running))), outcome, now)
        else:
            mirror.begin(now, request_for(SYSTEM[:50] + text(rng.choice("abcdef"), 10)), None, now)
            running.append(now)
        assert sorted(slot.ticket for slot in mirror.memory.slots if slot.ticket is not None) == running


def test_a_count_reveals_a_checkpoint_in_the_system_prompt_that_the_mirror_had_missed():
    mirror = mirror_of(1, HYBRID, prompt_cache=False)
    prefill(mirror, request_for(SYSTEM + A[:100], system_end=2_000), cached=0)
    assert reuse(mirror, SYSTEM + C[:900]) == 1_584
    prefill(mirror, request_for(SYSTEM + B[:900], system_end=2_000), cached=1_990)
    assert reuse(mirror, SYSTEM + C[:900]) == 1_990


def test_a_miss_that_still_found_the_system_prompt_casts_no_doubt_on_other_chats():
    mirror = mirror_of(2)
    prefill(mirror, request_for(SYSTEM + A[:5_000]), hint=0)
    prefill(mirror, request_for(SYSTEM + B[:5_000]), hint=1)
    prefill(mirror, request_for(SYSTEM + A[:5_100]), cached=2_000)
    assert reuse(mirror, SYSTEM + B) == 7_000


def test_a_checkpoint_just_short_of_the_match_is_no_sign_that_the_model_can_rewind():
    mirror = LlamaMirror(1, SlotRules(), MemoryTypeEstimator([ATTENTION, HYBRID]))
    prefill(mirror, request_for(A[:2_000]), cached=0)
    prefill(mirror, request_for(A[:1_490] + B[:500]), cached=1_484)
    assert mirror.memory_type.current == HYBRID


def test_a_request_that_outlives_an_engine_restart_leaves_nothing_in_the_mirror():
    mirror = unconfigured(1)
    mirror.begin(1, request_for(A), None, 0)
    mirror.clear()
    mirror.finish(1, Usage(len(A)), 1)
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
        ("hybrid", ("-np", "2", "--kv-unified"), 2),
        ("hybrid", ("-np", "2", "-sps", "0"), 2),
    ],
)
async def test_the_mirror_learns_a_real_llama_server_without_being_told_the_flags(llama, kind, flags, slots):
    server = await llama(kind, *flags)
    mirror = unconfigured(slots)
    rng, right = random.Random(5), []
    async with aiohttp.ClientSession(server.url) as http:
        for number, tokens in enumerate(traffic(rng, 70)):
            request = replace(request_for(tokens), steer=True)
            choices = mirror.match(request)
            candidate = rng.choice(choices) if rng.random() < 0.3 else choices[0]
            if candidate.clearing.scrub is not None:
                await complete(http, [5], candidate.clearing.scrub, 0)
                mirror.scrub(candidate.clearing.scrub)
            mirror.begin(number, request, candidate.hint, number)
            cached = await complete(http, tokens, candidate.hint, 2)
            async with http.get("/slots") as response:
                seen = (
                    [slot.get("n_prompt_tokens", 0) for slot in await response.json()]
                    if candidate.doubt.read_back
                    else ()
                )
            mirror.finish(number, Usage(len(tokens), 2, cached, slot_lengths=seen), number)
            right.append(abs(candidate.reuse - cached) <= 4)
    assert sum(right[30:]) >= 36, "".join(".X"[not each] for each in right)


async def complete(http, tokens, slot, n_predict):
    """Gives the engine's count of cached tokens."""
    body = {"prompt": tokens, "n_predict": n_predict, "temperature": 0, "id_slot": -1 if slot is None else slot}
    async with http.post("/completion", json=body) as response:
        return (await response.json())["timings"]["cache_n"]


@pytest.mark.parametrize(
    "flags", [("--checkpoint-min-step", 8192), ("--checkpoint-min-step", 300, "--ctx-checkpoints", 8)]
)
async def test_the_mirror_predicts_the_checkpoints_that_a_real_llama_server_saves(llama, tmp_path, flags):
    server = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path, *flags)
    told = dict(zip(("checkpoint_min_step", "ctx_checkpoints"), flags[1::2], strict=False))
    async with serving(Settings((backend_settings(url=server.url, name="A", cache_ram=0, **told),), port=0)) as proxy:
        client, chat = Rig(server, proxy, tmp_path), dialogue(400, 4_000, 24)
        for turns in (8, *range(9, 25), 14):
            await client.send(chat[: 2 * turns])
            async with aiohttp.request("POST", f"{server.url}/slots/0?action=save", json={"filename": "f"}):
                (entry,) = proxy.context.state.ledger.backends["A"].mirror.entries()
            assert [each.position for each in entry.checkpoints] == list(thin(tmp_path / "f", list).before)
