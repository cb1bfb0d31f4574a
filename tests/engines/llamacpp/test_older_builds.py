"""Build 9222 is served by the mirror of today's engine, and does no worse than without Milepost."""

from dataclasses import replace

import pytest

from milepost.config import BackendSettings
from milepost.core.protocols import WITH_STORE
from milepost.engines.base import BackendInfo
from milepost.engines.llamacpp import LlamaCpp
from rig.dialogues import dialogue, extended
from rig.one_server import STORE, rig
from tests.support.prompts import prefill, request_for, text

SYSTEM = text("r", 2_000)


def offered(n_slots, dialect, fields):
    """Return the candidates for a chat that today's engine would have in its prompt cache."""
    engine = LlamaCpp(BackendSettings(), None)
    engine.info = BackendInfo(n_slots=n_slots)
    engine.old_build = True
    mirror = engine.mirror(100)
    for tokens in (SYSTEM + text("a", 500), text("b", 500), SYSTEM + text("c", 100)):
        prefill(mirror, request_for(tokens), hint=0)
    request = request_for(SYSTEM + text("a", 600))
    return mirror.match(replace(request, steer=True, dialect=dialect, engine=fields))


@pytest.mark.parametrize("n_slots", [1, 2, 4])
@pytest.mark.parametrize(
    ("dialect", "fields", "named"),
    [("chat", {}, False), ("chat", {WITH_STORE: True}, True), ("messages", {WITH_STORE: True}, False)],
)
def test_a_slot_is_named_only_for_the_store_and_only_where_the_engine_obeys(n_slots, dialect, fields, named):
    candidates = offered(n_slots, dialect, fields)
    assert {candidate.hint is not None for candidate in candidates} == {named}
    assert not any(candidate.clearing.scrub is not None or candidate.doubt.read_back for candidate in candidates)


@pytest.mark.real
@pytest.mark.parametrize(
    ("engine_flags", "flags"), [(("-np", 2), ()), (("-np", 2, "--cache-ram", 0), STORE)], ids=["alone", "store"]
)
async def test_more_chats_than_slots_all_resume(tmp_path, engine_flags, flags):
    chats = [dialogue(20, 3_000, 1, seed) for seed in range(3)]
    async with rig("attention", tmp_path, engine_flags, flags, old=True) as made:
        for chat in chats:
            await made.send(chat)
        for chat in chats:
            assert (await made.send(extended(chat, 50))).reused > 3_000
