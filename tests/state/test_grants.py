import pytest

from milepost.state.grants import Occupancy, to_grant


def arrivals(n_backends, everyone, isolates):
    """What each tenant may use, once all have come twice, in order."""
    held = {str(number): [] for number in range(n_backends)}

    def occupancies():
        return [Occupancy(name, tenants, isolates) for name, tenants in held.items()]

    for tenant in everyone * 2:
        for name in to_grant(tenant, everyone, occupancies(), has_other=False):
            held[name].append(tenant)
    return ["".join(each.backend for each in occupancies() if each.admits(tenant)) for tenant in everyone]


@pytest.mark.parametrize(
    ("n_backends", "everyone", "isolates", "wanted"),
    [
        (2, "ab", True, ["0", "1"]),
        (5, "ab", False, ["012", "34"]),
        (5, "abc", False, ["01", "23", "4"]),
        (2, "abc", False, ["0", "1", ""]),
        (2, "abc", True, ["01", "01", "01"]),
        (3, "a", False, ["012"]),
    ],
)
def test_backends_are_divided_evenly_and_shared_only_where_that_is_safe(n_backends, everyone, isolates, wanted):
    assert arrivals(n_backends, everyone, isolates) == wanted
