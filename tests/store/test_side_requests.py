"""A request does not wait for a save that the engine's own prompt cache makes needless."""

import pytest

from milepost.engines.llamacpp.cache.rules import SlotRules
from tests.state.scenes import turn
from tests.store.test_split_plans import serve, splitting
from tests.store.test_store import GIB, steps


@pytest.mark.parametrize(("earlier", "rate", "saves"), [((), 1000, False), (("rival",), 1000, True), ((), 100, True)])
async def test_a_side_request_waits_for_no_large_save_unless_the_cache_is_contested_or_prefill_is_slow(
    earlier, rate, saves
):
    state = splitting(rate=rate, engine=SlotRules(cache_bytes=64 * GIB))
    for name in (*earlier, "a"):
        await serve(state, turn(name, 200, 100))
    assert ("save" in steps(state, turn("side"))) == saves
