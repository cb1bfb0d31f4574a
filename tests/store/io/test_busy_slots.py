"""A slot that a cancelled request still fills is waited for, and one that runs a request is not."""

from dataclasses import replace

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import SLOTS, Candidate, Lease
from milepost.store.io import busy_slots
from milepost.store.io.busy_slots import may_be_taken, other_requests, until_dropped
from tests.state.scenes import turn


class Showing:
    """A driver that shows each of these sets of busy slots once, and fails if it is asked again."""

    def __init__(self, *looks):
        self.left = list(looks)

    async def busy_slots(self):
        return self.left.pop(0)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(busy_slots, "DROP_TIMEOUT", 600)
    monkeypatch.setattr(busy_slots, "POLL_SECONDS", 0)


@pytest.mark.parametrize(
    "looks",
    [[{0}, {0}, set()], [{1, 2}, {1, 2}, {2}], [None]],
    ids=["the other request has no slot yet", "its own slot was guessed wrong", "slots are not shown"],
)
async def test_a_cancelled_request_is_watched_until_it_has_left_its_slot(looks):
    driver = Showing(*looks)
    await until_dropped(driver, 0, lambda: [None])
    assert driver.left == []


@pytest.mark.parametrize(
    ("looks", "is_taken"), [([{0}], True), ([{1, 2}], False), ([{0, 1}, {1}], False), ([{0, 1}, {0}], True)]
)
async def test_a_slot_counts_as_taken_only_once_every_busy_slot_has_a_request(looks, is_taken):
    driver = Showing(*looks)
    assert (await may_be_taken(driver, 0, lambda: [None]), driver.left) == (is_taken, [])


async def test_a_slot_that_stays_busy_with_no_request_of_ours_is_given_up_on(monkeypatch):
    monkeypatch.setattr(busy_slots, "DROP_TIMEOUT", 0)
    assert await may_be_taken(Showing({0, 1}), 0, lambda: [None])


def test_other_requests_count_once_for_each_slot_that_they_take_and_jobs_not_at_all():
    backend = BackendState("A", NullMirror(), n_slots=8)
    several = replace(turn("c"), engine={SLOTS: 2})
    for ticket, (request, hint) in enumerate([(turn("a"), 0), (turn("b"), 1), (several, None), (None, None)]):
        backend.start(Lease(ticket, request, Candidate(hint=hint), 0.0))
    assert other_requests(backend, ticket=0) == [1, None, None]
