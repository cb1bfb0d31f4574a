"""The host cache, against a plain list that follows the engine's rules step by step."""

import random
from functools import partial

import pytest

from milepost.cache.entry import Entry
from milepost.cache.host_cache import LOAD_FROM, MOST_PARKED, HostCache
from tests.support.prompts import prompt, text


def common(asked, entry):
    return entry.common(asked)


def contains(longer, shorter):
    return longer.prompt.keys.startswith(shorter.prompt.keys)


def consult(listed, held, asked, capacity):
    """Parks `held`, and gives what is loaded in its place."""
    if held and not any(contains(entry, held) for entry in listed):
        listed[:] = [*(entry for entry in listed if not contains(held, entry)), held]
    best = None
    most, share = (held.common(asked), held.common(asked) / held.length) if held else (0, -1)
    for entry in listed:
        match = entry.common(asked)
        if match > most and match / entry.length > share and match / entry.length >= LOAD_FROM:
            best, most, share = entry, match, match / entry.length
    listed[:] = [entry for entry in listed if entry is not best]
    while len(listed) > 1 and sum(entry.length for entry in listed) > capacity:
        del listed[0]
    return best


@pytest.mark.parametrize("capacity", [10, 150, 600, 10**9])
@pytest.mark.parametrize("seed", range(5))
def test_it_keeps_and_loads_what_the_engine_would(seed, capacity):
    rng, host, listed, held = random.Random(seed), HostCache(), [], None
    chats = [text(rng.choice("rs"), 20) for _ in range(8)]
    for _ in range(200):
        number = rng.randrange(len(chats))
        kept = chats[number][: rng.randrange(1, len(chats[number]))] if rng.random() < 0.2 else chats[number]
        chats[number] = [*kept, *rng.sample(range(1, 10**6), rng.randint(1, 15))]
        asked = prompt(chats[number])
        parked = host.better(held, asked, partial(common, asked), capacity)
        loaded = parked.entry if parked else None
        host = host.swap(held, loaded, capacity)
        assert loaded is consult(listed, held, asked, capacity)
        assert list(host.surviving(capacity)) == listed
        held = Entry(asked, 0)
    assert list(HostCache.of(host.parked()).surviving(capacity)) == listed


def test_a_full_cache_forgets_its_oldest_and_compares_a_stranger_with_two_entries_at_most():
    entries, host = [Entry(prompt([number + 1] * 50), 0) for number in range(MOST_PARKED + 10)], HostCache()
    for entry in entries:
        host = host.swap(entry, None, 10**9)
    assert list(host.entries) == entries[10:]
    compared, asked = [], prompt([100, 7, 7])
    assert host.better(None, asked, lambda entry: compared.append(entry) or entry.common(asked), 10**9) is None
    assert len(compared) == 2
