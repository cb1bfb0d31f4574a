"""The fuzzers' starting points, and every input with which they have broken a parser."""

from pathlib import Path

import pytest

from rig.fuzz_targets import TARGETS, seeds

CASES = [pytest.param(name, seed, id=name) for name, found in seeds().items() for seed in found]
CASES += [
    pytest.param(p.name.partition("-")[0], p.read_bytes(), id=p.name[:24])
    for p in sorted(Path(__file__).parent.glob("found/*"))
]


@pytest.mark.parametrize(("target", "data"), CASES)
def test_each_fuzzed_parser_survives_the_seeds_and_every_input_that_once_broke_a_parser(target, data):
    TARGETS[target](data)
