import pytest

from milepost.state.grants import Occupancy, to_grant


def arrivals(n_backends, everyone):
    """What each tenant may use, once all have come three times, in order."""
    users = {str(number): frozenset() for number in range(n_backends)}

    def occupancies():
        return [Occupancy(name, held, past_known=True) for name, held in users.items()]

    for tenant in everyone * 3:
        for name in to_grant(tenant, everyone, occupancies()):
            users[name] |= {tenant}
    return ["".join(each.backend for each in occupancies() if each.admits(tenant)) for tenant in everyone]


@pytest.mark.parametrize(
    ("n_backends", "everyone", "wanted"),
    [
        (2, "ab", ["0", "1"]),
        (5, "ab", ["012", "34"]),
        (5, "abc", ["01", "23", "4"]),
        (2, "abc", ["0", "1", ""]),
        (3, "a", ["012"]),
    ],
)
def test_backends_are_divided_evenly(n_backends, everyone, wanted):
    assert arrivals(n_backends, everyone) == wanted


@pytest.mark.parametrize(
    "occupancy",
    [
        Occupancy("x"),
        Occupancy("x", frozenset({"ann"})),
        Occupancy("x", listed=("ann",)),
        Occupancy("x", frozenset({"bob"}), past_known=True),
        Occupancy("x", frozenset({"ann", ""}), past_known=True),
        Occupancy("x", frozenset({"bob"}), past_known=True, listed=("ann",)),
        Occupancy("x", past_known=True, listed=("bob",)),
    ],
)
def test_a_cache_that_may_hold_another_s_prompts_is_neither_open_nor_granted(occupancy):
    assert not occupancy.admits("ann")
    assert to_grant("ann", ["ann"], [occupancy]) == []
