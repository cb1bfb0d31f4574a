"""The prompt cache, against a plain list that follows the engine's rules step by step."""

import random
from functools import partial

import pytest

from milepost.core.entry import Entry
from milepost.core.retention import Checkpoint
from milepost.engines.llamacpp.cache.prompt_cache import MAX_ENTRIES, MIN_LOADED_SHARE, Limit, PromptCache
from tests.support.prompts import prompt, text


def common(incoming, entry):
    return entry.common(incoming)


def contains(longer, shorter):
    return longer.prompt.keys.startswith(shorter.prompt.keys)


def consult(listed, held, incoming, capacity):
    """Saves `held`, and gives what is loaded in its place."""
    if held and held.length <= capacity and not any(contains(entry, held) for entry in listed):
        listed[:] = [*(entry for entry in listed if not contains(held, entry)), held]
    while sum(entry.length for entry in listed) > capacity:
        del listed[0]
    best = None
    most, share = (held.common(incoming), held.common(incoming) / held.length) if held else (0, -1)
    for entry in listed:
        match = entry.common(incoming)
        if match > most and match / entry.length > share and match / entry.length >= MIN_LOADED_SHARE:
            best, most, share = entry, match, match / entry.length
    listed[:] = [entry for entry in listed if entry is not best]
    return best


@pytest.mark.parametrize("capacity", [10, 150, 600, 10**9])
@pytest.mark.parametrize("seed", range(5))
def test_the_mirrored_prompt_cache_keeps_and_loads_what_llama_cpp_would(seed, capacity):
    rng, cache, listed, held, limit = random.Random(seed), PromptCache(), [], None, Limit(capacity)
    chats = [text(rng.choice("rs"), 20) for _ in range(8)]
    for _ in range(200):
        number = rng.randrange(len(chats))
        kept = chats[number][: rng.randrange(1, len(chats[number]))] if rng.random() < 0.2 else chats[number]
        chats[number] = [*kept, *rng.sample(range(1, 10**6), rng.randint(1, 15))]
        incoming = prompt(chats[number])
        cache = cache.save(held, limit, output_reused=True) if held else cache
        found = cache.better(held, incoming, partial(common, incoming), limit)
        cache = cache.without([found.entry] if found else [])
        assert (found and found.entry) is consult(listed, held, incoming, capacity)
        assert list(cache.surviving(limit)) == listed
        held = Entry(incoming, 0)
    assert list(PromptCache.of(cache.listed(), limit).surviving(limit)) == listed


def test_a_full_cache_forgets_its_oldest_and_compares_a_stranger_with_two_entries_at_most():
    entries, cache = [Entry(prompt([number + 1] * 50), 0) for number in range(MAX_ENTRIES + 10)], PromptCache()
    for entry in entries:
        cache = cache.save(entry, Limit(), output_reused=True)
    assert list(cache.entries) == entries[10:]
    compared, incoming = [], prompt([100, 7, 7])
    assert cache.better(None, incoming, lambda entry: compared.append(entry) or entry.common(incoming), Limit()) is None
    assert len(compared) == 2


@pytest.mark.parametrize(("output_reused", "kept"), [(True, 1), (False, 2)])
def test_a_turn_replaces_the_previous_entry_only_if_the_output_came_back(output_reused, kept):
    cache = PromptCache()
    for length in (100, 200):
        cache = cache.save(Entry(prompt(text("a", length)), 0, output=5), Limit(), output_reused)
    assert len(cache.entries) == kept


@pytest.mark.parametrize(("checkpoints", "kept"), [(2, 1), (3, 0)])
def test_checkpoints_count_towards_the_size_of_an_entry(checkpoints, kept):
    entry = Entry(prompt(text("a", 100)), 0, checkpoints=tuple(Checkpoint(at, 0) for at in range(checkpoints)))
    assert len(PromptCache().save(entry, Limit(400, checkpoint_tokens=100), True).entries) == kept
