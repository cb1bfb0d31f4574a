"""The engines' published experiments, at full size, on the simulations."""

from benchmarks import published


async def test_the_published_reuse_is_reproduced_and_predicted():
    rows = await published.run()
    for row in rows:
        served, figure = row["served"], row["published"]
        if row["engine"].startswith("SwiftLM"):
            assert abs(served.reused - figure) <= figure / 100, row
        else:
            assert served.reused > 0, row
            assert abs(served.reused - figure) <= 16_384, row
        assert served.error <= 0.02, row
    branch = {row["engine"]: row["served"].reused for row in rows if row["request"] == "branch"}
    assert branch["Strata, log, 6"] >= 3 * branch["Strata, lru, 6"]
    assert branch["Strata, spread, 14"] >= 3 * branch["Strata, lru, 14"]
