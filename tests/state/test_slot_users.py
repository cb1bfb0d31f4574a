import pytest

from milepost.core.request import Candidate, Lease, Origin, RoutingRequest, Usage
from milepost.state.slot_users import SlotUsers, has_earlier_rival

SENT, NOT_SENT = Usage(reached=1), Usage()


def lease(tenant, slot=0, ticket=1, isolated=True):
    request = RoutingRequest(None, origin=Origin(tenant=tenant, isolated=isolated))
    return Lease(ticket, request, Candidate(backend="x", slot=slot), 0.0)


@pytest.mark.parametrize(
    ("later", "usage", "still_own"),
    [
        (lease("ann"), NOT_SENT, True),
        (lease("bob", slot=1), SENT, True),
        (lease("bob"), SENT, False),
        (lease("bob"), NOT_SENT, False),
        (lease("bob", slot=1, isolated=False), SENT, False),
    ],
)
def test_a_slot_is_a_tenant_s_own_until_another_may_have_written_to_it(later, usage, still_own):
    users = SlotUsers()
    assert not users.is_own(lease("ann"))
    users.lease_ended(lease("ann"), SENT)
    users.lease_ended(later, usage)
    assert users.is_own(lease("ann")) is still_own


def test_a_request_that_was_never_sent_does_not_make_a_slot_its_own():
    users = SlotUsers()
    users.lease_ended(lease("ann"), SENT)
    users.lease_ended(lease("bob"), NOT_SENT)
    assert not users.is_own(lease("bob"))


@pytest.mark.parametrize(
    ("earlier", "is_rival"),
    [(lease("ann"), True), (lease("ann", slot=1), False), (lease("bob"), False), (lease("", 1, isolated=False), True)],
)
def test_only_the_later_of_two_tenants_waits_for_a_slot(earlier, is_rival):
    later = lease("bob", ticket=2)
    assert has_earlier_rival(later, [earlier, later]) is is_rival
    assert not has_earlier_rival(earlier, [earlier, later])
