"""The engines' published experiments, at full size, on the simulations."""

from rig import published


async def test_the_reuse_that_swiftlm_and_strata_published_is_reproduced_and_predicted():
    rows = await published.run()
    for row in rows:
        served, figure = row["served"], row["published"]
        if row["engine"].startswith("SwiftLM"):
            assert served.reused == figure, row
        else:
            # Strata takes checkpoints only at the ends of chunks, so a wrong choice is at least a chunk away.
            assert abs(served.reused - figure) < published.CHUNK, row
        assert served.error <= 0.02, row
    branch = {row["engine"]: row["served"].reused for row in rows if row["request"] == "branch"}
    assert branch["Strata, log, 6"] >= 3 * branch["Strata, lru, 6"]
    assert branch["Strata, spread, 14"] >= 3 * branch["Strata, lru, 14"]
