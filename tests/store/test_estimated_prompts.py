"""Restoring for a prompt whose positions are estimates, as on an engine that hides its template."""

from array import array
from dataclasses import replace

import pytest

from milepost.core.prompt import Prompt
from milepost.core.protocols import Postponed
from tests.state.scenes import candidate, turn
from tests.store.test_split_plans import serve, splitting
from tests.support.toy_files import ToyFolder, ids, toy_file


def estimated(request, share=1.0):
    """Return a request that seems to have this share of its tokens."""
    prompt = request.prompt
    ends = array("I", (int(end * share) for end in prompt.ends))
    landmarks = (int(end * share) for end in (prompt.system_end, prompt.first_turn_end, prompt.last_message_end))
    return replace(request, prompt=Prompt(prompt.keys, ends, *landmarks), exact=False)


async def restore_for(request, saved, **options):
    state = splitting(rate=100, **options)
    for earlier in (saved, turn("b", 20)):
        await serve(state, earlier)
    return candidate(state, request, "slots").plan.restore


@pytest.mark.parametrize("resumes", ["anywhere", "checkpoints"])
async def test_a_next_turn_gets_its_whole_file_however_short_it_seems(resumes):
    restore = await restore_for(estimated(turn("a", 21), 0.7), estimated(turn("a", 20)), resumes=resumes)
    assert restore.until is None


async def test_a_next_turn_gets_its_file_although_it_seems_too_long_for_the_context():
    assert await restore_for(estimated(turn("a", 21), 2.0), estimated(turn("a", 20)))


async def test_a_branch_is_cut_with_room_for_the_estimate_s_error():
    branch = turn("a", 10)
    exact = await restore_for(branch, turn("a", 20))
    inexact = await restore_for(estimated(branch), estimated(turn("a", 20)))
    assert inexact.until == exact.until + estimated(branch).tolerance


async def test_a_cut_before_every_checkpoint_is_not_held_against_the_file(tmp_path):
    name = "milepost-abc-0.bin"
    async with ToyFolder(tmp_path) as folder:
        await folder.save(name, toy_file(ids(600), [100, 596]))
        with pytest.raises(Postponed):
            await folder.load(name, 90)
