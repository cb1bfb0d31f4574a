"""What the store plans for files that are split, with no engine."""

from dataclasses import replace

import pytest

from milepost.core.plan import Progress, Transfer
from milepost.core.request import Usage
from milepost.state.changes import PlanEnded
from milepost.store.budget import IN_PIECES, promised_bytes
from tests.state.scenes import candidate, lease, turn
from tests.store.test_store import GIB, HYBRID_9B, add, fleet
from tests.support.prompts import prompt, text

STRANGER = replace(turn("z", 20), prompt=prompt(text("another tenant", 20_000)))


def splitting(owns_memory=False, **options):
    state = add(fleet(budget=64 * GIB, mounted=True, owns_memory=owns_memory), "slots", sizes=HYBRID_9B, **options)
    state.ledger.store.has_tiers = True
    return state


async def serve(state, request):
    """Serve a request, with each save as large as it was planned. Return its plan."""
    granted = await lease(state, request, "slots")
    plan, progress = granted.candidate.plan, Progress(complete=True)
    if plan:
        for save in plan.saves:
            progress.begun.append(save.file.name)
            progress.written[save.file.name] = Transfer(save.file.tokens, save.file.size, 0.01)
            progress.hashes[save.file.name] = save.file.hash
            progress.discarded += save.replaces
        progress.discarded += plan.drops
        progress.restored = bool(plan.restore) or None
        state.record(PlanEnded(granted.ticket, progress))
    state.release(granted, Usage(request.prompt.tokens, 4, granted.candidate.reuse or None, finished=True))
    return plan


@pytest.mark.parametrize("owns_memory", [True, False])
async def test_in_a_full_store_a_conversation_s_next_save_takes_over_its_pieces(owns_memory):
    state = splitting(owns_memory, rate=100)
    for request in (turn("a", 20), turn("b", 20), turn("c", 20), turn("a", 25)):
        await serve(state, request)
    store = state.ledger.store
    first, *_ = files = [*store.catalogue.files.values()]
    copies = not owns_memory
    store.limits = replace(store.limits, budget=promised_bytes(store.catalogue) + copies * first.size)
    plan = candidate(state, STRANGER, "slots").plan
    assert plan.saves[0].replaces == (first.name,)
    assert first.name in plan.saves[0].inherits
    assert plan.drops == (files[1].name,)


@pytest.mark.parametrize("replicas", [1, 3])
async def test_the_budget_leaves_each_replica_room_for_a_temporary_file_and_no_name_comes_twice(replicas):
    state, names = splitting(rate=100), []
    store = state.ledger.store
    store.limits, store.replicas = replace(store.limits, budget=12 * GIB), replicas
    for number in range(24):
        plan = await serve(state, turn(f"chat {number}", 20))
        names += [save.file.name for save in plan.saves] if plan else []
        largest = max((file.size for file in store.catalogue.files.values()), default=0)
        assert promised_bytes(store.catalogue) + replicas * largest <= store.limits.budget
    assert len(store.catalogue.files) < len(names) == len({*names})
    assert {file.hash for file in store.catalogue.files.values()} == {IN_PIECES}


@pytest.mark.parametrize("owns_memory", [True, False])
async def test_the_engine_s_whole_file_counts_against_the_write_limit_unless_it_is_in_ram(owns_memory):
    state = splitting(owns_memory, rate=100)
    await serve(state, turn("a", 20))
    (save,) = (await serve(state, turn("b"))).saves
    spent = state.ledger.store.backends["slots"].spent
    assert spent.size == (0 if owns_memory else save.file.size)


async def test_a_save_inherits_nothing_from_a_file_with_other_keys():
    state = splitting(rate=100)
    for request in (STRANGER, turn("b", 20)):
        await serve(state, request)
    assert state.ledger.store.catalogue.files
    assert candidate(state, turn("c"), "slots").plan.saves[0].inherits == ()
