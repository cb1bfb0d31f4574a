"""A request does not wait for a save that the engine's own prompt cache makes needless."""

import pytest

from milepost.engines.llamacpp.rules import SlotRules
from tests.state.scenes import turn
from tests.store.test_split_plans import serve, splitting
from tests.store.test_store import GIB, steps


@pytest.mark.parametrize(("earlier", "saves"), [((), False), (("rival",), True)])
async def test_a_side_request_waits_for_no_large_save_unless_the_prompt_cache_is_contested(earlier, saves):
    state = splitting(rate=100, engine=SlotRules(cache_bytes=64 * GIB))
    for name in (*earlier, "a"):
        await serve(state, turn(name, 200, 100))
    assert ("save" in steps(state, turn("side"))) == saves
